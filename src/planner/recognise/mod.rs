//! The first pass: finds the stock subplans that one device node could replace.

mod aggregate;
mod filter;
mod fuse;
mod join;
mod kept;
mod left_over;
mod ranks;
mod sort;
mod top_k;
mod union;
mod unnest;
mod window;

use std::cell::OnceCell;
use std::sync::Arc;

use datafusion::common::{Result, internal_datafusion_err};
use datafusion::physical_expr::{Distribution, Partitioning};
use datafusion::physical_plan::joins::SortMergeJoinExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::windows::BoundedWindowAggExec;
use datafusion::physical_plan::{ExecutionPlanProperties, PlanProperties};

use self::fuse::{below_exchange, compute_on_host, draws, hoisted};
use self::left_over::left_over;
use super::needs::{Needs, whole_properties};
use super::place::Placed;
use super::seam::{can_restore_partitioning, may_hold_order};
use super::streaming::{Reading, streams};
use super::{Extent, Placement};
use crate::codegen::{Input, Lowered};
use crate::pipeline::{DeviceOperator, Plan};
use crate::plan::{ScanPlan, Scope, chain};
use crate::source::{guessed_rows, inputs_of};

pub(super) use fuse::{fuse, only_passes_rows, projection_of};
pub(super) use kept::with_top_step;
pub(super) use union::is_union;

/// A stock plan, and what is known of each of its nodes.
pub(super) struct Tree {
    pub stock: Plan,
    pub children: Vec<Tree>,
    /// The device node that could take the place of this node, and of some below it.
    pub candidate: Option<Candidate>,
    pub placed: Option<Placed>,
    /// Whether that of a node above would take its place.
    pub is_part: bool,
    /// Why it stays on the CPU, if it is a join, a sort or a window that no device node could replace.
    pub left_over: Option<Placement>,
    pub reading: Reading,
    /// The estimate of its rows, once that has been asked for.
    rows: OnceCell<Option<usize>>,
    /// If it is a scan: how the device would read it, or why not.
    pub scan: Option<Lowered<ScanPlan>>,
    /// Whether it is a filter that does nothing but bound the window below it.
    pub only_bounds_window: bool,
}

/// An operator, as it stands in a stock plan.
pub(super) struct Found {
    pub operator: Arc<dyn DeviceOperator>,
    /// The node of the stock plan that gives its rows. Only projections lie above it in the match.
    pub node: Plan,
    /// A plan that gives the same rows, in as many partitions as the device node.
    pub stock: Plan,
    pub inputs: Vec<Plan>,
    pub scope: Scope,
    pub properties: Arc<PlanProperties>,
    pub is_sorted: bool,
    /// Why stock DataFusion does better, unless the input is on the device.
    pub stops_early: Option<&'static str>,
}

impl Found {
    /// An `operator` that takes the place of just `node`, and gives rows as its `inputs` do, in no order.
    fn streaming(operator: Arc<dyn DeviceOperator>, node: &Plan, inputs: Vec<Plan>) -> Self {
        Self {
            operator,
            node: Arc::clone(node),
            stock: Arc::clone(node),
            inputs,
            scope: Scope::Whole,
            properties: whole_properties(node, &[]),
            is_sorted: false,
            stops_early: None,
        }
    }

    /// Whether it has no use for an order of its input, although the stock node may have.
    fn takes_any_order(&self) -> bool {
        self.scope == Scope::Whole && self.stops_early.is_none() && !streams(&self.node)
    }
}

/// An operator, with the work below it divided between its kernels and the CPU.
pub(super) struct Candidate {
    pub found: Found,
    pub feeds: Vec<Feed>,
    pub cpu_expressions: Vec<String>,
    /// Why the nodes above it keep it on the CPU, if they do.
    pub obstacle: Option<String>,
}

/// One input of a candidate.
pub(super) struct Feed {
    /// The node of the stock plan that it reads, and that node below any that the operator adds.
    pub source: Plan,
    pub plan: Plan,
    /// The rows of `plan` from the host, and the steps that are fused in.
    pub input: Input,
    /// A round robin that was fused away, and that would spread the copying of host rows.
    pub spread: Option<Partitioning>,
}

impl Candidate {
    fn new(found: Found) -> Result<Self> {
        let (mut feeds, mut cpu_expressions) = (Vec::new(), Vec::new());
        for (input, child) in found.inputs.iter().zip(found.node.children()) {
            // The expressions of a join are of several inputs.
            let expressions = (found.inputs.len() == 1).then(|| found.operator.expressions());
            let (expressions, mut fused) = (
                expressions.unwrap_or_default(),
                fuse(input, found.scope, found.operator.may_draw()),
            );
            let hoisted = hoisted(input, expressions, &mut fused.demands);
            cpu_expressions.extend(
                hoisted
                    .iter()
                    .map(|hoisted| hoisted.expr.to_string())
                    .chain(fused.left_to_cpu)
                    .chain(fused.demands.by_stock),
            );
            if !hoisted.is_empty() {
                fused.source = compute_on_host(Arc::clone(input), &hoisted)?;
                (fused.steps, fused.spread) = (Vec::new(), None);
            }
            let source =
                chain(&fused.source).find(|node| chain(child).any(|own| Arc::ptr_eq(own, node)));
            feeds.push(Feed {
                source: Arc::clone(
                    source.ok_or_else(|| internal_datafusion_err!("an operator has no source"))?,
                ),
                input: Input {
                    hoisted,
                    ..Input::on_host(fused.source.schema(), fused.steps)
                },
                plan: fused.source,
                spread: fused.spread,
            });
        }
        Ok(Self {
            found,
            feeds,
            cpu_expressions,
            obstacle: None,
        })
    }

