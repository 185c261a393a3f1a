//! Walks a stock plan from the top, and replaces what the device takes.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNode;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlanProperties, PlanProperties};

use super::Extent;
use super::fuse::{compute_on_host, fuse, hoisted};
use super::placement::{Placement, decide, origin};
use super::restore::{Needs, restore};
use super::window::Windows;
use crate::codegen::{Unsupported, sums_floats};
use crate::config::{CudaOptions, Mode};
use crate::device::Device;
use crate::exec::{CudaExec, Frame, Gpu, Operator, Origin, Plan, Scope, Stock, device_source};

/// A node of the stock plan, which outlives the rewrite.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct NodeId(*const ());

impl NodeId {
    pub fn of(plan: &Plan) -> Self {
        Self(Arc::as_ptr(plan).cast())
    }
}

/// A stock subplan that one device node could replace.
pub(super) struct Candidate<'a, O: Operator> {
    pub spec: O::Spec,
    /// The stock nodes that do the operator's work. The first stands for it in the placements.
    pub nodes: Vec<&'a Plan>,
    /// A plan that gives the node's rows, in as many partitions.
    pub stock: Plan,
    pub input: &'a Plan,
    pub scope: Scope,
    pub properties: Arc<PlanProperties>,
    pub is_sorted: bool,
    /// Why stock DataFusion does better, unless the input is on the device.
    pub stops_early: Option<&'static str>,
}

pub(super) struct Rewriter {
    gpu: Gpu,
    pub mode: Mode,
    extent: Extent,
    is_explaining: bool,
    pub repeatable_sums: bool,
    /// Whether the query's float sums run on the CPU. All must agree, or equal sums would differ.
    float_sums_are_stock: Arc<OnceLock<bool>>,
    /// Stock nodes that were made here, and are held so that their ids stay their own.
    pub made: Vec<Plan>,
    pub windows: Windows,
    /// A subplan is asked for once as a parent's source, and again if that parent stays stock.
    rewritten: HashMap<(NodeId, Needs), Plan>,
    /// The lower stages of operators that were placed as a whole.
    settled: HashSet<NodeId>,
    placements: Vec<(NodeId, Option<Placement>)>,
}

impl Rewriter {
    pub fn run(
        plan: &Plan,
        gpu: Gpu,
        options: &CudaOptions,
        extent: Extent,
    ) -> Result<(Plan, Vec<Placement>)> {
        let mut rewriter = Self {
            gpu,
            mode: options.mode,
            extent,
            is_explaining: options.report.is_some(),
            repeatable_sums: options.repeatable_sums,
            float_sums_are_stock: Arc::default(),
            made: Vec::new(),
            windows: Windows::find(plan)?,
            rewritten: HashMap::new(),
            settled: HashSet::new(),
            placements: Vec::new(),
        };
        let needs = match extent {
            Extent::Query => Needs::of_root(plan),
            Extent::Stage => Needs::ALL,
        };
        let plan = rewriter.rewrite(plan, needs)?;
        Ok((
            plan,
            rewriter
                .placements
                .into_iter()
                .filter_map(|placed| placed.1)
                .collect(),
        ))
    }

    #[recursive::recursive]
    pub fn rewrite(&mut self, node: &Plan, needs: Needs) -> Result<Plan> {
        if let Some(plan) = self.rewritten.get(&(NodeId::of(node), needs)) {
            return Ok(Arc::clone(plan));
        }
        let mut replacement = None;
        if !self.settled.contains(&NodeId::of(node)) {
            for replace in [Self::aggregate, Self::having, Self::top_k, Self::window] {
                if replacement.is_none() {
                    replacement = replace(self, node)?;
                }
            }
        }
        let plan = match replacement {
            Some(plan) => restore(plan, node, needs)?,
            None => {
                let children = node.children().into_iter().zip(needs.of_children(node));
                let children = children
                    .map(|(child, needs)| self.rewrite(child, needs))
                    .collect::<Result<_>>()?;
                self.without_bound(
                    node,
                    replace_children_if_necessary(Arc::clone(node), children)?,
                )?
            }
        };
        self.rewritten
            .insert((NodeId::of(node), needs), Arc::clone(&plan));
        Ok(plan)
    }

    /// Whether the rows of `node` may be made all together, and spread over its partitions anew.
    pub fn may_mix_partitions(&self, node: &Plan) -> bool {
        self.extent == Extent::Query || node.output_partitioning().partition_count() == 1
    }

    /// Whether `plan` would give its rows to a device parent on the device.
    pub fn is_on_device(&mut self, plan: &Plan) -> Result<bool> {
        let source = fuse(plan, Scope::Whole).source;
        Ok(device_source(&self.rewrite(&source, Needs::default())?).is_some())
    }

