//! Sorts more rows than the device holds: it sorts a morsel at a time, and DataFusion merges those runs.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::common::utils::memory::RecordBatchMemoryCounter;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, SpillMetrics};
use datafusion::physical_plan::sorts::streaming_merge::{SortedSpillFile, StreamingMergeBuilder};
use datafusion::physical_plan::spill::SpillManager;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::Sorter;
use crate::codegen::{Input, SortSpec, Sorting, resolve};
use crate::device::Stream;
use crate::pipeline::{
    Batch, Demand, Driver, HostStream, Morsel, Query, Sink, in_parallel, optional_bytes, stream_of,
};

/// So many files of one size are merged into a larger one. Each holds a descriptor, of which a process may have only 1,024.
const FILES_A_MERGE: usize = 32;

/// One stream's sorted runs.
struct Runs {
    sorter: Arc<Sorter>,
    query: Query,
    memory: MemoryReservation,
    held: Vec<SendableRecordBatchStream>,
    /// The bytes of the runs that are held, and those from which they go to a file.
    bytes: usize,
    most_bytes: usize,
}

/// Merges runs, and keeps the files of all streams.
struct Merger {
    query: Query,
    order: LexOrdering,
    disk: SpillManager,
    memory: MemoryReservation,
    /// By the number of merges of files that their rows have been through.
    files: Mutex<Vec<Vec<SortedSpillFile>>>,
}

impl Merger {
    fn merge(
        &self,
        held: Vec<SendableRecordBatchStream>,
        files: Vec<SortedSpillFile>,
    ) -> Result<SendableRecordBatchStream> {
        StreamingMergeBuilder::new()
            .with_streams(held)
            .with_sorted_spill_files(files)
            .with_spill_manager(self.disk.clone())
            .with_schema(Arc::clone(&self.query.schema))
            .with_expressions(&self.order)
            .with_metrics(BaselineMetrics::new(&ExecutionPlanMetricsSet::new(), 0))
            .with_batch_size(self.query.batch_rows())
            .with_round_robin_tie_breaker(false)
            .with_reservation(self.memory.new_empty())
            .build()
    }

    /// Merges the `held` runs into one file.
    async fn spill(&self, mut held: Vec<SendableRecordBatchStream>) -> Result<()> {
        let mut rows = match held.len() {
            0 => return Ok(()),
            1 => held.remove(0),
            _ => self.merge(held, Vec::new())?,
        };
        for level in 0.. {
            let (mut file, mut most) = (self.disk.create_in_progress_file("CudaSortExec")?, 0);
            while let Some(batch) = rows.try_next().await? {
                most = most.max(file.append_batch(&batch)?);
            }
            let mut levels = self.files.lock();
            let count = levels.len().max(level + 1);
            levels.resize_with(count, Vec::new);
            levels[level].extend(file.finish()?.map(|file| SortedSpillFile {
                file,
                max_record_batch_memory: most,
            }));
            if levels[level].len() < FILES_A_MERGE {
                break;
            }
            rows = self.merge(Vec::new(), std::mem::take(&mut levels[level]))?;
        }
        Ok(())
    }
}

impl Sorter {
    /// The rows of `inputs` in order. They have been through the steps, and have the schema of `query`.
    pub(super) async fn merge_runs(
        &self,
        query: &Query,
        inputs: Vec<HostStream>,
    ) -> Result<HostStream> {
        let key = |key: &PhysicalSortExpr| {
            PhysicalSortExpr::new(resolve(&self.input.hoisted, &key.expr, None), key.options)
        };
        let spec = SortSpec {
            order: self.spec.order.iter().map(key).collect(),
            ..SortSpec::default()
        };
        let Some(order) = LexOrdering::new(spec.order.clone()) else {
            return Ok(stream::iter(inputs).flatten().boxed());
        };
        let (input, runtime) = (
            Input::on_host(Arc::clone(&query.schema), Vec::new()),
            query.context.runtime_env(),
        );
        let sorter = Self::new(spec.clone(), Sorting::new(&spec, &[], &input)?, &input);
        let disk = SpillManager::new(
            Arc::clone(&runtime),
            SpillMetrics::new(&query.metrics, 0),
            Arc::clone(&query.schema),
        );
        let disk = disk.with_compression_type(query.context.session_config().spill_compression());
        let merger = Arc::new(Merger {
            query: query.clone(),
            order,
            disk,
            memory: MemoryConsumer::new("CudaSortExec").register(&runtime.memory_pool),
            files: Mutex::default(),
        });
        // Runs take only a small part of a limited pool, as their merge needs the rest.
        let most_bytes = match optional_bytes(&runtime.memory_pool) {
            bytes if bytes < usize::MAX && runtime.disk_manager.tmp_files_enabled() => {
                bytes / inputs.len().max(1)
            }
            _ => usize::MAX,
        };
        let drive = |(index, input): (usize, HostStream)| {
            let sink = Runs {
                sorter: Arc::clone(&sorter),
                query: query.clone(),
                memory: merger.memory.new_empty(),
                held: Vec::new(),
                bytes: 0,
                most_bytes,
            };
            let (merger, input) = (Arc::clone(&merger), input.map_ok(Batch::Host).boxed());
            async move {
                let mut driver = Driver::new(&merger.query, index, input, sink).await?;
                loop {
                    driver = driver.drain().await?;
                    let held = std::mem::take(&mut driver.sink().held);
                    if std::mem::take(&mut driver.sink().bytes) <= most_bytes {
                        return Ok(held);
                    }
                    merger.spill(held).await?;
                }
            }
        };
        let held = in_parallel(inputs.into_iter().enumerate().map(drive)).await?;
        let mut held = Vec::from_iter(held.into_iter().flatten());
        if !merger.files.lock().is_empty() {
            merger.spill(std::mem::take(&mut held)).await?;
        }
        let files = Vec::from_iter(merger.files.lock().drain(..).flatten());
        match held.is_empty() && files.is_empty() {
            true => Ok(stream::empty().boxed()),
            false => Ok(merger.merge(held, files)?.boxed()),
        }
    }
}

impl Sink for Runs {
    type Prepared = Vec<RecordBatch>;

    fn demand(&self, _: usize) -> Demand {
        Demand {
            columns: Arc::clone(&self.sorter.columns),
            row_bytes: self.sorter.row_bytes(),
            is_met: self.bytes > self.most_bytes,
            ..Demand::default()
        }
    }

    fn prepare(&self, stream: &Stream, morsel: &Morsel) -> Result<Vec<RecordBatch>> {
        let sorted = self
            .sorter
            .sorted(stream, self.sorter.collect(stream, morsel)?)?;
        self.query.download_batches(stream, sorted)
    }

    fn commit(&mut self, _: &Stream, run: Vec<RecordBatch>) -> Result<()> {
        self.query.count("sorted_runs", 1);
        let (memory, mut buffers) = (self.memory.new_empty(), RecordBatchMemoryCounter::new());
        let bytes = run.iter().map(|batch| buffers.count_batch(batch)).sum();
        self.bytes = self.bytes.saturating_add(bytes);
        // A run that goes to a file at once is not accounted, like any batch on its way out.
        if self.bytes <= self.most_bytes
            && let Err(error) = memory.try_grow(bytes)
        {
            self.bytes = self.most_bytes.checked_add(1).ok_or(error)?;
        }
        let run = stream_of(run).inspect(move |_| _ = &memory);
        self.held.push(Box::pin(RecordBatchStreamAdapter::new(
            Arc::clone(&self.query.schema),
            run,
        )));
        Ok(())
    }
}
