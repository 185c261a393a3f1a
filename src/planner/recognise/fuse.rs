//! Splits what lies below an operator into the work that its kernel takes on, and a source.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::physical_expr::Partitioning;
use datafusion::physical_expr::expressions::{CaseExpr, Column};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;

use crate::codegen::{Expr, Hoisted, Step, check, resolve};
use crate::pipeline::Plan;
use crate::plan::Scope;

pub(in crate::planner) struct Fused {
    pub source: Plan,
    pub steps: Vec<Step>,
    /// A round robin that was passed, and that would spread the copying of a host source too.
    pub spread: Option<Partitioning>,
    /// The expressions that ended the fusion.
    pub left_to_cpu: Vec<String>,
    pub demands: Demands,
}

/// Each pass that derives a column takes a launch, and memory. Stock nodes compute what needs more than so many.
const MOST_PASSES: usize = 32;

/// What an operator's expressions need, beside its own kernels.
#[derive(Default)]
pub(in crate::planner) struct Demands {
    may_draw: bool,
    passes: usize,
    pub by_stock: Vec<String>,
}

impl Demands {
    /// Adds those of `expr`, unless the operator cannot take it on.
    fn admit(&mut self, expr: &Expr, schema: &SchemaRef) -> bool {
        let support = check(expr, schema, self.may_draw).ok();
        let support = support.filter(|support| self.passes + support.passes <= MOST_PASSES);
        let admitted = support.map(|support| {
            self.passes += support.passes;
            self.by_stock.extend(support.by_stock);
        });
        admitted.is_some()
    }
}

/// The child of a node that only moves rows between partitions.
pub(super) fn below_exchange(plan: &Plan) -> Option<&Plan> {
    let is_exchange = plan.is::<RepartitionExec>()
        || plan.is::<CoalescePartitionsExec>()
        || plan.is::<CooperativeExec>();
    (is_exchange && plan.fetch().is_none()).then(|| plan.children()[0])
}

/// Whether `plan` is a filter, a projection or an exchange.
pub(in crate::planner) fn only_passes_rows(plan: &Plan) -> bool {
    plan.is::<FilterExec>() || plan.is::<ProjectionExec>() || below_exchange(plan).is_some()
}

/// The first node from `plan` down that does more than pass rows on.
pub(super) fn below_steps(mut plan: &Plan) -> &Plan {
    while only_passes_rows(plan) {
        plan = plan.children()[0];
    }
    plan
}

/// `plan` without the exchanges and full sorts at its top, for a parent that needs neither.
pub(super) fn without_arranging(mut plan: &Plan) -> &Plan {
    let mut below = plan;
    loop {
        let is_sort = plan.is::<SortExec>() || plan.is::<SortPreservingMergeExec>();
        if is_sort && plan.fetch().is_none() {
            plan = plan.children()[0];
            below = plan;
        } else if let Some(child) = below_exchange(plan) {
            plan = child;
        } else {
            return below;
        }
    }
}

/// `plan` without the full sorts at its top that leave each row in its partition.
pub(super) fn without_sorts(mut plan: &Plan) -> &Plan {
    let sorts_apart = |sort: &SortExec| sort.preserve_partitioning() && sort.fetch().is_none();
    while plan.downcast_ref().is_some_and(sorts_apart) {
        plan = plan.children()[0];
    }
    plan
}

/// The columns that `filter` passes on, unless it passes all.
pub(in crate::planner) fn projection_of(filter: &FilterExec) -> Option<Vec<Expr>> {
    let schema = filter.input().schema();
    let column = |index: &usize| Arc::new(Column::new(schema.field(*index).name(), *index)) as Expr;
    Some(filter.projection().as_ref()?.iter().map(column).collect())
}

/// What a filter or a projection does, last step first.
fn steps_of(plan: &Plan) -> Option<Vec<Step>> {
    if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
        let expressions = projection
            .expr()
            .iter()
            .map(|column| Arc::clone(&column.expr));
        return Some(vec![Step::Project(expressions.collect(), plan.schema())]);
    }
    let filter = plan
        .downcast_ref::<FilterExec>()
        .filter(|filter| filter.fetch().is_none())?;
    let projection = projection_of(filter).map(|columns| Step::Project(columns, plan.schema()));
    Some(
        projection
            .into_iter()
            .chain([Step::Filter(Arc::clone(filter.predicate()))])
            .collect(),
    )
}

