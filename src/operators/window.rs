//! Window functions, over rows that the device has sorted by the partition's keys and then by the `ORDER BY`.
//!
//! One scan numbers the partitions and the runs of peers. Each function is then a row program:
//!
//! | Function | How |
//! |---|---|
//! | Ranks, `ntile` | From the row's place, and the first rows of its partition and its peers |
//! | `lag`, `lead`, `first_value`, `last_value`, `nth_value` | One read at another row |
//! | The same with `IGNORE NULLS` | A binary search in the running count of values |
//! | The ends of a `RANGE` with an offset | A binary search in the partition |
//! | Aggregates | A few reads at each level of a tree of folds (`fold_tree.cuh`) |
//!
//! Past the memory limit, the sort's ranges end with whole partitions, and the device takes each by itself.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::physical_expr::LexOrdering;
use datafusion::physical_plan::InputOrderMode;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use futures::FutureExt;
use futures::future::BoxFuture;

use super::sort::{Runs, Sorted, Sorter};
use crate::codegen::{Expr, Input, InputLayout, Lowered, Unsupported, WindowColumn, WindowSpec};
use crate::column::DeviceBatch;
use crate::device::Stream;
use crate::pipeline::{BoundOperator, DeviceOperator, HostStream, Plan, Query, Rows, list};
use crate::source::{execute, plan_of_sorted};

/// A row's marks, the numbers of its runs, and their starts.
const RUN_BYTES: usize = 17;

#[derive(Clone, Debug)]
pub(crate) struct Window {
    pub spec: WindowSpec,
    /// That of its stock input.
    pub input_schema: SchemaRef,
    /// If its only function is a rank, of which a filter above passes none over this.
    pub greatest_rank: Option<usize>,
    /// Why it cannot run, if recognising it has shown that.
    pub obstacle: Option<&'static str>,
}

#[derive(Debug)]
struct BoundWindow {
    window: Window,
    sorter: Arc<Sorter>,
    columns: Vec<WindowColumn>,
}

impl DeviceOperator for Window {
    fn names(&self) -> (&'static str, &'static str) {
        ("CudaWindowExec", "window")
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        let WindowSpec { sort, calls, .. } = &self.spec;
        let (partition, order) = sort.order[..sort.peer_keys].split_at(sort.partition_keys);
        let parts = [
            ("functions", list(calls.iter().map(|call| call.name()))),
            ("partition_by", list(partition.iter().map(|key| &key.expr))),
            ("order_by", list(order)),
        ];
        let bound = self
            .greatest_rank
            .map(|rank| ("greatest_rank", rank.to_string()));
        parts.into_iter().chain(bound).collect()
    }

    fn expressions(&self) -> Vec<(Expr, Option<Expr>)> {
        let keys = self.spec.sort.order.iter().map(|key| Arc::clone(&key.expr));
        let arguments = self.spec.calls.iter().flat_map(|call| call.expressions());
        keys.chain(arguments).map(|expr| (expr, None)).collect()
    }

    fn holds_input(&self) -> bool {
        true
    }

    fn bind(&self, inputs: &[Input]) -> Lowered<Arc<dyn BoundOperator>> {
        if let Some(obstacle) = self.obstacle {
            return Err(Unsupported(obstacle.into()));
        }
        Ok(Arc::new(BoundWindow::new(self, &inputs[0])?))
    }
}

impl BoundWindow {
    fn new(window: &Window, input: &Input) -> Lowered<Self> {
        let (sorting, columns) = window.spec.programs(input)?;
        Ok(Self {
            window: window.clone(),
            sorter: Sorter::new(window.spec.sort.clone(), sorting, input),
            columns,
        })
    }

