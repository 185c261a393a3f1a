//! Decides how each stock scan would be read, should the operator above it run on the device.

use std::sync::Arc;

use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::runtime_env::RuntimeEnv;

use super::Placement;
use super::recognise::{Candidate, Tree};
use super::streaming::streams;
use crate::cache::Cache;
use crate::codegen::{Lowered, Unsupported};
use crate::pipeline::{Gpu, Plan, list};
use crate::plan::{CudaScanExec, ScanPlan, Scope};
use crate::source::{Scan, Surroundings};

/// A scan waits for the keys of a join's other side if it has at least so many times the rows of that.
const WAITING_RATIO: usize = 16;

pub(super) struct ScanPlanner<'a> {
    pub gpu: &'a Gpu,
    pub runtime: Option<&'a RuntimeEnv>,
    pub cache: Option<Cache>,
}

/// Why `candidate` takes no scan's rows on the device, if it does not.
fn obstacle(candidate: &Candidate) -> Option<&'static str> {
    let found = &candidate.found;
    let is_sorted = found.is_sorted || (!candidate.has_several_inputs() && streams(&found.node));
    let obstacle = found
        .stops_early
        .or(is_sorted.then_some("the operator above it relies on its order"));
    obstacle.or((found.scope == Scope::Partition)
        .then_some("the operator above it takes each partition by itself"))
}

impl ScanPlanner<'_> {
    /// Plans the scans of `tree`, and gives the rows of its leaves. `refusal` is what keeps the next scan from
    /// the device. `joins` has the id of the dynamic filter of each join above, and the rows below its other side.
    #[recursive::recursive]
    pub fn plan(&self, tree: &mut Tree, refusal: Option<&str>, joins: &[(u64, usize)]) -> usize {
        if tree.children.is_empty() {
            if tree.stock.is::<DataSourceExec>() {
                tree.scan = Some(refusal.map_or_else(
                    || self.offer(tree, joins),
                    |cause| Err(Unsupported(cause.into())),
                ));
            }
            // Only a join above a scan asks.
            return tree
                .offer()
                .map(|offer| offer.scan.statistics.rows)
                .or_else(|| tree.rows())
                .unwrap_or(usize::MAX);
        }
        let mut rows = 0_usize;
        for (index, child) in tree.children.iter_mut().enumerate() {
            let refusal = match &tree.candidate {
                Some(candidate) => {
                    let feed = &candidate.feeds[index];
                    let is_taken =
                        feed.source.children().is_empty() && Arc::ptr_eq(&feed.plan, &feed.source);
                    obstacle(candidate).or((!is_taken).then_some(GOES_TO_CPU))
                }
                None if tree.stock.children().len() == 1 => refusal,
                None => Some(GOES_TO_CPU),
            };
            let filters = (index == 1)
                .then(|| tree.stock.dynamic_expressions_produced())
                .into_iter()
                .flatten();
            let own = filters.filter_map(|filter| Some((filter.expression_id()?, rows)));
            let joins = Vec::from_iter(own.chain(joins.iter().copied()));
            rows = rows.saturating_add(self.plan(child, refusal, &joins));
        }
        rows
    }

    fn offer(&self, tree: &Tree, joins: &[(u64, usize)]) -> Lowered<ScanPlan> {
        let may_cache = !self.gpu.cache_limit.is_zero();
        let surroundings = Surroundings {
            runtime: self.runtime,
            cache: self.cache.as_ref().filter(|_| may_cache),
            may_cache,
        };
        let mut reading = ScanPlan {
            scan: Arc::new(Scan::of(&tree.stock, &surroundings)?),
            is_resident: true,
            may_be_cached: true,
        };
        let (scan, refuse) = (Arc::clone(&reading.scan), |cause: &str| {
            Err(Unsupported(cause.into()))
        });
        if scan.is_cached() && !scan.schema.fields().is_empty() {
            return Ok(reading);
        }
        // Until the card is open, only the session's own limit is known.
        let limit = self.gpu.budget.limit().unwrap_or(usize::MAX);
        let room = self
            .gpu
            .device()
            .map_or(limit, |device| self.gpu.account(device).room());
        let most_cached = self
            .cache
            .as_ref()
            .map_or_else(|| self.gpu.cache_limit.of(limit), Cache::most_bytes);
        let [bytes, lacking] = scan.bytes();
        let fits = Scan::fits(lacking, room);
        let may_be_cached =
            may_cache && fits && bytes <= most_cached && !scan.schema.fields().is_empty();
        let build_rows = scan
            .statistics
            .pruned_by
            .iter()
            .map(|id| joins.iter().find(|join| join.0 == *id).map(|join| join.1));
        let build_rows = build_rows.min();
        if tree.reading.may_stop {
            return refuse("a LIMIT may need few of its rows");
        } else if scan.statistics.files == 0 && !may_be_cached {
            return refuse("the cache cannot hold its rows");
        } else if build_rows == Some(None) {
            return refuse(
                "its rows are about in the order that is asked for, so the CPU reads few of them",
            );
        }
        let waits = build_rows
            .flatten()
            .is_some_and(|rows| rows <= scan.statistics.rows / WAITING_RATIO);
        (reading.is_resident, reading.may_be_cached) = (fits && !waits, may_be_cached);
        Ok(reading)
    }
}

pub(super) const GOES_TO_CPU: &str = "its rows go to an operator on the CPU";

/// Where each scan of `tree` is read. `is_taken` says that the nearest operator above it runs on the device.
#[recursive::recursive]
pub(super) fn placements(tree: &Tree, is_taken: bool, all: &mut Vec<Placement>) {
    let outcome = match &tree.scan {
        _ if tree.stock.is::<CudaScanExec>() => Some(Ok("it reads a pin")),
        Some(Ok(_)) if !is_taken => Some(Err(GOES_TO_CPU)),
        Some(Ok(reading)) => Some(Ok(match (reading.is_resident, reading.may_be_cached) {
            (true, _) if reading.scan.is_cached() => "its columns are cached",
            (true, true) => "its columns are loaded, and then cached",
            (true, false) => "its columns are loaded for this query",
            (false, true) => "the row groups that a join leaves are loaded, and then cached",
            (false, false) => "its row groups are decoded as they are needed",
        })),
        Some(Err(cause)) => Some(Err(cause.0.as_str())),
        None => None,
    };
    all.extend(outcome.map(|outcome| placement(&tree.stock, outcome)));
    let is_taken = tree
        .candidate
        .as_ref()
        .map_or(is_taken, |_| tree.placed.is_some());
    tree.children
        .iter()
        .for_each(|child| placements(child, is_taken, all));
}

fn placement(scan: &Plan, outcome: Result<&str, &str>) -> Placement {
    Placement {
        operator: "scan".into(),
        detail: format!(
            "columns={}",
            list(scan.schema().fields().iter().map(|field| field.name()))
        ),
        on_device: outcome.is_ok(),
        reason: outcome.unwrap_or_else(|cause| cause).into(),
        cpu_expressions: Vec::new(),
    }
}
