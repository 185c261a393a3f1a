//! Gives downloaded batches dictionaries, in which each value stands once and which the batches share.
//!
//! Arrow adds up the lengths of dictionaries that differ when it concatenates their batches, which overflows small
//! keys, and its IPC file format takes only one dictionary for a column.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, UInt64Array, make_array};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::common::Result;
use parking_lot::Mutex;

use super::Kind;
use crate::chunks::in_chunks;

/// A dictionary that has outgrown this is not kept for the next download, which would have to copy it to add to it.
const MOST_KEPT_BYTES: usize = 4 << 20;

/// The values that each column, by its place and its keys' and values' types, has had so far.
#[derive(Default)]
pub(crate) struct Dictionaries(Mutex<HashMap<(usize, DataType, DataType), Values>>);

#[derive(Default)]
struct Values {
    /// The key of each, by its bytes in Arrow's row format.
    keys: HashMap<Box<[u8]>, usize>,
    /// All of them, unless there have been new ones since it was made.
    array: Option<ArrayRef>,
}

/// The distinct values of one batch, and which of them each row has.
struct Distinct {
    values: Vec<Box<[u8]>>,
    places: UInt64Array,
}

impl Distinct {
    fn of(converter: &RowConverter, array: &ArrayRef) -> Result<Self> {
        let rows = converter.convert_columns(&[Arc::clone(array)])?;
        let (mut seen, mut values) = (HashMap::new(), Vec::new());
        let places = rows.iter().enumerate().map(|(index, row)| {
            let add = || {
                values.push(row.data().into());
                values.len() as u64 - 1
            };
            array
                .is_valid(index)
                .then(|| *seen.entry(row.data()).or_insert_with(add))
        });
        Ok(Self {
            places: places.collect(),
            values,
        })
    }
}

impl Values {
    /// Adds those of `batch`, and gives the keys of its rows.
    fn add(&mut self, batch: Distinct) -> UInt64Array {
        let before = self.keys.len();
        let keys = batch.values.into_iter().map(|value| {
            let next = self.keys.len();
            *self.keys.entry(value).or_insert(next) as u64
        });
        let keys = Vec::from_iter(keys);
        self.array.take_if(|_| self.keys.len() > before);
        batch
            .places
            .unary(|place| keys.get(place as usize).copied().unwrap_or(0))
    }

    /// A dictionary array for each of `keys`.
    fn arrays(
        &mut self,
        converter: &RowConverter,
        key_type: &DataType,
        keys: Vec<UInt64Array>,
    ) -> Result<Vec<ArrayRef>> {
        let values = match &self.array {
            Some(values) => values,
            None => {
                let (mut all, parser) = (Vec::from_iter(&self.keys), converter.parser());
                all.sort_unstable_by_key(|(_, key)| **key);
                let rows = all.into_iter().map(|(bytes, _)| parser.parse(bytes));
                self.array.insert(converter.convert_rows(rows)?.remove(0))
            }
        };
        let data_type =
            DataType::Dictionary(key_type.clone().into(), values.data_type().clone().into());
        let arrays = keys.iter().map(|keys| {
            let data = cast(keys, key_type)?
                .into_data()
                .into_builder()
                .data_type(data_type.clone());
            // SAFETY: each key is the place of one of the values.
            Ok(make_array(unsafe {
                data.add_child_data(values.to_data()).build_unchecked()
            }))
        });
        arrays.collect()
    }
}

impl Dictionaries {
    /// How many values keys of this type tell apart.
    pub(super) fn most_values(key_type: &DataType) -> usize {
        let range = Kind::of(key_type).and_then(Kind::range);
        range.map_or(1, |range| (range.greatest as usize).saturating_add(1))
    }

    /// The plain `arrays` of one column as dictionary arrays, unless one of them alone has too many values for its keys.
    pub(super) fn encode(
        &self,
        column: usize,
        key_type: &DataType,
        arrays: &[ArrayRef],
    ) -> Result<Option<Vec<ArrayRef>>> {
        let (value_type, most) = (arrays[0].data_type(), Self::most_values(key_type));
        let converter = RowConverter::new(vec![SortField::new(value_type.clone())])?;
        let batches = in_chunks(arrays.len(), |batch| {
            Distinct::of(&converter, &arrays[batch])
        })?;
        if batches.iter().any(|batch| batch.values.len() > most) {
            return Ok(None);
        }
        let mut columns = self.0.lock();
        let values = columns
            .entry((column, key_type.clone(), value_type.clone()))
            .or_default();
        let (mut encoded, mut keys) = (Vec::new(), Vec::new());
        for batch in batches {
            let is_new = |value: &&_| !values.keys.contains_key::<Box<[u8]>>(value);
            if values.keys.len() + batch.values.iter().filter(is_new).count() > most {
                let full = std::mem::take(&mut keys);
                encoded.extend(std::mem::take(values).arrays(&converter, key_type, full)?);
            }
            keys.push(values.add(batch));
        }
        encoded.extend(values.arrays(&converter, key_type, keys)?);
        if values
            .array
            .as_ref()
            .is_some_and(|array| array.get_buffer_memory_size() > MOST_KEPT_BYTES)
        {
            *values = Values::default();
        }
        Ok(Some(encoded))
    }
}
