//! Says why a join, a sort or a window is part of no candidate.

use datafusion::physical_plan::joins::{
    CrossJoinExec, HashJoinExec, NestedLoopJoinExec, PiecewiseMergeJoinExec, SortMergeJoinExec,
    SymmetricHashJoinExec,
};
use datafusion::physical_plan::sorts::partial_sort::PartialSortExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::{ExecutionPlan, displayable};

use super::ranks::is_window;
use crate::pipeline::Plan;
use crate::plan::RequireOrderExec;
use crate::planner::Placement;
use crate::planner::streaming::streams;

/// Its placement, if `node` is one of those. `asker` names the node above whose needs it serves. Its partitions
/// `may_mix` unless that relies on them.
pub(super) fn left_over(node: &Plan, asker: &str, may_mix: bool) -> Option<Placement> {
    let partitions = || format!("{asker} relies on its partitions");
    let (operator, reason) = if node.is::<SortExec>() || node.is::<PartialSortExec>() {
        let reason = match streams(node) {
            true => "its input is sorted by its first keys, so the CPU streams".into(),
            // An earlier pass of the plugin put it there.
            false if asker == RequireOrderExec::static_name() => return None,
            false => format!("{asker} needs each partition sorted by itself"),
        };
        ("sort", reason)
    } else if is_window(node) {
        let reason = match may_mix {
            true => "it reports its state to an observer".into(),
            false => partitions(),
        };
        ("window", reason)
    } else if node.is::<HashJoinExec>()
        || node.is::<NestedLoopJoinExec>()
        || node.is::<CrossJoinExec>()
        || (node.is::<SortMergeJoinExec>() && !may_mix)
    {
        ("join", partitions())
    } else if node.is::<SortMergeJoinExec>()
        || node.is::<SymmetricHashJoinExec>()
        || node.is::<PiecewiseMergeJoinExec>()
    {
        ("join", format!("the device has no {}", node.name()))
    } else {
        return None;
    };
    let line = displayable(node.as_ref()).one_line().to_string();
    let detail = line.split_once(": ").map_or("", |(_, detail)| detail);
    Some(Placement::on_cpu(
        operator,
        detail.trim_end().into(),
        reason,
    ))
}
