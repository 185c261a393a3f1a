//! Copies a table to the device, and stores each column as narrowly as its values allow.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::catalog::TableProvider;
use datafusion::common::{DataFusionError, Result, internal_datafusion_err, plan_err};
use datafusion::datasource::provider_as_source;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlanBuilder;
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::aggregates::PhysicalGroupBy;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion::physical_plan::{ExecutionPlanProperties, execute_stream};
use futures::TryStreamExt;

use super::progress::{Reporter, Watcher};
use crate::codegen::{Aggregation, AggregationSpec, Expr, Input, Ranking, RankingSpec, encoder};
use crate::column::{
    DeviceBatch, DeviceColumn, Dictionary, Encoding, Kind, Layout, Range, range_of, relocate_text,
    upload, upload_bytes,
};
use crate::device::{Buffer, LEAST_ROOM, Stream};
use crate::exec::{
    Accumulation, Chunks, Gpu, Plan, SLACK, Worker, estimated_rows, execute, in_parallel, keep_best,
};

/// Text gets a dictionary if each distinct value is in at least so many rows, on average.
const ROWS_PER_CODE: usize = 4;
/// Storing a column holds it whole, and encoded. For text it also holds a table of the values.
const STORED_COPIES: usize = 2;
const STORED_TEXT_COPIES: usize = 12;

#[derive(Clone, Debug)]
pub(super) struct PinnedColumn {
    pub column: Arc<DeviceColumn>,
    pub heaps: Vec<Arc<Buffer>>,
}

impl PinnedColumn {
    pub fn bytes(&self) -> usize {
        self.column.bytes() + self.heaps.iter().map(|heap| heap.len()).sum::<usize>()
    }

    /// The only column of `batch`.
    fn of(mut batch: DeviceBatch) -> Result<Self> {
        let column = batch.columns.drain(..).flatten().next();
        Ok(Self {
            column: column.ok_or_else(|| internal_datafusion_err!("a batch lacks its column"))?,
            heaps: batch.heaps,
        })
    }

    /// The column as the input of a program.
    fn as_input(&self, rows: usize) -> (Input, DeviceBatch) {
        let layout = &self.column.layout;
        let schema = Arc::new(Schema::new(vec![Field::new(
            "",
            layout.data_type.clone(),
            true,
        )]));
        let input = Input {
            layouts: vec![Some(layout.clone())],
            ..Input::on_host(schema, Vec::new())
        };
        (
            input,
            DeviceBatch {
                columns: vec![Some(Arc::clone(&self.column))],
                range: 0..rows,
                heaps: self.heaps.clone(),
            },
        )
    }
}

/// One column of one chunk.
struct Piece {
    pinned: PinnedColumn,
    rows: usize,
    range: Option<Range>,
}

async fn scan(
    state: &SessionState,
    provider: &Arc<dyn TableProvider>,
    columns: &[usize],
) -> Result<Plan> {
    let source = provider_as_source(Arc::clone(provider));
    let scan = LogicalPlanBuilder::scan("pinned", source, Some(columns.to_vec()))?.build()?;
    let plan = state.create_physical_plan(&scan).await?;
    if plan.boundedness().is_unbounded() {
        return plan_err!("the table is an endless stream");
    }
    let spread = plan.repartitioned(state.config().target_partitions(), state.config_options())?;
    Ok(spread.unwrap_or(plan))
}

/// About the device memory that [`copy`] takes: all the columns in their plain form, and the largest
/// once more. A table that knows its rows is judged by its first batch.
pub(super) async fn needed_bytes(
    state: &SessionState,
    provider: &Arc<dyn TableProvider>,
    columns: &[usize],
) -> Result<usize> {
    let plan = scan(state, provider, columns).await?;
    let (all_rows, mut rows, mut bytes) = (estimated_rows(&plan), 0, vec![0; columns.len()]);
    let mut batches = execute_stream(plan, state.task_ctx())?;
    while (all_rows.is_none() || rows == 0)
        && let Some(batch) = batches.try_next().await?
    {
        rows += batch.num_rows();
        for (bytes, column) in bytes.iter_mut().zip(batch.columns()) {
            *bytes += upload_bytes(column);
        }
    }
    let seen = bytes.iter().sum::<usize>() + bytes.iter().max().unwrap_or(&0);
    Ok((seen as f64 / rows.max(1) as f64 * all_rows.unwrap_or(rows) as f64) as usize + LEAST_ROOM)
}

