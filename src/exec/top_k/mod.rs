//! `CudaTopKExec`.
//!
//! Of input on the host, only the columns that rank a row are uploaded. The device names the rows
//! to keep, and the host takes those from its batches, so they may have columns of any type.

mod bound;
mod cutoff;
mod on_host;

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::interleave;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt64Type};
use datafusion::common::{Result, ScalarValue};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::physical_expr::expressions::DynamicFilterPhysicalExpr;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, stream};

use self::bound::Bound;
use self::cutoff::Cutoff;
use super::node::{Operator, list};
use super::output::{Outlet, Output};
use super::task::Task;
use super::worker::{SLACK, blocking, unless_full};
use super::{Batches, Chunks, Job, Yield, in_parallel};
use crate::codegen::{Entries, Expr, Given, Input, Lowered, Ranking, RankingSpec, Step, resolve};
use crate::column::{DeviceBatch, download, upload, upload_bytes};
use crate::device::{Device, Stream};
use crate::primitives::{compact, compact_source, order_sources, select, sort};

/// Up to this k, stock DataFusion drops nearly every row with one comparison.
const LIGHT_K: usize = 256;
/// Sorting holds its candidates twice, and a window then ranks them.
const RANKED_COPIES: usize = 3;
/// A selection seldom has more candidates than this for each row that it keeps.
const CANDIDATES_A_ROW: usize = 16;

#[derive(Clone, Debug)]
pub(crate) struct TopKSpec {
    pub ranking: RankingSpec,
    pub schema: SchemaRef,
    pub filter: Option<Arc<DynamicFilterPhysicalExpr>>,
}

#[derive(Debug)]
pub(crate) struct TopK {
    spec: TopKSpec,
    code: Ranking,
    input: Input,
    columns: Arc<[usize]>,
    bound: Option<Bound>,
}

/// Rows of the input, best first, and their ranks if a window asks for them.
#[derive(Default)]
struct Kept {
    rows: Vec<RecordBatch>,
    ranks: Vec<ArrayRef>,
}

impl Kept {
    fn len(&self) -> usize {
        self.rows.iter().map(RecordBatch::num_rows).sum()
    }
}

/// How far the device came with one partition.
enum Ranked {
    All(Kept, MemoryReservation),
    /// The rows that may be among the best, which were too many for it.
    Partly(Batches),
}

fn stream_of(batches: Vec<RecordBatch>) -> Batches {
    stream::iter(batches.into_iter().map(Ok)).boxed()
}

/// What [`Ranking::gather`] writes for the best rows of `batch`.
pub(crate) fn keep_best(
    stream: &Stream,
    code: &Ranking,
    k: usize,
    batch: &DeviceBatch,
) -> Result<DeviceBatch> {
    let (best, heaps) = code
        .keys
        .run(stream, batch, Given::default(), |keys, rows| {
            match code.ranks {
                Some(_) => sort(stream, &code.order, keys, rows),
                None => select(stream, &code.order, keys, rows, k),
            }
        })?;
    let mut best = Entries::from(best);
    if let Some(ranks) = &code.ranks {
        let buffer = stream.allocate(best.count * 8 * Ranking::RANK_WORDS)?;
        let given = Given {
            entries: Some(&best),
            target: Some(&buffer),
            ..Given::default()
        };
        let (count, _) = ranks.run(
            stream,
            &DeviceBatch::of_heaps(heaps),
            given,
            |code, rows| compact(stream, code, rows),
        )?;
        best = Entries { buffer, count };
    }
    code.gather.run(stream, batch, Some(&best))
}

impl Operator for TopK {
    const NAME: &'static str = "CudaTopKExec";
    type Spec = TopKSpec;

    fn new(spec: &TopKSpec, input: Input, is_on_device: bool) -> Lowered<Self> {
        let code = Ranking::new(&spec.ranking, &input, is_on_device)?;
        Ok(Self {
            columns: code
                .keys
                .columns()
                .collect::<BTreeSet<_>>()
                .into_iter()
                .collect(),
            bound: spec
                .filter
                .as_ref()
                .map(|filter| Bound::new(filter, &spec.ranking.order)),
            spec: spec.clone(),
            code,
            input,
        })
    }

