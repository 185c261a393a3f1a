//! A logical plan that is optimized already. DataFusion's rules take it for a leaf, and so pass it by.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::common::{DFSchemaRef, Result};
use datafusion::logical_expr::{Expr, Extension, LogicalPlan, UserDefinedLogicalNodeCore};

use crate::cache::KeptPlan;

#[derive(Clone, Debug)]
pub(crate) struct Optimized {
    plan: Arc<LogicalPlan>,
    is_reused: bool,
    physical: Option<Arc<KeptPlan>>,
}

impl Optimized {
    pub fn hide(
        plan: LogicalPlan,
        is_reused: bool,
        physical: Option<Arc<KeptPlan>>,
    ) -> LogicalPlan {
        let node = Arc::new(Self {
            plan: Arc::new(plan),
            is_reused,
            physical,
        });
        LogicalPlan::Extension(Extension { node })
    }

    fn of(plan: &LogicalPlan) -> Option<&Self> {
        let LogicalPlan::Extension(extension) = plan else {
            return None;
        };
        extension.node.as_any().downcast_ref()
    }

    fn inside(plan: &LogicalPlan) -> Option<&LogicalPlan> {
        Some(&Self::of(plan)?.plan)
    }

    /// The place of the physical plan of `plan`, if it is all hidden.
    pub fn physical(plan: &LogicalPlan) -> Option<&Arc<KeptPlan>> {
        Self::of(plan)?.physical.as_ref()
    }

    /// `plan`, with all that is hidden in it.
    pub fn show(plan: &LogicalPlan) -> Result<Cow<'_, LogicalPlan>> {
        if let Some(inside) = Self::inside(plan) {
            return Ok(Cow::Borrowed(inside));
        }
        let end = plan.apply_with_subqueries(|node| {
            Ok(Self::inside(node).map_or(TreeNodeRecursion::Continue, |_| TreeNodeRecursion::Stop))
        })?;
        if end != TreeNodeRecursion::Stop {
            return Ok(Cow::Borrowed(plan));
        }
        let shown = plan.clone().transform_up_with_subqueries(|node| {
            Ok(Self::inside(&node)
                .cloned()
                .map_or(Transformed::no(node), Transformed::yes))
        });
        Ok(Cow::Owned(shown?.data))
    }
}

impl PartialEq for Optimized {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.plan, &other.plan)
    }
}

impl Eq for Optimized {}

impl PartialOrd for Optimized {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Arc::as_ptr(&self.plan).partial_cmp(&Arc::as_ptr(&other.plan))
    }
}

impl Hash for Optimized {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.plan).hash(state);
    }
}

impl UserDefinedLogicalNodeCore for Optimized {
    fn name(&self) -> &str {
        "OptimizedPlan"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        Vec::new()
    }

    fn schema(&self) -> &DFSchemaRef {
        self.plan.schema()
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "OptimizedPlan: reused={}", self.is_reused)
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, _: Vec<LogicalPlan>) -> Result<Self> {
        Ok(self.clone())
    }
}
