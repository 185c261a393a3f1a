//! `CudaAggregateExec`.

mod accumulation;
mod overflow;
mod sorted;
mod streamed;
mod table;

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};

use self::table::Heaps;
use super::node::{CudaExec, Frame, Operator, all_at_once, list};
use super::output::Output;
use super::task::Task;
use super::worker::{SLACK, unless_full};
use super::{Batches, DeviceSource, Job, Origin, Yield};
use crate::codegen::{
    Aggregation, AggregationSpec, Entries, Expr, Input, Lowered, Materialize, Step, Unsupported,
};
use crate::column::{DeviceBatch, Layout, upload};
use crate::device::{Device, Stream};

pub(crate) use accumulation::Accumulation;

/// Partitioning takes an input whole if it has about so many times the size of its entries.
const MEMORY_FOR_SPEED: usize = 12;
/// Keys of so few bits are never partitioned.
const FEW_KEY_BITS: u32 = 10;

#[derive(Clone, Debug)]
pub(crate) struct AggregateSpec {
    pub aggregation: AggregationSpec,
    /// Whether each partition's rows come sorted by all the keys.
    pub is_sorted: bool,
    /// The work that is fused in above the aggregate.
    pub having: Vec<Step>,
}

#[derive(Debug)]
pub(crate) struct Aggregate {
    code: Arc<Aggregation>,
    having: Option<Materialize>,
    is_sorted: bool,
    input_schema: SchemaRef,
    columns: Arc<[usize]>,
    most_rows: Option<usize>,
}

fn having(spec: &AggregateSpec, code: &Aggregation) -> Lowered<Option<Materialize>> {
    if spec.having.is_empty() {
        return Ok(None);
    }
    let groups = Input::on_host(Arc::clone(&spec.aggregation.schema), spec.having.clone());
    let groups = Input {
        layouts: code.finish.layouts(),
        ..groups
    };
    Materialize::columns(&groups, 0..groups.output_schema().fields().len()).map(Some)
}

impl Operator for Aggregate {
    const NAME: &'static str = "CudaAggregateExec";
    type Spec = AggregateSpec;

    fn new(spec: &AggregateSpec, input: Input, _: bool) -> Lowered<Self> {
        let code = Arc::new(Aggregation::new(&spec.aggregation, &input)?);
        if spec.is_sorted && (!code.sides.is_empty() || code.grouping_ids.len() > 1) {
            return Err(Unsupported(
                "DISTINCT, percentiles and grouping sets do not stream on the device".into(),
            ));
        }
        Ok(Self {
            having: having(spec, &code)?,
            is_sorted: spec.is_sorted,
            columns: code
                .columns()
                .collect::<BTreeSet<_>>()
                .into_iter()
                .collect(),
            most_rows: input
                .most_rows
                .map(|rows| rows.max(1).saturating_mul(code.grouping_ids.len())),
            input_schema: input.schema,
            code,
        })
    }

    fn describe(spec: &AggregateSpec) -> Vec<(&'static str, String)> {
        let AggregationSpec {
            group_by,
            calls,
            reads_state,
            writes_state,
            ..
        } = &spec.aggregation;
        let mut parts = vec![
            ("gby", list(group_by.expr().iter().map(|key| &key.0))),
            ("aggr", list(calls.iter().map(|call| call.name()))),
        ];
        if !group_by.is_single() {
            parts.push(("grouping_sets", group_by.groups().len().to_string()));
        }
        match (reads_state, writes_state) {
            (false, false) => {}
            (false, true) => parts.push(("mode", "Partial".into())),
            (true, true) => parts.push(("mode", "PartialReduce".into())),
            (true, false) => parts.push(("mode", "Final".into())),
        }
        if spec.is_sorted {
            parts.push(("ordering_mode", "Sorted".into()));
        }
        if !spec.having.is_empty() {
            parts.push(("having", list(&spec.having)));
        }
        parts
    }

    fn expressions(spec: &AggregateSpec) -> Vec<(Expr, Option<Expr>)> {
        let having = spec
            .having
            .iter()
            .flat_map(Step::computations)
            .map(|expr| (Arc::clone(expr), None));
        spec.aggregation
            .expressions()
            .into_iter()
            .chain(having)
            .collect()
    }

    fn is_light(spec: &AggregateSpec) -> Option<&'static str> {
        let aggregation = &spec.aggregation;
        if spec.is_sorted {
            return Some("its input is sorted");
        }
        (aggregation.group_by.is_true_no_grouping() && aggregation.can_stream(false))
            .then_some("it has no keys")
    }

    fn compile_seconds(&self) -> f64 {
        self.code.compile_seconds()
            + self
                .having
                .as_ref()
                .map_or(0., Materialize::compile_seconds)
    }

    fn columns(&self) -> &[usize] {
        &self.columns
    }

    fn sources(&self, device: Device) -> Vec<String> {
        let mut sources = Accumulation::sources(&self.code, device);
        sources.extend(self.having.iter().map(Materialize::source));
        sources
    }

    fn run(self: Arc<Self>, task: Task) -> BoxFuture<'static, Result<Output>> {
        async move { task.outlet.output(self.groups(task.clone()).await?).await }.boxed()
    }

    fn stream(self: Arc<Self>, task: Task) -> Batches {
        match self.is_sorted {
            true => sorted::groups(self, task),
            false => all_at_once(self, task),
        }
    }
}

impl Aggregate {
    fn upload(&self, stream: &Stream, chunk: &[RecordBatch]) -> Result<DeviceBatch> {
        upload(stream, &self.input_schema, chunk, &self.columns)
    }