    /// The node's rows, from `runs` that the device cannot hold at once.
    async fn in_ranges(&self, query: Query, runs: Arc<Runs>) -> Result<Rows> {
        let (plain, own_query) = (
            Self::new(&self.window, &self.sorter.plain_input())?,
            query.clone(),
        );
        let work = move |stream: &Stream, rows: DeviceBatch| {
            let mut ready = Vec::new();
            if rows.rows() > 0 {
                let rows = plain.compute(stream, plain.sorter.code.collect(stream, &rows)?)?;
                own_query.pass_on(stream, vec![rows.plain(stream)?], &mut ready)?;
            }
            Ok(ready)
        };
        if let Some(rows) = runs.by_partitions(work).await? {
            return Ok(Rows::Streams(vec![rows]));
        }
        let schema = &self.window.input_schema;
        let sorted = Query {
            schema: Arc::clone(schema),
            feeds_device: false,
            ..query.clone()
        };
        self.on_host(&query, query.to_host(0, schema, runs.merged(sorted).await?))
    }

    /// The node's rows, from all the collected ones.
    fn compute(&self, stream: &Stream, mut rows: DeviceBatch) -> Result<DeviceBatch> {
        let code = &self.sorter.code;
        let mut words = code.words(stream, &rows)?;
        let leading = self
            .window
            .greatest_rank
            .map(|rank| words.leading_rows(stream, &code.bits, rank));
        let (order, first) = words.order(stream, leading.transpose()?.flatten())?;
        if let Some(order) = order {
            words.columns[0] = None;
            words = order.take_all(stream, &words)?;
            words.columns[0] = first;
            rows = order.take_all(stream, &rows)?;
        }
        let runs = words.runs(stream, &code.bits)?;
        drop(words);
        let mut output = self.sorter.output(rows.clone());
        for column in &self.columns {
            let column = column.run(stream, &rows, &runs)?;
            output.columns.extend(column.columns);
            output
                .heaps
                .extend(column.heaps.into_iter().skip(rows.heaps.len()));
        }
        Ok(output)
    }

    /// DataFusion's own window, over `sorted` rows with a partition that the device has no room for.
    fn on_host(&self, query: &Query, sorted: HostStream) -> Result<Rows> {
        query.count("strategy_host_window", 1);
        let Window {
            spec, input_schema, ..
        } = &self.window;
        let input = plan_of_sorted(
            input_schema,
            sorted,
            LexOrdering::new(spec.sort.order.clone()),
        )?;
        let calls = spec.calls.clone();
        let window: Plan = match calls.iter().all(|call| call.uses_bounded_memory()) {
            true => Arc::new(BoundedWindowAggExec::try_new(
                calls,
                input,
                InputOrderMode::Sorted,
                false,
            )?),
            false => Arc::new(WindowAggExec::try_new(calls, input, false)?),
        };
        Ok(Rows::on_host([execute(&window, 0, &query.context)]))
    }
}

impl BoundOperator for BoundWindow {
    fn columns(&self, _: usize) -> &[usize] {
        &self.sorter.columns
    }

    fn output_layout(&self) -> Option<InputLayout> {
        let mut layout = self.sorter.output_layout();
        layout
            .layouts
            .extend(self.columns.iter().map(WindowColumn::layout));
        Some(layout)
    }

    fn run(
        self: Arc<Self>,
        query: Query,
        mut inputs: Vec<Rows>,
    ) -> BoxFuture<'static, Result<Rows>> {
        let results = self
            .columns
            .iter()
            .filter_map(WindowColumn::layout)
            .map(|layout| layout.kind.bytes() + 1);
        let working = self.columns.iter().map(WindowColumn::working_bytes).max();
        let bytes = RUN_BYTES + results.sum::<usize>() + working.unwrap_or(0);
        let (this, own_query) = (Arc::clone(&self), query.clone());
        let work =
            move |stream: &Stream, rows| own_query.deliver(stream, this.compute(stream, rows)?);
        async move {
            match Arc::clone(&self.sorter)
                .run(&query, inputs.remove(0), bytes, work)
                .await?
            {
                Sorted::OnDevice(rows) => Ok(rows),
                Sorted::InRuns(runs) => self.in_ranges(query, runs).await,
            }
        }
        .boxed()
    }
}
