//! Writes Parquet on all cores: each column of each row group is a task of its own.
//!
//! DataFusion's sink encodes one row group at a time, and one core feeds its columns. The files are the same.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::{FieldRef, SchemaRef};
use datafusion::common::config::{ParquetOptions, TableParquetOptions};
use datafusion::common::runtime::{JoinSet, SpawnedTask};
use datafusion::common::{DataFusionError, Result};
use datafusion::datasource::file_format::parquet::ParquetSink;
use datafusion::datasource::file_format::write::demux::DemuxedStreamReceiver;
use datafusion::datasource::file_format::write::get_writer_schema;
use datafusion::datasource::physical_plan::{FileSink, FileSinkConfig};
use datafusion::datasource::sink::{DataSink, DataSinkExec};
use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::object_store::ObjectStore;
use datafusion::object_store::buffered::BufWriter;
use datafusion::parquet::arrow::arrow_writer::{
    ArrowColumnChunk, ArrowColumnWriter, ArrowRowGroupWriterFactory, ArrowWriterOptions,
    compute_leaves,
};
use datafusion::parquet::arrow::{ArrowSchemaConverter, ArrowWriter};
use datafusion::parquet::file::metadata::SortingColumn;
use datafusion::parquet::file::properties::WriterPropertiesBuilder;
use datafusion::parquet::file::writer::SerializedFileWriter;
use datafusion::parquet::schema::types::SchemaDescriptor;
use datafusion::physical_expr::LexRequirement;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::metrics::{Count, ExecutionPlanMetricsSet, MetricBuilder};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType};
use tokio::io::AsyncWriteExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::column::{Kind, upload_bytes};
use crate::pipeline::joined;

/// The rows that wait to be encoded take so much for each core at most. One column often has most of the work, so
/// each core needs most of a row group.
const WAITING_KIB: usize = 96 << 10;

/// Some rows of a column, and their batch's share of the memory.
type Values = (ArrayRef, Arc<OwnedSemaphorePermit>);
/// The chunks of each of a row group's columns.
type Encoding = Vec<SpawnedTask<Result<Vec<ArrowColumnChunk>>>>;

#[derive(Debug)]
pub(super) struct ParallelSink {
    config: FileSinkConfig,
    options: TableParquetOptions,
    order: Option<LexRequirement>,
    metrics: ExecutionPlanMetricsSet,
}

/// Cuts the rows of one file into row groups.
struct Groups {
    factory: ArrowRowGroupWriterFactory,
    schema: SchemaRef,
    /// How many leaves each field has.
    leaves: Vec<usize>,
    most_rows: usize,
    /// What all the files of a write share, and its size.
    memory: (Arc<Semaphore>, usize),
}

/// About what its own rows take, as it may be a slice.
fn bytes_of(array: &ArrayRef) -> usize {
    match Kind::of(array.data_type()) {
        Some(_) => upload_bytes(array),
        None => array.to_data().get_slice_memory_size().unwrap_or(0),
    }
}

impl ParallelSink {
    /// What can stand for the sink of `exec`. There is none if the user has said how that is to use cores or memory.
    pub fn of(
        exec: &DataSinkExec,
        context: &TaskContext,
        metrics: &ExecutionPlanMetricsSet,
    ) -> Option<Self> {
        let stock = exec.sink().downcast_ref::<ParquetSink>()?;
        let (options, usual) = (stock.parquet_options(), ParquetOptions::default());
        let threads = |options: &ParquetOptions| {
            (
                options.allow_single_file_parallelism,
                options.maximum_parallel_row_group_writers,
                options.maximum_buffered_record_batches_per_stream,
                options.content_defined_chunking.enabled,
            )
        };
        let is_usual = threads(&options.global) == threads(&usual)
            && options.crypto == Default::default()
            && matches!(context.memory_pool().memory_limit(), MemoryLimit::Infinite);
        is_usual.then(|| Self {
            config: stock.config().clone(),
            options: options.clone(),
            order: exec.sort_order().clone(),
            metrics: metrics.clone(),
        })
    }

