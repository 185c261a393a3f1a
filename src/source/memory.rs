//! Reads some columns of a large table in memory.
//!
//! While a query is planned, DataFusion's own source clones every array of the table twice, and
//! visits those that are read for each rule that asks for statistics. That can take as long as the
//! upload. This one visits only those, once, and on several threads.

use std::sync::Arc;
use std::{fmt, slice};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{MemTable, TableProvider};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source::{DataSource, DataSourceExec};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_expr::{EquivalenceProperties, LexOrdering, Partitioning};
use datafusion::physical_plan::DisplayFormatType;
use datafusion::physical_plan::common::compute_record_batch_statistics;
use datafusion::physical_plan::coop::cooperative;
use datafusion::physical_plan::execution_plan::SchedulingType;
use datafusion::physical_plan::memory::MemoryStream;

use crate::cache::map_partitions;
use crate::codegen::Expr;
use crate::pipeline::Plan;

#[derive(Debug)]
pub(crate) struct MemorySource {
    schema: SchemaRef,
    partitions: Vec<Vec<RecordBatch>>,
    /// Of each partition.
    statistics: Vec<Statistics>,
    show_sizes: bool,
}

impl MemorySource {
    /// The `columns` of the rows that `table` has now, in about so many `batches`.
    pub async fn new(
        table: &MemTable,
        batches: usize,
        columns: Vec<usize>,
        show_sizes: bool,
    ) -> Result<Self> {
        let schema = Arc::new(table.schema().project(&columns)?);
        // A batch's list of columns is a cache miss too.
        let (arrays, fields) = (batches * (1 + columns.len()), Arc::clone(&schema));
        let read = move |_, batches: &[RecordBatch]| {
            let batches = project(batches, &columns)?;
            let statistics =
                compute_record_batch_statistics(slice::from_ref(&batches), &fields, None);
            Ok((batches, statistics))
        };
        let read = map_partitions(table, arrays, read).await?;
        let (partitions, statistics) = read.into_iter().collect::<Result<_>>()?;
        Ok(Self {
            schema,
            partitions,
            statistics,
            show_sizes,
        })
    }

    /// DataFusion's own scan of the same rows, if `plan` is a scan of such a source. Only that one can be serialised.
    pub fn as_stock(plan: &Plan) -> Result<Option<Plan>> {
        let source = plan.downcast_ref().map(DataSourceExec::data_source);
        let stock = source
            .and_then(|source| source.downcast_ref())
            .map(Self::stock);
        Ok(stock
            .transpose()?
            .map(|stock| DataSourceExec::from_data_source(stock) as Plan))
    }

    pub(super) fn partitions(&self) -> &[Vec<RecordBatch>] {
        &self.partitions
    }

    /// DataFusion's source of the same rows, for what few queries ask.
    fn stock(&self) -> Result<MemorySourceConfig> {
        let stock = MemorySourceConfig::try_new(&self.partitions, Arc::clone(&self.schema), None)?;
        Ok(stock.with_show_sizes(self.show_sizes))
    }
}

/// As [`RecordBatch::project`], but batches that shared a schema still do.
fn project(batches: &[RecordBatch], columns: &[usize]) -> Result<Vec<RecordBatch>> {
    let mut projected = Vec::with_capacity(batches.len());
    for alike in batches.chunk_by(|a, b| Arc::ptr_eq(a.schema_ref(), b.schema_ref())) {
        let schema = Arc::new(alike[0].schema_ref().project(columns)?);
        for batch in alike {
            let arrays = columns.iter().map(|index| Arc::clone(batch.column(*index)));
            let (schema, arrays) = (Arc::clone(&schema), arrays.collect());
            // SAFETY: these are some columns of a valid batch, with their fields.
            projected.push(unsafe { RecordBatch::new_unchecked(schema, arrays, batch.num_rows()) });
        }
    }
    Ok(projected)
}

impl DataSource for MemorySource {
    fn open(&self, partition: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let batches = self.partitions[partition].clone();
        let stream = MemoryStream::try_new(batches, Arc::clone(&self.schema), None)?;
        Ok(Box::pin(cooperative(stream)))
    }

    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        self.stock().map_err(|_| fmt::Error)?.fmt_as(format, f)
    }

    fn repartitioned(
        &self,
        partitions: usize,
        least_bytes: usize,
        order: Option<LexOrdering>,
    ) -> Result<Option<Arc<dyn DataSource>>> {
        match self.partitions.len() < partitions {
            true => self.stock()?.repartitioned(partitions, least_bytes, order),
            false => Ok(None),
        }
    }

    fn output_partitioning(&self) -> Partitioning {
        Partitioning::UnknownPartitioning(self.partitions.len())
    }

    fn eq_properties(&self) -> EquivalenceProperties {
        EquivalenceProperties::new(Arc::clone(&self.schema))
    }

    fn scheduling_type(&self) -> SchedulingType {
        SchedulingType::Cooperative
    }

    fn partition_statistics(&self, partition: Option<usize>) -> Result<Arc<Statistics>> {
        let all = self.statistics.iter().enumerate();
        let asked = all.filter(|(index, _)| partition.is_none_or(|asked| asked == *index));
        Statistics::try_merge_iter(asked.map(|asked| asked.1), &self.schema).map(Arc::new)
    }

    fn with_fetch(&self, limit: Option<usize>) -> Option<Arc<dyn DataSource>> {
        Some(Arc::new(self.stock().ok()?.with_limit(limit)))
    }

    fn fetch(&self) -> Option<usize> {
        None
    }

    fn try_swapping_with_projection(
        &self,
        projection: &ProjectionExprs,
    ) -> Result<Option<Arc<dyn DataSource>>> {
        let picks_columns = projection.iter().all(|item| item.expr.is::<Column>());
        match picks_columns {
            true => self.stock()?.try_swapping_with_projection(projection),
            false => Ok(None),
        }
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }
}
