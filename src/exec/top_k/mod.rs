//! `CudaTopKExec`.
//!
//! Of input on the host, only the columns that rank a row are uploaded. The device names the rows
//! to keep, and the host takes those from its batches, so they may have columns of any type.

mod bound;

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::interleave;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt64Type};
use datafusion::common::{Result, ScalarValue};
use datafusion::physical_expr::expressions::DynamicFilterPhysicalExpr;
use futures::FutureExt;
use futures::future::BoxFuture;

use self::bound::Bound;
use super::in_parallel;
use super::node::{Operator, Task, list};
use super::output::Output;
use crate::codegen::{Entries, Expr, Given, Input, Lowered, Ranking, RankingSpec, Step, resolve};
use crate::column::{DeviceBatch, download, upload};
use crate::device::{Device, Stream};
use crate::primitives::{compact, compact_source, order_sources, select, sort};

/// Up to this k, stock DataFusion drops nearly every row with one comparison.
const LIGHT_K: usize = 256;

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
                    let (input, worker) = (input.await?, task.worker(0).await?);
                    let job = move || {
                        let (batch, k) = (input()?, this.spec.ranking.k);
                        worker.run_here(|stream| keep_best(stream, &this.code, k, &batch))
                    };
                    task.output(Box::new(job)).await?
                }
                None => Output::Host(this.best_on_host(&task).await?),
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
    async fn best_on_host(self: Arc<Self>, task: &Task) -> Result<Vec<RecordBatch>> {
        let batch_rows = task.context.session_config().batch_size();
        let each = task
            .partitions
            .clone()
            .map(|partition| Arc::clone(&self).best_of(task.clone(), partition));
        let mut each = in_parallel(each).await?;
        each.retain(|kept| !kept.rows.is_empty());
        let merge = move |stream: &Stream| {
            let kept = match each.len() {
                0 | 1 => each.pop().unwrap_or_default(),
                _ => self.keep(
                    stream,
                    each.into_iter().flat_map(|kept| kept.rows).collect(),
                    batch_rows,
                )?,
            };
            let mut ranks = kept.ranks.into_iter();
            kept.rows
                .iter()
                .map(|rows| self.output(rows, ranks.next()))
                .collect()
        };
        task.worker(task.partitions.start).await?.run(merge).await
    }

    /// Each chunk is ranked together with the rows kept so far, and has at least twice as many.
    async fn best_of(self: Arc<Self>, task: Task, partition: usize) -> Result<Kept> {
        let (mut chunks, worker) = (
            task.chunks(partition, &self.columns)?,
            task.worker(partition).await?,
        );
        let mut least_rows = 0;
        if self
            .spec
            .filter
            .as_ref()
            .is_some_and(|_| self.spec.ranking.k < task.context.session_config().batch_size())
        {
            chunks = chunks.starting_small();
            least_rows = self.spec.ranking.k;
        }
        let (mut kept, batch_rows) = (Kept::default(), task.context.session_config().batch_size());
        while let Some(chunk) = chunks.next(least_rows).await? {
            let (this, mut rows) = (Arc::clone(&self), kept.rows);
            rows.extend(chunk);
            kept = worker
                .run(move |stream| this.keep(stream, rows, batch_rows))
                .await?;
            least_rows = 2 * kept.len();
            self.publish(&kept)?;
        }
        Ok(kept)
    }

    fn keep(&self, stream: &Stream, batches: Vec<RecordBatch>, batch_rows: usize) -> Result<Kept> {
        let uploaded = upload(stream, &self.input.schema, &batches, &self.columns)?;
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
                .push(take_rows(&self.input.schema, &batches, rows)?);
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

    fn output(&self, rows: &RecordBatch, ranks: Option<ArrayRef>) -> Result<RecordBatch> {
        let mut columns = self.project(rows)?.columns().to_vec();
        columns.truncate(columns.len() - self.input.hoisted.len());
        columns.extend(ranks);
        let options = RecordBatchOptions::new().with_row_count(Some(rows.num_rows()));
        Ok(RecordBatch::try_new_with_options(
            Arc::clone(&self.spec.schema),
            columns,
            &options,
        )?)
    }

    fn publish(&self, kept: &Kept) -> Result<()> {
        let (Some(bound), Some(rows), true) = (
            &self.bound,
            kept.rows.last(),
            kept.len() == self.spec.ranking.k,
        ) else {
            return Ok(());
        };
        let last = self.project(&rows.slice(rows.num_rows() - 1, 1))?;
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