    fn describe(spec: &TopKSpec) -> Vec<(&'static str, String)> {
        let RankingSpec { order, k, window } = &spec.ranking;
        let Some(window) = window else {
            return vec![("k", k.to_string()), ("expr", list(order))];
        };
        let (group, order) = order.split_at(window.group_keys);
        vec![
            ("k", k.to_string()),
            (
                "function",
                if window.keeps_ties {
                    "rank"
                } else {
                    "row_number"
                }
                .into(),
            ),
            ("partition_by", list(group.iter().map(|key| &key.expr))),
            ("expr", list(order)),
        ]
    }

    fn expressions(spec: &TopKSpec) -> Vec<(Expr, Option<Expr>)> {
        spec.ranking
            .order
            .iter()
            .map(|key| (Arc::clone(&key.expr), None))
            .collect()
    }

    /// The filter's bound would hold for the last run's rows only.
    fn reset(spec: &TopKSpec) -> TopKSpec {
        TopKSpec {
            filter: None,
            ..spec.clone()
        }
    }

    fn is_light(spec: &TopKSpec) -> Option<&'static str> {
        (spec.ranking.window.is_none() && spec.ranking.k <= LIGHT_K).then_some("it keeps few rows")
    }

    fn compile_seconds(&self) -> f64 {
        // The keys are sampled, and then gathered.
        2. * self.code.keys.compile_seconds + self.code.gather.compile_seconds()
    }

    fn columns(&self) -> &[usize] {
        &self.columns
    }

    fn sources(&self, _: Device) -> Vec<String> {
        let Ranking {
            order,
            keys,
            ranks,
            gather,
        } = &self.code;
        let k = ranks.is_none().then_some(self.spec.ranking.k);
        let mut sources = order_sources(order, keys.code(), k);
        sources.extend(ranks.iter().map(|ranks| compact_source(ranks.code())));
        sources.push(gather.source());
        sources
    }

    fn run(self: Arc<Self>, task: Task) -> BoxFuture<'static, Result<Output>> {
        async move {
            let this = Arc::clone(&self);
            let output = match task.device_input() {
                Some(input) => {
                    task.outlet
                        .output(this.after(input.await?, &task).await?)
                        .await?
                }
                None => Output::of_streams(
                    this.best_on_host(&task, task.host_input(&self.columns))
                        .await?,
                ),
            };
            if let Some(bound) = self.bound.as_ref().filter(|_| task.covers_input()) {
                bound.complete();
            }
            Ok(output)
        }
        .boxed()
    }
}

impl TopK {
    /// The device memory that ranking one row takes.
    fn row_bytes(&self) -> usize {
        RANKED_COPIES * 8 * self.code.order.words.max(Ranking::RANK_WORDS)
    }

    /// `input`, which is work on the device, followed by this node's.
    async fn after(self: Arc<Self>, input: Job, task: &Task) -> Result<Job> {
        let (task, worker) = (task.clone(), task.worker(0).await?);
        let RankingSpec { k, window, .. } = self.spec.ranking;
        let candidates = window.map_or(k.saturating_mul(CANDIDATES_A_ROW), |_| usize::MAX);
        let candidates = candidates.min(self.input.most_rows.unwrap_or(0));
        let wish = candidates
            .saturating_mul(self.row_bytes())
            .saturating_add(8 * SLACK);
        let wish = wish.saturating_add(input.wish);
        let work = Box::new(move || {
            let inputs = match (input.work)()? {
                Yield::Later(inputs) => inputs,
                Yield::Device(batch) => {
                    let best = worker.run_here(|stream| keep_best(stream, &self.code, k, &batch));
                    if let Ok(best) = unless_full(best)? {
                        return Ok(Yield::Device(best));
                    }
                    let outlet = Outlet {
                        schema: Arc::clone(&self.input.schema),
                        ..task.outlet.clone()
                    };
                    let rows = batch.rows().div_ceil(outlet.parallelism());
                    let share = |index| outlet.decoded(batch.slice(index * rows, rows), index);
                    futures::future::ready((0..outlet.parallelism()).map(share).collect()).boxed()
                }
            };
            let input = Input::on_host(Arc::clone(&self.input.schema), self.input.steps.clone());
            let on_host = Arc::new(Self::new(&Self::reset(&self.spec), input, false)?);
            let best = async move { on_host.best_on_host(&task, inputs.await?).await };
            Ok(Yield::Later(best.boxed()))
        });
        Ok(Job { wish, work })
    }

