//! Sorting and top-k of plain arrays.

use super::Comparator;
use super::select::{Selection, ranked_sorter};
use super::sorter::Sorter;
use crate::device::{Counter, Result, Stream};
use crate::primitives::scan::{allocate_items, definitions, unzip};
use crate::primitives::{DeviceVec, Element, RowCode};

impl<T: Element> DeviceVec<T> {
    /// A sorted copy. Equal elements keep their order.
    pub fn sorted<C: Comparator<T>>(&self, stream: &Stream, _comparator: C) -> Result<Self> {
        let sorter = Sorter::of::<T, C>()?;
        stream.note(Counter::Sort);
        let output = allocate_items(stream, self.len(), size_of::<T>())?;
        // SAFETY: both buffers hold this many elements.
        let sorted =
            unsafe { sorter.sort(stream, self.buffer.read_on(stream)?, self.len(), output)? };
        Ok(Self::from_buffer(sorted, self.len()))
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
        let code = RowCode {
            source: format!("typedef NumberedRows<{}> Rows;", T::NAME),
            row_bytes: size_of::<T>(),
        };
        let sorter = ranked_sorter(&order, size_of::<T>().div_ceil(8) + 1, false);
        let rows = self.rows(stream)?;
        let least = Selection::new(stream, sorter, &order, &code, &rows).least(k)?;
        // SAFETY: a numbered row is an element and its position.
        unsafe { unzip(stream, &definitions, "AsStored<u64>", least) }
    }
}