    /// The keys of its order that a file with these `leaves` has, unless one is no plain column.
    fn sorting_columns(&self, leaves: &SchemaDescriptor) -> Option<Vec<SortingColumn>> {
        let mut columns = Vec::new();
        for key in self.order.as_ref()? {
            let (column, options) = (
                key.expr.downcast_ref::<Column>()?,
                key.options.unwrap_or_default(),
            );
            let field = self
                .schema()
                .fields()
                .get(column.index())
                .filter(|it| !it.data_type().is_nested())?;
            let is_own = |leaf: &usize| leaves.get_column_root(*leaf).name() == field.name();
            columns.extend(
                (0..leaves.num_columns())
                    .find(is_own)
                    .map(|leaf| SortingColumn {
                        column_idx: leaf as i32,
                        descending: options.descending,
                        nulls_first: options.nulls_first,
                    }),
            );
        }
        Some(columns).filter(|columns| !columns.is_empty())
    }

    /// A file that has no rows yet, and what encodes them.
    fn start(
        &self,
        memory: (Arc<Semaphore>, usize),
    ) -> Result<(SerializedFileWriter<Vec<u8>>, Groups)> {
        let (schema, mut options) = (get_writer_schema(&self.config), self.options.clone());
        let skips_schema = options.global.skip_arrow_metadata;
        if !skips_schema {
            options.arrow_schema(self.schema());
        }
        let leaves = ArrowSchemaConverter::new().convert(&schema)?;
        let properties = WriterPropertiesBuilder::try_from(&options)?
            .set_sorting_columns(self.sorting_columns(&leaves))
            .build();
        let most_rows = properties.max_row_group_row_count().unwrap_or(usize::MAX);
        let options = ArrowWriterOptions::new()
            .with_properties(properties)
            .with_skip_arrow_metadata(skips_schema);
        let (file, factory) =
            ArrowWriter::try_new_with_options(Vec::new(), Arc::clone(&schema), options)?
                .into_serialized_writer()?;
        let mut counts = vec![0; schema.fields().len()];
        (0..leaves.num_columns()).for_each(|leaf| counts[leaves.get_column_root_idx(leaf)] += 1);
        Ok((
            file,
            Groups {
                factory,
                schema,
                leaves: counts,
                most_rows,
                memory,
            },
        ))
    }
}

async fn encode(
    field: FieldRef,
    mut writers: Vec<ArrowColumnWriter>,
    mut values: mpsc::UnboundedReceiver<Values>,
) -> Result<Vec<ArrowColumnChunk>> {
    while let Some((array, _memory)) = values.recv().await {
        for (leaf, writer) in compute_leaves(&field, &array)?.iter().zip(&mut writers) {
            writer.write(leaf)?;
        }
        tokio::task::yield_now().await;
    }
    writers
        .into_iter()
        .map(|writer| Ok(writer.close()?))
        .collect()
}

impl Groups {
    /// Starts the row group with this `index`. It ends when the senders are dropped.
    fn open(&self, index: usize) -> Result<(Vec<mpsc::UnboundedSender<Values>>, Encoding)> {
        let mut writers = self.factory.create_column_writers(index)?.into_iter();
        let columns = self
            .schema
            .fields()
            .iter()
            .zip(&self.leaves)
            .map(|(field, leaves)| {
                let ((sender, values), own) = (
                    mpsc::unbounded_channel(),
                    writers.by_ref().take(*leaves).collect(),
                );
                (
                    sender,
                    SpawnedTask::spawn(encode(Arc::clone(field), own, values)),
                )
            });
        Ok(columns.unzip())
    }