/// The number of rows of `provider`, and its `columns` on the device.
pub(super) async fn copy(
    state: &SessionState,
    gpu: &Gpu,
    (name, provider): (&str, &Arc<dyn TableProvider>),
    columns: &[usize],
    watcher: Option<Watcher>,
) -> Result<(usize, Vec<PinnedColumn>)> {
    let plan = scan(state, provider, columns).await?;
    let (schema, context, metrics) = (
        plan.schema(),
        state.task_ctx(),
        ExecutionPlanMetricsSet::new(),
    );
    let all: Arc<[usize]> = (0..columns.len()).collect();

    let reporter = watcher.map(|watcher| Reporter::start(watcher, name, estimated_rows(&plan)));
    let reporter = Arc::new(reporter);

    let worker = Worker::new(gpu, &context, &metrics, 0).await?;
    worker.account().device.measure_memory()?;
    let (mut partitions, count) = (Vec::new(), plan.output_partitioning().partition_count());
    for partition in 0..count {
        let worker = Worker::new(gpu, &context, &metrics, partition).await?;
        let input = (execute(&plan, partition, &context), count);
        let (mut chunks, schema) = (
            Chunks::new(input, &all, &worker, &context),
            Arc::clone(&schema),
        );
        let reporter = Arc::clone(&reporter);
        partitions.push(async move {
            let mut uploaded = Vec::new();
            while let Some(chunk) = chunks.next(0).await? {
                let (schema, wish, rows) = (Arc::clone(&schema), chunk.wish, chunk.rows);
                let upload = move |stream: &Stream| {
                    kept(stream, upload_pieces(stream, &schema, &chunk.batches)?)
                };
                uploaded.push(worker.run(wish, upload).await?);
                reporter.iter().for_each(|reporter| reporter.add(rows));
            }
            Ok(uploaded)
        });
    }
    let (mut rows, mut pieces) = (0, Vec::from_iter(all.iter().map(|_| Vec::new())));
    for (chunk_rows, chunk) in in_parallel(partitions).await?.into_iter().flatten() {
        rows += chunk_rows;
        pieces
            .iter_mut()
            .zip(chunk)
            .for_each(|(column, piece)| column.push(piece));
    }

    let mut pinned = Vec::new();
    for (field, pieces) in schema.fields().iter().cloned().zip(pieces) {
        let wish = storing_bytes(&field, &pieces, rows);
        let store = move |stream: &Stream| kept(stream, store(stream, &field, pieces, rows)?);
        pinned.push(worker.run(wish, store).await?);
    }
    Ok((rows, pinned))
}

/// `memory`, if it leaves queries the room that they need.
fn kept<T>(stream: &Stream, memory: T) -> Result<T> {
    Ok(stream.account().keep_for_pin().map(|()| memory)?)
}

fn upload_pieces(
    stream: &Stream,
    schema: &Schema,
    chunk: &[RecordBatch],
) -> Result<(usize, Vec<Piece>)> {
    let rows = chunk.iter().map(RecordBatch::num_rows).sum();
    let pieces = (0..schema.fields().len()).map(|index| {
        let pinned = PinnedColumn::of(upload(stream, schema, chunk, &[index])?)?;
        let ranges = chunk
            .iter()
            .map(|batch| range_of(batch.column(index)))
            .collect::<Result<Vec<_>>>()?;
        Ok(Piece {
            pinned,
            rows,
            range: ranges.into_iter().flatten().reduce(Range::union),
        })
    });
    Ok((rows, pieces.collect::<Result<_>>()?))
}

/// The device memory that [`store`] should have. A byte a row is for nulls.
fn storing_bytes(field: &Field, pieces: &[Piece], rows: usize) -> usize {
    let copies = match Kind::of(field.data_type()) {
        Some(Kind::Text) => STORED_TEXT_COPIES,
        _ => STORED_COPIES,
    };
    let bytes: usize = pieces.iter().map(|piece| piece.pinned.bytes()).sum();
    copies * (bytes + rows) + 8 * SLACK
}

fn store(stream: &Stream, field: &Field, pieces: Vec<Piece>, rows: usize) -> Result<PinnedColumn> {
    let range = pieces
        .iter()
        .filter_map(|piece| piece.range)
        .reduce(Range::union);
    let plain = concatenate(stream, field, pieces, rows)?;
    let narrowed = match range {
        Some(range) if range.bits() <= 64 => {
            encode(stream, &plain, rows, Encoding::Narrow(range), Vec::new()).map(Some)
        }
        _ if plain.column.layout.kind == Kind::Text => with_dictionary(stream, &plain, rows),
        _ => Ok(None),
    };
    match narrowed {
        Ok(None) | Err(DataFusionError::ResourcesExhausted(_)) => Ok(plain),
        Ok(Some(narrowed)) => Ok(narrowed),
        Err(error) => Err(error),
    }
}

