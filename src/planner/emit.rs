//! The last pass: builds the plan that runs, with what each parent needs of the nodes that changed.

use std::any::Any;
use std::cell::RefCell;
use std::sync::{Arc, OnceLock};

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNode;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::limit::LocalLimitExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlanProperties, PlanProperties};

use super::needs::{Needs, restore, whole_properties};
use super::place::Placed;
use super::recognise::{Candidate, Tree, fuse, projection_of};
use super::seam::{can_restore_partitioning, check};
use super::twins::TwinFinder;
use crate::codegen::sums_floats;
use crate::operators::{Aggregate, TopK};
use crate::pipeline::{Gpu, Pipeline, Plan};
use crate::plan::{
    CudaExec, CudaReadExec, Fallback, Position, Requirements, Scope, Stakes, offers_device_rows,
    with_bottom,
};
use crate::settings::{CudaOptions, Mode};
use crate::source::MemorySource;

pub(super) struct Emitter<'a> {
    pub gpu: &'a Gpu,
    pub options: &'a CudaOptions,
    /// Whether the query's float sums run on the CPU. All must agree, or equal sums would differ.
    pub float_sums_are_stock: Arc<OnceLock<bool>>,
    pub twins: RefCell<TwinFinder>,
}

/// A device node's work, and the stock plan and properties that go with it.
struct Work<'a> {
    pipeline: Pipeline,
    stock: &'a Plan,
    properties: Arc<PlanProperties>,
}