    /// The node's rows, as one stream.
    async fn best_on_host(
        self: Arc<Self>,
        task: &Task,
        inputs: Vec<Batches>,
    ) -> Result<Vec<Batches>> {
        let (worker, partitions) = (task.measuring_worker().await?, inputs.len());
        let cutoff = Cutoff::new(&self.spec.ranking, &self.input).map(Arc::new);
        let best_of = |(index, input)| {
            Arc::clone(&self).best_of(task.clone(), index, (input, partitions), cutoff.clone())
        };
        let (mut each, mut held, mut unranked) = (Vec::new(), Vec::new(), Vec::new());
        for ranked in in_parallel(inputs.into_iter().enumerate().map(best_of)).await? {
            match ranked {
                Ranked::All(kept, memory) => {
                    each.extend((!kept.rows.is_empty()).then_some(kept));
                    held.push(memory);
                }
                Ranked::Partly(rows) => unranked.push(rows),
            }
        }
        let all = Vec::from_iter(each.iter().flat_map(|kept| kept.rows.clone()));
        let best = match each.len() {
            _ if !unranked.is_empty() => None,
            0 | 1 => Some(each.pop().unwrap_or_default()),
            _ => {
                let (this, all, batch_rows) =
                    (Arc::clone(&self), all.clone(), task.outlet.batch_rows());
                let wish = self.wish_for(&all) + SLACK;
                unless_full(
                    worker
                        .run(wish, move |stream| this.keep(stream, &all, batch_rows))
                        .await,
                )?
                .ok()
            }
        };
        let Some(Kept { rows, ranks }) = best else {
            unranked.push(stream_of(all));
            return Ok(vec![self.sort_on_host(&task.outlet, unranked)?]);
        };
        let mut ranks = ranks.into_iter();
        let output = rows
            .iter()
            .map(|rows| self.output(&self.project(rows)?, ranks.next()));
        Ok(vec![stream_of(output.collect::<Result<_>>()?)])
    }

    /// The device memory that ranking `batches` takes.
    fn wish_for(&self, batches: &[RecordBatch]) -> usize {
        let bytes = |batch: &RecordBatch| {
            let uploaded = self
                .columns
                .iter()
                .map(|index| upload_bytes(batch.column(*index)));
            2 * uploaded.sum::<usize>() + batch.num_rows() * self.row_bytes()
        };
        batches.iter().map(bytes).sum()
    }

    /// Each chunk is ranked together with the rows kept so far, and has at least twice as many.
    async fn best_of(
        self: Arc<Self>,
        task: Task,
        index: usize,
        input: (Batches, usize),
        cutoff: Option<Arc<Cutoff>>,
    ) -> Result<Ranked> {
        let (worker, context) = (task.worker(index).await?, &task.outlet.context);
        let mut chunks =
            Chunks::new(input, &self.columns, &worker, context).working_with(self.row_bytes());
        let (batch_rows, mut least_rows) = (task.outlet.batch_rows(), 0);
        if self.spec.filter.is_some() && self.spec.ranking.k < batch_rows {
            chunks = chunks.starting_small();
            least_rows = self.spec.ranking.k;
        }
        let memory = MemoryConsumer::new(Self::NAME).register(context.memory_pool());
        let mut kept = Kept::default();
        while let Some(mut chunk) = chunks.next(least_rows).await? {
            if let Some(cutoff) = cutoff.clone() {
                let batches = std::mem::take(&mut chunk.batches);
                chunk.batches = blocking(move || cutoff.apply(batches)).await?;
                if chunk.batches.is_empty() {
                    continue;
                }
            }
            let (this, wish) = (Arc::clone(&self), chunk.wish + self.wish_for(&kept.rows));
            let rows = Arc::new(Vec::from_iter(kept.rows.into_iter().chain(chunk.batches)));
            let ranked = Arc::clone(&rows);
            let best = worker.run(wish, move |stream| this.keep(stream, &ranked, batch_rows));
            let is_held = |kept: &Kept| {
                let bytes = kept.rows.iter().map(RecordBatch::get_array_memory_size);
                memory.try_resize(bytes.sum()).is_ok()
            };
            let Some(best) = unless_full(best.await)?.ok().filter(is_held) else {
                let rows = stream_of(Arc::unwrap_or_clone(rows));
                return Ok(Ranked::Partly(rows.chain(chunks.into_rest()).boxed()));
            };
            kept = best;
            least_rows = 2 * kept.len();
            self.publish(&kept, cutoff.as_deref())?;
        }
        Ok(Ranked::All(kept, memory))
    }

