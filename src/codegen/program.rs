//! A row program, and the arguments of one run of it.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::datatypes::Schema;
use datafusion::common::{Result, ScalarValue, internal_datafusion_err, internal_err};
use datafusion::logical_expr::ColumnarValue;

use super::derived::{Derived, Source};
use super::replay::Trace;
use super::{Expr, Keep};
use crate::column::nested::encode;
use crate::column::{DeviceBatch, DeviceColumn, Kind, view_of};
use crate::device::{self, Buffer, Stream};
use crate::ir::Term;
use crate::primitives::{JoinIndex, RowCode, Rows};

/// A kernel's arguments take 4 KiB at most, and the algorithms need some of that. After so many
/// words, `Rows` holds the address of the rest.
pub(super) const PASSED_WORDS: usize = 400;

/// One word of the arguments.
pub(super) fn argument_word(index: usize) -> Term {
    match index.checked_sub(PASSED_WORDS) {
        None => Term::argument(index),
        Some(index) => Term::argument(PASSED_WORDS).load(Kind::U64, index),
    }
}

/// What one or more words of the `Rows` struct hold.
#[derive(Clone, Debug)]
pub(super) enum Argument {
    Word(u64),
    /// The address of an input column's values, and what it is to store.
    Values(usize, Kind),
    /// The address of an input column's validity, or 0.
    Validity(usize),
    /// The address, in bits, of a packed input column's values, or of its validity.
    FirstBit(usize, bool),
    Buffer(Arc<Buffer>),
    /// The address of a copy of these bytes.
    Constant(Vec<u8>),
    Scalar(Kind, ScalarValue),
    /// The scalar that an expression gives, then a word that says whether it is valid.
    Evaluated(Kind, Expr),
    Bound(Binding),
    /// A part of the batch's table of this number.
    Table(usize, TablePart),
    /// The address of a derived column's values, or of its validity or 0.
    Derived {
        derived: Arc<Derived>,
        column: usize,
        is_validity: bool,
    },
}

/// A word of a join table's view, or the address of one of its columns.
#[derive(Clone, Copy, Debug)]
pub(super) enum TablePart {
    View(usize),
    Values(usize, Kind),
    Validity(usize),
}

impl Argument {
    /// Whether it takes a pass over the program's rows.
    pub fn is_row_pass(&self) -> bool {
        matches!(self, Self::Derived { derived, .. } if derived.is_by_row())
    }

    pub fn words(&self) -> usize {
        match self {
            Self::Scalar(kind, _) => kind.bytes().div_ceil(8),
            Self::Evaluated(kind, _) => kind.bytes().div_ceil(8) + 1,
            _ => 1,
        }
    }
}

/// An argument that differs from run to run. Most are fields of [`Bindings`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Binding {
    Entries,
    RowCount,
    Target,
    OutputValues(usize),
    OutputValidity(usize),
    GroupingId,
    FirstRow,
    GroupRows,
    JoinView(usize),
    Keep,
    Seed,
    Faults,
}

/// An array of structs of words.
#[derive(Debug)]
pub(crate) struct Entries {
    pub buffer: Buffer,
    pub count: usize,
}

impl Entries {
    /// Queues a copy of a range of the entries, which have `words` words.
    pub fn copy(
        &self,
        stream: &Stream,
        range: std::ops::Range<usize>,
        words: usize,
    ) -> Result<Self> {
        let (count, bytes) = (range.len(), 8 * words);
        let mut buffer = stream.allocate(count * bytes)?;
        stream.copy(
            (&self.buffer, range.start * bytes),
            (&mut buffer, 0),
            count * bytes,
        )?;
        Ok(Self { buffer, count })
    }
}

impl From<(Buffer, usize)> for Entries {
    fn from((buffer, count): (Buffer, usize)) -> Self {
        Self { buffer, count }
    }
}

/// What a run needs beside its input columns. Buffers that it writes must be new on its stream.
#[derive(Clone, Copy, Default)]
pub(crate) struct Bindings<'a> {
    /// If there are entries, the program has a row for each.
    pub entries: Option<&'a Entries>,
    /// Room for an entry a row.
    pub target: Option<&'a Buffer>,
    /// Room for a value a row. The address of one that is missing is 0.
    pub outputs: &'a [DeviceColumn],
    pub grouping_id: u64,
    /// The number of the first row, in the order of the operator's whole input.
    pub first_row: u64,
    /// If not 0, the entries are the values below and above each percentile of a group of so many.
    pub group_rows: u64,
    /// The table that a join's input probes, or zeros if it builds, and the rows that it keeps.
    pub join_view: [u64; JoinIndex::VIEW_WORDS],
    pub keep: Keep,
    /// What `random()` starts from.
    pub seed: u64,
}

