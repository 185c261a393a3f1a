//! Walks a stock plan from the top, and replaces what the device takes.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNode;
use datafusion::physical_expr::Distribution;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::windows::BoundedWindowAggExec;
use datafusion::physical_plan::{ExecutionPlanProperties, PlanProperties};

use super::Extent;
use super::fuse::{compute_on_host, fuse, hoisted};
use super::placement::{Placement, compiles_soon, decide, origin};
use super::report::{Report, pinned_scan};
use super::restore::{Needs, restore};
use super::streaming::{Reading, streams};
use super::window::Windows;
use crate::codegen::{Unsupported, sums_floats};
use crate::config::{CudaOptions, Mode};
use crate::device::Device;
use crate::exec::{
    CudaExec, Fallback, Frame, Gpu, Operator, Origin, Plan, Requirements, Scope, device_source,
};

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
    mode: Mode,
    extent: Extent,
    /// The stock plan, and what it must meet.
    root: (Plan, Needs),
    batch_rows: usize,
    report: Option<Arc<Report>>,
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
    placements: Vec<(NodeId, Option<Placed>)>,
}

pub(super) struct Placed {
    pub placement: Placement,
    /// Whether it is on the CPU because on the device the query might never end. `strict` allows that.
    pub is_excused: bool,
}

impl Rewriter {
    pub fn run(
        plan: &Plan,
        gpu: Gpu,
        config: &ConfigOptions,
        extent: Extent,
    ) -> Result<(Plan, Vec<Placed>)> {
        let options = CudaOptions::of(config);
        let needs = match extent {
            Extent::Query => Needs::of_root(plan),
            Extent::Stage => Needs::ALL,
        };
        let mut rewriter = Self {
            gpu,
            mode: options.mode,
            extent,
            root: (Arc::clone(plan), needs),
            batch_rows: config.execution.batch_size.get(),
            report: options.report,
            repeatable_sums: options.repeatable_sums,
            float_sums_are_stock: Arc::default(),
            made: Vec::new(),
            windows: Windows::find(plan)?,
            rewritten: HashMap::new(),
            settled: HashSet::new(),
            placements: Vec::new(),
        };
        let plan = rewriter.rewrite(plan, needs)?;
        let placements = rewriter
            .placements
            .into_iter()
            .filter_map(|placed| placed.1);
        Ok((plan, placements.collect()))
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

    /// What a device node over the rows of `input` keeps of the `stock` subplan that it replaces.
    fn fallback(&self, stock: &Plan, input: &Plan, origin: Origin) -> Result<Option<Fallback>> {
        let has_float_sum = |node: &Plan| {
            let calls = node
                .downcast_ref::<AggregateExec>()
                .map(AggregateExec::aggr_expr);
            Ok(calls.into_iter().flatten().any(|call| sums_floats(call)))
        };
        let stands_in = match self.mode {
            Mode::Strict => return Ok(None),
            // Over a pin, it would download it.
            Mode::Auto if !origin.is_pinned => {
                match self.repeatable_sums && stock.exists(has_float_sum)? {
                    true => Some(Arc::clone(&self.float_sums_are_stock)),
                    false => Some(Arc::default()),
                }
            }
            _ => None,
        };
        Ok(Fallback::new(stock, input, stands_in))
    }

    /// Whether `node`, which streams from sorted input, stays on the CPU, as the device would gather
    /// all of its `rows`.
    fn keeps_streaming(&self, node: &Plan, reading: Reading, rows: Option<usize>) -> bool {
        match self.mode {
            Mode::Strict => reading.may_stop && rows.is_none_or(|rows| rows > self.batch_rows),
            // Restoring an order takes a sort on the host, and so memory that stock does not need.
            Mode::Always => {
                reading.may_stop || reading.in_order || node.is::<BoundedWindowAggExec>()
            }
            Mode::Auto | Mode::Off => self.mode == Mode::Auto,
        }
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
        let mut placed = Placed {
            placement: Placement {
                operator: operator.to_owned(),
                detail: detail.join(", "),
                on_device: false,
                reason: String::new(),
                cpu_expressions: Vec::new(),
            },
            is_excused: false,
        };
        let scan = self
            .report
            .as_ref()
            .and_then(|_| pinned_scan(candidate.input));
        let (plan, reason) = match self.lower(candidate, &mut placed)? {
            Ok((plan, reason)) => (Some(plan), reason),
            Err(Unsupported(reason)) => (None, reason),
        };
        let placement = &mut placed.placement;
        (placement.on_device, placement.reason) = (plan.is_some(), reason);
        if let Some(report) = &self.report {
            report.note_pins(placement, scan, plan.as_ref());
        }
        placement.cpu_expressions.retain(|_| plan.is_some());
        self.placements[slot].1 = Some(placed);
        Ok(plan)
    }

    fn lower<O: Operator>(
        &mut self,
        candidate: Candidate<O>,
        placed: &mut Placed,
    ) -> Result<Result<(Plan, String), Unsupported>> {
        let Candidate {
            spec,
            stock,
            input,
            scope,
            properties,
            is_sorted,
            stops_early,
            nodes,
        } = candidate;
        if input.boundedness().is_unbounded() && !is_sorted {
            return Ok(Err(Unsupported("its input is unbounded".into())));
        }
        let hoisted = hoisted(input, O::expressions(&spec));
        let mut fused = fuse(input, scope);
        placed.placement.cpu_expressions.extend(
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
        let mut reading = Reading::default();
        if streams(nodes[0]) {
            reading = Reading::of(nodes[0], &self.root.0, self.root.1);
            if !is_sorted && !is_on_device && self.keeps_streaming(nodes[0], reading, origin.rows) {
                placed.is_excused = true;
                return Ok(Err(Unsupported(
                    "its input is sorted by some of its keys, so the CPU streams".into(),
                )));
            }
        }
        let may_pin = !self
            .report
            .as_ref()
            .is_some_and(|report| report.has_unread_pins());
        let decision = decide(self.mode, (&input, origin), O::is_light(&spec), may_pin);
        if let Some(spread) = fused.spread.filter(|_| !is_on_device) {
            input = Arc::new(RepartitionExec::try_new(input, spread)?);
        }
        let requirements = nodes[0].input_distribution_requirements();
        let has_whole_groups = !matches!(
            requirements.child_distribution(0),
            Some(Distribution::UnspecifiedDistribution)
        );
        let frame = Frame {
            requirements: Requirements {
                partitioning: input.output_partitioning().clone(),
                has_whole_groups: has_whole_groups && scope == Scope::Partition,
                order: input.output_ordering().filter(|_| is_sorted).cloned(),
            },
            may_stop: reading.may_stop,
            gpu: self.gpu.clone(),
            scope,
            input,
            origin,
            steps: fused.steps,
            hoisted,
            properties,
            fallback: self.fallback(&stock, &fused.source, origin)?,
        };
        let lowered = decision.and_then(|reason| {
            let node = CudaExec::<O>::new(spec, frame)?;
            compiles_soon(self.mode, node.operator.compile_seconds())?;
            Ok((Arc::new(node) as Plan, reason))
        });
        match lowered.is_ok().then(|| Device::probe(self.gpu.ordinal)) {
            Some(Err(error)) if self.mode != Mode::Auto && self.report.is_none() => {
                Err(error.into())
            }
            Some(Err(error)) => {
                Gpu::warn(&error);
                Ok(Err(Unsupported(error.to_string())))
            }
            _ => Ok(lowered),
        }
    }
}
