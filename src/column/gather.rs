//! Moves rows on the device. Columns keep their encodings, so no kernel depends on the query.

use std::ffi::CStr;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;

use super::{DeviceBatch, DeviceColumn, Kind, Layout};
use crate::device::{Block, Buffer, Parameter, Result, Stream, Words};
use crate::primitives::{ROW_THREADS, RowCode, Rows, SPLIT_PARTS, compact, compact_source};

const GATHER: &str = "#include \"gather.cuh\"\n";
/// A thread that hashes takes so many rows, as its block adds to every count.
const HASHED_ROWS: usize = 8;

fn number_rows() -> RowCode {
    RowCode::new(
        "#include \"array_rows.cuh\"\ntypedef NumberRows Rows;",
        size_of::<u64>(),
    )
}

pub(super) fn fixed_sources() -> Vec<String> {
    vec![GATHER.into(), compact_source(&number_rows())]
}

/// Launches the kernel `name` of `source`, whose threads stride over `count` rows.
///
/// # Safety
/// As for [`Stream::launch`].
pub(crate) unsafe fn launch(
    stream: &Stream,
    (source, name): (&str, &'static CStr),
    count: usize,
    arguments: &[&dyn Parameter],
) -> Result<()> {
    if count == 0 {
        return Ok(());
    }
    let kernel = stream
        .module(source)?
        .kernel(name, Block::of(ROW_THREADS))?;
    // SAFETY: the caller vouches for the arguments.
    unsafe { stream.launch(&kernel, kernel.blocks_for(count, 1), arguments) }
}

/// The numbers of some rows of a batch.
#[derive(Clone)]
pub(crate) struct RowNumbers {
    column: Arc<DeviceColumn>,
    first: usize,
    pub count: usize,
}

fn plain_column(data_type: DataType, kind: Kind, values: Buffer) -> Arc<DeviceColumn> {
    Arc::new(DeviceColumn {
        layout: Layout::of(&data_type, kind, false),
        values,
        validity: None,
    })
}

impl RowNumbers {
    /// # Safety
    /// `numbers` must hold `count` words, each below the rows of every batch and flags that they are used with.
    pub unsafe fn new(numbers: Buffer, count: usize) -> Self {
        // SAFETY: the caller vouches for them.
        unsafe { Self::of_column(DeviceColumn::of_words(Kind::U64, numbers), count) }
    }

    /// # Safety
    /// As for [`Self::new`], but the numbers may also have 32 bits.
    pub unsafe fn of_column(column: Arc<DeviceColumn>, count: usize) -> Self {
        Self {
            column,
            first: 0,
            count,
        }
    }

    /// At most `count` of them, from place `offset` on.
    pub fn slice(&self, offset: usize, count: usize) -> Self {
        let offset = offset.min(self.count);
        Self {
            column: Arc::clone(&self.column),
            first: self.first + offset,
            count: count.min(self.count - offset),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.column.layout.kind.bytes()
    }

    pub(super) fn address(&self, stream: &Stream) -> Result<u64> {
        Ok(self.column.values.read_on(stream)? + (self.first * self.bytes()) as u64)
    }

    /// The fields of the kernels' `Numbers`.
    fn argument(&self, stream: &Stream) -> Result<Words> {
        Ok(Words(vec![
            self.address(stream)?,
            self.bytes() as u64,
            self.count as u64,
        ]))
    }

    pub fn column(&self) -> Arc<DeviceColumn> {
        Arc::clone(&self.column)
    }

    /// Those of the `rows` rows whose byte at the address `flags` is `wanted`. It waits for their number.
    ///
    /// # Safety
    /// `flags` must be the address of so many booleans, for `stream`.
    pub unsafe fn flagged(stream: &Stream, flags: u64, rows: usize, wanted: bool) -> Result<Self> {
        let numbers = stream.allocate(rows * size_of::<u64>())?;
        // SAFETY: these are the fields of `NumberRows`, which writes numbers below `rows`.
        unsafe {
            let arguments = Rows::new(vec![flags, wanted.into(), numbers.address()], rows);
            let count = compact(stream, &number_rows(), &arguments)?;
            Ok(Self::new(numbers, count))
        }
    }

    /// Sets these rows of `flags` to true, counted from its row `first`. Any number of streams may do so
    /// at once, as long as each is waited for before another reads them.
    pub fn flag(&self, stream: &Stream, flags: &DeviceColumn, first: usize) -> Result<()> {
        let (rows, flags) = (
            self.argument(stream)?,
            flags.values.read_on(stream)? + first as u64,
        );
        // SAFETY: the maker of the numbers vouches for them.
        unsafe { launch(stream, (GATHER, c"flag_rows"), self.count, &[&rows, &flags]) }
    }

    /// Where two `numbers` are among these, which have each once.
    pub fn places_of(
        &self,
        stream: &Stream,
        numbers: [Option<usize>; 2],
    ) -> Result<[Option<usize>; 2]> {
        let (places, [first, second]) = (
            stream.zeroed(2 * size_of::<usize>())?,
            numbers.map(|it| it.unwrap_or(usize::MAX)),
        );
        // SAFETY: the kernel writes two places.
        unsafe {
            let arguments: [&dyn Parameter; 4] =
                [&self.argument(stream)?, &first, &second, &places.address()];
            launch(stream, (GATHER, c"find_rows"), self.count, &arguments)?;
        }
        let places = stream.read::<[usize; 2]>(&places)?;
        Ok([0, 1].map(|index| numbers[index].and(Some(places[index]))))
    }

    /// These rows of the column at `index` of `batch`.
    pub fn take(
        &self,
        stream: &Stream,
        batch: &DeviceBatch,
        index: usize,
    ) -> Result<Arc<DeviceColumn>> {
        let column = batch.column(index)?;
        let layout = Layout {
            nullable: column.validity.is_some(),
            ..column.layout.clone()
        };
        let taken = DeviceColumn::allocate(stream, &layout, self.count)?;
        // SAFETY: the new column has a row for each number.
        unsafe { self.move_rows(stream, c"take", (batch, index), &taken)? };
        Ok(Arc::new(taken))
    }

    /// These rows of all the columns that `batch` has.
    pub fn take_all(&self, stream: &Stream, batch: &DeviceBatch) -> Result<DeviceBatch> {
        let column = |(index, column): (usize, &Option<_>)| {
            column
                .as_ref()
                .map(|_| self.take(stream, batch, index))
                .transpose()
        };
        Ok(DeviceBatch {
            columns: batch
                .columns
                .iter()
                .enumerate()
                .map(column)
                .collect::<Result<_>>()?,
            range: 0..self.count,
            ..DeviceBatch::of_heaps(batch.heaps.clone())
        })
    }

    /// Writes the column at `index` of `batch` to these rows of `target`, which is new on `stream`.
    pub fn put(
        &self,
        stream: &Stream,
        (batch, index): (&DeviceBatch, usize),
        target: &DeviceColumn,
    ) -> Result<()> {
        let stored = batch.column(index)?.layout.stored();
        assert!(batch.rows() == self.count && stored == target.layout.stored());
        // SAFETY: the batch has a row for each number.
        unsafe { self.move_rows(stream, c"put", (batch, index), target) }
    }

    /// # Safety
    /// Whichever column the `kernel` does not number must have a row for each number.
    unsafe fn move_rows(
        &self,
        stream: &Stream,
        kernel: &'static CStr,
        (batch, index): (&DeviceBatch, usize),
        target: &DeviceColumn,
    ) -> Result<()> {
        let columns = Words(vec![
            target.layout.stored().bytes() as u64,
            batch.values(stream, index)?,
            batch.validity(stream, index)?,
            target.values.address(),
            target.validity.as_ref().map_or(0, Buffer::address),
        ]);
        // SAFETY: these are the fields of `Move`, and the maker of the numbers vouches for them.
        unsafe {
            launch(
                stream,
                (GATHER, kernel),
                self.count,
                &[&self.argument(stream)?, &columns],
            )
        }
    }
}

impl DeviceColumn {
    /// So many flags, all false.
    pub fn flags(stream: &Stream, rows: usize) -> Result<Arc<Self>> {
        stream.zeroed(rows).map(Self::of_flags)
    }

    fn of_flags(flags: Buffer) -> Arc<Self> {
        plain_column(DataType::Boolean, Kind::Bool, flags)
    }

    /// A column of `u64`, or else of `u32`.
    pub fn of_words(kind: Kind, words: Buffer) -> Arc<Self> {
        match kind {
            Kind::U64 => plain_column(DataType::UInt64, kind, words),
            _ => plain_column(DataType::UInt32, Kind::U32, words),
        }
    }

    /// Whether each word of the column at `index` of `batch` is not 0.
    pub fn nonzero(stream: &Stream, batch: &DeviceBatch, index: usize) -> Result<Arc<Self>> {
        assert_eq!(batch.column(index)?.layout.stored(), Kind::U64);
        let (words, rows, flags) = (
            batch.values(stream, index)?,
            batch.rows(),
            stream.allocate(batch.rows())?,
        );
        // SAFETY: both arrays have so many rows.
        unsafe {
            launch(
                stream,
                (GATHER, c"flag_nonzero"),
                rows,
                &[&words, &rows, &flags.address()],
            )?
        };
        Ok(Self::of_flags(flags))
    }

    pub fn nulls(stream: &Stream, layout: &Layout, rows: usize) -> Result<Arc<Self>> {
        let layout = Layout {
            nullable: true,
            ..layout.clone()
        };
        Self::zeroed(stream, &layout, rows).map(Arc::new)
    }

    /// One column of `layout` with all the `pieces`, each a column and a range of its rows.
    pub fn concatenate(
        stream: &Stream,
        layout: &Layout,
        pieces: &[(&Self, std::ops::Range<usize>)],
    ) -> Result<Arc<Self>> {
        let nullable = pieces.iter().any(|piece| piece.0.validity.is_some());
        let rows = pieces.iter().map(|piece| piece.1.len()).sum();
        let mut all = Self::allocate(
            stream,
            &Layout {
                nullable,
                ..layout.clone()
            },
            rows,
        )?;
        let (width, mut first) = (layout.stored().bytes(), 0);
        for (piece, range) in pieces {
            stream.copy(
                (&piece.values, range.start * width),
                (&mut all.values, first * width),
                range.len() * width,
            )?;
            match (&mut all.validity, &piece.validity) {
                (Some(all), Some(valid)) => {
                    stream.copy((valid, range.start), (all, first), range.len())?
                }
                (Some(all), None) => stream.fill(all, first, range.len(), 1)?,
                (None, _) => {}
            }
            first += range.len();
        }
        Ok(Arc::new(all))
    }
}

impl DeviceBatch {
    /// Its rows in `order`, if there is one.
    pub fn in_order(self, stream: &Stream, order: Option<&RowNumbers>) -> Result<Self> {
        match order {
            Some(order) => order.take_all(stream, &self),
            None => Ok(self),
        }
    }

    /// Its rows, fewer than 2³², in the order of a hash of the words at `index`. Each `level` has another hash. The first
    /// place of each hash comes too, and then the number of rows.
    pub fn by_hash(
        &self,
        stream: &Stream,
        index: usize,
        level: u64,
    ) -> Result<(RowNumbers, Vec<u32>)> {
        assert_eq!(self.column(index)?.layout.stored(), Kind::U64);
        let (words, valid, rows) = (
            self.values(stream, index)?,
            self.validity(stream, index)?,
            self.rows(),
        );
        let place = |counts: &Buffer, numbers: u64| {
            let arguments: [&dyn Parameter; 6] =
                [&words, &valid, &rows, &level, &counts.address(), &numbers];
            // SAFETY: each hash has a count, and the second launch has the room that the first counted.
            unsafe {
                launch(
                    stream,
                    (GATHER, c"place_by_hash"),
                    rows.div_ceil(HASHED_ROWS),
                    &arguments,
                )
            }
        };
        let (counts, mut starts) = (stream.zeroed(size_of::<u32>() * SPLIT_PARTS)?, vec![0]);
        place(&counts, 0)?;
        for count in stream.download::<u32>(&counts, 0, SPLIT_PARTS)? {
            starts.push(starts[starts.len() - 1] + count);
        }
        let numbers = stream.allocate(size_of::<u32>() * rows)?;
        place(&stream.upload(&starts)?, numbers.address())?;
        // SAFETY: these are the numbers of its rows.
        let numbers =
            unsafe { RowNumbers::of_column(DeviceColumn::of_words(Kind::U32, numbers), rows) };
        Ok((numbers, starts))
    }

    /// All the rows of `batches`, which have all their columns in `layouts`, with no memory to spare.
    pub fn concatenate(stream: &Stream, layouts: &[Layout], batches: &[Self]) -> Result<Self> {
        let rows: usize = batches.iter().map(Self::rows).sum();
        let column = |(index, layout): (usize, &Layout)| {
            if let [only] = batches
                && only.range.start == 0
                && only.column(index)?.values.len() <= rows * layout.stored().bytes() * 5 / 4
            {
                return Ok(only.columns[index].clone());
            }
            let pieces = batches
                .iter()
                .map(|batch| Ok((batch.column(index)?, batch.range.clone())));
            DeviceColumn::concatenate(stream, layout, &pieces.collect::<Result<Vec<_>>>()?)
                .map(Some)
        };
        let mut heaps = Vec::new();
        if layouts.iter().any(|layout| layout.kind == Kind::Text) {
            heaps.extend(batches.iter().flat_map(|batch| batch.heaps.iter().cloned()));
            heaps.sort_by_key(Arc::as_ptr);
            heaps.dedup_by_key(|heap| Arc::as_ptr(heap));
        }
        let columns = layouts
            .iter()
            .enumerate()
            .map(column)
            .collect::<Result<_>>()?;
        Ok(Self {
            columns,
            range: 0..rows,
            ..Self::of_heaps(heaps)
        })
    }
}
