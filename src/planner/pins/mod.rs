//! Points a query's scans at their pins, where a device node will read them.

mod projected;
mod provider;
mod reliance;
mod scans;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::execution::context::QueryPlanner;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{
    Expr, Limit, LogicalPlan, LogicalPlanBuilder, SkipType, Sort, TableProviderFilterPushDown,
    TableScan, WriteOp,
};
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use futures::future::{join, join_all};

use self::projected::with_projected_scans;
use self::provider::PinProvider;
use self::reliance::relied_on;
use self::scans::{replace_scans, scans_out_of_reach};
use super::cost::never_pays;
use super::query_session::QuerySession;
use super::recognise::only_passes_rows;
use super::rewrites::rewritten;
use super::{CudaRule, Optimized, Report};
use crate::cache::{Basis, Cache, KeptPlan, Pin, Pins, keep_listings_fresh};
use crate::pipeline::Plan;
use crate::plan::{CudaScanExec, Renewal, renewal, renewed, takes_device_input};
use crate::printed::type_name_of;
use crate::settings::{CudaOptions, Mode};

/// For the source of each scan that has a pin: the pin, and the table.
type Pinned = HashMap<usize, (Arc<Pin>, Arc<dyn TableProvider>)>;

/// Wraps the session's own planner.
#[derive(Debug)]
pub(crate) struct PinPlanner {
    inner: Option<Arc<dyn QueryPlanner + Send + Sync>>,
    pins: Arc<Pins>,
}

impl PinPlanner {
    pub fn new(inner: Option<Arc<dyn QueryPlanner + Send + Sync>>, pins: Arc<Pins>) -> Self {
        // DataFusion does not export the type of its own.
        let inner = inner.filter(|inner| type_name_of(inner) != "DefaultQueryPlanner");
        Self { inner, pins }
    }

    async fn plan(&self, plan: &LogicalPlan, session: &dyn Session) -> Result<Plan> {
        let flat;
        let plan = &*match CudaOptions::of(session.config_options()).mode {
            Mode::Off => Cow::Borrowed(plan),
            _ => {
                flat = rewritten(plan)?;
                with_projected_scans(&flat, session)?
            }
        };
        let (mut may_be_sorted, mut has_limit, mut has_offset) = (false, false, false);
        let skips = |limit: &Limit| !matches!(limit.get_skip_type(), Ok(SkipType::Literal(0)));
        plan.apply_with_subqueries(|node| {
            may_be_sorted |= matches!(node, LogicalPlan::Sort(_) | LogicalPlan::Extension(_));
            has_limit |= matches!(
                node,
                LogicalPlan::Limit(_) | LogicalPlan::Sort(Sort { fetch: Some(_), .. })
            );
            has_offset |= matches!(node, LogicalPlan::Limit(limit) if skips(limit));
            Ok(TreeNodeRecursion::Continue)
        })?;
        let is_off = CudaOptions::of(session.config_options()).mode == Mode::Off;
        let mut session = QuerySession::new(session, |rule| CudaRule {
            may_be_sorted,
            is_analyzed: matches!(plan, LogicalPlan::Analyze(_)),
            runtime: Some(Arc::clone(session.runtime_env())),
            ..rule.clone()
        });
        if !is_off {
            session.hide_constants();
        }
        if has_limit && may_be_sorted && !is_off {
            session.guard_sorted_files();
        }
        if has_offset && may_be_sorted && !is_off {
            session.fence_offsets();
        }
        let session = &session;
        match &self.inner {
            Some(inner) => inner.create_physical_plan(plan, session).await,
            None => {
                DefaultPhysicalPlanner::default()
                    .create_physical_plan(plan, session)
                    .await
            }
        }
    }

