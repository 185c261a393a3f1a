//! Top-k of rows that come in streams.
//!
//! Only the columns that rank a row are uploaded. The device names the rows to keep, and the host
//! takes those from its batches, so they may have columns of any type.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::interleave;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt64Type};
use datafusion::common::{Result, internal_err};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use futures::{StreamExt, TryStreamExt};

use super::kth_row::KthRow;
use super::{BoundTopK, keep_best};
use crate::column::{download, upload, upload_bytes};
use crate::device::Stream;
use crate::pipeline::{
    Batch, Demand, Driver, Morsel, Query, Rows, SLACK, Sink, if_room, in_parallel, stream_of,
};

/// A window that keeps so many rows of a morsel, and one in so many, is ranked once, on the device.
const MANY_KEPT: usize = 1 << 13;
const KEPT_SHARE: usize = 8;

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

/// The best rows of one stream. Each morsel is ranked together with them, and has at least twice as many.
struct Best {
    top_k: Arc<BoundTopK>,
    kth_row: Option<Arc<KthRow>>,
    batch_rows: usize,
    kept: Kept,
    memory: MemoryReservation,
    /// Whether `kept` holds all that may be among the best instead, because they were too many.
    is_unranked: bool,
}

/// What a morsel comes to.
enum Ranked {
    Kept(Kept),
    /// Its rows that may be among the best, which were not ranked.
    Left(Vec<RecordBatch>),
}

impl Sink for Best {
    type Prepared = Ranked;

    fn demand(&self, _: usize) -> Demand {
        let k = self.top_k.spec.ranking.k;
        let starts_small = self.top_k.spec.filter.is_some() && k < self.batch_rows;
        Demand {
            columns: Arc::clone(&self.top_k.columns),
            row_bytes: self.top_k.row_bytes(),
            least_rows: (2 * self.kept.len()).max(k * usize::from(starts_small)),
            starts_small,
            is_met: self.is_unranked,
            ..Demand::default()
        }
    }

    fn reservation(&self, _: usize, _: usize) -> usize {
        self.top_k.bytes_for(&self.kept.rows)
    }

    fn prepare(&self, stream: &Stream, morsel: &Morsel) -> Result<Ranked> {
        let Morsel::Host(batches) = morsel else {
            return internal_err!("a top-k of streams takes its rows on the host");
        };
        let batches = self
            .kth_row
            .as_ref()
            .map_or_else(|| Ok(batches.clone()), |row| row.apply(batches))?;
        if batches.is_empty() || self.is_unranked {
            return Ok(Ranked::Left(batches));
        }
        let all = [&self.kept.rows[..], &batches].concat();
        let is_held = |kept: &Kept| {
            let bytes = kept.rows.iter().map(RecordBatch::get_array_memory_size);
            self.memory.try_resize(bytes.sum()).is_ok()
        };
        let kept = if_room(self.top_k.keep(stream, &all, self.batch_rows))?.flatten();
        Ok(kept
            .filter(is_held)
            .map_or(Ranked::Left(batches), Ranked::Kept))
    }

    fn commit(&mut self, _: &Stream, ranked: Ranked) -> Result<()> {
        match ranked {
            Ranked::Left(batches) => {
                self.is_unranked |= !batches.is_empty();
                self.kept.rows.extend(batches);
            }
            Ranked::Kept(kept) => {
                let is_full = kept.len() == self.top_k.spec.ranking.k;
                if let (Some(kth_row), Some(rows), true) =
                    (&self.kth_row, kept.rows.last(), is_full)
                {
                    kth_row.tighten(&rows.slice(rows.num_rows() - 1, 1))?;
                }
                self.kept = kept;
            }
        }
        Ok(())
    }
}

impl BoundTopK {
    pub(super) async fn of_streams(self: Arc<Self>, query: Query, input: Rows) -> Result<Rows> {
        let (worker, batch_rows) = (query.measuring_worker().await?, query.batch_rows());
        let (kth_row, schema) = (KthRow::new(&self).map(Arc::new), &self.input.schema);
        let drive = |(index, input)| {
            let (query, input) = (
                query.clone(),
                query
                    .to_host(index, schema, input)
                    .map_ok(Batch::Host)
                    .boxed(),
            );
            let memory = MemoryConsumer::new("CudaTopKExec").register(query.context.memory_pool());
            let sink = Best {
                top_k: Arc::clone(&self),
                kth_row: kth_row.clone(),
                batch_rows,
                kept: Kept::default(),
                memory,
                is_unranked: false,
            };
            async move { Driver::new(&query, index, input, sink).await?.drain().await }
        };
        let inputs = input
            .into_streams(query.parallelism(), 0)
            .into_iter()
            .enumerate();
        let (mut each, mut held, mut unranked) = (Vec::new(), Vec::new(), Vec::new());
        for driver in in_parallel(inputs.map(drive)).await? {
            let kept = std::mem::take(&mut driver.sink().kept);
            if driver.sink().is_unranked {
                let rest = query.to_host(0, schema, driver.into_rest());
                unranked.push(stream_of(kept.rows).chain(rest).boxed());
            } else if !kept.rows.is_empty() {
                each.push(kept);
                held.push(driver);
            }
        }
        let all = Vec::from_iter(each.iter().flat_map(|kept| kept.rows.clone()));
        let best = match each.len() {
            _ if !unranked.is_empty() => None,
            0 | 1 => Some(each.pop().unwrap_or_default()),
            _ => {
                let (this, all, bytes) =
                    (Arc::clone(&self), all.clone(), self.bytes_for(&all) + SLACK);
                if_room(
                    worker
                        .run(bytes, move |stream| this.keep(stream, &all, batch_rows))
                        .await,
                )?
                .flatten()
            }
        };
        let Some(Kept { rows, ranks }) = best else {
            unranked.push(stream_of(all));
            return match self.groups.clone() {
                Some(groups) => {
                    drop(held);
                    groups.rank(query, Rows::on_host(unranked)).await
                }
                None => Ok(Rows::on_host([self.sort_on_host(&query, unranked)?])),
            };
        };
        let mut ranks = ranks.into_iter();
        let output = rows
            .iter()
            .map(|rows| self.output(&self.project(rows)?, ranks.next()));
        Ok(Rows::on_host([stream_of(output.collect::<Result<_>>()?)]))
    }

    /// The device memory that ranking `batches` takes.
    fn bytes_for(&self, batches: &[RecordBatch]) -> usize {
        let bytes = |batch: &RecordBatch| {
            let uploaded = self
                .columns
                .iter()
                .map(|index| upload_bytes(batch.column(*index)));
            2 * uploaded.sum::<usize>() + batch.num_rows() * self.row_bytes()
        };
        batches.iter().map(bytes).sum()
    }

    /// The best rows of `batches`, unless they are so many that the device should have all rows.
    fn keep(
        &self,
        stream: &Stream,
        batches: &[RecordBatch],
        batch_rows: usize,
    ) -> Result<Option<Kept>> {
        let uploaded = upload(stream, &self.input.schema, batches, &self.columns)?;
        let best = keep_best(stream, &self.code, self.spec.ranking.k, &uploaded)?;
        if self.groups.is_some() && best.rows() > MANY_KEPT.max(uploaded.rows() / KEPT_SHARE) {
            return Ok(None);
        }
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
        Ok(Some(kept))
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
