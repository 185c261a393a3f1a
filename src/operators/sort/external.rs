//! Sorts more rows than the device holds: it sorts a morsel at a time, and DataFusion merges those runs.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::common::utils::memory::RecordBatchMemoryCounter;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryReservation};
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, SpillMetrics};
use datafusion::physical_plan::sorts::streaming_merge::{SortedSpillFile, StreamingMergeBuilder};
use datafusion::physical_plan::spill::SpillManager;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{StreamExt, TryStreamExt, stream};

use super::Sorter;
use crate::codegen::{Input, SortSpec, Sorting, resolve};
use crate::device::Stream;
use crate::pipeline::{
    Batch, Demand, Driver, HostStream, Morsel, Query, Sink, in_parallel, stream_of,
};

/// One stream's sorted runs.
struct Runs {
    sorter: Arc<Sorter>,
    query: Query,
    /// They go to files if the host's memory has a limit, which their merge needs.
    disk: Option<SpillManager>,
    memory: MemoryReservation,
    held: Vec<SendableRecordBatchStream>,
    files: Vec<SortedSpillFile>,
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
        let is_limited = matches!(runtime.memory_pool.memory_limit(), MemoryLimit::Finite(_));
        let memory = MemoryConsumer::new("CudaSortExec").register(&runtime.memory_pool);
        let drive = |(index, input): (usize, HostStream)| {
            let sink = Runs {
                sorter: Arc::clone(&sorter),
                query: query.clone(),
                disk: (is_limited && runtime.disk_manager.tmp_files_enabled())
                    .then(|| disk.clone()),
                memory: memory.new_empty(),
                held: Vec::new(),
                files: Vec::new(),
            };
            let (query, input) = (query.clone(), input.map_ok(Batch::Host).boxed());
            async move { Driver::new(&query, index, input, sink).await?.drain().await }
        };
        let (mut held, mut files) = (Vec::new(), Vec::new());
        for driver in in_parallel(inputs.into_iter().enumerate().map(drive)).await? {
            held.append(&mut driver.sink().held);
            files.append(&mut driver.sink().files);
        }
        query.count("sorted_runs", held.len() + files.len());
        if held.is_empty() && files.is_empty() {
            return Ok(stream::empty().boxed());
        }
        let merge = StreamingMergeBuilder::new()
            .with_streams(held)
            .with_sorted_spill_files(files)
            .with_spill_manager(disk)
            .with_schema(Arc::clone(&query.schema))
            .with_expressions(&order)
            .with_metrics(BaselineMetrics::new(&ExecutionPlanMetricsSet::new(), 0))
            .with_batch_size(query.batch_rows())
            .with_round_robin_tie_breaker(false)
            .with_reservation(memory);
        Ok(merge.build()?.boxed())
    }
}

impl Sink for Runs {
    type Prepared = Vec<RecordBatch>;

    fn demand(&self, _: usize) -> Demand {
        Demand {
            columns: Arc::clone(&self.sorter.columns),
            row_bytes: self.sorter.row_bytes(),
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
        if let Some(disk) = &self.disk {
            let (mut file, mut most) = (disk.create_in_progress_file("CudaSortExec")?, 0);
            for batch in &run {
                most = most.max(file.append_batch(batch)?);
            }
            self.files
                .extend(file.finish()?.map(|file| SortedSpillFile {
                    file,
                    max_record_batch_memory: most,
                }));
            return Ok(());
        }
        let (memory, mut buffers) = (self.memory.new_empty(), RecordBatchMemoryCounter::new());
        memory.try_grow(run.iter().map(|batch| buffers.count_batch(batch)).sum())?;
        let run = stream_of(run).inspect(move |_| _ = &memory);
        self.held.push(Box::pin(RecordBatchStreamAdapter::new(
            Arc::clone(&self.query.schema),
            run,
        )));
        Ok(())
    }
}
