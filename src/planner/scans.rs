//! Decides how each stock scan would be read, should the operator above it run on the device.

use std::fmt;
use std::sync::Arc;

use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::placeholder_row::PlaceholderRowExec;
use datafusion::physical_plan::work_table::WorkTableExec;

use super::Placement;
use super::recognise::{Candidate, Feed, Tree, only_passes_rows};
use super::streaming::streams;
use crate::cache::Cache;
use crate::codegen::{Lowered, Unsupported};
use crate::pipeline::{Gpu, Plan, list};
use crate::plan::{CudaScanExec, ScanPlan, Scope, offers_device_rows};
use crate::source::{Scan, Surroundings, inputs_of, is_wrapped_scan};

/// A scan waits for the keys of a join's other side if it has at least so many times the rows of that.
const WAITING_RATIO: usize = 16;
/// A scan is large if it takes over one part in so many of the device's room.
const LARGE_SHARE: usize = 16;
/// Columns that the cache will not keep are held whole up to so many bytes, and else stream. On an H200, TPC-H from
/// Parquet takes a sixth longer if all stream. CSV always streams, as the query then runs while it is read.
const MOST_HELD_BYTES: usize = 2 << 30;

pub(super) struct ScanPlanner<'a> {
    pub gpu: &'a Gpu,
    pub runtime: Option<&'a RuntimeEnv>,
    pub cache: Option<Cache>,
}

/// What keeps a scan from the device. Each name is that of the operator above it.
#[derive(Clone, Copy)]
pub(super) enum Refusal<'a> {
    Result,
    Reader(&'a str),
    StopsEarly(&'a str),
    Order(&'a str),
    Partitions(&'a str),
}

impl fmt::Display for Refusal<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Result => write!(f, "its rows go to the query's result, on the host"),
            Self::Reader(name) => write!(f, "its rows go to an operator on the CPU ({name})"),
            Self::StopsEarly(name) => write!(f, "the {name} above it may need few of its rows"),
            Self::Order(name) => write!(f, "the {name} above it relies on its order"),
            Self::Partitions(name) => {
                write!(f, "the {name} above it takes each partition by itself")
            }
        }
    }
}

/// Why `candidate` takes no scan's rows on the device by `feed`, if it does not.
fn obstacle<'a>(candidate: &'a Candidate, feed: &'a Feed) -> Option<Refusal<'a>> {
    let (found, name) = (&candidate.found, candidate.found.operator.names().1);
    if found.stops_early.is_some() {
        Some(Refusal::StopsEarly(name))
    } else if found.is_sorted || (!candidate.has_several_inputs() && streams(&found.node)) {
        Some(Refusal::Order(name))
    } else if found.scope == Scope::Partition {
        Some(Refusal::Partitions(name))
    } else {
        let is_taken = inputs_of(&feed.source).is_empty() && Arc::ptr_eq(&feed.plan, &feed.source);
        (!is_taken).then(|| Refusal::Reader(feed.plan.name()))
    }
}

/// Whether `leaf` gives the rows of a table, and is not the plugin's own.
fn is_stock_scan(leaf: &Plan) -> bool {
    !(leaf.is::<EmptyExec>()
        || leaf.is::<PlaceholderRowExec>()
        || leaf.is::<WorkTableExec>()
        || offers_device_rows(leaf))
}