    /// Counts the rows. It stops early if `groups` is closed, whose other end has the error.
    async fn feed(
        self,
        mut batches: mpsc::Receiver<RecordBatch>,
        groups: mpsc::Sender<Encoding>,
    ) -> Result<usize> {
        let (mut rows, mut columns) = (0, Vec::new());
        while let Some(mut batch) = batches.recv().await {
            while batch.num_rows() > 0 {
                if rows % self.most_rows == 0 {
                    let encoding;
                    (columns, encoding) = self.open(rows / self.most_rows)?;
                    if groups.send(encoding).await.is_err() {
                        return Ok(rows);
                    }
                }
                let count = batch.num_rows().min(self.most_rows - rows % self.most_rows);
                let own = batch.slice(0, count);
                (batch, rows) = (batch.slice(count, batch.num_rows() - count), rows + count);
                let kib = own
                    .columns()
                    .iter()
                    .map(bytes_of)
                    .sum::<usize>()
                    .div_ceil(1 << 10);
                let memory =
                    Arc::clone(&self.memory.0).acquire_many_owned(kib.min(self.memory.1) as u32);
                let memory = Arc::new(
                    memory
                        .await
                        .map_err(|error| DataFusionError::External(error.into()))?,
                );
                for (column, array) in columns.iter().zip(own.columns()) {
                    // A column that has failed gives its error when it is joined.
                    _ = column.send((Arc::clone(array), Arc::clone(&memory)));
                }
            }
        }
        Ok(rows)
    }
}

/// Writes `groups` in their order, and the footer.
async fn append(
    mut file: SerializedFileWriter<Vec<u8>>,
    mut groups: mpsc::Receiver<Encoding>,
    (output, bytes): (&mut BufWriter, &Count),
) -> Result<()> {
    while let Some(columns) = groups.recv().await {
        let mut chunks = Vec::new();
        for column in columns {
            chunks.extend(joined(column).await?);
        }
        let mut group = file.next_row_group()?;
        chunks
            .into_iter()
            .try_for_each(|chunk| chunk.append_to_row_group(&mut group))?;
        bytes.add(group.close()?.compressed_size() as usize);
        output.put(std::mem::take(file.inner_mut()).into()).await?;
    }
    file.finish()?;
    Ok(output.put(std::mem::take(file.inner_mut()).into()).await?)
}

#[async_trait]
impl FileSink for ParallelSink {
    fn config(&self) -> &FileSinkConfig {
        &self.config
    }

    async fn spawn_writer_tasks_and_join(
        &self,
        context: &Arc<TaskContext>,
        demux: SpawnedTask<Result<()>>,
        mut files: DemuxedStreamReceiver,
        store: Arc<dyn ObjectStore>,
    ) -> Result<u64> {
        let options = &context.session_config().options().execution;
        let (cores, buffer_bytes) = (
            options.target_partitions.max(1),
            options.objectstore_writer_buffer_size,
        );
        let kib = (WAITING_KIB * cores).min(u32::MAX as usize);
        let (memory, mut tasks) = (Arc::new(Semaphore::new(kib)), JoinSet::new());
        let [writes, rows, bytes] = ["parallel_writes", "rows_written", "bytes_written"]
            .map(|name| MetricBuilder::new(&self.metrics).global_counter(name));
        writes.add(1);
        while let Some((path, batches)) = files.recv().await {
            let ((file, groups), bytes) = (self.start((Arc::clone(&memory), kib))?, bytes.clone());
            let mut output = BufWriter::with_capacity(Arc::clone(&store), path, buffer_bytes);
            tasks.spawn(async move {
                let (sender, encodings) = mpsc::channel(cores);
                let fed = SpawnedTask::spawn(groups.feed(batches, sender));
                append(file, encodings, (&mut output, &bytes)).await?;
                let rows = joined(fed).await?;
                output.shutdown().await?;
                Result::<_>::Ok(rows)
            });
        }
        while let Some(outcome) = tasks.join_next().await {
            rows.add(outcome.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))??);
        }
        joined(demux).await.map(|()| rows.value() as u64)
    }
}

impl DisplayAs for ParallelSink {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "ParallelSink")
    }
}

#[async_trait]
impl DataSink for ParallelSink {
    fn schema(&self) -> &SchemaRef {
        self.config.output_schema()
    }

    async fn write_all(
        &self,
        rows: SendableRecordBatchStream,
        context: &Arc<TaskContext>,
    ) -> Result<u64> {
        FileSink::write_all(self, rows, context).await
    }
}
