//! Sorting and top-k of plain arrays.

use super::sorter::{MERGE_SORT, Sorter};
use super::{Comparator, OrderCode, RadixSort, Values, select};
use crate::device::{Counter, Result, Stream};
use crate::primitives::scan::{allocate_items, definitions, unzip};
use crate::primitives::{DeviceVec, Element, RowCode, tuned};

const RADIX_FROM_KEYS: usize = tuned("RADIX_FROM_KEYS");

impl<T: Element> DeviceVec<T> {
    /// A sorted copy. Equal elements keep their order.
    pub fn sorted<C: Comparator<T>>(&self, stream: &Stream, _comparator: C) -> Result<Self> {
        stream.note(Counter::Sort);
        if let Ok(radix) = RadixSort::of::<T, C>()
            && (RADIX_FROM_KEYS..=RadixSort::MOST_KEYS).contains(&self.len())
        {
            let input = (self.buffer.read_on(stream)?, Values::None);
            // SAFETY: the buffer holds this many elements.
            let [keys, _] = unsafe { radix.run(stream, input, self.len(), false)? };
            return Ok(Self::from_buffer(keys, self.len()));
        }
        let sorter = Sorter::of::<T, C>()?;
        let output = allocate_items(stream, self.len(), size_of::<T>())?;
        let module = stream.module(&sorter.source_of(MERGE_SORT))?;
        let input = self.buffer.read_on(stream)?;
        // SAFETY: both buffers hold this many elements.
        let sorted = unsafe { sorter.sort(stream, &module, input, self.len(), output)? };
        Ok(Self::from_buffer(sorted, self.len()))
    }

    /// Takes this array as keys, and sorts them and their `values` by the radix sort. Equal keys keep
    /// their order. The comparator must [have a word](Comparator::HAS_WORD), and there must be no more than
    /// a billion keys.
    pub fn sorted_pairs<C: Comparator<T>>(
        &self,
        stream: &Stream,
        values: &DeviceVec<u32>,
        _comparator: C,
    ) -> Result<(Self, DeviceVec<u32>)> {
        self.check_same_len(values, "values")?;
        let (len, values) = (self.len(), Values::At(values.buffer.read_on(stream)?));
        let input = (self.buffer.read_on(stream)?, values);
        // SAFETY: both buffers hold this many elements.
        let [keys, values] = unsafe { RadixSort::of::<T, C>()?.run(stream, input, len, false)? };
        Ok((
            Self::from_buffer(keys, len),
            DeviceVec::from_buffer(values, len),
        ))
    }

    /// The first `k` elements of [`Self::sorted`], or all if there are fewer, and their positions
    /// in this array. Waits for its pass over the array.
    pub fn top_k<C: Comparator<T>>(
        &self,
        stream: &Stream,
        k: usize,
        _comparator: C,
    ) -> Result<(Self, DeviceVec<u64>)> {
        let definitions = definitions::<T>(&[C::DEFINITION])?;
        let order = format!(
            "{definitions}typedef NumberedOrder<{}, {}> Order;",
            T::NAME,
            C::NAME
        );
        let code = RowCode::new(
            format!("typedef NumberedRows<{}> Rows;", T::NAME),
            size_of::<T>(),
        );
        let order = OrderCode::written(order, size_of::<T>().div_ceil(8) + 1);
        let least = select(stream, &order, &code, &self.rows(stream)?, k)?;
        // SAFETY: a numbered row is an element and its position.
        unsafe { unzip(stream, &definitions, "AsStored<u64>", least) }
    }
}