    /// As [`Self::plan`], from the plan that is `kept` if that is current, or from one that is kept now.
    async fn plan_or_renew(
        &self,
        kept: &Arc<KeptPlan>,
        plan: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<Plan> {
        if kept.is_worth_trying()
            && let Some(rule) = CudaRule::of(session)
            && let Some(basis) = Basis::of(plan, session).await
        {
            let gpu = rule.begin_query(session.config_options());
            gpu.device()
                .inspect(|device| Cache::new(&gpu, *device).tidy());
            let mut template = kept.get(&basis);
            if template.is_none() {
                let mut session = QuerySession::new(session, CudaRule::clone);
                session.skip_dynamic_filters();
                let plan = self.plan(plan, &session).await?;
                match renewal(&plan) {
                    Renewal::Now => kept.keep(basis, template.insert(plan)),
                    // Its scans load all their rows, where a join's filter would leave the cache some for ever.
                    Renewal::OnceCached(bytes) if kept.may_load(bytes) => return Ok(plan),
                    _ => {}
                }
            }
            if let Some(template) = template {
                return match renewed(&template, &kept.turn)? {
                    Some(copy) => Ok(copy),
                    None => self.plan(plan, session).await,
                };
            }
        }
        let plan = self.plan(plan, session).await?;
        kept.note(renewal(&plan) != Renewal::Never);
        Ok(plan)
    }

    /// The pins of the tables that `plan` scans. Those of the tables that it writes are dropped.
    async fn pins_for(&self, plan: &LogicalPlan, session: &dyn Session) -> Result<Pinned> {
        self.pins.drop_stale(session).await;
        let (mut scans, mut changes_rows) = (Vec::new(), false);
        plan.apply_with_subqueries(|node| {
            match node {
                LogicalPlan::TableScan(scan) => scans.push((
                    source_id(scan),
                    scan.table_name.clone(),
                    source_as_provider(&scan.source),
                )),
                LogicalPlan::Dml(write) => {
                    let is_insert = matches!(write.op, WriteOp::Insert(_));
                    changes_rows |= !is_insert;
                    // Other writes happen when they are planned, under EXPLAIN too.
                    if let Ok(target) = source_as_provider(&write.target)
                        && !(is_insert && matches!(plan, LogicalPlan::Explain(_)))
                    {
                        self.pins.drop_written(session, &write.table_name, &target);
                    }
                }
                _ => {}
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        let mut pins = HashMap::new();
        let (mode, mut rows) = (CudaOptions::of(session.config_options()).mode, 0_usize);
        if !changes_rows && mode != Mode::Off {
            for (id, table, provider) in scans {
                let pinned =
                    |provider| Some((self.pins.get(session, &table, &provider)?, provider));
                let Some((pin, provider)) = provider.ok().and_then(pinned) else {
                    rows = usize::MAX;
                    continue;
                };
                rows = rows.saturating_add(pin.table.rows);
                match pin.obstacle(&self.pins.gpu(session)) {
                    Some(cause) => note_unread(session, &pin, cause),
                    None => drop(pins.insert(id, (pin, provider))),
                }
            }
        }
        for (scan, cause) in relied_on(plan, session.config_options())? {
            if let Some((pin, _)) = pins.remove(&source_id(&scan)) {
                note_unread(session, &pin, cause.into());
            }
        }
        // Planning would find that too, and then have to start again without them.
        let cores = session.config().target_partitions();
        if mode == Mode::Auto && never_pays(rows, cores) && report_of(session).is_none() {
            pins.clear();
        }
        Ok(pins)
    }

    async fn plan_with(
        &self,
        pins: &Pinned,
        plan: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<Plan> {
        if pins.is_empty() {
            return self.plan(plan, session).await;
        }
        // Only the physical plan shows whether a device node reads a scan. A scan that none reads
        // goes back to its source, and the query is planned again.
        let (query, report) = (query_of(plan), report_of(session));
        let mut redirect = Redirect {
            pins,
            report,
            refused: BTreeSet::new(),
            offered: BTreeMap::new(),
            next_id: 0,
        };
        redirect.note_out_of_reach(query)?;
        loop {
            let trial = self.plan(&redirect.apply(query)?, session).await;
            if !redirect.refuse_unread(&trial) {
                return if std::ptr::eq(query, plan) {
                    trial
                } else {
                    self.plan(&redirect.apply(plan)?, session).await
                };
            }
        }
    }
}

fn report_of(session: &dyn Session) -> Option<Arc<Report>> {
    CudaRule::of(session)?.report.clone()
}

fn note_unread(session: &dyn Session, pin: &Pin, cause: String) {
    if let Some(report) = report_of(session) {
        report.note_unread(pin.name(), cause);
    }
}

#[async_trait]
impl QueryPlanner for PinPlanner {
    async fn create_physical_plan(
        &self,
        plan: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<Plan> {
        keep_listings_fresh(session.runtime_env());
        // A planner of the user's must see each query.
        let kept = Optimized::physical(plan).filter(|_| self.inner.is_none());
        let plan = &*Optimized::show(plan)?;
        let plan = match (self.pins.is_empty(), kept) {
            (true, Some(kept)) => self.plan_or_renew(kept, plan, session).await?,
            (true, None) => self.plan(plan, session).await?,
            (false, _) => self.plan_with_pins(plan, session).await?,
        };
        self.pins.planned.note(&plan);
        Ok(plan)
    }
}

impl PinPlanner {
    async fn plan_with_pins(&self, plan: &LogicalPlan, session: &dyn Session) -> Result<Plan> {
        let mut pins = self.pins_for(plan, session).await?;
        // Checking a large table takes as long as planning, so both go on at once.
        let checks = pins.iter().map(async |(id, (pin, table))| {
            let is_current = self.pins.keep_if_current(session, pin, table).await;
            if !is_current {
                note_unread(
                    session,
                    pin,
                    "it may be out of date, and was dropped".into(),
                );
            }
            (!is_current).then_some(*id)
        });
        let (stale, planned) = join(join_all(checks), self.plan_with(&pins, plan, session)).await;
        if stale.iter().all(Option::is_none) {
            return planned;
        }
        pins.retain(|id, _| !stale.contains(&Some(*id)));
        self.plan_with(&pins, plan, session).await
    }
}

/// The part of a statement that can be planned without any effect.
fn query_of(plan: &LogicalPlan) -> &LogicalPlan {
    match plan {
        LogicalPlan::Explain(explain) => query_of(&explain.plan),
        LogicalPlan::Analyze(analyze) => query_of(&analyze.input),
        LogicalPlan::Dml(write) => &write.input,
        LogicalPlan::Copy(copy) => &copy.input,
        query => query,
    }
}

/// The numbers of the pins' scans in `plan` that no device node takes, each with the node that does.
fn unread_scans(plan: &Plan) -> BTreeMap<usize, &str> {
    let (mut unread, mut unvisited) = (BTreeMap::new(), vec![(plan, false, "the query")]);
    while let Some((node, is_taken, reader)) = unvisited.pop() {
        if let Some(scan) = node.downcast_ref::<CudaScanExec>().filter(|_| !is_taken) {
            unread.insert(scan.id, reader);
        }
        let reader = if only_passes_rows(node) {
            reader
        } else {
            node.name()
        };
        unvisited.extend(
            node.children()
                .into_iter()
                .map(|child| (child, takes_device_input(node), reader)),
        );
    }
    unread
}

fn source_id(scan: &TableScan) -> usize {
    Arc::as_ptr(&scan.source).addr()
}

struct Redirect<'a> {
    pins: &'a Pinned,
    report: Option<Arc<Report>>,
    /// What the scans of the last plan were pointed at, by their numbers.
    offered: BTreeMap<usize, Arc<PinProvider>>,
    /// The numbers of the scans that keep their sources.
    refused: BTreeSet<usize>,
    next_id: usize,
}

impl Redirect<'_> {
    fn apply(&mut self, plan: &LogicalPlan) -> Result<LogicalPlan> {
        self.next_id = 0;
        self.offered.clear();
        replace_scans(plan, |scan| self.scan(scan))
    }

    fn note(&self, pin: &Pin, cause: impl FnOnce(&Report) -> String) {
        if let Some(report) = &self.report {
            report.note_unread(pin.name(), cause(report));
        }
    }

    fn note_out_of_reach(&self, query: &LogicalPlan) -> Result<()> {
        if self.report.is_some() {
            for (scan, operator) in scans_out_of_reach(query)? {
                if let Some((pin, _)) = self.pins.get(&source_id(&scan)) {
                    self.note(pin, |_| {
                        format!(
                            "its rows go to an operator on the CPU ({})",
                            operator.trim_end_matches([':', ' '])
                        )
                    });
                }
            }
        }
        Ok(())
    }

    /// Refuses the scans that `trial` does not read on the device, and says whether there are any.
    fn refuse_unread(&mut self, trial: &Result<Plan>) -> bool {
        let (unread, refused) = (trial.as_ref().map(unread_scans), self.refused.len());
        for (id, provider) in std::mem::take(&mut self.offered) {
            let cause = match unread.as_ref().map(|unread| unread.get(&id)) {
                Err(error) => format!("planning with it fails: {error}"),
                // A cluster's client sends the logical plan elsewhere.
                _ if !provider.was_scanned() => {
                    "the session's own planner does not scan it here".into()
                }
                Ok(Some(reader)) => format!("its rows go to an operator on the CPU ({reader})"),
                Ok(None) => continue,
            };
            self.note(&provider.pin, |report| report.refusal(id).unwrap_or(cause));
            self.refused.insert(id);
        }
        self.refused.len() > refused
    }

    fn scan(&mut self, scan: &TableScan) -> Result<Option<LogicalPlan>> {
        let id = self.next_id;
        self.next_id += 1;
        let Some((pin, _)) = self
            .pins
            .get(&source_id(scan))
            .filter(|_| !self.refused.contains(&id))
        else {
            return Ok(None);
        };
        if scan.fetch.is_some() {
            self.note(pin, |_| "its scan has a LIMIT".into());
            return Ok(None);
        }
        // A filter that the source promised to apply is nowhere else in the plan.
        let support = scan
            .source
            .supports_filters_pushdown(&Vec::from_iter(&scan.filters))?;
        let filters = scan
            .filters
            .iter()
            .zip(support)
            .filter(|(_, support)| *support == TableProviderFilterPushDown::Exact);
        let filter = conjunction(filters.map(|(filter, _)| filter.clone()));
        let schema = scan.source.schema();
        let mut columns = scan
            .projection
            .clone()
            .unwrap_or_else(|| (0..schema.fields().len()).collect());
        let filtered = filter
            .iter()
            .flat_map(Expr::column_refs)
            .map(|column| schema.index_of(&column.name));
        for index in filtered.collect::<Result<BTreeSet<_>, _>>()? {
            if !columns.contains(&index) {
                columns.push(index);
            }
        }
        let provider = match PinProvider::new(pin, id, &schema, &columns) {
            Ok(provider) => Arc::new(provider),
            Err(cause) => {
                self.note(pin, |_| cause);
                return Ok(None);
            }
        };
        self.offered.insert(id, Arc::clone(&provider));
        let source = provider_as_source(provider);
        let Some(filter) = filter else {
            return Ok(Some(LogicalPlan::TableScan(TableScan {
                source,
                ..scan.clone()
            })));
        };
        let filter = datafusion::logical_expr::expr_rewriter::unnormalize_col(filter);
        let wanted = scan
            .projected_schema
            .columns()
            .into_iter()
            .map(Expr::Column);
        LogicalPlanBuilder::scan(scan.table_name.clone(), source, Some(columns))?
            .filter(filter)?
            .project(wanted)?
            .build()
            .map(Some)
    }
}
