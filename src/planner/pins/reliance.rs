//! Finds the scans of which stock's plan relies on more than their rows. A pin gives only those.

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::datasource::{MemTable, source_as_provider};
use datafusion::logical_expr::{Expr, LogicalPlan, Operator, TableScan};

use super::scans::is_step;

/// Each such scan of `plan`, with what is relied on.
pub(super) fn relied_on(
    plan: &LogicalPlan,
    options: &ConfigOptions,
) -> Result<Vec<(TableScan, &'static str)>> {
    let mut found = Vec::new();
    plan.apply_with_subqueries(|node| {
        match node {
            // DataFusion takes folders for a hash, which holds only if both sides have them.
            LogicalPlan::Join(_) if options.optimizer.preserve_file_partitions > 0 => {
                node.apply(|below| {
                    if let LogicalPlan::TableScan(scan) = below
                        && !is_in_memory(scan, |_| true)
                    {
                        found.push((scan.clone(), "a join may rely on its folders"));
                    }
                    Ok(TreeNodeRecursion::Continue)
                })?;
            }
            LogicalPlan::Sort(sort)
                if sort.fetch.is_some()
                    && sort
                        .expr
                        .first()
                        .is_some_and(|key| key.expr.try_as_col().is_some()) =>
            {
                let (mut below, mut may_fail) = (&*sort.input, false);
                while is_step(below) {
                    may_fail |= below.expressions().iter().any(can_fail);
                    below = below.inputs()[0];
                }
                if let LogicalPlan::TableScan(scan) = below
                    && may_fail
                    && !is_in_memory(scan, |table| table.sort_order.lock().is_empty())
                {
                    found.push((scan.clone(), "its source may stop before a row that fails"));
                }
            }
            _ => {}
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(found)
}

fn is_in_memory(scan: &TableScan, test: fn(&MemTable) -> bool) -> bool {
    source_as_provider(&scan.source).is_ok_and(|table| table.downcast_ref().is_some_and(test))
}

fn can_fail(expr: &Expr) -> bool {
    let fails = |part: &Expr| {
        Ok(match part {
            Expr::BinaryExpr(binary) => matches!(binary.op, Operator::Divide | Operator::Modulo),
            other => matches!(other, Expr::Cast(_) | Expr::ScalarFunction(_)),
        })
    };
    expr.exists(fails).unwrap_or(true)
}