impl Emitter<'_> {
    /// The plan for `tree`. Unless it `feeds_device`, it is a stock plan wherever nothing was placed.
    #[recursive::recursive]
    pub fn emit(&self, tree: &Tree, needs: Needs, feeds_device: bool) -> Result<Plan> {
        let node = &tree.stock;
        if let (Some(candidate), Some(placed)) = (&tree.candidate, &tree.placed) {
            let found = &candidate.found;
            let work = Work {
                pipeline: placed.pipeline.clone(),
                stock: &found.stock,
                properties: Arc::clone(&found.properties),
            };
            let mut plan = self.device_node(tree, candidate, placed, work)?;
            if !Arc::ptr_eq(node, &found.node) {
                // The device node does the work of the merge at the top.
                plan = with_bottom(node.children()[0], &found.node, plan)?;
            }
            if let Some(rows) = node.fetch().filter(|_| candidate.has_several_inputs()) {
                plan = Arc::new(LocalLimitExec::new(plan, rows));
            }
            return in_place_of(node, plan, needs);
        }
        if let Some(plan) = self.having(tree, needs)? {
            return in_place_of(node, plan, needs);
        }
        if !feeds_device && let Some(scan) = MemorySource::as_stock(node)? {
            return Ok(scan);
        }
        if tree.children.is_empty() {
            return Ok(Arc::clone(node));
        }
        let children = tree.children.iter().zip(needs.of_children(node));
        let children = children.map(|(child, needs)| self.emit(child, needs, feeds_device));
        let plan =
            replace_children_if_necessary(Arc::clone(node), children.collect::<Result<_>>()?)?;
        match plan.downcast_ref() {
            Some(filter) if tree.only_bounds_window && is_top_k(tree.below_steps()) => {
                without_predicate(filter)
            }
            _ => Ok(plan),
        }
    }

    /// Fuses a filter, and the projections below it, into the aggregate that they follow.
    fn having(&self, tree: &Tree, needs: Needs) -> Result<Option<Plan>> {
        let bottom = Some(tree)
            .filter(|tree| tree.stock.is::<FilterExec>())
            .map(Tree::below_steps);
        let Some(
            bottom @ Tree {
                candidate: Some(candidate),
                placed: Some(placed),
                ..
            },
        ) = bottom
        else {
            return Ok(None);
        };
        let aggregate = (&*placed.pipeline.operator as &dyn Any).downcast_ref::<Aggregate>();
        let Some(aggregate) = aggregate.filter(|_| candidate.found.scope == Scope::Whole) else {
            return Ok(None);
        };
        let fused = fuse(&tree.stock, Scope::Whole, false);
        // The steps may drop the keys by which an order or a partitioning would be restored.
        let loses_order = needs.hidden_order && bottom.stock.output_ordering().is_some();
        let loses_partitioning = needs.partitioning && !can_restore_partitioning(&tree.stock);
        if loses_order || loses_partitioning || !Arc::ptr_eq(&fused.source, &bottom.stock) {
            return Ok(None);
        }
        let operator = Arc::new(Aggregate {
            having: fused.steps,
            ..aggregate.clone()
        });
        let Ok(pipeline) = Pipeline::bind(operator, placed.pipeline.inputs.clone()) else {
            return Ok(None);
        };
        let work = Work {
            pipeline,
            stock: &tree.stock,
            properties: whole_properties(&tree.stock, &[]),
        };
        self.device_node(bottom, candidate, placed, work).map(Some)
    }

    fn device_node(
        &self,
        tree: &Tree,
        candidate: &Candidate,
        placed: &Placed,
        work: Work,
    ) -> Result<Plan> {
        let found = &candidate.found;
        let needs = if found.scope == Scope::Whole {
            Needs::default()
        } else {
            Needs::ALL
        };
        let mut inputs = Vec::new();
        for (feed, source) in tree.feeds() {
            if let Some(offer) = source.offer() {
                let partitions = source.stock.output_partitioning().partition_count();
                inputs.push(Arc::new(CudaReadExec::new(
                    offer.clone(),
                    self.gpu.clone(),
                    partitions,
                )) as Plan);
                continue;
            }
            let mut input = with_bottom(&feed.plan, &feed.source, self.emit(source, needs, true)?)?;
            let is_on_device = candidate.can_take_on_device(feed) && offers_device_rows(&input);
            if let Some(spread) = feed.spread.clone().filter(|_| !is_on_device) {
                input = Arc::new(RepartitionExec::try_new(input, spread)?);
            }
            inputs.push(input);
        }
        let (input, sources) = (
            &inputs[0],
            tree.feeds()
                .map(|(feed, source)| (Arc::clone(&feed.source), source.offer().is_some())),
        );
        let position = Position {
            gpu: self.gpu.clone(),
            scope: found.scope,
            may_stop: tree.reading.may_stop && (found.is_sorted || candidate.has_several_inputs()),
            is_limited: tree.reading.may_stop,
            requirements: Requirements {
                partitioning: input.output_partitioning().clone(),
                has_whole_groups: candidate.needs_whole_groups(),
                order: input.output_ordering().filter(|_| found.is_sorted).cloned(),
            },
            properties: work.properties,
            fallback: self.fallback(work.stock, sources.collect(), placed)?,
            twins: (found.scope == Scope::Whole)
                .then(|| self.twins.borrow_mut().join(&work.pipeline, &inputs))
                .flatten(),
            inputs,
        };
        Ok(Arc::new(CudaExec::new(work.pipeline, position)))
    }

    /// What a device node over the rows of `sources` keeps of the `stock` subplan that it replaces.
    fn fallback(
        &self,
        stock: &Plan,
        sources: Vec<(Plan, bool)>,
        placed: &Placed,
    ) -> Result<Fallback> {
        let has_float_sum = |node: &Plan| {
            let calls = node.downcast_ref().map(AggregateExec::aggr_expr);
            Ok(calls.into_iter().flatten().any(|call| sums_floats(call)))
        };
        let has_float_sum = self.options.repeatable_sums && stock.exists(has_float_sum)?;
        // The stock plan over a pin would copy the table back to the host.
        let stakes =
            (self.options.mode == Mode::Auto && placed.origin.pins.is_empty()).then(|| Stakes {
                cost: placed.cost,
                is_stock: has_float_sum.then(|| Arc::clone(&self.float_sums_are_stock)),
            });
        Ok(Fallback::new(stock, sources, self.options.mode, stakes))
    }
}

fn in_place_of(stock: &Plan, device: Plan, needs: Needs) -> Result<Plan> {
    let replacement = restore(device, stock, needs)?;
    check(&replacement, stock, needs).map(|()| replacement)
}

fn is_top_k(tree: &Tree) -> bool {
    let placed = tree.placed.as_ref();
    placed.is_some_and(|placed| (&*placed.pipeline.operator as &dyn Any).is::<TopK>())
}

/// The input of `filter`, whose rows the device has filtered already, with the filter's columns.
fn without_predicate(filter: &FilterExec) -> Result<Plan> {
    let input = Arc::clone(filter.input());
    let Some(columns) = projection_of(filter) else {
        return Ok(input);
    };
    let schema = datafusion::physical_plan::ExecutionPlan::schema(filter);
    let names = schema.fields().iter().map(|field| field.name().clone());
    Ok(Arc::new(ProjectionExec::try_new(
        columns.into_iter().zip(names),
        input,
    )?))
}
