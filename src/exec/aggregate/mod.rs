//! `CudaAggregateExec`.

mod accumulation;
mod sorted;
mod table;

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::TaskContext;
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryFutureExt};
use parking_lot::Mutex;

use self::sorted::Runs;
use super::node::{CudaExec, Frame, Operator, Task, list};
use super::output::Output;
use super::worker::blocking;
use super::{DeviceSource, Job, Origin, Worker, in_parallel};
use crate::codegen::{
    Aggregation, AggregationSpec, Expr, Input, Lowered, Materialize, Step, Unsupported,
};
use crate::column::{DeviceBatch, Layout, upload};
use crate::device::{Device, Stream};

pub(crate) use accumulation::Accumulation;

/// Rows are numbered by partition, then by their place in it, which takes this many bits.
const PARTITION_ROW_BITS: u32 = 44;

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

    fn columns(&self) -> &[usize] {
        &self.columns
    }

    fn sources(&self, device: Device) -> Vec<String> {
        let mut sources = Accumulation::sources(&self.code, device);
        sources.extend(self.having.iter().map(Materialize::source));
        sources
    }

    fn run(self: Arc<Self>, task: Task) -> BoxFuture<'static, Result<Output>> {
        async move { task.output(self.groups(task.clone()).await?).await }.boxed()
    }

    fn stream(self: Arc<Self>, task: Task) -> BoxStream<'static, Result<Output>> {
        if !self.is_sorted {
            return self.run(task).into_stream().boxed();
        }
        let start = async move {
            let partition = task.partitions.start;
            let (chunks, worker) = (
                task.chunks(partition, &self.columns)?.starting_small(),
                task.worker(partition).await?,
            );
            let runs = Runs::new(&self.code);
            Ok(stream::try_unfold(
                Some((self, chunks, worker, runs)),
                async |state| {
                    let Some((this, mut chunks, worker, mut runs)) = state else {
                        return Ok(None);
                    };
                    let Some(chunk) = chunks.next(0).await? else {
                        let last = worker.run(move |stream| runs.finish(stream)).await?;
                        return Ok(Some((Output::Device(last), None)));
                    };
                    let add = move |stream: &Stream| {
                        Ok((runs.add(stream, &this.upload(stream, &chunk)?)?, this, runs))
                    };
                    let (groups, this, runs) = worker.run(add).await?;
                    Ok(Some((
                        Output::Device(groups),
                        Some((this, chunks, worker, runs)),
                    )))
                },
            ))
        };
        start.try_flatten_stream().boxed()
    }
}

impl Aggregate {
    fn upload(&self, stream: &Stream, chunk: &[RecordBatch]) -> Result<DeviceBatch> {
        upload(stream, &self.input_schema, chunk, &self.columns)
    }

    async fn groups(self: Arc<Self>, task: Task) -> Result<Job<DeviceBatch>> {
        let shared = Arc::new(Shared {
            worker: task.worker(task.partitions.start).await?,
            accumulation: Mutex::new(Accumulation::new(&self.code)),
        });
        let on_device = match task.device_input() {
            Some(input) => Some(input.await?),
            None => {
                let feed = |partition| {
                    Arc::clone(&self).feed(task.clone(), partition, Arc::clone(&shared))
                };
                in_parallel(task.partitions.clone().map(feed)).await?;
                None
            }
        };
        let Shared {
            worker,
            accumulation,
        } = Arc::into_inner(shared)
            .ok_or_else(|| internal_datafusion_err!("a partition still runs"))?;
        Ok(Box::new(move || {
            let batch = on_device.map(|input| input()).transpose()?;
            let mut accumulation = accumulation.into_inner();
            worker.run_here(|stream| {
                if let Some(batch) = batch {
                    accumulation.add(stream, &batch, 0)?;
                }
                let groups = accumulation.finish(stream)?;
                match &self.having {
                    Some(having) => having.run(stream, &groups, None),
                    None => Ok(groups),
                }
            })
        }))
    }

    /// Uploads one partition. All partitions gather and copy at once, and take turns at the table.
    async fn feed(
        self: Arc<Self>,
        task: Task,
        partition: usize,
        shared: Arc<Shared>,
    ) -> Result<()> {
        let (mut chunks, worker) = (
            task.chunks(partition, &self.columns)?,
            task.worker(partition).await?,
        );
        let mut first_row = (partition as u64) << PARTITION_ROW_BITS;
        while let Some(chunk) = chunks.next(0).await? {
            let (this, shared, worker) = (Arc::clone(&self), Arc::clone(&shared), worker.clone());
            let add = move || {
                let batch = worker.run_here(move |stream| this.upload(stream, &chunk))?;
                let mut accumulation = shared.accumulation.lock();
                shared.worker.run_here(|stream| {
                    accumulation.add(stream, &batch, first_row)?;
                    accumulation.drop_spare_text(stream)
                })?;
                Ok(batch.rows() as u64)
            };
            first_row += blocking(add).await?;
        }
        Ok(())
    }
}

/// The groups of all partitions. They have a stream of their own, which waits behind no copy.
struct Shared {
    worker: Worker,
    accumulation: Mutex<Accumulation>,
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

    fn produce(&self, context: Arc<TaskContext>) -> BoxFuture<'static, Result<Job<DeviceBatch>>> {
        let baseline = self.baseline(0);
        let groups = Arc::clone(&self.operator).groups(self.task(0, context));
        let counted = move |job: Job<DeviceBatch>| -> Job<DeviceBatch> {
            Box::new(move || job().inspect(|groups| baseline.record_output(groups.rows())))
        };
        groups.map_ok(counted).boxed()
    }
}
