//! The first pass: finds the stock subplans that one device node could replace.

mod aggregate;
mod fuse;
mod join;
mod top_k;
mod union;
mod window;

use std::cell::OnceCell;
use std::sync::Arc;

use datafusion::common::{Result, internal_datafusion_err};
use datafusion::physical_expr::{Distribution, Partitioning};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::{ExecutionPlanProperties, PlanProperties};

use self::fuse::{below_exchange, compute_on_host, hoisted};
use super::Extent;
use super::place::Placed;
use super::scans::Offer;
use super::streaming::Reading;
use crate::codegen::{Input, Lowered};
use crate::pipeline::{DeviceOperator, Plan};
use crate::plan::{Scope, chain};
use crate::source::guessed_rows;

pub(super) use fuse::{fuse, only_passes_rows, projection_of};
pub(super) use union::is_union;

/// A stock plan, and what is known of each of its nodes.
pub(super) struct Tree {
    pub stock: Plan,
    pub children: Vec<Tree>,
    /// The device node that could take the place of this node, and of some below it.
    pub candidate: Option<Candidate>,
    pub placed: Option<Placed>,
    pub reading: Reading,
    /// The estimate of its rows, once that has been asked for.
    rows: OnceCell<Option<usize>>,
    /// If it is a scan: how the device would read it, or why not.
    pub scan: Option<Lowered<Offer>>,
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

/// An operator, with the work below it divided between its kernels and the CPU.
pub(super) struct Candidate {
    pub found: Found,
    pub feeds: Vec<Feed>,
    pub cpu_expressions: Vec<String>,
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
            let (hoisted, mut fused) = (
                hoisted(input, expressions.unwrap_or_default()),
                fuse(input, found.scope),
            );
            cpu_expressions.extend(
                hoisted
                    .iter()
                    .map(|hoisted| hoisted.expr.to_string())
                    .chain(fused.left_to_cpu),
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

    pub fn offer(&self) -> Option<&Offer> {
        self.scan.as_ref()?.as_ref().ok()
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

#[derive(Clone, Copy)]
pub(super) struct Recogniser {
    pub extent: Extent,
    pub repeatable_sums: bool,
}

impl Recogniser {
    pub fn recognise(self, plan: &Plan, reading: Reading) -> Result<Tree> {
        self.visit(plan, reading, None, None)
    }

    /// `node` is part of an operator above unless it is that one's `source`. A filter above passes no
    /// row whose rank in the next window is over `bound`.
    #[recursive::recursive]
    fn visit(
        self,
        node: &Plan,
        reading: Reading,
        source: Option<&Plan>,
        bound: Option<usize>,
    ) -> Result<Tree> {
        let is_read_on_device = source.is_some();
        let source = source.filter(|source| !Arc::ptr_eq(source, node));
        let found = match (source, bound) {
            (Some(_), _) => None,
            (None, Some(k)) if window::is_window(node) => self.window(node, k)?,
            // A stage's join or union must keep each row in its partition.
            (None, _) if node.children().len() > 1 => match self.extent {
                // Under a parent on the host, its rows would only pass through the device.
                Extent::Query if is_union(node) => is_read_on_device.then(|| union::union(node)),
                Extent::Query => join::join(node)?,
                Extent::Stage => None,
            },
            (None, _) => self
                .aggregate(node)?
                .map_or_else(|| self.top_k(node), |found| Ok(Some(found)))?,
        };
        let candidate = found.map(Candidate::new).transpose()?;
        let own_bound = window::bound_by(node);
        let passes_bound = node.is::<ProjectionExec>() || below_exchange(node).is_some();
        let bound = own_bound
            .map(|bound| bound.k)
            .or(bound.filter(|_| passes_bound));
        let children = node
            .children()
            .into_iter()
            .zip(reading.of_children(node))
            .enumerate();
        let children = children.map(|(index, (child, reading))| {
            let own = candidate
                .as_ref()
                .map(|candidate| &candidate.feeds[index].source);
            self.visit(child, reading, source.or(own), bound)
        });
        Ok(Tree {
            stock: Arc::clone(node),
            children: children.collect::<Result<_>>()?,
            only_bounds_window: own_bound.is_some_and(|bound| bound.is_all),
            candidate,
            placed: None,
            rows: OnceCell::new(),
            scan: None,
            reading,
        })
    }

    /// Whether the rows of `node` may be made all together, and spread over its partitions anew.
    fn may_mix_partitions(self, node: &Plan) -> bool {
        self.extent == Extent::Query || node.output_partitioning().partition_count() == 1
    }
}
