//! Takes our readers out of a plan, as `datafusion-proto` serializes only DataFusion's own.
//!
//! The bytes hold each table's schema, so whoever runs them reads the files as with a stated schema.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Result, plan_err};
use datafusion::datasource::file_format::{file_type_to_format, format_as_file_type};
use datafusion::datasource::listing::{ListingTable, ListingTableConfig};
use datafusion::datasource::{TableProvider, provider_as_source, source_as_provider};
use datafusion::logical_expr::{LogicalPlan, TableSource};
use datafusion::physical_plan::ExecutionPlan;

use super::format::{CheckedFactory, CheckedFormat};
use super::sample::Layout;
use super::source::{CheckedSource, scan_config, scan_with};

pub fn stock_logical_plan(plan: LogicalPlan) -> Result<LogicalPlan> {
    let unwrap = |mut node| {
        match &mut node {
            LogicalPlan::TableScan(scan) => unwrap_table(&mut scan.source)?,
            LogicalPlan::Dml(write) => unwrap_table(&mut write.target)?,
            LogicalPlan::Copy(copy) => {
                if let Some(ours) =
                    file_type_to_format(&copy.file_type)?.downcast_ref::<CheckedFactory>()
                {
                    copy.file_type = format_as_file_type(Arc::clone(&ours.0));
                }
            }
            _ => return Ok(Transformed::no(node)),
        }
        Ok(Transformed::yes(node))
    };
    plan.transform_up_with_subqueries(unwrap).data()
}

pub fn stock_execution_plan(plan: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    let unwrap = |node: Arc<dyn ExecutionPlan>| {
        if let Some(config) = scan_config(node.as_ref())
            && let Some(ours) = config.file_source().downcast_ref::<CheckedSource>()
        {
            check_layout(&ours.inferred.layout)?;
            return Ok(Transformed::yes(scan_with(config, Arc::clone(&ours.stock))));
        }
        Ok(Transformed::no(node))
    };
    plan.transform_up(unwrap).data()
}

fn unwrap_table(source: &mut Arc<dyn TableSource>) -> Result<()> {
    let provider = source_as_provider(source)?;
    let Some(table) = provider.downcast_ref::<ListingTable>() else {
        return Ok(());
    };
    let Some(ours) = table.options().format.downcast_ref::<CheckedFormat>() else {
        return Ok(());
    };
    ours.inferred
        .lock()
        .iter()
        .try_for_each(|inferred| check_layout(&inferred.layout))?;
    let mut options = table.options().clone();
    options.format = Arc::clone(&ours.stock);
    let file_columns = table.schema().fields().len() - options.table_partition_cols.len();
    let file_schema = table.schema().project(&Vec::from_iter(0..file_columns))?;
    let config = ListingTableConfig::new_with_multi_paths(table.table_paths().clone())
        .with_listing_options(options)
        .with_schema(Arc::new(file_schema));
    *source = provider_as_source(Arc::new(ListingTable::try_new(config)?));
    Ok(())
}

fn check_layout(layout: &Layout) -> Result<()> {
    match layout {
        Layout::Uniform => Ok(()),
        _ => plan_err!(
            "Cannot serialize a scan of CSV files whose headers differ, or whose layout was inferred: \
             the serialized plan would not find the same columns"
        ),
    }
}
