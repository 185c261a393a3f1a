//! The first pass: finds the stock subplans that one device node could replace.

mod aggregate;
mod fuse;
mod top_k;
mod window;

use std::sync::Arc;

use datafusion::common::{Result, internal_datafusion_err};
use datafusion::physical_expr::{Distribution, Partitioning};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::{ExecutionPlanProperties, PlanProperties};

use self::fuse::{below_exchange, compute_on_host, hoisted};
use super::Extent;
use super::place::Placed;
use crate::codegen::Input;
use crate::pipeline::{DeviceOperator, Plan};
use crate::plan::{Scope, chain};

pub(super) use fuse::{fuse, only_passes_rows, projection_of};

/// A stock plan, and what is known of each of its nodes.
pub(super) struct Tree {
    pub stock: Plan,
    pub children: Vec<Tree>,
    /// The device node that could take the place of this node, and of some below it.
    pub candidate: Option<Candidate>,
    pub placed: Option<Placed>,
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
    pub input: Plan,
    pub scope: Scope,
    pub properties: Arc<PlanProperties>,
    pub is_sorted: bool,
    /// Why stock DataFusion does better, unless the input is on the device.
    pub stops_early: Option<&'static str>,
}

/// An operator, with the work below it divided between its kernels and the CPU.
pub(super) struct Candidate {
    pub found: Found,
    /// The node of the stock plan that it reads, and that node below any that the operator adds.
    pub source: Plan,
    pub feed: Plan,
    /// The rows of `feed` from the host, and the steps that are fused in.
    pub input: Input,
    /// A round robin that was fused away, and that would spread the copying of host rows.
    pub spread: Option<Partitioning>,
    pub cpu_expressions: Vec<String>,
}

impl Candidate {
    fn new(found: Found) -> Result<Self> {
        let hoisted = hoisted(&found.input, found.operator.expressions());
        let mut fused = fuse(&found.input, found.scope);
        let cpu_expressions = hoisted.iter().map(|hoisted| hoisted.expr.to_string());
        let cpu_expressions = cpu_expressions.chain(fused.left_to_cpu).collect();
        if !hoisted.is_empty() {
            fused.source = compute_on_host(Arc::clone(&found.input), &hoisted)?;
            (fused.steps, fused.spread) = (Vec::new(), None);
        }
        let is_stock = |node: &&Plan| chain(&found.node).any(|own| Arc::ptr_eq(own, node));
        let source = chain(&fused.source).find(is_stock);
        let source = source.ok_or_else(|| internal_datafusion_err!("an operator has no source"))?;
        Ok(Self {
            source: Arc::clone(source),
            input: Input {
                hoisted,
                ..Input::on_host(fused.source.schema(), fused.steps)
            },
            feed: fused.source,
            spread: fused.spread,
            cpu_expressions,
            found,
        })
    }

    /// Whether it reads all partitions of its source, with nothing between.
    pub fn can_take_device_input(&self) -> bool {
        self.found.scope == Scope::Whole && Arc::ptr_eq(&self.feed, &self.source)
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
    /// The part of the tree for `node`, from which only nodes with one child keep this one.
    pub fn at(&self, node: &Plan) -> &Self {
        let mut tree = self;
        while !Arc::ptr_eq(&tree.stock, node) {
            tree = &tree.children[0];
        }
        tree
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
    pub fn recognise(self, plan: &Plan) -> Result<Tree> {
        self.visit(plan, None, None)
    }

    /// `node` is part of an operator above unless it is that one's `source`. A filter above passes no
    /// row whose rank in the next window is over `bound`.
    #[recursive::recursive]
    fn visit(self, node: &Plan, source: Option<&Plan>, bound: Option<usize>) -> Result<Tree> {
        let source = source.filter(|source| !Arc::ptr_eq(source, node));
        let found = match (source, bound) {
            (Some(_), _) => None,
            (None, Some(k)) if window::is_window(node) => self.window(node, k)?,
            (None, _) => self
                .aggregate(node)?
                .map_or_else(|| self.top_k(node), |found| Ok(Some(found)))?,
        };
        let candidate = found.map(Candidate::new).transpose()?;
        let source = source.or(candidate.as_ref().map(|candidate| &candidate.source));
        let own_bound = window::bound_by(node);
        let passes_bound = node.is::<ProjectionExec>() || below_exchange(node).is_some();
        let bound = own_bound
            .map(|bound| bound.k)
            .or(bound.filter(|_| passes_bound));
        let children = node
            .children()
            .into_iter()
            .map(|child| self.visit(child, source, bound));
        Ok(Tree {
            stock: Arc::clone(node),
            children: children.collect::<Result<_>>()?,
            only_bounds_window: own_bound.is_some_and(|bound| bound.is_all),
            candidate,
            placed: None,
        })
    }

    /// Whether the rows of `node` may be made all together, and spread over its partitions anew.
    fn may_mix_partitions(self, node: &Plan) -> bool {
        self.extent == Extent::Query || node.output_partitioning().partition_count() == 1
    }
}