#[derive(Debug)]
pub(crate) struct Program {
    pub(super) code: RowCode,
    pub(super) arguments: Vec<Argument>,
    pub(super) trace: Trace,
}

impl Program {
    pub fn code(&self) -> &RowCode {
        &self.code
    }

    /// The input columns that the program reads.
    pub fn columns(&self) -> impl Iterator<Item = usize> {
        self.arguments.iter().filter_map(|argument| match argument {
            Argument::Values(column, _) | Argument::FirstBit(column, _) => Some(*column),
            _ => None,
        })
    }

    fn derived(&self) -> impl Iterator<Item = &Arc<Derived>> {
        self.arguments.iter().filter_map(|argument| match argument {
            Argument::Derived { derived, .. } => Some(derived),
            _ => None,
        })
    }

    /// How many recipes it derives columns by.
    pub(super) fn passes(&self) -> usize {
        BTreeSet::from_iter(self.derived().map(Arc::as_ptr)).len()
    }

    /// `batch` with the program's derived columns, so that a run on any slice of it need not make them.
    pub fn derive(&self, stream: &Stream, batch: DeviceBatch) -> Result<DeviceBatch> {
        let mut source = Source {
            stream,
            batch,
            bindings: Bindings::default(),
        };
        if source.rows() > 0 {
            for derived in self.derived() {
                source.columns_of(derived)?;
            }
        }
        Ok(source.batch)
    }

    /// The arguments of a run, and all that they point into.
    pub(super) fn bind<'a>(
        &self,
        stream: &'a Stream,
        batch: &DeviceBatch,
        bindings: Bindings<'a>,
    ) -> Result<(Rows, Binder<'a>)> {
        batch.read_heaps_on(stream)?;
        let mut run = Binder {
            stream,
            source: Source {
                stream,
                batch: batch.clone(),
                bindings,
            },
            words: Vec::new(),
            faults: None,
        };
        self.arguments
            .iter()
            .try_for_each(|argument| run.bind(argument))?;
        if run.words.len() > PASSED_WORDS {
            let rest = run.words.split_off(PASSED_WORDS);
            run.bind(&Argument::Constant(bytemuck::cast_slice(&rest).to_vec()))?;
        }
        // `Rows` is never empty.
        run.words.resize(run.words.len().max(1), 0);
        // SAFETY: the words follow the list from which the builder wrote `Rows`. Each address was
        // given out for this stream, by a buffer that the binder or the caller holds, with these rows.
        let rows = unsafe { Rows::new(std::mem::take(&mut run.words), run.source.rows()) };
        Ok((rows, run))
    }

    /// Runs `algorithm` over the rows of `batch`, which must have the layouts that the program was
    /// built for. Beside its result comes all the memory that text in that result may point into.
    pub fn run<T>(
        &self,
        stream: &Stream,
        batch: &DeviceBatch,
        bindings: Bindings,
        algorithm: impl FnOnce(&RowCode, &Rows) -> device::Result<T>,
    ) -> Result<(T, Vec<Arc<Buffer>>)> {
        let (rows, run) = self.bind(stream, batch, bindings)?;
        let result = algorithm(&self.code, &rows)?;
        match run
            .faults
            .map(|faults| stream.read::<u64>(&faults))
            .transpose()?
        {
            None | Some(0) => Ok((result, run.source.batch.heaps)),
            Some(complement) => Err(self
                .trace
                .error(stream, &batch.slice(!complement as usize, 1))),
        }
    }
}

pub(super) struct Binder<'a> {
    stream: &'a Stream,
    pub source: Source<'a>,
    words: Vec<u64>,
    faults: Option<Buffer>,
}

