//! The physical plan of a query that comes again, for as long as its files are the same and their columns cached.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use datafusion::catalog::Session;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::datasource::listing::ListingTable;
use datafusion::datasource::listing::helpers::{expr_applicable_for_cols, pruned_partition_list};
use datafusion::datasource::source_as_provider;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::logical_expr::expr_rewriter::unnormalize_cols;
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan};
use datafusion::object_store::ObjectMeta;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use futures::TryStreamExt;
use futures::future::join_all;
use parking_lot::Mutex;

use crate::pipeline::Plan;
use crate::printed::prints_as;

/// A plan has a copy of each file's name and statistics.
pub(crate) const MOST_FILES: usize = 1024;
/// So many bytes load in the time that a run loses for lack of a kept plan.
const BYTES_BY_RUN: usize = 256 << 20;
/// The providers of `deltalake` and of the Python package. Each is one snapshot, whose files never change.
const SNAPSHOTS: [&str; 3] = [
    "DeltaScan { snapshot: Snapshot(Snapshot {",
    "DeltaScan { snapshot: EagerSnapshot(EagerSnapshot {",
    "LakeSnapshot { package: \"",
];

/// The places that have had a plan, and how often they have been emptied.
static KEPT: Mutex<Vec<Weak<KeptPlan>>> = Mutex::new(Vec::new());
static EPOCH: AtomicU64 = AtomicU64::new(0);

/// All that a physical plan was made from, beside its logical one.
#[derive(Debug)]
pub(crate) struct Basis {
    options: Arc<ConfigOptions>,
    runtime: Weak<RuntimeEnv>,
    rules: Vec<Weak<dyn PhysicalOptimizerRule + Send + Sync>>,
    /// Those of each scan.
    files: Vec<Vec<ObjectMeta>>,
    epoch: u64,
}

/// The files that `scan` would find now, if it is of a table of files. A snapshot needs none listed.
async fn files_of(scan: &TableScan, session: &dyn Session) -> Option<Vec<ObjectMeta>> {
    let provider = source_as_provider(&scan.source).ok()?;
    if prints_as(&provider, &SNAPSHOTS) {
        return Some(Vec::new());
    }
    let table = provider.downcast_ref::<ListingTable>()?;
    let (extension, columns) = (
        &table.options().file_extension,
        &table.options().table_partition_cols,
    );
    let names = Vec::from_iter(columns.iter().map(|column| column.0.as_str()));
    let prunes = |filter: &&Expr| !names.is_empty() && expr_applicable_for_cols(&names, filter);
    let (filters, mut files) = (
        unnormalize_cols(scan.filters.iter().filter(prunes).cloned()),
        Vec::new(),
    );
    for path in table.table_paths() {
        let store = session.runtime_env().object_store(path).ok()?;
        let listed = pruned_partition_list(session, &*store, path, &filters, extension, columns)
            .await
            .ok()?;
        files.extend(
            listed
                .map_ok(|file| file.object_meta)
                .try_collect::<Vec<_>>()
                .await
                .ok()?,
        );
    }
    files.sort_by(|a, b| a.location.cmp(&b.location));
    Some(files)
}

impl Basis {
    /// That of a plan that `session` makes of `plan` from now on, unless something else could change it.
    pub async fn of(plan: &LogicalPlan, session: &dyn Session) -> Option<Self> {
        let (epoch, mut scans) = (EPOCH.load(SeqCst), Vec::new());
        let end = plan.apply_with_subqueries(|node| {
            if let LogicalPlan::TableScan(scan) = node {
                scans.push(scan.clone());
            }
            node.apply_expressions(|expr| {
                Ok(
                    match expr.exists(|part| Ok(matches!(part, Expr::ScalarVariable(..))))? {
                        true => TreeNodeRecursion::Stop,
                        false => TreeNodeRecursion::Continue,
                    },
                )
            })
        });
        end.ok().filter(|end| *end != TreeNodeRecursion::Stop)?;
        let files = join_all(scans.iter().map(|scan| files_of(scan, session))).await;
        let files = files.into_iter().collect::<Option<Vec<_>>>()?;
        (files.iter().map(Vec::len).sum::<usize>() <= MOST_FILES).then(|| Self {
            options: Arc::clone(session.config().options()),
            runtime: Arc::downgrade(session.runtime_env()),
            rules: session
                .physical_optimizers()
                .iter()
                .map(Arc::downgrade)
                .collect(),
            files,
            epoch,
        })
    }

