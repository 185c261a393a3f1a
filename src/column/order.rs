//! Orders rows by columns of order-preserving words, and finds their runs.

use std::sync::Arc;

use super::gather::launch;
use super::{DeviceBatch, DeviceColumn, Kind, RowNumbers};
use crate::device::{Counter, Result, Stream, Words};
use crate::primitives::{
    Ascending, RadixSort, RowCode, Rows, Scan, Values, compact, compact_source,
};

const RUNS: &str = "#include \"runs.cuh\"\n";
const NUMBERS: Scan = Scan {
    source: "#include \"runs.cuh\"\ntypedef MarkRows Rows;",
    value: "u64",
    value_bytes: 8,
    operator: "Sum<u64>",
    in_flight: 8,
};
const MAXIMA: Scan = Scan {
    source: "#include \"operators.cuh\"\ntypedef ArrayRows<u64> Rows;",
    operator: "Max<u64>",
    ..NUMBERS
};
/// Bounding takes a pass for each rank, and a word for each value that a partition's bits can have.
const MOST_BOUNDED_RANKS: usize = 16;
const MOST_BOUNDED_BITS: u32 = 24;

/// What the columns of a batch of words hold.
#[derive(Clone, Debug)]
pub(crate) struct KeyBits {
    /// The low bits that each word uses.
    pub words: Vec<u32>,
    /// So many of all those, from the first word's highest on, name a row's partition, and its peers.
    pub partition: u32,
    pub peers: u32,
}

impl KeyBits {
    /// Whether [`DeviceBatch::leading_rows`] finds so many `ranks`.
    pub fn can_bound(&self, ranks: usize) -> bool {
        let pays = ranks <= MOST_BOUNDED_RANKS && self.partition <= MOST_BOUNDED_BITS;
        // Bits beyond those of the peers would split their runs.
        pays && self.words.first() >= Some(&self.partition)
            && self.peers == self.words.iter().sum::<u32>()
    }

    /// Those of the first `bits` that lie in the word at `index`.
    fn mask(&self, index: usize, bits: u32) -> u64 {
        let (before, own) = (self.words[..index].iter().sum(), self.words[index]);
        let rest = own - bits.saturating_sub(before).min(own);
        ((1u128 << own) - (1 << rest)) as u64
    }
}

fn radix_sort(kind: Kind) -> Result<RadixSort> {
    match kind {
        Kind::U32 => RadixSort::of::<u32, Ascending>(),
        _ => RadixSort::of::<u64, Ascending>(),
    }
}

fn bounded_rows() -> RowCode {
    RowCode::new(format!("{RUNS}typedef BoundedRows Rows;"), 16)
}

pub(super) fn fixed_sources() -> Vec<String> {
    let sorts = [Kind::U32, Kind::U64].into_iter().flat_map(radix_sort);
    let runs = [
        RUNS.into(),
        NUMBERS.program(),
        MAXIMA.program(),
        compact_source(&bounded_rows()),
    ];
    sorts.map(RadixSort::into_source).chain(runs).collect()
}

/// These take a batch whose columns are all words, of `u32` or `u64`, the first foremost.
impl DeviceBatch {
    /// The stable order of the words at `index`, as their own numbers or those of `rows`, and the sorted words.
    pub(super) fn sort_word(
        &self,
        stream: &Stream,
        index: usize,
        rows: Option<&RowNumbers>,
    ) -> Result<(RowNumbers, Arc<DeviceColumn>)> {
        let (kind, count) = (self.column(index)?.layout.stored(), self.rows());
        assert!(matches!(kind, Kind::U32 | Kind::U64));
        assert!(rows.is_none_or(|rows| rows.count == count && rows.bytes() == 4));
        let values = rows.map(|rows| rows.address(stream)).transpose()?;
        let input = (
            self.values(stream, index)?,
            values.map_or(Values::Positions, Values::At),
        );
        // SAFETY: both arrays have been checked. The values that come out are those that went in.
        unsafe {
            let [words, rows] = radix_sort(kind)?.run(stream, input, count, true)?;
            let rows = RowNumbers::of_column(DeviceColumn::of_words(Kind::U32, rows), count);
            Ok((rows, DeviceColumn::of_words(kind, words)))
        }
    }

    /// Its rows, or some `rows` of them, in stable order, and their first word. With no words they stay as they are.
    pub fn order(
        &self,
        stream: &Stream,
        mut rows: Option<RowNumbers>,
    ) -> Result<(Option<RowNumbers>, Option<Arc<DeviceColumn>>)> {
        let mut first = None;
        for index in (0..self.columns.len()).rev() {
            drop(first);
            let (sorted, words) =
                match &rows {
                    None => self.sort_word(stream, index, None)?,
                    Some(rows) => Self::of(&rows.take(stream, self, index)?, rows.count)
                        .sort_word(stream, 0, Some(rows))?,
                };
            (rows, first) = (Some(sorted), Some(words));
        }
        Ok((rows, first))
    }