impl Binder<'_> {
    fn bind(&mut self, argument: &Argument) -> Result<()> {
        let word = match argument {
            Argument::Word(word) => *word,
            Argument::Values(column, stored) => {
                self.values(&self.source.batch, *column, *stored)?
            }
            Argument::Table(table, part) => self.table(*table, *part)?,
            Argument::Validity(column) => self.source.batch.validity(self.stream, *column)?,
            Argument::FirstBit(column, is_validity) => {
                self.source
                    .batch
                    .first_bit(self.stream, *column, *is_validity)?
            }
            Argument::Buffer(buffer) => buffer.read_on(self.stream)?,
            Argument::Constant(bytes) => self.constant(bytes)?,
            Argument::Bound(slot) => self.slot(*slot)?,
            Argument::Derived { .. } if self.source.rows() == 0 => 0,
            Argument::Derived {
                derived,
                column,
                is_validity,
            } => {
                let (columns, first) = self.source.columns_of(derived)?;
                let column = DeviceBatch::of(&columns[*column], first).slice(first, 0);
                match is_validity {
                    true => column.validity(self.stream, 0)?,
                    false => column.values(self.stream, 0)?,
                }
            }
            Argument::Scalar(kind, scalar) => return self.scalar(*kind, scalar),
            Argument::Evaluated(kind, expr) => {
                let nothing = RecordBatch::new_empty(Arc::new(Schema::empty()));
                let ColumnarValue::Scalar(scalar) = expr.evaluate(&nothing)? else {
                    return internal_err!("{expr} gave an array, and not a scalar");
                };
                self.scalar(*kind, &scalar)?;
                u64::from(!scalar.is_null())
            }
        };
        self.words.push(word);
        Ok(())
    }

    fn values(&self, batch: &DeviceBatch, column: usize, stored: Kind) -> Result<u64> {
        match batch.column(column)?.layout.stored() {
            kind if kind == stored => Ok(batch.values(self.stream, column)?),
            kind => internal_err!("a program for {stored:?} was given a column of {kind:?}"),
        }
    }

    fn table(&self, table: usize, part: TablePart) -> Result<u64> {
        let Some(table) = self.source.batch.tables.get(table) else {
            return internal_err!("a row program was not given its join's table");
        };
        match part {
            TablePart::View(word) => Ok(table.index.view(self.stream)?[word]),
            TablePart::Values(column, stored) => self.values(&table.rows, column, stored),
            TablePart::Validity(column) => Ok(table.rows.validity(self.stream, column)?),
        }
    }

    fn slot(&mut self, slot: Binding) -> Result<u64> {
        let bindings = self.source.bindings;
        let output = |index: usize| bindings.outputs.get(index);
        let word = match slot {
            Binding::Entries => bindings
                .entries
                .map(|entries| entries.buffer.read_on(self.stream))
                .transpose()?,
            Binding::RowCount => Some(self.source.rows() as u64),
            Binding::Target => bindings.target.map(Buffer::address),
            Binding::OutputValues(index) => {
                Some(output(index).map_or(0, |column| column.values.address()))
            }
            Binding::OutputValidity(index) => output(index)
                .and_then(|column| column.validity.as_ref())
                .map(Buffer::address),
            Binding::GroupingId => Some(bindings.grouping_id),
            Binding::FirstRow => Some(bindings.first_row),
            Binding::GroupRows => Some(bindings.group_rows),
            Binding::JoinView(word) => Some(bindings.join_view[word]),
            Binding::Seed => Some(bindings.seed),
            Binding::Keep => Some(bindings.keep as u64),
            Binding::Faults => Some(
                self.faults
                    .insert(self.stream.zeroed(size_of::<u64>())?)
                    .address(),
            ),
        };
        word.ok_or_else(|| internal_datafusion_err!("a row program was not given its {slot:?}"))
    }

    fn constant(&mut self, bytes: &[u8]) -> Result<u64> {
        let buffer = Arc::new(self.stream.upload(bytes)?);
        self.source.batch.heaps.push(Arc::clone(&buffer));
        Ok(buffer.address())
    }

    fn scalar(&mut self, kind: Kind, scalar: &ScalarValue) -> Result<()> {
        let mut bytes = bytes_of(scalar)?;
        if kind == Kind::Text {
            let view = view_of(&bytes, || self.constant(&bytes))?;
            self.words.extend(view);
            return Ok(());
        }
        bytes.resize(kind.bytes().next_multiple_of(8), 0);
        self.words
            .extend(bytes.chunks(8).map(bytemuck::pod_read_unaligned::<u64>));
        Ok(())
    }
}

/// A scalar as Arrow stores it, or no bytes for a null.
fn bytes_of(scalar: &ScalarValue) -> Result<Vec<u8>> {
    use ScalarValue::*;
    Ok(match scalar {
        _ if scalar.is_null() => Vec::new(),
        _ if scalar.data_type().is_nested() => encode(&scalar.to_array()?)?
            .as_binary::<i64>()
            .value(0)
            .into(),
        Dictionary(_, value) => bytes_of(value)?,
        Boolean(Some(value)) => vec![u8::from(*value)],
        Utf8(Some(text)) | LargeUtf8(Some(text)) | Utf8View(Some(text)) => {
            text.clone().into_bytes()
        }
        Binary(Some(bytes)) | LargeBinary(Some(bytes)) | BinaryView(Some(bytes)) => bytes.clone(),
        _ => scalar
            .to_array()?
            .to_data()
            .buffers()
            .first()
            .map_or_else(Vec::new, |buffer| buffer.to_vec()),
    })
}

/// The integer that stands for a scalar, if one of up to 128 bits does.
pub(super) fn integer_of(scalar: &ScalarValue) -> Option<i128> {
    let range = Kind::of(&scalar.data_type())?.range()?;
    let mut bytes = bytes_of(scalar).ok()?;
    let is_negative = range.least < 0 && *bytes.last()? >= 0x80;
    bytes.resize(size_of::<i128>(), if is_negative { 0xff } else { 0 });
    Some(bytemuck::pod_read_unaligned(&bytes))
}
