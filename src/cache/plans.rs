//! The optimized logical plans of a session's last queries.
//!
//! A query is still parsed, so that its plan shows each table, view and function as it is now. Each has a place for
//! its [physical plan](super::kept) too.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Weak};

use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::datasource::source_as_provider;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan, TableSource, Volatility};
use parking_lot::Mutex;

use super::KeptPlan;

const MOST_PLANS: usize = 256;
/// About what one of them may take.
const MOST_PLAN_BYTES: usize = 1 << 20;

#[derive(Debug, Default)]
pub(crate) struct Plans {
    hasher: RandomState,
    /// The last used comes first.
    entries: Mutex<VecDeque<Arc<Entry>>>,
}

/// Its plans scan [`Slot`]s, so that it keeps no table's rows alive.
#[derive(Debug)]
struct Entry {
    hash: u64,
    query: LogicalPlan,
    tables: Vec<Weak<dyn TableProvider>>,
    /// They are copied when they are set, as this shares them.
    options: Arc<ConfigOptions>,
    optimized: LogicalPlan,
    physical: Arc<KeptPlan>,
}

/// An optimized plan, whether it was known, and the place of its physical plan if it has one.
pub(crate) type Known = (LogicalPlan, bool, Option<Arc<KeptPlan>>);

/// Stands for one of a query's tables.
struct Slot(usize, SchemaRef);

impl TableSource for Slot {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.1)
    }
}

/// What two plans can differ in and yet be equal.
struct Unseen {
    /// What each scan reads.
    tables: Vec<(Arc<dyn TableSource>, Arc<dyn TableProvider>)>,
    /// Those of the literals, with their time zones.
    types: Vec<DataType>,
}

/// That of `plan`, if it is a query of a modest size that is optimized alike at any time.
fn unseen(plan: &LogicalPlan) -> Result<Option<Unseen>> {
    use LogicalPlan::{Analyze, Copy, Ddl, DescribeTable, Dml, Explain, Extension, Statement};
    let (mut tables, mut types, mut bytes) = (Vec::new(), Vec::new(), 0);
    let mut weigh = |expr: &Expr| {
        let volatility = match expr {
            Expr::ScalarFunction(call) => call.func.signature().volatility,
            Expr::HigherOrderFunction(call) => call.func.signature().volatility,
            _ => Volatility::Immutable,
        };
        types.extend(expr.as_literal().map(|value| value.data_type()));
        bytes += size_of::<Expr>() + expr.as_literal().map_or(0, |value| value.size());
        // A stable function, such as `now()`, becomes a literal.
        Ok(
            match volatility == Volatility::Stable || bytes > MOST_PLAN_BYTES {
                true => TreeNodeRecursion::Stop,
                false => TreeNodeRecursion::Continue,
            },
        )
    };
    let end = plan.apply_with_subqueries(|node| {
        match node {
            Analyze(_) | Copy(_) | Ddl(_) | DescribeTable(_) | Dml(_) | Explain(_)
            | Extension(_) | Statement(_) => {
                return Ok(TreeNodeRecursion::Stop);
            }
            LogicalPlan::TableScan(scan) => match source_as_provider(&scan.source) {
                Ok(provider) => tables.push((Arc::clone(&scan.source), provider)),
                Err(_) => return Ok(TreeNodeRecursion::Stop),
            },
            _ => {}
        }
        node.apply_expressions(|expr| expr.apply(&mut weigh))
    })?;
    Ok((end != TreeNodeRecursion::Stop).then_some(Unseen { tables, types }))
}

/// `plan`, whose scans read what `source` gives for them, unless it gives nothing for one.
fn with_sources(
    plan: &LogicalPlan,
    source: impl Fn(&TableScan) -> Option<Arc<dyn TableSource>>,
) -> Result<Option<LogicalPlan>> {
    let mut is_whole = true;
    let replaced = plan.clone().transform_up_with_subqueries(|mut node| {
        let LogicalPlan::TableScan(scan) = &mut node else {
            return Ok(Transformed::no(node));
        };
        match source(scan) {
            Some(source) => scan.source = source,
            None => is_whole = false,
        }
        Ok(Transformed::yes(node))
    })?;
    Ok(is_whole.then_some(replaced.data))
}

/// It changes with any of the rules of `state`, and with any function that they may look up.
fn rules_of(state: &SessionState) -> (Vec<usize>, usize) {
    fn address<T: ?Sized>(shared: &Arc<T>) -> usize {
        Arc::as_ptr(shared).addr()
    }
    let (analyzer, functions) = (
        state.analyzer(),
        state.scalar_functions().values().map(address),
    );
    let rules = analyzer
        .rules
        .iter()
        .map(address)
        .chain(analyzer.function_rewrites.iter().map(address))
        .chain(state.optimizers().iter().map(address));
    let functions = functions
        .chain(state.aggregate_functions().values().map(address))
        .chain(state.window_functions().values().map(address));
    (rules.collect(), functions.fold(0, usize::wrapping_add))
}

impl Plans {
    /// What `state` optimizes `query` to, unless it is not of the kind that is kept.
    pub fn optimized(&self, state: &SessionState, query: &LogicalPlan) -> Result<Option<Known>> {
        let Some(Unseen { tables, types }) = unseen(query)? else {
            return Ok(None);
        };
        let (hash, options) = (
            self.hasher.hash_one((query, types, rules_of(state))),
            state.config().options(),
        );
        let providers = Vec::from_iter(tables.iter().map(|table| Arc::downgrade(&table.1)));
        let is_same = |entry: &Entry| {
            entry.hash == hash
                && Arc::ptr_eq(&entry.options, options)
                && entry.query == *query
                && entry
                    .tables
                    .iter()
                    .zip(&providers)
                    .all(|(a, b)| a.ptr_eq(b))
        };
        if let Some(entry) = self.take(is_same) {
            let table = |scan: &TableScan| {
                let Slot(index, _) = scan.source.downcast_ref()?;
                Some(Arc::clone(&tables[*index].0))
            };
            let optimized = with_sources(&entry.optimized, table)?;
            return Ok(optimized.map(|plan| (plan, true, Some(Arc::clone(&entry.physical)))));
        }
        let optimized = state.optimize(query)?;
        let slot = |scan: &TableScan| {
            let index = tables
                .iter()
                .position(|table| Arc::ptr_eq(&table.0, &scan.source))?;
            Some(Arc::new(Slot(index, scan.source.schema())) as _)
        };
        let mut physical = None;
        if unseen(&optimized)?.is_some()
            && let (Some(query), Some(optimized)) =
                (with_sources(query, slot)?, with_sources(&optimized, slot)?)
        {
            let mut entries = self.entries.lock();
            entries.retain(|entry| entry.tables.iter().all(|table| table.strong_count() > 0));
            entries.truncate(MOST_PLANS - 1);
            entries.push_front(Arc::new(Entry {
                hash,
                query,
                tables: providers,
                options: Arc::clone(options),
                optimized,
                physical: Arc::clone(physical.insert(Arc::default())),
            }));
        }
        Ok(Some((optimized, false, physical)))
    }

    fn take(&self, is_wanted: impl Fn(&Entry) -> bool) -> Option<Arc<Entry>> {
        let mut entries = self.entries.lock();
        let index = entries.iter().position(|entry| is_wanted(entry))?;
        let entry = entries.remove(index)?;
        entries.push_front(Arc::clone(&entry));
        Some(entry)
    }
}