    /// For sorted words, three columns. The first has the number of each row's partition in its high half, and that
    /// of its peers in the low one. The others have the first row of each of those, and then the number of rows.
    pub fn runs(&self, stream: &Stream, bits: &KeyBits) -> Result<[Arc<DeviceColumn>; 3]> {
        let count = self.rows();
        let marks = stream.zeroed(count)?;
        let starts = || stream.allocate(4 * (count + 1));
        let (partitions, peers) = (starts()?, starts()?);
        // SAFETY: each array has an element for each row, and there are no more runs than rows.
        let numbers = unsafe {
            for index in 0..self.columns.len() {
                let arguments = [
                    self.values(stream, index)?,
                    self.column(index)?.layout.stored().bytes() as u64,
                    bits.mask(index, bits.partition),
                    bits.mask(index, bits.peers),
                    count as u64,
                    marks.address(),
                ];
                launch(
                    stream,
                    (RUNS, c"mark_starts"),
                    count,
                    &arguments.each_ref().map(|a| a as _),
                )?;
            }
            let numbers = NUMBERS.run(stream, &Rows::new(vec![marks.address()], count), true)?;
            let arguments = [
                marks.address(),
                numbers.address(),
                count as u64,
                partitions.address(),
                peers.address(),
            ];
            launch(
                stream,
                (RUNS, c"list_starts"),
                count,
                &arguments.each_ref().map(|a| a as _),
            )?;
            numbers
        };
        Ok([
            DeviceColumn::of_words(Kind::U64, numbers),
            DeviceColumn::of_words(Kind::U32, partitions),
            DeviceColumn::of_words(Kind::U32, peers),
        ])
    }

    /// For sorted words: the row after the partition of each of two `rows`.
    pub fn partition_ends(
        &self,
        stream: &Stream,
        bits: &KeyBits,
        rows: [Option<usize>; 2],
    ) -> Result<[Option<usize>; 2]> {
        let [numbers, starts, _] = self.runs(stream, bits)?;
        let end = |row: usize| {
            let partition = stream.download::<u64>(&numbers.values, 8 * row, 1)?[0] >> 32;
            Ok(
                stream.download::<u32>(&starts.values, 4 * (partition as usize + 1), 1)?[0]
                    as usize,
            )
        };
        let [first, second] = rows.map(|row| row.map(end).transpose());
        first.and_then(|first| Ok([first, second?]))
    }

    /// The byte that [`Self::marks_before`] counts. It is `STARTS_PEERS`, which adds to the low half of a sum alone.
    pub const MARK: u8 = 2;

    /// For one column of bytes that are [`Self::MARK`] or 0: the marks before each row, and then all of them.
    pub fn marks_before(&self, stream: &Stream) -> Result<Arc<DeviceColumn>> {
        assert_eq!(self.column(0)?.layout.stored(), Kind::U8);
        // SAFETY: `MarkRows` is one address, and the column has so many bytes.
        let marks = unsafe { Rows::new(vec![self.values(stream, 0)?], self.rows()) };
        let counts = NUMBERS.run(stream, &marks, false)?;
        Ok(DeviceColumn::of_words(Kind::U64, counts))
    }

    /// For one column of `u64`: the greatest word up to each row.
    pub fn running_maxima(&self, stream: &Stream) -> Result<Arc<DeviceColumn>> {
        assert_eq!(self.column(0)?.layout.stored(), Kind::U64);
        // SAFETY: `ArrayRows` is one address, and the column has so many words.
        let words = unsafe { Rows::new(vec![self.values(stream, 0)?], self.rows()) };
        let maxima = MAXIMA.run(stream, &words, true)?;
        Ok(DeviceColumn::of_words(Kind::U64, maxima))
    }

    /// Rows that lead their partitions, among them all of its first `ranks` runs of peers, unless a sort is quicker.
    pub fn leading_rows(
        &self,
        stream: &Stream,
        bits: &KeyBits,
        ranks: usize,
    ) -> Result<Option<RowNumbers>> {
        if !bits.can_bound(ranks) {
            return Ok(None);
        }
        let rest = bits.words[0] - bits.partition;
        stream.note(Counter::BoundedRanks);
        let word = |index: usize| -> Result<[u64; 3]> {
            let Some(bits) = bits.words.get(index) else {
                return Ok([0; 3]);
            };
            let bytes = self.column(index)?.layout.stored().bytes();
            Ok([self.values(stream, index)?, bytes as u64, (*bits).into()])
        };
        let (first, second, count) = (word(0)?, word(1)?, self.rows());
        let rows = [
            first[0],
            second[0],
            first[1],
            second[1],
            rest.into(),
            second[2],
        ];
        let mut bounds = stream.zeroed(8 << bits.partition)?;
        // SAFETY: these are the fields of `Bounded` and `BoundedRows`. Each partition has a bound, and each row
        // room for its number.
        unsafe {
            for _ in 0..ranks {
                let mut next = stream.allocate(bounds.len())?;
                stream.fill(&mut next, 0, bounds.len(), u8::MAX)?;
                let rows = Words([&rows[..], &[bounds.address()]].concat());
                launch(
                    stream,
                    (RUNS, c"raise_bounds"),
                    count,
                    &[&rows, &count, &next.address()],
                )?;
                bounds = next;
            }
            let kept = stream.allocate(4 * count)?;
            let rows = [&rows[..], &[bounds.address(), kept.address()]].concat();
            let count = compact(stream, &bounded_rows(), &Rows::new(rows, count))?;
            let kept = DeviceColumn::of_words(Kind::U32, kept);
            Ok(Some(RowNumbers::of_column(kept, count)))
        }
    }
}