impl ScanPlanner<'_> {
    /// Plans the scans of `tree`, and gives the rows of its leaves. `refusal` is what keeps the next scan from
    /// the device. `joins` has the id of the dynamic filter of each join above, and the rows below its other side.
    #[recursive::recursive]
    pub fn plan(&self, tree: &mut Tree, refusal: Option<Refusal>, joins: &[(u64, usize)]) -> usize {
        if tree.children.is_empty() {
            if is_stock_scan(&tree.stock) {
                tree.scan = Some(
                    match refusal.filter(|_| {
                        tree.stock.is::<DataSourceExec>() || is_wrapped_scan(&tree.stock)
                    }) {
                        Some(cause) => Err(Unsupported(cause.to_string())),
                        None => self.offer(tree, joins),
                    },
                );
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
                Some(candidate) => obstacle(candidate, &candidate.feeds[index]),
                None if tree.is_part || only_passes_rows(&tree.stock) => refusal,
                None => Some(Refusal::Reader(tree.stock.name())),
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
        let (scan, room) = (Scan::of(&tree.stock, &surroundings)?, self.gpu.room());
        let [bytes, lacking] = scan.bytes();
        let mut reading = ScanPlan {
            scan: Arc::new(scan),
            is_resident: true,
            is_large: bytes > room / LARGE_SHARE,
            may_be_cached: true,
        };
        let (scan, refuse) = (Arc::clone(&reading.scan), |cause: &str| {
            Err(Unsupported(cause.into()))
        });
        if scan.is_cached() && !scan.schema.fields().is_empty() {
            return Ok(reading);
        }
        let limit = self.gpu.budget.limit().unwrap_or(usize::MAX);
        let most_cached = self
            .cache
            .as_ref()
            .map_or_else(|| self.gpu.cache_limit.of(limit), Cache::most_bytes);
        let fits = Scan::fits(lacking, room);
        let goes_in_parts = may_cache && !scan.schema.fields().is_empty();
        let may_be_cached = goes_in_parts && fits && bytes <= most_cached;
        let build_rows = scan
            .statistics
            .pruned_by
            .iter()
            .map(|id| joins.iter().find(|join| join.0 == *id).map(|join| join.1));
        let build_rows = build_rows.min();
        if tree.reading.may_stop {
            return refuse("a LIMIT may need few of its rows");
        } else if !scan.statistics.is_decoded && !may_be_cached && (fits || !goes_in_parts) {
            return refuse("the cache cannot hold its rows");
        } else if build_rows == Some(None) {
            return refuse(
                "its rows are about in the order that is asked for, so the CPU reads few of them",
            );
        }
        let waits = build_rows
            .flatten()
            .is_some_and(|rows| rows <= scan.statistics.rows / WAITING_RATIO);
        let is_held =
            may_be_cached || (fits && bytes <= MOST_HELD_BYTES && !scan.statistics.is_text);
        (reading.is_resident, reading.may_be_cached) = (is_held && !waits, may_be_cached);
        Ok(reading)
    }
}

/// Where each scan of `tree` is read. `cpu_reader` names the nearest candidate above it, if that stays on the CPU.
#[recursive::recursive]
pub(super) fn placements(tree: &Tree, cpu_reader: Option<&str>, all: &mut Vec<Placement>) {
    let outcome = match (&tree.scan, cpu_reader) {
        _ if tree.stock.is::<CudaScanExec>() => Some(Ok("it reads a pin")),
        (Some(Ok(_)), Some(reader)) => Some(Err(Refusal::Reader(reader).to_string())),
        (Some(Ok(plan)), None) => Some(Ok(match (plan.is_resident, plan.may_be_cached) {
            (true, _) if plan.scan.is_cached() => "its columns are cached",
            (true, true) => "its columns are loaded, and then cached",
            (true, false) => "its columns are loaded for this query",
            (false, true) => "the row groups that a join leaves are loaded, and then cached",
            (false, false) => "its rows are read in parts, as they are needed",
        })),
        (Some(Err(cause)), _) => Some(Err(cause.0.clone())),
        (None, _) => None,
    };
    all.extend(outcome.map(|outcome| placement(&tree.stock, outcome)));
    let cpu_reader = match &tree.candidate {
        Some(candidate) => tree.placed.is_none().then(|| candidate.found.node.name()),
        None => cpu_reader,
    };
    for child in &tree.children {
        placements(child, cpu_reader, all);
    }
}

fn placement(scan: &Plan, outcome: Result<&str, String>) -> Placement {
    let columns = list(scan.schema().fields().iter().map(|field| field.name()));
    let on_device = outcome.is_ok();
    let reason = outcome.map_or_else(|cause| cause, Into::into);
    Placement {
        on_device,
        ..Placement::on_cpu("scan", format!("columns={columns}"), reason)
    }
}