    pub fn is_placed_on_device(&self, node: NodeId) -> bool {
        self.placements.iter().any(|(id, placement)| {
            *id == node && placement.as_ref().is_some_and(|placed| placed.on_device)
        })
    }

    /// What a device node keeps of the subplan that it replaces. Over a pin, that would download it.
    pub fn fallback(&self, stock: &Plan, origin: Origin) -> Result<Option<Stock>> {
        if self.mode != Mode::Auto || origin.is_pinned {
            return Ok(None);
        }
        let has_float_sum = |node: &Plan| {
            let calls = node
                .downcast_ref::<AggregateExec>()
                .map(AggregateExec::aggr_expr);
            Ok(calls.into_iter().flatten().any(|call| sums_floats(call)))
        };
        Ok(Some(Stock {
            plan: Arc::clone(stock),
            is_taken: match self.repeatable_sums && stock.exists(has_float_sum)? {
                true => Arc::clone(&self.float_sums_are_stock),
                false => Arc::default(),
            },
        }))
    }

    /// The device node for `candidate`, if it is to run there. Either way, records why.
    pub fn place<O: Operator>(
        &mut self,
        operator: &str,
        candidate: Candidate<O>,
    ) -> Result<Option<Plan>> {
        let id = NodeId::of(candidate.nodes[0]);
        self.settled
            .extend(candidate.nodes[1..].iter().copied().map(NodeId::of));
        let slot = self
            .placements
            .iter()
            .position(|placed| placed.0 == id)
            .unwrap_or_else(|| {
                self.placements.push((id, None));
                self.placements.len() - 1
            });
        let detail: Vec<String> = O::describe(&candidate.spec)
            .into_iter()
            .map(|(key, value)| format!("{key}={value}"))
            .collect();
        let mut cpu_expressions = Vec::new();
        let (plan, reason) = match self.lower(candidate, &mut cpu_expressions)? {
            Ok((plan, reason)) => (Some(plan), reason),
            Err(Unsupported(reason)) => (None, reason),
        };
        cpu_expressions.retain(|_| plan.is_some());
        let (operator, detail) = (operator.to_owned(), detail.join(", "));
        self.placements[slot].1 = Some(Placement {
            operator,
            detail,
            on_device: plan.is_some(),
            reason,
            cpu_expressions,
        });
        Ok(plan)
    }

    fn lower<O: Operator>(
        &mut self,
        candidate: Candidate<O>,
        cpu_expressions: &mut Vec<String>,
    ) -> Result<Result<(Plan, String), Unsupported>> {
        let Candidate {
            spec,
            stock,
            input,
            scope,
            properties,
            is_sorted,
            stops_early,
            ..
        } = candidate;
        if input.boundedness().is_unbounded() && !is_sorted {
            return Ok(Err(Unsupported("its input is unbounded".into())));
        }
        let hoisted = hoisted(input, O::expressions(&spec));
        let mut fused = fuse(input, scope);
        cpu_expressions.extend(
            hoisted
                .iter()
                .map(|hoisted| hoisted.expr.to_string())
                .chain(fused.left_to_cpu),
        );
        if !hoisted.is_empty() {
            (fused.source, fused.steps, fused.spread) = (Arc::clone(input), Vec::new(), None);
        }
        let mut input = self.rewrite(
            &fused.source,
            if scope == Scope::Whole {
                Needs::default()
            } else {
                Needs::ALL
            },
        )?;
        if !hoisted.is_empty() {
            input = compute_on_host(input, &hoisted)?;
        }
        let is_on_device = scope == Scope::Whole && device_source(&input).is_some();
        if let Some(reason) = stops_early.filter(|_| !is_on_device) {
            return Ok(Err(Unsupported(reason.into())));
        }
        let origin = origin(&input, &fused.source);
        let decision = decide(self.mode, (&input, origin), O::is_light(&spec));
        if let Some(spread) = fused.spread.filter(|_| !is_on_device) {
            input = Arc::new(RepartitionExec::try_new(input, spread)?);
        }
        let frame = Frame {
            gpu: self.gpu.clone(),
            scope,
            input,
            origin,
            steps: fused.steps,
            hoisted,
            properties,
            stock: self.fallback(&stock, origin)?,
        };
        let placed = decision
            .and_then(|reason| Ok((Arc::new(CudaExec::<O>::new(spec, frame)?) as Plan, reason)));
        match placed.is_ok().then(|| Device::probe(self.gpu.ordinal)) {
            Some(Err(error)) if self.mode != Mode::Auto && !self.is_explaining => Err(error.into()),
            Some(Err(error)) => {
                Gpu::warn(&error);
                Ok(Err(Unsupported(error.to_string())))
            }
            _ => Ok(placed),
        }
    }
}