    fn is_same(&self, other: &Self) -> bool {
        let rules =
            |basis: &Self| Vec::from_iter(basis.rules.iter().map(|rule| rule.as_ptr().addr()));
        Arc::ptr_eq(&self.options, &other.options)
            && self.runtime.ptr_eq(&other.runtime)
            && (rules(self), &self.files) == (rules(other), &other.files)
    }
}

/// The place of one query's plan. That plan never runs: each run has a copy.
#[derive(Debug, Default)]
pub(crate) struct KeptPlan {
    state: Mutex<State>,
    /// A copy holds this if it must be the only one.
    pub turn: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Debug, Default)]
struct State {
    plan: Option<(Basis, Plan)>,
    /// The runs in a row whose plans could have been kept, had their columns been cached.
    near_misses: u32,
}

impl KeptPlan {
    /// Whether it has a plan, or may get one. A try that fails costs a planning, so tries become rarer.
    pub fn is_worth_trying(&self) -> bool {
        let state = self.state.lock();
        state.plan.is_some() || state.near_misses.is_power_of_two()
    }

    /// Whether the near misses have lost as much time as it takes to load so many `bytes`. If so, the next run tries again.
    pub fn may_load(&self, bytes: usize) -> bool {
        let mut state = self.state.lock();
        let repays = bytes / BYTES_BY_RUN < state.near_misses as usize;
        if repays {
            (state.plan, state.near_misses) = (None, 1);
        }
        repays
    }

    /// Notes a run that it has not served, and whether that was a near miss.
    pub fn note(&self, is_near: bool) {
        let mut state = self.state.lock();
        (state.plan, state.near_misses) = (
            None,
            state.near_misses.saturating_add(1) * u32::from(is_near),
        );
    }

    pub fn get(&self, basis: &Basis) -> Option<Plan> {
        let state = self.state.lock();
        let (_, plan) = state.plan.as_ref().filter(|kept| kept.0.is_same(basis))?;
        Some(Arc::clone(plan))
    }

    pub fn keep(self: &Arc<Self>, basis: Basis, plan: &Plan) {
        let mut kept = KEPT.lock();
        if basis.epoch == EPOCH.load(SeqCst) {
            kept.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(self));
            kept.push(Arc::downgrade(self));
            *self.state.lock() = State {
                plan: Some((basis, Arc::clone(plan))),
                near_misses: 1,
            };
        }
    }
}

/// Part of each entry of the cache. Plans were chosen for what was cached, and hold its dictionaries, so they go with it.
#[derive(Default)]
pub(super) struct DropsPlans {
    /// Only plans that scan a column of this name go, as when the entry gives way to a larger one of its column.
    pub only_of: Option<String>,
}

#[recursive::recursive]
fn scans(plan: &Plan, column: &str) -> bool {
    match &plan.children()[..] {
        [] => plan.schema().column_with_name(column).is_some(),
        children => children.iter().any(|child| scans(child, column)),
    }
}

impl Drop for DropsPlans {
    fn drop(&mut self) {
        EPOCH.fetch_add(1, SeqCst);
        let kept = Vec::from_iter(KEPT.lock().iter().filter_map(Weak::upgrade));
        let goes = |(_, plan): &mut (Basis, Plan)| {
            self.only_of.as_ref().is_none_or(|name| scans(plan, name))
        };
        for kept in kept {
            let _plan = kept.state.lock().plan.take_if(goes);
        }
    }
}
