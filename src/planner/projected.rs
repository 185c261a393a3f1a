//! Scans a large table in memory without touching the columns that the query leaves out.
//!
//! DataFusion's own scan clones every array twice while the query is planned, which for a wide table
//! takes as long as the upload. This one gives the same node, over the projected arrays alone.

use std::borrow::Cow;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{MemTable, Session, TableProvider};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, project_schema};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan, TableType};

use super::scans::replace_scans;
use crate::exec::{MANY_ARRAYS, Plan, map_partitions};

/// `plan`, with such scans below its operators where they pay.
pub(super) fn with_projected_scans(plan: &LogicalPlan) -> Result<Cow<'_, LogicalPlan>> {
    let search = plan.apply_with_subqueries(|node| match node {
        LogicalPlan::TableScan(scan) if Projected::of(scan).is_some() => {
            Ok(TreeNodeRecursion::Stop)
        }
        _ => Ok(TreeNodeRecursion::Continue),
    })?;
    if search != TreeNodeRecursion::Stop {
        return Ok(Cow::Borrowed(plan));
    }
    let replace = |scan: &TableScan| {
        Ok(Projected::of(scan).map(|table| {
            LogicalPlan::TableScan(TableScan {
                source: provider_as_source(Arc::new(table)),
                ..scan.clone()
            })
        }))
    };
    replace_scans(plan, replace).map(Cow::Owned)
}

#[derive(Debug)]
struct Projected {
    table: Arc<dyn TableProvider>,
    /// About so many.
    batches: usize,
}

impl Projected {
    /// A table with a declared order keeps its own scan, which passes that order on.
    fn of(scan: &TableScan) -> Option<Self> {
        let table = source_as_provider(&scan.source).ok()?;
        let memory = table.downcast_ref::<MemTable>()?;
        let columns = table.schema().fields().len();
        let unread = columns.saturating_sub(scan.projection.as_ref()?.len());
        let partitions = memory.batches.iter();
        let batches = partitions.filter_map(|batches| Some(batches.try_read().ok()?.len()));
        let batches: usize = batches.sum();
        let pays = batches * unread >= MANY_ARRAYS && memory.sort_order.lock().is_empty();
        pays.then_some(Self { table, batches })
    }
}

#[async_trait]
impl TableProvider for Projected {
    fn schema(&self) -> SchemaRef {
        self.table.schema()
    }

    fn table_type(&self) -> TableType {
        self.table.table_type()
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Plan> {
        let (Some(table), Some(columns)) = (self.table.downcast_ref(), projection.cloned()) else {
            return self.table.scan(session, projection, filters, limit).await;
        };
        // A batch's list of columns is a cache miss too.
        let arrays = self.batches * (1 + columns.len());
        let partitions =
            map_partitions(table, arrays, move |_, all| project(all, &columns)).await?;
        let partitions = partitions.into_iter().collect::<Result<Vec<_>>>()?;
        let schema = project_schema(&self.schema(), projection)?;
        let source = MemorySourceConfig::try_new(&partitions, schema, None)?
            .with_show_sizes(session.config_options().explain.show_sizes);
        Ok(DataSourceExec::from_data_source(source))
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
