//! Programs that write their values out as columns.

use std::sync::Arc;

use datafusion::common::Result;

use super::builder::Builder;
use super::program::{Argument, Binding, Bindings, Entries, Program};
use super::value::{self, Codes, Value, or_true};
use super::{Input, Lowered};
use crate::column::{DeviceBatch, DeviceColumn, Encoding, Kind, Layout, Range};
use crate::device::Stream;
use crate::ir::{Store, Term};
use crate::primitives::{compact, for_each};

#[derive(Debug)]
pub(crate) struct Materialize {
    program: Program,
    layouts: Vec<Layout>,
    drops_rows: bool,
}

impl Materialize {
    /// Writes plain columns: those at `indices` of what the steps of `input` give.
    pub fn columns(input: &Input, indices: impl Iterator<Item = usize>) -> Lowered<Self> {
        Self::of_columns(Builder::new(input)?, indices)
    }

    /// The same for all the columns, where the steps may call `random()`. Each run needs a [seed](Bindings::seed) of its own.
    pub fn drawn(input: &Input, columns: usize) -> Lowered<Self> {
        Self::of_columns(Builder::drawing(input)?, 0..columns)
    }

    fn of_columns(mut builder: Builder, indices: impl Iterator<Item = usize>) -> Lowered<Self> {
        let values = indices
            .map(|index| builder.column(index))
            .collect::<Lowered<Vec<_>>>()?;
        Self::plain(builder, &values)
    }

    /// Writes each of `values` as a plain column.
    pub(super) fn plain(builder: Builder, values: &[Value]) -> Lowered<Self> {
        let columns = values.iter().map(|value| {
            let layout = Layout::of(&value.data_type, value.kind, value.valid.is_some());
            (layout, value.term.clone(), value.valid.clone())
        });
        Self::new(builder, columns.collect())
    }

    /// Writes columns, each given by its layout, what it stores, and its validity.
    pub(super) fn new(
        mut builder: Builder,
        columns: Vec<(Layout, Term, Option<Term>)>,
    ) -> Lowered<Self> {
        let mut stores = Vec::new();
        for (index, (layout, stored, valid)) in columns.iter().enumerate() {
            let (kind, valid) = (layout.stored(), or_true(valid));
            stores.push(Store {
                kind,
                address: builder.binding(Binding::OutputValues(index)),
                value: value::stored(&layout.data_type, &valid, &stored.to(kind.held())),
            });
            stores.extend(layout.nullable.then(|| Store {
                kind: Kind::Bool,
                address: builder.binding(Binding::OutputValidity(index)),
                value: valid,
            }));
        }
        Ok(Self {
            drops_rows: builder.drops_rows(),
            program: builder.finish_stores(stores)?,
            layouts: columns.into_iter().map(|column| column.0).collect(),
        })
    }

    pub fn layouts(&self) -> Vec<Option<Layout>> {
        self.layouts.iter().cloned().map(Some).collect()
    }

    pub fn columns_read(&self) -> impl Iterator<Item = usize> {
        self.program.columns()
    }

    /// Whether some of its values are made in a pass over the rows before it.
    pub fn has_row_passes(&self) -> bool {
        self.program.arguments.iter().any(Argument::is_row_pass)
    }

    /// See [`Program::passes`].
    pub(super) fn passes(&self) -> usize {
        self.program.passes()
    }

    /// Queues the program over `entries`, if it reads any, and else over `batch`.
    pub fn run(
        &self,
        stream: &Stream,
        batch: &DeviceBatch,
        entries: Option<&Entries>,
    ) -> Result<DeviceBatch> {
        self.run_with(
            stream,
            batch,
            Bindings {
                entries,
                ..Bindings::default()
            },
        )
    }

    /// The same, for a program that needs more than entries.
    pub fn run_with(
        &self,
        stream: &Stream,
        batch: &DeviceBatch,
        bindings: Bindings,
    ) -> Result<DeviceBatch> {
        let rows = bindings
            .entries
            .map_or(batch.rows(), |entries| entries.count);
        let outputs = self
            .layouts
            .iter()
            .map(|layout| DeviceColumn::allocate(stream, layout, rows));
        let outputs = outputs.collect::<Result<Vec<_>, _>>()?;
        let bindings = Bindings {
            outputs: &outputs,
            ..bindings
        };
        let (rows, heaps) =
            self.program.run(stream, batch, bindings, |code, input| {
                match self.drops_rows {
                    true => compact(stream, code, input),
                    false => for_each(stream, code, input).map(|()| rows),
                }
            })?;
        let columns = outputs
            .into_iter()
            .map(|column| Some(Arc::new(column)))
            .collect();
        Ok(DeviceBatch {
            columns,
            range: 0..rows,
            ..DeviceBatch::of_heaps(heaps)
        })
    }
}

/// Makes any number of columns plain, with a program for each few.
#[derive(Debug)]
pub(crate) struct Decode(Vec<Materialize>);

impl Decode {
    /// Far fewer than the limit on a program's size allows, as it holds a value of each at once.
    const COLUMNS: usize = 128;

    /// For the columns at `indices` of an `input` that has no steps.
    pub fn new(input: &Input, indices: &[usize]) -> Lowered<Self> {
        let programs = indices
            .chunks(Self::COLUMNS)
            .map(|indices| Materialize::columns(input, indices.iter().copied()));
        programs.collect::<Lowered<_>>().map(Self)
    }

    /// For all the columns of `input`, unless they are plain already.
    pub fn if_needed(input: &Input) -> Lowered<Option<Self>> {
        let mut layouts = input.layout.layouts.iter().flatten();
        let is_encoded = layouts.any(|layout| layout.encoding != Encoding::Plain);
        let all = || Self::new(input, &Vec::from_iter(0..input.schema.fields().len()));
        is_encoded.then(all).transpose()
    }

    pub fn run(&self, stream: &Stream, batch: &DeviceBatch) -> Result<DeviceBatch> {
        let mut plain = DeviceBatch {
            range: 0..batch.rows(),
            ..DeviceBatch::of_heaps(batch.heaps.clone())
        };
        for program in &self.0 {
            plain
                .columns
                .extend(program.run(stream, batch, None)?.columns);
        }
        Ok(plain)
    }
}

/// `value` as a column that takes no more bytes than it needs, if it may be `encoded`.
pub(super) fn narrowest(
    builder: &mut Builder,
    value: Value,
    encoded: bool,
) -> (Layout, Term, Option<Term>) {
    let is_narrow = |range: &Range| range.bits() <= 64 && value.kind != Kind::Bool;
    let (encoding, stored) = match (value.coded, value.range.filter(is_narrow)) {
        (Some((code, Codes::Stored(dictionary))), _) if encoded => {
            (Encoding::Dictionary(dictionary), code)
        }
        (_, Some(range)) if encoded => (
            Encoding::Narrow(range),
            value.term.word(0) - builder.word(range.least as u64),
        ),
        _ => (Encoding::Plain, value.term),
    };
    let layout = Layout {
        data_type: value.data_type,
        kind: value.kind,
        nullable: value.valid.is_some(),
        encoding,
        is_packed: false,
    };
    (layout, stored, value.valid)
}
