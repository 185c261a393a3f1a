//! Copies a plan that has never run, so that each run has state and metrics of its own.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNode;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::scalar_subquery::ScalarSubqueryExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::union::{InterleaveExec, UnionExec};
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::subquery_loan::SubqueryLoanExec;
use super::{CudaExec, CudaReadExec, DeviceNode, RequireOrderExec};
use crate::cache::MOST_FILES;
use crate::pipeline::{Plan, Twins};

/// When a plan like some one can be [renewed], if it has no dynamic filters.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Renewal {
    Now,
    /// Once the cache has about so many more bytes.
    OnceCached(usize),
    /// A node may share state with its expressions, or reads on the CPU.
    Never,
}

impl Renewal {
    fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Now, only) | (only, Self::Now) => only,
            (Self::OnceCached(a), Self::OnceCached(b)) => Self::OnceCached(a.saturating_add(b)),
            _ => Self::Never,
        }
    }
}

#[recursive::recursive]
pub(crate) fn renewal(plan: &Plan) -> Renewal {
    macro_rules! is_any {
        ($($node:ty),*) => { $(plan.is::<$node>())||* };
    }
    let is_known = is_any!(
        CudaExec,
        RequireOrderExec,
        AggregateExec,
        BoundedWindowAggExec,
        CoalescePartitionsExec,
        CooperativeExec,
        FilterExec,
        GlobalLimitExec,
        InterleaveExec,
        LocalLimitExec,
        ProjectionExec,
        RepartitionExec,
        ScalarSubqueryExec,
        SortExec,
        SortPreservingMergeExec,
        UnionExec,
        WindowAggExec
    );
    match plan.downcast_ref::<CudaReadExec>() {
        // A plan over a table in memory would keep its rows alive.
        Some(scan) if !(1..=MOST_FILES).contains(&scan.reading.scan.statistics.files) => {
            Renewal::Never
        }
        Some(scan) if scan.is_cached() => Renewal::Now,
        Some(scan) if scan.reading.may_be_cached => {
            Renewal::OnceCached(scan.reading.scan.bytes()[1])
        }
        None if is_known => plan
            .children()
            .into_iter()
            .map(renewal)
            .fold(Renewal::Now, Renewal::and),
        _ => Renewal::Never,
    }
}

/// What the nodes of one copy share.
#[derive(Default)]
struct Copy {
    float_sums_are_stock: Arc<OnceLock<bool>>,
    twins: HashMap<usize, Arc<Twins>>,
    /// It is there if the plan has a scalar subquery.
    turn: Option<Arc<OwnedMutexGuard<()>>>,
}

impl Copy {
    #[recursive::recursive]
    fn of(&mut self, plan: &Plan) -> Result<Plan> {
        let children = plan.children().into_iter().map(|child| self.of(child));
        let children = children.collect::<Result<_>>()?;
        let Some(node) = plan.downcast_ref::<CudaExec>() else {
            let copy = replace_children_if_necessary(Arc::clone(plan), children)?.reset_state()?;
            return Ok(match &self.turn {
                Some(turn) => SubqueryLoanExec::above(copy, turn),
                None => copy,
            });
        };
        Ok(Arc::new(node.renewed(children, |position| {
            if let Some(twins) = &mut position.twins {
                *twins = self
                    .twins
                    .entry(Arc::as_ptr(twins).addr())
                    .or_default()
                    .join();
            }
            let stakes = position.fallback.stakes.as_mut();
            if let Some(is_stock) = stakes.and_then(|stakes| stakes.is_stock.as_mut()) {
                *is_stock = Arc::clone(&self.float_sums_are_stock);
            }
        })))
    }
}

/// A copy of `plan`. Copies share the values of scalar subqueries, so there is none of such a plan while another has the `turn`.
pub(crate) fn renewed(plan: &Plan, turn: &Arc<Mutex<()>>) -> Result<Option<Plan>> {
    let mut copy = Copy::default();
    if plan.exists(|node| Ok(node.is::<ScalarSubqueryExec>()))? {
        let Ok(turn) = Arc::clone(turn).try_lock_owned() else {
            return Ok(None);
        };
        copy.turn = Some(Arc::new(turn));
    }
    copy.of(plan).map(Some)
}
