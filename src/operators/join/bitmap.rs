//! Passes the table's keys down to a scan on the host, whose rows that match none are then not uploaded.

use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::datatypes::{DataType, Int32Type, Int64Type};
use datafusion::common::Result;

use super::BoundJoin;
use super::build::Built;
use crate::codegen::Step;
use crate::device::Stream;
use crate::source::Prefilter;

/// A larger bitmap takes milliseconds to fetch, and misses the host's caches.
const MOST_BITS: usize = 1 << 27;

impl BoundJoin {
    /// The input column of `side` that is the join's one key, if rows of a scan can be dropped by it.
    fn scanned_key(&self, side: usize) -> Option<usize> {
        let (spec, input) = (&self.spec, &self.sides[side].input);
        let [key] = spec.keys[side][..] else {
            return None;
        };
        let column = Step::source_of(&input.steps, key)?;
        let is_integer = matches!(
            input.schema.field(column).data_type(),
            DataType::Int32 | DataType::Int64
        );
        (spec.drops_unmatched(side) && is_integer && spec.is_scan[side] && !self.is_resident(side))
            .then_some(column)
    }
}

impl Built {
    pub(super) fn key_filter(&self, stream: &Stream) -> Result<Option<Prefilter>> {
        let Some(column) = self.join.scanned_key(1 - self.side) else {
            return Ok(None);
        };
        let Some((least, bits)) = self.index.bitmap(stream, MOST_BITS)? else {
            return Ok(None);
        };
        let has = move |key: i64| {
            let distance = (key as u64).wrapping_sub(least);
            bits.get((distance / 32) as usize)
                .is_some_and(|word| word >> (distance % 32) & 1 == 1)
        };
        let mask = move |batch: &RecordBatch| {
            let keys = batch.column(column);
            let passes = match keys
                .as_primitive_opt::<Int64Type>()
                .map(|keys| keys.values())
            {
                Some(keys) => BooleanBuffer::collect_bool(keys.len(), |row| has(keys[row])),
                None => {
                    let keys = keys.as_primitive::<Int32Type>().values();
                    BooleanBuffer::collect_bool(keys.len(), |row| has(keys[row].into()))
                }
            };
            Ok(BooleanArray::new(passes, keys.nulls().cloned()))
        };
        Ok(Some(Prefilter::by_mask(Arc::new(mask))))
    }
}
