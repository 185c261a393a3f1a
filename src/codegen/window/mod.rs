//! The programs of a window. Each function has one that reads the sorted rows and writes its column.

mod frame;
mod function;
mod present;

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue};
use datafusion::physical_expr::window::WindowExpr;

use self::frame::{RangeKey, Runs, measures_values};
use self::present::Present;
use super::aggregate::FrameFold;
use super::builder::Builder;
use super::value::Value;
use super::{
    Bindings, Entries, Expr, Input, Lowered, Materialize, Program, SortSpec, Sorting, Unsupported,
};
use crate::column::{DeviceBatch, DeviceColumn, Kind, Layout};
use crate::device::Stream;
use crate::ir::Term;
use crate::primitives::{RangeFold, for_each};

pub(crate) use function::WindowFunction;

/// Each has kernels of its own.
const MOST_FUNCTIONS: usize = 64;

/// What a window computes.
#[derive(Clone, Debug)]
pub(crate) struct WindowSpec {
    pub sort: SortSpec,
    pub calls: Vec<Arc<dyn WindowExpr>>,
    pub repeatable_sums: bool,
}

#[derive(Debug)]
pub(crate) struct WindowColumn {
    fold: Option<Fold>,
    present: Option<Present>,
    /// Reads the sorted rows and their runs or, for an aggregate, the fold of each frame.
    result: Materialize,
}

/// What an aggregate needs before its result.
#[derive(Debug)]
struct Fold {
    /// Reads the sorted rows and their runs, and writes each frame as a word.
    frames: Materialize,
    /// Gives each row's contribution.
    rows: Program,
    tree: RangeFold,
}

impl WindowSpec {
    /// The sort of `input`, and the program of each function.
    pub fn programs(&self, input: &Input) -> Lowered<(Sorting, Vec<WindowColumn>)> {
        if self.calls.len() > MOST_FUNCTIONS {
            return Err(Unsupported(format!(
                "it has over {MOST_FUNCTIONS} functions"
            )));
        }
        let mut further = Vec::<(Expr, bool)>::new();
        let mut ask = |expr: &Expr, is_plain| {
            further.push((Arc::clone(expr), is_plain));
            further.len() - 1
        };
        let mut calls = Vec::new();
        for call in &self.calls {
            let function = WindowFunction::of(&**call)?;
            let key = match call.order_by() {
                [key] if function.has_frame() && measures_values(call.get_window_frame()) => {
                    Some((ask(&key.expr, true), key.options))
                }
                _ => None,
            };
            calls.push((
                call,
                function.fetched().map(|fetched| ask(&fetched.value, false)),
                key,
                function,
            ));
        }
        let sorting = Sorting::new(&self.sort, &further, input)?;
        let columns = calls.into_iter().map(|(call, fetched, key, function)| {
            let place = |index: usize| sorting.places[index];
            let key = key.map(|(index, options)| (place(index), options));
            self.column(&sorting.rows, (&**call, &function), fetched.map(place), key)
        });
        let columns = columns.collect::<Lowered<_>>()?;
        Ok((sorting, columns))
    }