fn concatenate(
    stream: &Stream,
    field: &Field,
    pieces: Vec<Piece>,
    rows: usize,
) -> Result<PinnedColumn> {
    let layout =
        Layout::plain(field).ok_or_else(|| internal_datafusion_err!("{field} cannot be pinned"))?;
    let nullable = pieces
        .iter()
        .any(|piece| piece.pinned.column.validity.is_some());
    let mut column = DeviceColumn::allocate(stream, &Layout { nullable, ..layout }, rows)?;
    let (width, mut first, mut heaps) = (column.layout.kind.bytes(), 0, Vec::new());
    for Piece { pinned, rows, .. } in pieces {
        stream.copy(
            (&pinned.column.values, 0),
            (&mut column.values, first * width),
            rows * width,
        )?;
        match (&mut column.validity, &pinned.column.validity) {
            (Some(all), Some(validity)) => stream.copy((validity, 0), (all, first), rows)?,
            (Some(all), None) => stream.fill(all, first, rows, 1)?,
            (None, _) => {}
        }
        heaps.extend(pinned.heaps);
        first += rows;
    }
    Ok(PinnedColumn {
        column: Arc::new(column),
        heaps,
    })
}

fn encode(
    stream: &Stream,
    plain: &PinnedColumn,
    rows: usize,
    encoding: Encoding,
    heaps: Vec<Arc<Buffer>>,
) -> Result<PinnedColumn> {
    let (input, batch) = plain.as_input(rows);
    let layout = Layout {
        encoding,
        ..plain.column.layout.clone()
    };
    Ok(PinnedColumn {
        heaps,
        ..PinnedColumn::of(encoder(&input, &layout)?.run(stream, &batch, None)?)?
    })
}

fn with_dictionary(
    stream: &Stream,
    plain: &PinnedColumn,
    rows: usize,
) -> Result<Option<PinnedColumn>> {
    let (mut input, batch) = plain.as_input(rows);
    // A null's text is as harmless in the dictionary as in the column.
    input.layouts = vec![Some(Layout {
        nullable: false,
        ..plain.column.layout.clone()
    })];
    let column: Expr = Arc::new(Column::new("", 0));
    let distinct = AggregationSpec {
        group_by: PhysicalGroupBy::new_single(vec![(Arc::clone(&column), String::new())]),
        calls: Vec::new(),
        filters: Vec::new(),
        reads_state: false,
        writes_state: false,
        repeatable_sums: false,
        schema: Arc::clone(&input.schema),
    };
    let mut accumulation = Accumulation::new(&Arc::new(Aggregation::new(&distinct, &input)?));
    accumulation.add(stream, &batch, 0)?;
    let values = accumulation.finish(stream)?;
    let len = values.rows();
    if len == 0 || len > rows / ROWS_PER_CODE {
        return Ok(None);
    }
    let ascending = RankingSpec {
        order: vec![PhysicalSortExpr::new_default(column)],
        k: len,
        window: None,
    };
    let sorted = PinnedColumn::of(keep_best(
        stream,
        &Ranking::new(&ascending, &input, true)?,
        len,
        &values,
    )?)?;
    let shared = || internal_datafusion_err!("a new column is shared");
    let mut views = Arc::into_inner(sorted.column).ok_or_else(shared)?.values;
    let heaps = relocate_text(stream, (&mut views, len), (2, &[0]), &sorted.heaps)?;
    let dictionary = Arc::new(Dictionary {
        views: Arc::new(views),
        len,
    });
    encode(stream, plain, rows, Encoding::Dictionary(dictionary), heaps).map(Some)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use datafusion::prelude::SessionContext;

    use crate::device::{Account, Device};
    use crate::{CudaExt, CudaSessionExt};

    #[tokio::test]
    async fn a_pin_does_not_wait_for_other_work_on_the_card() {
        let other = Account {
            session: Default::default(),
            device: Device::open(0).unwrap(),
        };
        let _running = other.turn(1 << 20).await;
        let ctx = SessionContext::new().with_cuda().unwrap();
        let table = "CREATE TABLE t AS SELECT value, CAST(value % 7 AS VARCHAR) FROM range(1000)";
        ctx.sql(table).await.unwrap();
        let pin = tokio::time::timeout(Duration::from_secs(300), ctx.cuda_pin("t", &[]));
        // Two bytes a number and one a code: the turns had the memory to narrow both.
        assert!(pin.await.expect("the pin waited").unwrap().bytes < 3500);
    }
}
