use std::ops::Range;
use std::sync::Arc;

use super::bits::Field;
use super::layout::{Encoding, Layout};
use crate::device::{Buffer, Error, Result, Stream};
use crate::primitives::JoinIndex;

/// An array in device memory. A null's value is a harmless one: empty text, or code 0.
#[derive(Debug)]
pub(crate) struct DeviceColumn {
    pub layout: Layout,
    pub values: Buffer,
    /// A byte a row, or nothing if every row is valid.
    pub validity: Option<Buffer>,
}

impl DeviceColumn {
    /// A column of `rows` rows that a kernel is yet to write.
    pub fn allocate(stream: &Stream, layout: &Layout, rows: usize) -> Result<Self> {
        Ok(Self {
            values: stream.allocate(rows * layout.stored().bytes())?,
            validity: layout.nullable.then(|| stream.allocate(rows)).transpose()?,
            layout: layout.clone(),
        })
    }

    /// The same, with every value 0, and null if it can be.
    pub fn zeroed(stream: &Stream, layout: &Layout, rows: usize) -> Result<Self> {
        Ok(Self {
            values: stream.zeroed(rows * layout.stored().bytes())?,
            validity: layout.nullable.then(|| stream.zeroed(rows)).transpose()?,
            layout: layout.clone(),
        })
    }
}

/// A whole column, with the memory that its text points into.
#[derive(Clone, Debug)]
pub(crate) struct StoredColumn {
    pub column: Arc<DeviceColumn>,
    pub heaps: Vec<Arc<Buffer>>,
}

impl StoredColumn {
    pub fn buffers(&self) -> impl Iterator<Item = &Buffer> {
        let DeviceColumn {
            layout,
            values,
            validity,
        } = &*self.column;
        let dictionary = match &layout.encoding {
            Encoding::Dictionary(dictionary) => Some(&dictionary.views),
            _ => None,
        };
        let shared = self.heaps.iter().chain(dictionary).map(Arc::as_ref);
        [values].into_iter().chain(validity).chain(shared)
    }

    pub fn bytes(&self) -> usize {
        self.buffers().map(Buffer::len).sum()
    }
}

/// A range of rows of some columns.
#[derive(Clone, Debug, Default)]
pub(crate) struct DeviceBatch {
    /// One for each field of the batch's schema. Those that no kernel reads may be missing.
    pub columns: Vec<Option<Arc<DeviceColumn>>>,
    pub range: Range<usize>,
    /// All the memory that the columns' text points into.
    pub heaps: Vec<Arc<Buffer>>,
    /// What row programs would otherwise derive from these rows each time that they run.
    pub derived: Vec<DerivedColumns>,
    /// Those of the fused joins that its rows are yet to probe. Their heaps are among its own.
    pub tables: Vec<Arc<ProbedTable>>,
}

/// A join's table. If no key repeats, a key's word is one more than the number of its row.
#[derive(Debug)]
pub(crate) struct ProbedTable {
    pub index: Arc<JoinIndex>,
    pub rows: DeviceBatch,
}

/// Columns that a row program reads beside its input.
#[derive(Clone, Debug)]
pub(crate) struct DerivedColumns {
    /// That of their recipe.
    pub id: u64,
    pub columns: Vec<Arc<DeviceColumn>>,
    /// If they have a value for each row: where the batch's range started when they were made.
    pub first_row: Option<usize>,
}

impl DeviceBatch {
    /// One `column` that points into no heap.
    pub fn of(column: &Arc<DeviceColumn>, rows: usize) -> Self {
        Self {
            columns: vec![Some(Arc::clone(column))],
            range: 0..rows,
            ..Self::default()
        }
    }

    pub fn of_columns(
        columns: impl IntoIterator<Item = Option<StoredColumn>>,
        rows: usize,
    ) -> Self {
        let mut batch = Self {
            range: 0..rows,
            ..Self::default()
        };
        for stored in columns {
            let (column, heaps) = stored.map(|stored| (stored.column, stored.heaps)).unzip();
            batch.columns.push(column);
            batch.heaps.extend(heaps.into_iter().flatten());
        }
        batch
    }

    /// Its first column, with all its heaps.
    pub fn into_column(self) -> Result<StoredColumn> {
        let column = self.columns.into_iter().flatten().next();
        Ok(StoredColumn {
            column: column.ok_or_else(|| Error::InvalidInput("a batch has no column".into()))?,
            heaps: self.heaps,
        })
    }
    /// No columns, for a program that reads entries whose text points into `heaps`.
    pub fn of_heaps(heaps: Vec<Arc<Buffer>>) -> Self {
        Self {
            heaps,
            ..Self::default()
        }
    }

    pub fn rows(&self) -> usize {
        self.range.len()
    }

    /// Whether `other` is these very rows, of the same columns.
    pub fn is(&self, other: &Self) -> bool {
        let addresses = |batch: &Self| {
            let columns = batch
                .columns
                .iter()
                .map(|column| column.as_ref().map(Arc::as_ptr));
            (
                Vec::from_iter(columns),
                Vec::from_iter(batch.tables.iter().map(Arc::as_ptr)),
            )
        };
        self.range == other.range && addresses(self) == addresses(other)
    }

    pub fn layouts(&self) -> Vec<Option<Layout>> {
        let columns = self.columns.iter();
        columns
            .map(|column| Some(column.as_ref()?.layout.clone()))
            .collect()
    }

    /// The same columns, from row `offset` of this batch on, for at most `rows` rows.
    pub fn slice(&self, offset: usize, rows: usize) -> Self {
        let start = self.range.end.min(self.range.start + offset);
        Self {
            range: start..self.range.end.min(start.saturating_add(rows)),
            ..self.clone()
        }
    }

    pub fn column(&self, index: usize) -> Result<&DeviceColumn> {
        let column = self.columns.get(index).and_then(Option::as_deref);
        column.ok_or_else(|| Error::InvalidInput(format!("column {index} is not on the device")))
    }

    /// The address of the first row's value in a column, for reading on `stream`.
    pub fn values(&self, stream: &Stream, index: usize) -> Result<u64> {
        let column = self.column(index)?;
        assert!(!column.layout.is_packed);
        Ok(column.values.read_on(stream)?
            + (self.range.start * column.layout.stored().bytes()) as u64)
    }

    /// The address of the first row's validity in a column, or 0 if every row is valid.
    pub fn validity(&self, stream: &Stream, index: usize) -> Result<u64> {
        match &self.column(index)?.validity {
            Some(validity) => Ok(validity.read_on(stream)? + self.range.start as u64),
            None => Ok(0),
        }
    }

    /// The address, in bits, of the first row's value in a packed column, or of its validity.
    pub fn first_bit(&self, stream: &Stream, index: usize, is_validity: bool) -> Result<u64> {
        let column = self.column(index)?;
        let (array, bits) = match (is_validity, &column.validity) {
            _ if !column.layout.is_packed => None,
            (true, valid) => valid.as_ref().zip(Some(1)),
            (false, _) => Some((&column.values, column.layout.bits())),
        }
        .ok_or_else(|| Error::InvalidInput(format!("column {index} is not packed so")))?;
        Ok(Field::of(stream, array, bits, self.range.start)?.first)
    }

    /// Lets work on `stream` follow the pointers in the batch's text.
    pub fn read_heaps_on(&self, stream: &Stream) -> Result<()> {
        self.heaps
            .iter()
            .try_for_each(|heap| heap.read_on(stream).map(drop))
    }
}
