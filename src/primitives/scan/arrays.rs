//! Scans, compaction and reduce-by-key of plain arrays.

use super::prefix::Scan;
use super::{allocate_items, compact, for_each, reduce_by_key};
use crate::device::{Buffer, Error, Result, Stream};
use crate::primitives::{DeviceVec, Element, GroupCode, Operator, RowCode, Rows};

/// A tile must hold one element for each thread.
const MOST_ELEMENT_BYTES: usize = 128;
const MOST_ALIGNMENT: usize = 16;

impl<T: Element> DeviceVec<T> {
    /// For each element, the fold of those up to and including it.
    ///
    /// The operation need not be commutative. Float sums may differ in their last digits from run
    /// to run.
    pub fn inclusive_scan<O: Operator<T>>(&self, stream: &Stream, _operator: O) -> Result<Self> {
        self.scan::<O>(stream, true)
    }

    /// For each element, the fold of those before it. The first is the identity.
    pub fn exclusive_scan<O: Operator<T>>(&self, stream: &Stream, _operator: O) -> Result<Self> {
        self.scan::<O>(stream, false)
    }

    /// The elements whose flag in `keep` is not zero, in order. Waits for their number.
    pub fn compact(&self, stream: &Stream, keep: &DeviceVec<u8>) -> Result<Self> {
        self.check_same_len(keep, "flags")?;
        let code = RowCode::new(
            format!(
                "{}typedef FlaggedRows<{}> Rows;",
                definitions::<T>(&[])?,
                T::NAME
            ),
            size_of::<T>(),
        );
        let kept = allocate_items(stream, self.len(), size_of::<T>())?;
        let arguments = vec![
            self.buffer.read_on(stream)?,
            keep.buffer.read_on(stream)?,
            kept.address(),
        ];
        // SAFETY: these are the three arrays of `FlaggedRows`, all of this length.
        let rows = unsafe { Rows::new(arguments, self.len()) };
        let len = compact(stream, &code, &rows)?;
        Ok(Self::from_buffer(kept, len))
    }

    /// Takes this array as keys, and folds the `values` of each run of keys with equal bytes.
    /// Returns each run's key and result, in order. Waits for their number.
    pub fn reduce_by_key<V: Element, O: Operator<V>>(
        &self,
        stream: &Stream,
        values: &DeviceVec<V>,
        _operator: O,
    ) -> Result<(Self, DeviceVec<V>)> {
        self.check_same_len(values, "values")?;
        check_layout::<V>()?;
        let definitions = definitions::<T>(&[V::DEFINITION, O::DEFINITION])?;
        let (key, value, operator) = (T::NAME, V::NAME, O::NAME);
        let (key_words, data_words) = (size_of::<T>().div_ceil(8), size_of::<V>().div_ceil(8));
        // An accumulator of several words has one more, for the hash map's lock.
        let value_words = data_words + usize::from(data_words > 1);
        let group = format!(
            "{definitions}typedef ElementGroup<{key_words}, {value}, {operator}> Group;\n\
             static_assert(Group::VALUE_WORDS == {value_words});"
        );
        let group = GroupCode::written(group, (key_words, None), value_words);
        let code = RowCode::new(
            format!("typedef PairRows<Group, {key}, {value}> Rows;"),
            size_of::<T>() + size_of::<V>(),
        );
        let arguments = vec![self.buffer.read_on(stream)?, values.buffer.read_on(stream)?];
        // SAFETY: these are the two arrays of `PairRows`, both of this length.
        let rows = unsafe { Rows::new(arguments, self.len()) };
        let entries = reduce_by_key(stream, &group, &code, &rows)?;
        let coding = format!("Accumulator<{value}, {operator}>");
        // SAFETY: an entry is a key and a value in that coding.
        unsafe { unzip(stream, &definitions, &coding, entries) }
    }

    fn scan<O: Operator<T>>(&self, stream: &Stream, inclusive: bool) -> Result<Self> {
        let definitions = definitions::<T>(&[O::DEFINITION])?;
        let scan = Scan {
            source: &format!("{definitions}typedef ArrayRows<{}> Rows;", T::NAME),
            value: T::NAME,
            value_bytes: size_of::<T>(),
            operator: O::NAME,
            in_flight: usize::MAX,
        };
        let prefixes = scan.run(stream, &self.rows(stream)?, inclusive)?;
        Ok(Self::from_buffer(prefixes, self.len()))
    }

    pub(in crate::primitives) fn check_same_len<U: Element>(
        &self,
        other: &DeviceVec<U>,
        what: &str,
    ) -> Result<()> {
        if other.len() == self.len() {
            return Ok(());
        }
        Err(Error::InvalidInput(format!(
            "there are {} elements, but {} {what}",
            self.len(),
            other.len()
        )))
    }
}

fn check_layout<T: Element>() -> Result<()> {
    let (bytes, alignment) = (size_of::<T>(), align_of::<T>());
    if (1..=MOST_ELEMENT_BYTES).contains(&bytes) && alignment <= MOST_ALIGNMENT {
        return Ok(());
    }
    Err(Error::InvalidInput(format!(
        "{} has {bytes} bytes aligned to {alignment}, and an element must have 1 to \
         {MOST_ELEMENT_BYTES} aligned to at most {MOST_ALIGNMENT}",
        T::NAME
    )))
}

/// Source that defines the array programs, `T`, and each of `others` once.
pub(in crate::primitives) fn definitions<T: Element>(others: &[&str]) -> Result<String> {
    check_layout::<T>()?;
    let mut parts = vec!["#include \"array_rows.cuh\"", T::DEFINITION];
    for other in others {
        if !parts.contains(other) {
            parts.push(other);
        }
    }
    Ok(parts.join("\n") + "\n")
}

/// Splits `count` records into an array for each of their two fields.
///
/// # Safety
/// `records` must have been written on `stream`, and each must be an `A` and a `B` in whole words.
/// `definitions` must define both, and the struct `coding` whose `decode` reads the `B`.
pub(in crate::primitives) unsafe fn unzip<A: Element, B: Element>(
    stream: &Stream,
    definitions: &str,
    coding: &str,
    (records, count): (Buffer, usize),
) -> Result<(DeviceVec<A>, DeviceVec<B>)> {
    let code = RowCode::new(
        format!(
            "{definitions}typedef UnzipRows<{}, {}, {coding}> Rows;",
            A::NAME,
            B::NAME
        ),
        size_of::<A>() + size_of::<B>(),
    );
    let firsts = allocate_items(stream, count, size_of::<A>())?;
    let seconds = allocate_items(stream, count, size_of::<B>())?;
    let arguments = vec![records.address(), firsts.address(), seconds.address()];
    // SAFETY: these are the three arrays of `UnzipRows`, each of `count` elements.
    for_each(stream, &code, &unsafe { Rows::new(arguments, count) })?;
    Ok((
        DeviceVec::from_buffer(firsts, count),
        DeviceVec::from_buffer(seconds, count),
    ))
}