    /// Whether it is a join or a union.
    pub fn has_several_inputs(&self) -> bool {
        self.feeds.len() > 1
    }

    /// Whether it reads all partitions of the source of `feed`, with nothing between.
    pub fn can_take_on_device(&self, feed: &Feed) -> bool {
        self.found.scope == Scope::Whole && Arc::ptr_eq(&feed.plan, &feed.source)
    }

    /// Whether a group must lie in one partition of its input.
    pub fn needs_whole_groups(&self) -> bool {
        let requirements = self.found.node.input_distribution_requirements();
        self.found.scope == Scope::Partition
            && !matches!(
                requirements.child_distribution(0),
                Some(Distribution::UnspecifiedDistribution)
            )
    }
}

impl Tree {
    /// Each feed of its candidate, with the part of the tree for that one's source.
    pub fn feeds(&self) -> impl Iterator<Item = (&Feed, &Self)> {
        let feeds = self.candidate.iter().flat_map(|candidate| &candidate.feeds);
        feeds.zip(&self.children).map(|(feed, mut tree)| {
            while !Arc::ptr_eq(&tree.stock, &feed.source) {
                tree = &tree.children[0];
            }
            (feed, tree)
        })
    }

    pub fn rows(&self) -> Option<usize> {
        *self.rows.get_or_init(|| guessed_rows(&self.stock))
    }

    pub fn offer(&self) -> Option<&ScanPlan> {
        self.scan.as_ref()?.as_ref().ok()
    }

    /// Whether a placed node mixes partitions that a stock node relies on, and that no exchange restores.
    #[recursive::recursive]
    pub fn moves_rows(&self, needs: Needs, extent: Extent) -> bool {
        let placed = self.placed.as_ref().and(self.candidate.as_ref());
        if placed.is_some_and(|candidate| candidate.found.scope == Scope::Whole) {
            let mut sources = self.feeds().map(|(_, source)| source);
            return !may_mix(&self.stock, needs, extent)
                || sources.any(|source| source.moves_rows(Needs::default(), extent));
        }
        let mut children = self.children.iter().zip(needs.of_children(&self.stock));
        children.any(|(child, needs)| child.moves_rows(needs, extent))
    }

    /// The seconds that its placed nodes should save, unless one reads a pin, and so cannot do without the card.
    #[recursive::recursive]
    pub fn gain_of_waiting(&self) -> Option<f64> {
        let below: f64 = self
            .children
            .iter()
            .map(Self::gain_of_waiting)
            .sum::<Option<f64>>()?;
        match &self.placed {
            Some(placed) => placed
                .origin
                .pins
                .is_empty()
                .then(|| placed.cost.gain().max(below)),
            None => Some(below),
        }
    }

    /// The first node below that does more than pass rows on.
    pub fn below_steps(&self) -> &Self {
        let mut tree = self;
        while only_passes_rows(&tree.stock) {
            tree = &tree.children[0];
        }
        tree
    }
}

/// Whether the rows of `node` may be made all together, and spread over its partitions anew.
fn may_mix(node: &Plan, needs: Needs, extent: Extent) -> bool {
    let is_query = extent == Extent::Query;
    match node.output_partitioning().partition_count() {
        0 => is_query,
        1 => true,
        _ => !needs.partitioning || (is_query && can_restore_partitioning(node)),
    }
}

#[derive(Clone, Copy)]
pub(super) struct Recogniser {
    pub extent: Extent,
    pub repeatable_sums: bool,
    pub is_auto: bool,
    /// Whether the next node is the top one, of a query whose rows are to stay on the device.
    pub keeps_rows: bool,
    /// False for a query with no `ORDER BY`, in whose plan no order stands in for a sort.
    pub may_be_sorted: bool,
    /// Whether a candidate that takes its input whole is counted on to run, so that the rows below it may
    /// change their partitions. See [`Tree::moves_rows`].
    pub trusts_readers: bool,
}

impl Recogniser {
    pub fn recognise(self, plan: &Plan, reading: Reading) -> Result<Tree> {
        self.visit(plan, (reading, "the query's result"), None, None)
    }