    fn keep(&self, stream: &Stream, batches: &[RecordBatch], batch_rows: usize) -> Result<Kept> {
        let uploaded = upload(stream, &self.input.schema, batches, &self.columns)?;
        let best = keep_best(stream, &self.code, self.spec.ranking.k, &uploaded)?;
        let schema = Arc::new(Schema::new(vec![
            Field::new("", DataType::UInt64, false);
            best.columns.len()
        ]));
        let ends = batches.iter().scan(0, |end, batch| {
            Some(*end + batch.num_rows()).inspect(|next| *end = *next)
        });
        let ends: Vec<usize> = ends.collect();
        let locate = |row: &u64| {
            let batch = ends.partition_point(|end| *end <= *row as usize);
            (
                batch,
                *row as usize + batches[batch].num_rows() - ends[batch],
            )
        };
        let mut kept = Kept::default();
        for numbers in download(stream, &best, &schema, batch_rows)? {
            let rows: Vec<_> = numbers
                .column(0)
                .as_primitive::<UInt64Type>()
                .values()
                .iter()
                .map(locate)
                .collect();
            kept.rows
                .push(take_rows(&self.input.schema, batches, rows)?);
            kept.ranks.extend(numbers.columns().get(1).cloned());
        }
        Ok(kept)
    }

    fn project(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let mut projections = self
            .input
            .steps
            .iter()
            .filter(|step| matches!(step, Step::Project(..)));
        projections.try_fold(rows.clone(), |rows, step| step.run_on_host(&rows))
    }

    /// The node's columns, from `rows` that have been through its steps.
    fn output(&self, rows: &RecordBatch, ranks: Option<ArrayRef>) -> Result<RecordBatch> {
        let mut columns = rows.columns().to_vec();
        columns.truncate(columns.len() - self.input.hoisted.len());
        columns.extend(ranks);
        let options = RecordBatchOptions::new().with_row_count(Some(rows.num_rows()));
        Ok(RecordBatch::try_new_with_options(
            Arc::clone(&self.spec.schema),
            columns,
            &options,
        )?)
    }

    /// Tells the cutoff and the scans of the k-th row, if there is one.
    fn publish(&self, kept: &Kept, cutoff: Option<&Cutoff>) -> Result<()> {
        let Some(rows) = kept
            .rows
            .last()
            .filter(|_| kept.len() == self.spec.ranking.k)
        else {
            return Ok(());
        };
        let last = rows.slice(rows.num_rows() - 1, 1);
        if let Some(cutoff) = cutoff {
            cutoff.tighten(&last)?;
        }
        let Some(bound) = &self.bound else {
            return Ok(());
        };
        let last = self.project(&last)?;
        let keys = self.spec.ranking.order.iter().map(|key| {
            let value = resolve(&self.input.hoisted, &key.expr, None)
                .evaluate(&last)?
                .into_array(1)?;
            ScalarValue::try_from_array(&value, 0)
        });
        bound.tighten(keys.collect::<Result<_>>()?)
    }
}

/// Copies `rows`, each a batch and a row in it, so that the batches' memory is not kept.
fn take_rows(
    schema: &SchemaRef,
    batches: &[RecordBatch],
    mut rows: Vec<(usize, usize)>,
) -> Result<RecordBatch> {
    // Only the batches that give a row are passed on: each costs time, and its dictionary is merged.
    let (mut used, mut places) = (Vec::new(), vec![None; batches.len()]);
    for (batch, _) in &mut rows {
        *batch = *places[*batch].get_or_insert_with(|| {
            used.push(&batches[*batch]);
            used.len() - 1
        });
    }
    let columns = (0..schema.fields().len()).map(|index| -> Result<ArrayRef> {
        let arrays: Vec<_> = used
            .iter()
            .map(|batch| batch.column(index).as_ref())
            .collect();
        let column = interleave(&arrays, &rows)?;
        Ok(match column.data_type() {
            DataType::Utf8View => Arc::new(column.as_string_view().gc()),
            DataType::BinaryView => Arc::new(column.as_binary_view().gc()),
            _ => column,
        })
    });
    let options = RecordBatchOptions::new().with_row_count(Some(rows.len()));
    Ok(RecordBatch::try_new_with_options(
        Arc::clone(schema),
        columns.collect::<Result<_>>()?,
        &options,
    )?)
}