    /// About the device memory that a row takes if it is a group of its own.
    fn row_bytes(&self) -> usize {
        /// A table's index, and the room that it has to spare.
        const TABLE_BYTES: usize = 48;
        let tables = self
            .code
            .sides
            .iter()
            .map(|side| &side.pairs)
            .chain([&self.code.table]);
        let bytes = tables.map(|table| 2 * 8 * table.entry_words() + TABLE_BYTES);
        bytes.sum::<usize>() * self.code.grouping_ids.len()
    }

    /// The node's rows, for some of its groups.
    fn columns_of(&self, stream: &Stream, groups: &Entries, heaps: &Heaps) -> Result<DeviceBatch> {
        let heaps = DeviceBatch::of_heaps(heaps.0.clone());
        let groups = self.code.finish.run(stream, &heaps, Some(groups))?;
        match &self.having {
            Some(having) => having.run(stream, &groups, None),
            None => Ok(groups),
        }
    }

    /// The device memory with which input on the device is aggregated fastest.
    fn wish(&self) -> usize {
        let table = &self.code.table;
        let has_few_keys = table.group.key_words == 0
            || table
                .group
                .key_bits
                .is_some_and(|bits| bits <= FEW_KEY_BITS);
        let tables = self
            .code
            .sides
            .iter()
            .map(|side| &side.pairs)
            .chain((!has_few_keys).then_some(table));
        let row_bytes: usize = tables
            .map(|table| 8 * table.entry_words() * MEMORY_FOR_SPEED)
            .sum();
        self.most_rows
            .unwrap_or(0)
            .saturating_mul(row_bytes)
            .saturating_add(8 * SLACK)
    }

    /// Consumes any input on the host, and gives the work that is then left.
    async fn groups(self: Arc<Self>, task: Task) -> Result<Job> {
        let Some(input) = task.device_input() else {
            let inputs = task.host_input(&self.columns);
            return streamed::aggregate(self, task, inputs).await;
        };
        let (input, worker) = (input.await?, task.worker(0).await?);
        let wish = input.wish.saturating_add(self.wish());
        let work = Box::new(move || {
            let batch = match (input.work)()? {
                Yield::Device(batch) => batch,
                Yield::Later(inputs) => return Ok(Yield::Later(self.after(task, inputs).boxed())),
            };
            let at_once = worker.run_here(|stream| {
                let mut accumulation = Accumulation::new(&self.code);
                accumulation.add(stream, &batch, 0)?;
                let (groups, heaps) = accumulation.fold(stream)?;
                self.columns_of(stream, &groups, &heaps)
            });
            Ok(match unless_full(at_once)? {
                Ok(groups) if worker.account().may_keep() => Yield::Device(groups),
                _ => {
                    worker.account().device.measure_memory()?;
                    Yield::Later(overflow::by_slices(self, task.outlet, batch).boxed())
                }
            })
        });
        Ok(Job { wish, work })
    }

    /// The node's rows, if those of its child come through the host after all.
    async fn after(
        self: Arc<Self>,
        task: Task,
        inputs: BoxFuture<'static, Result<Vec<Batches>>>,
    ) -> Result<Vec<Batches>> {
        let outlet = task.outlet.clone();
        let output = outlet
            .output(streamed::aggregate(self, task, inputs.await?).await?)
            .await?;
        let partitions = outlet.parallelism();
        Ok((0..partitions)
            .map(|partition| outlet.part(&output, partition, partitions))
            .collect())
    }
}

impl CudaExec<Aggregate> {
    /// The same aggregate, followed by `steps`.
    pub fn followed_by(&self, steps: Vec<Step>, frame: Frame) -> Lowered<Self> {
        let spec = AggregateSpec {
            having: [self.spec.having.clone(), steps].concat(),
            ..self.spec.clone()
        };
        let Aggregate {
            code,
            input_schema,
            columns,
            ..
        } = &*self.operator;
        let operator = Aggregate {
            having: having(&spec, code)?,
            code: Arc::clone(code),
            input_schema: Arc::clone(input_schema),
            columns: Arc::clone(columns),
            ..*self.operator
        };
        Ok(Self::of(spec, frame, Arc::new(operator)))
    }
}

impl DeviceSource for CudaExec<Aggregate> {
    fn layouts(&self) -> Vec<Option<Layout>> {
        self.operator
            .having
            .as_ref()
            .unwrap_or(&self.operator.code.finish)
            .layouts()
    }

    fn most_rows(&self) -> Option<usize> {
        self.operator.most_rows
    }

    fn origin(&self) -> Origin {
        self.frame.origin
    }

    fn sources(&self, device: Device) -> Vec<String> {
        self.lister()(device)
    }

    fn produce(&self, context: Arc<TaskContext>) -> BoxFuture<'static, Result<Job>> {
        let rows = self.baseline(0).output_rows().clone();
        let count = move |groups| match groups {
            Yield::Device(groups) => {
                rows.add(groups.rows());
                Yield::Device(groups)
            }
            Yield::Later(streams) => {
                let counted = move |batches: Batches| {
                    let rows = rows.clone();
                    batches
                        .inspect_ok(move |batch| rows.add(batch.num_rows()))
                        .boxed()
                };
                Yield::Later(
                    streams
                        .map_ok(|streams| streams.into_iter().map(counted).collect())
                        .boxed(),
                )
            }
        };
        let groups = Arc::clone(&self.operator).groups(self.task(0, context));
        let counted = |Job { wish, work }| Job {
            wish,
            work: Box::new(|| work().map(count)),
        };
        groups.map_ok(counted).boxed()
    }
}