    /// `node` lies below one feed of a `reader`, and is part of that operator unless it is the feed's source.
    /// A filter above passes no row whose rank in the next window is over `bound`. `asker` names the node that
    /// the needs of `reading` come from.
    #[recursive::recursive]
    fn visit(
        self,
        node: &Plan,
        (mut reading, asker): (Reading, &str),
        reader: Option<(&Candidate, usize)>,
        bound: Option<usize>,
    ) -> Result<Tree> {
        // If the reader stays on the CPU after all, it gets its order restored.
        let keeps_order = !reader.is_some_and(|(reader, _)| reader.found.takes_any_order());
        reading.needs.order &= keeps_order;
        reading.needs.hidden_order &= keeps_order;
        let is_whole = reader.is_some_and(|(reader, _)| reader.found.scope == Scope::Whole);
        reading.needs.partitioning &= !(is_whole && self.trusts_readers);
        let is_read_on_device = reader.is_some();
        let reader =
            reader.filter(|(reader, feed)| !Arc::ptr_eq(&reader.feeds[*feed].source, node));
        let found = match reader {
            Some(_) => None,
            None if self.keeps_rows => self.kept(node),
            None => self.find(node, reading, is_read_on_device, bound)?,
        };
        let mut candidate = found.map(Candidate::new).transpose()?;
        if let Some(candidate) = candidate.as_mut().filter(|it| it.has_several_inputs()) {
            if self.passes_order_on(node, reading.needs) {
                candidate.obstacle = Some(format!("{asker} needs the order of its input"));
            } else if is_union(node) && reading.may_stop {
                candidate.obstacle = Some("a LIMIT may need only some of its inputs".into());
            }
        }
        let left_over = (reader.is_none() && candidate.is_none())
            .then(|| left_over(node, asker, may_mix(node, reading.needs, self.extent)))
            .flatten();
        let asker = match node.fetch().is_none() && only_passes_rows(node)
            || node.is::<SortPreservingMergeExec>()
        {
            true => asker,
            false => node.name(),
        };
        let own_bound = ranks::bound_by(node);
        let passes_bound = node.is::<ProjectionExec>() || below_exchange(node).is_some();
        let bound = own_bound
            .map(|bound| bound.k)
            .or(bound.filter(|_| passes_bound));
        let children = inputs_of(node)
            .into_iter()
            .zip(reading.of_children(node))
            .enumerate();
        let children = children.map(|(index, (child, reading))| {
            let own = candidate.as_ref().map(|candidate| (candidate, index));
            Self {
                keeps_rows: false,
                ..self
            }
            .visit(child, (reading, asker), reader.or(own), bound)
        });
        Ok(Tree {
            stock: Arc::clone(node),
            children: children.collect::<Result<_>>()?,
            only_bounds_window: own_bound.is_some_and(|bound| bound.is_all),
            candidate,
            placed: None,
            is_part: reader.is_some(),
            left_over,
            rows: OnceCell::new(),
            scan: None,
            reading,
        })
    }

    /// Whether the rows of `node` may be in the order of an `ORDER BY`.
    fn may_be_in_order(self, node: &Plan) -> bool {
        self.may_be_sorted && may_hold_order(node, self.extent != Extent::Query)
    }

    /// Whether the nodes above `node`, or its own `fetch`, may rely on the order that it keeps of its input.
    fn passes_order_on(self, node: &Plan, needs: Needs) -> bool {
        (needs.order && node.output_ordering().is_some())
            || ((needs.hidden_order || node.fetch().is_some()) && self.may_be_in_order(node))
    }

    /// The operator whose top is `node`, if there is one.
    fn find(
        self,
        node: &Plan,
        reading: Reading,
        is_read_on_device: bool,
        bound: Option<usize>,
    ) -> Result<Option<Found>> {
        let is_query = self.extent == Extent::Query;
        let may_mix = may_mix(node, reading.needs, self.extent);
        let has_observer = node
            .downcast_ref()
            .and_then(BoundedWindowAggExec::state_observer)
            .is_some();
        if let Some(k) = bound.filter(|_| ranks::is_window(node))
            && !has_observer
            && let Some(found) = ranks::top_k_per_group(node, k, may_mix)?
        {
            return Ok(Some(found));
        }
        if let Some(found) = self.aggregate(node, may_mix)? {
            return Ok(Some(found));
        }
        if let Some(found) = self.top_k(node, may_mix)? {
            return Ok(Some(found));
        }
        // Under a parent on the host, the rows of a union or a limit would only pass through the device.
        let may_pass = is_query && is_read_on_device;
        // In a query, stock gives a filter's first rows sooner, if many pass. A stage's are read only once it has ended.
        let may_filter = (!is_query || filter::is_search(node))
            && !is_read_on_device
            && filter::is_of_scan(node);
        let may_stream = || !reading.may_stop && !self.passes_order_on(node, reading.needs);
        Ok(match node.children().len() {
            _ if !may_mix || has_observer => None,
            _ if is_union(node) => may_pass.then(|| union::union(node)),
            // A cluster merges where a hash table would not fit.
            2 if !is_query && node.is::<SortMergeJoinExec>() => None,
            2 => join::join(node)?,
            _ => self
                .sort(node)?
                .or_else(|| self.window(node, bound))
                .or_else(|| may_pass.then(|| self.limit(node))?)
                .or_else(|| (may_pass && may_stream()).then(|| unnest::unnest(node))?)
                .or_else(|| {
                    ((may_filter || (may_pass && draws(node))) && may_stream())
                        .then(|| filter::steps(node))
                }),
        })
    }
}
