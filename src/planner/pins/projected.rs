//! Points the scans of large tables in memory at a [`MemorySource`].

use std::any::Any;
use std::borrow::Cow;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{MemTable, Session, TableProvider};
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::source::DataSourceExec;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan, TableType};
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;

use super::scans::replace_scans;
use crate::cache::MANY_ARRAYS;
use crate::pipeline::Plan;
use crate::planner::{CudaRule, Rule};
use crate::source::MemorySource;

/// `plan`, with such scans below its operators where they pay.
pub(super) fn with_projected_scans<'a>(
    plan: &'a LogicalPlan,
    session: &dyn Session,
) -> Result<Cow<'a, LogicalPlan>> {
    let search = plan.apply_with_subqueries(|node| match node {
        LogicalPlan::TableScan(scan) if Projected::of(scan).is_some() => {
            Ok(TreeNodeRecursion::Stop)
        }
        _ => Ok(TreeNodeRecursion::Continue),
    })?;
    if search != TreeNodeRecursion::Stop || has_users_rules(session) {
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

/// Those may look for DataFusion's own source.
fn has_users_rules(session: &dyn Session) -> bool {
    let (stock, kind) = (PhysicalOptimizer::new().rules, |rule: &Rule| {
        (&**rule as &dyn Any).type_id()
    });
    let is_known =
        |rule| CudaRule::cast(rule).is_some() || stock.iter().any(|own| kind(own) == kind(rule));
    !session.physical_optimizers().iter().all(is_known)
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
        let partitions = memory.batches.iter();
        let batches = partitions.filter_map(|batches| Some(batches.try_read().ok()?.len()));
        let batches: usize = batches.sum();
        let arrays = batches * table.schema().fields().len();
        let pays = arrays >= MANY_ARRAYS && memory.sort_order.lock().is_empty();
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
        let Some(table) = self.table.downcast_ref() else {
            return self.table.scan(session, projection, filters, limit).await;
        };
        let all = || (0..self.schema().fields().len()).collect();
        let columns = projection.cloned().unwrap_or_else(all);
        let show_sizes = session.config_options().explain.show_sizes;
        let source = MemorySource::new(table, self.batches, columns, show_sizes).await?;
        Ok(DataSourceExec::from_data_source(source))
    }
}
