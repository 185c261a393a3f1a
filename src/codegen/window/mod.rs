//! The programs of a window. Each function has one that reads the sorted rows and writes its column.

mod frame;
mod function;

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue};
use datafusion::physical_expr::window::WindowExpr;

use self::frame::{RangeKey, Runs, measures_values};
use super::aggregate::FrameFold;
use super::builder::Builder;
use super::program::Binding;
use super::value::Value;
use super::{Bindings, Expr, Input, Lowered, Materialize, Program, SortSpec, Sorting, Unsupported};
use crate::column::{DeviceBatch, DeviceColumn, Kind, Layout};
use crate::device::Stream;
use crate::primitives::{RangeFold, for_each, for_each_source};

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
    /// For an aggregate: the program that gives each row's contribution, and the tree that folds those.
    fold: Option<(Program, RangeFold)>,
    /// Reads the sorted rows and their runs, and the tree as its target.
    result: Materialize,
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
                function.fetched().map(|value| ask(value, false)),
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
            .supply
            .layouts
            .extend(runs.map(|(of, kind)| Some(Layout::of(&of, kind, false))));
        let mut runs = Runs::new(Builder::new(&input)?, rows.supply.layouts.len())?;
        let (start, end, fetched) = (runs.start.clone(), runs.end.clone(), fetched.unwrap_or(0));
        let frame = match function.has_frame() {
            true => runs.frame(call.get_window_frame(), key)?,
            false => [start.clone(), end.clone()],
        };
        let fold = match function {
            WindowFunction::Aggregate(call) => {
                Some(FrameFold::of_call(call, rows, self.repeatable_sums)?)
            }
            WindowFunction::Edge { value, is_last } => {
                Some(FrameFold::of_edge(value, *is_last, rows)?)
            }
            _ => None,
        };
        let value = |runs: &mut Runs, of, code: String| runs.builder.value(&of, code, None);
        let mut result = match (function, &fold) {
            (_, Some(fold)) => {
                let (builder, [start, end]) = (&mut runs.builder, &frame);
                builder.prelude = RangeFold::new(&fold.group).source;
                let (tree, count) = (
                    builder.binding(Binding::Target),
                    builder.binding(Binding::RowCount),
                );
                let code = format!("fold_range(sql::array<Fold>({tree}), {count}, {start}, {end})");
                let entry = builder.variable_of("Fold", code);
                fold.result(builder, entry)?
            }
            (WindowFunction::Shift(_, rows, default), _) => {
                let at = format!("row + {}", runs.builder.word(*rows as u64));
                runs.fetch(fetched, at, &frame, default)?
            }
            (WindowFunction::Nth(_, place), _) => {
                let step = runs.builder.word((place - i64::from(*place >= 0)) as u64);
                let at = format!("{} + {step}", frame[usize::from(*place < 0)]);
                runs.fetch(fetched, at, &frame, &ScalarValue::try_from(&data_type)?)?
            }
            (WindowFunction::Rank, _) => {
                let code = format!("{} - {start} + 1", runs.peer_edge(false)?);
                value(&mut runs, UInt64, code)?
            }
            (WindowFunction::DenseRank, _) => {
                let code = format!("{} - {} + 1", runs.peers.clone(), runs.peers_at(&start)?);
                value(&mut runs, UInt64, code)?
            }
            (WindowFunction::PercentRank, _) => {
                let code = format!(
                    "(f64)({} - {start}) / greater({end} - {start} - 1, 1ll)",
                    runs.peer_edge(false)?
                );
                value(&mut runs, Float64, code)?
            }
            (WindowFunction::CumeDist, _) => {
                let code = format!(
                    "(f64)({} - {start}) / ({end} - {start})",
                    runs.peer_edge(true)?
                );
                value(&mut runs, Float64, code)?
            }
            (WindowFunction::Ntile(buckets), _) => ntile(&mut runs, *buckets)?,
            _ => value(&mut runs, UInt64, format!("row - {start} + 1"))?,
        };
        if Kind::of(&data_type) != Some(result.kind) {
            return Err(Unsupported::of_type(&data_type));
        }
        result.data_type = data_type;
        Ok(WindowColumn {
            fold: fold.map(|fold| (fold.rows, RangeFold::new(&fold.group))),
            result: Materialize::plain(runs.builder, &[result])?,
        })
    }
}

/// The first buckets have one more row than the others.
fn ntile(
    Runs {
        builder,
        start,
        end,
        ..
    }: &mut Runs,
    buckets: u64,
) -> Lowered<Value> {
    let buckets = builder.word(buckets);
    let mut number = |code: String| builder.variable(Kind::U64, code);
    let (size, larger) = (
        number(format!("({end} - {start}) / {buckets}")),
        number(format!("({end} - {start}) % {buckets}")),
    );
    let at = number(format!("row - {start}"));
    let code = format!(
        "1 + ({at} < {larger} * ({size} + 1) ? {at} / ({size} + 1) : ({at} - {larger}) / greater({size}, 1ull))"
    );
    builder.value(&DataType::UInt64, code, None)
}

impl WindowColumn {
    pub fn layout(&self) -> Option<Layout> {
        self.result.layouts().remove(0)
    }

    /// The device memory for each row that it needs while it runs.
    pub fn working_bytes(&self) -> usize {
        self.fold.as_ref().map_or(0, |fold| fold.1.row_bytes())
    }

    pub fn sources(&self) -> Vec<String> {
        let mut sources = self.result.sources();
        if let Some((rows, tree)) = &self.fold {
            sources.extend(
                rows.derived_sources()
                    .chain([for_each_source(rows.code()), tree.source.clone()]),
            );
        }
        sources
    }

    pub fn compile_seconds(&self) -> f64 {
        self.result.compile_seconds() + self.fold.as_ref().map_or(0., |fold| fold.0.compile_seconds)
    }

    /// Its column for the sorted `rows`, which have these `runs`.
    pub fn run(
        &self,
        stream: &Stream,
        rows: &DeviceBatch,
        runs: &[Arc<DeviceColumn>],
    ) -> Result<DeviceBatch> {
        let (mut all, mut tree) = (rows.clone(), None);
        if let Some((program, fold)) = &self.fold {
            let (built, ((), heaps)) = fold.build(stream, rows.rows(), |entries| {
                let bindings = Bindings {
                    target: Some(entries),
                    ..Bindings::default()
                };
                program.run(stream, rows, bindings, |code, rows| {
                    for_each(stream, code, rows)
                })
            })?;
            (tree, all.heaps) = (Some(built), heaps);
        }
        all.columns.extend(runs.iter().cloned().map(Some));
        let bindings = Bindings {
            target: tree.as_ref(),
            ..Bindings::default()
        };
        self.result.run_with(stream, &all, bindings)
    }
}
