//! Finds the device nodes of a plan that do the same work, as the mentions of one `WITH` table do.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use datafusion::common::tree_node::TreeNode;
use datafusion::physical_expr::expressions::DynamicFilterPhysicalExpr;
use datafusion::physical_expr::scalar_subquery::ScalarSubqueryExpr;

use crate::codegen::Expr;
use crate::pipeline::{Pipeline, Plan, Twins};
use crate::plan::CudaExec;

/// The nodes so far, by a hash of their work.
#[derive(Default)]
pub(super) struct TwinFinder {
    hasher: RandomState,
    nodes: HashMap<u64, Vec<(Pipeline, Arc<Twins>)>>,
}

/// Whether `expr` has one value for a row, whenever it is evaluated.
fn is_fixed(expr: &Expr) -> bool {
    let varies = |part: &Expr| {
        Ok(part.is_volatile_node()
            || part.is::<ScalarSubqueryExpr>()
            || part.is::<DynamicFilterPhysicalExpr>())
    };
    matches!(expr.exists(varies), Ok(false))
}

impl TwinFinder {
    /// The twins that a node of `pipeline` over `inputs` is one of, unless it can have none.
    pub fn join(&mut self, pipeline: &Pipeline, inputs: &[Plan]) -> Option<Arc<Twins>> {
        let below = inputs
            .iter()
            .map(|input| match input.downcast_ref::<CudaExec>() {
                Some(node) => node.twins().map(|twins| Arc::as_ptr(twins).addr()),
                None => input.children().is_empty().then_some(0),
            });
        let (below, expressions) = (below.collect::<Option<Vec<_>>>()?, pipeline.expressions());
        if !pipeline.operator.is_same(&*pipeline.operator) || !expressions.iter().all(is_fixed) {
            return None;
        }
        let schemas = Vec::from_iter(pipeline.inputs.iter().map(|input| &input.schema));
        let alike = self
            .nodes
            .entry(self.hasher.hash_one((below, expressions, schemas)))
            .or_default();
        let is_twin = |other: &Pipeline| {
            let mut inputs = other.inputs.iter().zip(&pipeline.inputs);
            other.operator.is_same(&*pipeline.operator)
                && inputs.all(|(a, b)| a.schema == b.schema && a.steps == b.steps)
        };
        let place = alike
            .iter()
            .position(|other| is_twin(&other.0))
            .unwrap_or_else(|| {
                alike.push((pipeline.clone(), Arc::default()));
                alike.len() - 1
            });
        Some(alike[place].1.join())
    }
}