/// Whether `plan` is a filter or a projection that the device has, but only in an operator that may draw.
pub(super) fn draws(plan: &Plan) -> bool {
    let steps = steps_of(plan).unwrap_or_default();
    let mut all = steps.iter().flat_map(Step::computations);
    all.clone().any(is_volatile)
        && all.all(|expr| check(expr, &plan.children()[0].schema(), true).is_ok())
}

pub(in crate::planner) fn fuse(plan: &Plan, scope: Scope, may_draw: bool) -> Fused {
    let mut fused = Fused {
        source: Arc::clone(plan),
        steps: Vec::new(),
        spread: None,
        left_to_cpu: Vec::new(),
        demands: Demands {
            may_draw,
            ..Demands::default()
        },
    };
    loop {
        let source = &fused.source;
        if !may_draw && draws(source) {
            break;
        } else if let Some(steps) = steps_of(source) {
            let schema = source.children()[0].schema();
            let lacking = steps
                .iter()
                .flat_map(Step::computations)
                .filter(|expr| !fused.demands.admit(expr, &schema));
            fused.left_to_cpu.extend(lacking.map(ToString::to_string));
            if !fused.left_to_cpu.is_empty() {
                break;
            }
            fused.steps.extend(steps);
        } else if scope == Scope::Partition || below_exchange(source).is_none() {
            break;
        } else if let Some(exchange) = source.downcast_ref::<RepartitionExec>()
            && let spread @ Partitioning::RoundRobinBatch(_) = exchange.partitioning()
        {
            fused.spread = Some(spread.clone());
        }
        fused.source = Arc::clone(source.children()[0]);
    }
    fused.steps.reverse();
    fused
}

/// Those of an operator's `expressions` that the device lacks, each with a column for its values
/// that follows the columns of `input`. Those that have no filter come first.
pub(super) fn hoisted(
    input: &Plan,
    mut expressions: Vec<(Expr, Option<Expr>)>,
    demands: &mut Demands,
) -> Vec<Hoisted> {
    let (schema, mut hoisted) = (input.schema(), Vec::<Hoisted>::new());
    expressions.sort_by_key(|(_, filter)| filter.is_some());
    for (expr, filter) in expressions {
        let is_new = !hoisted
            .iter()
            .any(|other| other.holds(&expr, filter.as_ref()));
        if is_new && !expr.is::<Column>() && !demands.admit(&expr, &schema) {
            let index = schema.fields().len() + hoisted.len();
            hoisted.push(Hoisted {
                expr,
                filter,
                column: Arc::new(Column::new(&format!("__cuda_{index}"), index)),
            });
        }
    }
    hoisted
}

/// Stock nodes that append the `hoisted` columns. They lie above the filters of `input`, and keep
/// each expression's own guard, so none of them sees a row that it did not see before. A guard that
/// is hoisted too is computed once.
pub(super) fn compute_on_host(mut input: Plan, hoisted: &[Hoisted]) -> Result<Plan> {
    for layer in hoisted.chunk_by(|a, b| a.filter.is_some() == b.filter.is_some()) {
        let schema = input.schema();
        let fields = schema.fields().iter().enumerate();
        let mut columns: Vec<(Expr, String)> = fields
            .map(|(index, field)| {
                (
                    Arc::new(Column::new(field.name(), index)) as Expr,
                    field.name().clone(),
                )
            })
            .collect();
        for Hoisted { expr, filter, .. } in layer.iter().cloned() {
            let expr = match filter.map(|filter| resolve(hoisted, &filter, None)) {
                Some(guard) => Arc::new(CaseExpr::try_new(None, vec![(guard, expr)], None)?),
                None => expr,
            };
            columns.push((expr, format!("__cuda_{}", columns.len())));
        }
        input = Arc::new(ProjectionExec::try_new(columns, input)?);
    }
    Ok(input)
}