    /// `fetched` is the column of the value that the function takes from another row.
    fn column(
        &self,
        rows: &Input,
        (call, function): (&dyn WindowExpr, &WindowFunction),
        fetched: Option<usize>,
        key: Option<RangeKey>,
    ) -> Lowered<WindowColumn> {
        use DataType::{Float64, UInt32, UInt64};
        let (mut input, data_type) = (rows.clone(), call.field()?.data_type().clone());
        let runs = [
            (UInt64, Kind::U64),
            (UInt32, Kind::U32),
            (UInt32, Kind::U32),
        ];
        input
            .layout
            .layouts
            .extend(runs.map(|(of, kind)| Some(Layout::of(&of, kind, false))));
        let fetched = fetched.unwrap_or(0);
        let skipping = function.fetched().filter(|fetched| fetched.skips_nulls);
        let present = skipping
            .map(|_| Present::new(rows, fetched, &mut input))
            .transpose()?;
        let mut runs = Runs::new(Builder::new(&input)?, rows.layout.layouts.len())?;
        let (start, end) = (runs.start.clone(), runs.end.clone());
        let frame = match function.has_frame() {
            true => runs.frame(call.get_window_frame(), key)?,
            false => [start.clone(), end.clone()],
        };
        if let WindowFunction::Aggregate(call) = function {
            let fold = FrameFold::new(call, rows, self.repeatable_sums)?;
            let ([start, end], mut builder) =
                (frame.map(|edge| edge.word(0)), Builder::over_entries());
            let result = fold.result(&mut builder)?;
            return Ok(WindowColumn {
                result: column_of(builder, result, data_type)?,
                present: None,
                fold: Some(Fold {
                    frames: Materialize::plain(
                        runs.builder,
                        &[Value::new(&UInt64, start | (end << 32), None)?],
                    )?,
                    tree: RangeFold::new(&fold.group),
                    rows: fold.rows,
                }),
            });
        }
        let share = |rows: Term, all: Term| Value::new(&Float64, rows.to(Kind::F64) / all, None);
        let count = |term| Value::new(&UInt64, term, None);
        let result = match function {
            WindowFunction::Shift(_, rows, default) => {
                let (row, mut frame) = (Term::row().to(Kind::I64), frame);
                let at = match &present {
                    Some(present) => {
                        frame = match *rows < 0 {
                            true => [start, row],
                            false => [row + 1, end],
                        };
                        present.row_of(&mut runs.builder, &frame, *rows)?
                    }
                    None => row + runs.builder.word(*rows as u64),
                };
                runs.fetch(fetched, at, &frame, default)?
            }
            WindowFunction::Nth(_, place) => {
                let at = match &present {
                    Some(present) => present.row_of(&mut runs.builder, &frame, *place)?,
                    None => {
                        let step = runs.builder.word((place - i64::from(*place >= 0)) as u64);
                        &frame[usize::from(*place < 0)] + step
                    }
                };
                runs.fetch(fetched, at, &frame, &ScalarValue::try_from(&data_type)?)?
            }
            WindowFunction::Rank => count(runs.peer_edge(false)? - start + 1)?,
            WindowFunction::DenseRank => count(runs.peers.clone() - runs.peers_at(&start)? + 1)?,
            WindowFunction::PercentRank => share(
                runs.peer_edge(false)? - &start,
                (end - start - 1).greater(1),
            )?,
            WindowFunction::CumeDist => share(runs.peer_edge(true)? - &start, end - start)?,
            WindowFunction::Ntile(buckets) => count(ntile(
                Term::row() - &start,
                end - start,
                runs.builder.word(*buckets),
            ))?,
            _ => count(Term::row() - start + 1)?,
        };
        Ok(WindowColumn {
            fold: None,
            present,
            result: column_of(runs.builder, result, data_type)?,
        })
    }
}

fn column_of(builder: Builder, result: Value, data_type: DataType) -> Lowered<Materialize> {
    if Kind::of(&data_type) != Some(result.kind) {
        return Err(Unsupported::of_type(&data_type));
    }
    Materialize::plain(
        builder,
        &[Value {
            data_type,
            ..result
        }],
    )
}

/// The bucket of the row `at` some place among so many `rows`. The first buckets have one more row than the others.
fn ntile(at: Term, rows: Term, buckets: Term) -> Term {
    let size = &rows / &buckets;
    let larger = rows - &size * buckets;
    let is_in_larger = at.is_below(&larger * (&size + 1));
    is_in_larger.choose(&at / (&size + 1), (&at - larger) / size.greater(1)) + 1
}

impl WindowColumn {
    pub fn layout(&self) -> Option<Layout> {
        self.result.layouts().remove(0)
    }

    /// The device memory for each row that it needs while it runs.
    pub fn working_bytes(&self) -> usize {
        match (&self.fold, &self.present) {
            (Some(fold), _) => fold.tree.row_bytes() + 8,
            (_, Some(_)) => Present::ROW_BYTES,
            _ => 0,
        }
    }

    /// Its column for the sorted `rows`, which have these `runs`.
    pub fn run(
        &self,
        stream: &Stream,
        rows: &DeviceBatch,
        runs: &[Arc<DeviceColumn>],
    ) -> Result<DeviceBatch> {
        let (mut all, count) = (rows.clone(), rows.rows());
        all.columns.extend(runs.iter().cloned().map(Some));
        if let Some(present) = &self.present {
            all.columns.push(Some(present.counts(stream, rows)?));
        }
        let Some(fold) = &self.fold else {
            return self.result.run(stream, &all, None);
        };
        let frames = fold.frames.run(stream, &all, None)?;
        let (buffer, ((), heaps)) =
            fold.tree
                .run(stream, count, frames.values(stream, 0)?, |entries| {
                    let bindings = Bindings {
                        target: Some(entries),
                        ..Bindings::default()
                    };
                    fold.rows.run(stream, rows, bindings, |code, rows| {
                        for_each(stream, code, rows)
                    })
                })?;
        self.result.run(
            stream,
            &DeviceBatch::of_heaps(heaps),
            Some(&Entries { buffer, count }),
        )
    }
}
