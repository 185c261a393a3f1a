//! Recognises the filter of a scan, which no operator above takes on.

use std::sync::Arc;

use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, InListExpr, LikeExpr, Literal};
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::filter::FilterExec;

use super::Found;
use super::fuse::below_steps;
use crate::codegen::Expr;
use crate::operators::Filter;
use crate::pipeline::Plan;

/// Whether `node` filters files for a value or a pattern, so that few rows are likely to come back from the device.
/// One partition would give them in the order of the file, which people expect although nothing promises it.
pub(super) fn is_search(node: &Plan) -> bool {
    let Some(filter) = node.downcast_ref::<FilterExec>() else {
        return false;
    };
    let source = below_steps(node)
        .downcast_ref()
        .map(DataSourceExec::data_source);
    source.is_some_and(|source| source.is::<FileScanConfig>())
        && node.output_partitioning().partition_count() > 1
        && is_selective(filter.predicate())
}

#[recursive::recursive]
fn is_selective(test: &Expr) -> bool {
    let Some(binary) = test.downcast_ref::<BinaryExpr>() else {
        return test
            .downcast_ref::<LikeExpr>()
            .is_some_and(|like| !like.negated())
            || test
                .downcast_ref::<InListExpr>()
                .is_some_and(|list| !list.negated());
    };
    match binary.op() {
        Operator::And => is_selective(binary.left()) || is_selective(binary.right()),
        Operator::Or => is_selective(binary.left()) && is_selective(binary.right()),
        Operator::Eq | Operator::RegexMatch | Operator::RegexIMatch => {
            binary.right().is::<Literal>()
        }
        _ => false,
    }
}

pub(super) fn is_of_scan(node: &Plan) -> bool {
    let is_scan = |node: &Plan| node.is::<DataSourceExec>() || crate::source::is_wrapped_scan(node);
    node.is::<FilterExec>() && node.fetch().is_none() && is_scan(below_steps(node))
}

/// The operator that only runs `node` and the steps below it.
pub(super) fn steps(node: &Plan) -> Found {
    let schema = node.schema();
    Found::streaming(Arc::new(Filter { schema }), node, vec![Arc::clone(node)])
}
