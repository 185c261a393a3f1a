//! The stock plan that a device node replaced. It runs while the card is starting or full, and has the last word
//! when the node fails before its first row.

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DataFusionError, Result};
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::execution_plan::{replace_children_if_necessary, reset_plan_states};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::{ExecutionPlanProperties, PlanProperties};

use super::Stakes;
use super::arrange::{arranged, exchanged, is_by_exchange, is_by_keys};
use super::rerun::{can_run_again, rerun};
use crate::codegen::Expr;
use crate::pipeline::{HarmfulInput, Plan, is_device_fault, is_store_error};
use crate::settings::Mode;

#[derive(Clone, Debug)]
pub(crate) struct Fallback {
    plan: Plan,
    /// The nodes of `plan` whose rows the device node's inputs give, each with whether the plugin reads it by itself.
    sources: Vec<(Plan, bool)>,
    /// Whether the device node still has the input that it was planned with.
    is_current: bool,
    mode: Mode,
    /// They are there if it may run in the place of a card that is starting, or full.
    pub stakes: Option<Stakes>,
}

impl Fallback {
    pub fn new(
        plan: &Plan,
        sources: Vec<(Plan, bool)>,
        mode: Mode,
        stakes: Option<Stakes>,
    ) -> Self {
        Self {
            plan: Arc::clone(plan),
            sources,
            is_current: true,
            mode,
            stakes,
        }
    }

    /// The plans that give the rows of its sources, for a device node that has these `inputs`.
    fn inputs(&self, inputs: &[Plan]) -> Result<Vec<Plan>> {
        let inputs = self
            .sources
            .iter()
            .zip(inputs)
            .map(
                |((source, is_read), input)| match (self.is_current, is_read) {
                    (true, _) => Ok(Arc::clone(source)),
                    (false, true) => reset_plan_states(Arc::clone(source)),
                    (false, false) => Ok(Arc::clone(input)),
                },
            );
        inputs.collect()
    }

    /// The same, for a node whose input has been replaced or reset.
    pub(super) fn outdated(self) -> Self {
        Self {
            is_current: false,
            ..self
        }
    }

    /// A plan that gives the rows of a device node that has these `inputs` and `properties`.
    pub(super) fn plan(&self, inputs: &[Plan], properties: &PlanProperties) -> Result<Plan> {
        match self.is_current {
            true => Ok(Arc::clone(&self.plan)),
            false => {
                let sources =
                    Vec::from_iter(self.sources.iter().map(|source| Arc::clone(&source.0)));
                arranged(
                    rebuilt(&self.plan, &sources, &self.inputs(inputs)?, false)?,
                    properties,
                )
            }
        }
    }

    /// As [`Self::plan`], for `inputs` that have been read in part. There is none unless all their rows can be read again.
    pub(super) fn plan_again(
        &self,
        inputs: &[Plan],
        properties: &PlanProperties,
        options: &ConfigOptions,
    ) -> Result<Option<Plan>> {
        match self.inputs(inputs)?.iter().all(can_run_again) {
            true => rerun(self.plan(inputs, properties)?, &self.plan, options),
            false => Ok(None),
        }
    }

    /// As [`Self::plan`], for a run that may be dropped for the device's. It shares no state with that.
    pub(super) fn rival(
        &self,
        inputs: &[Plan],
        properties: &PlanProperties,
        options: &ConfigOptions,
    ) -> Option<Plan> {
        // An aggregate keeps its dynamic filter when it is reset, and would prune the device's scans by it.
        let has_filter = |node: &Plan| {
            Ok(node.is::<AggregateExec>() && !node.dynamic_expressions_produced().is_empty())
        };
        match self.is_current && !self.plan.exists(has_filter).ok()? {
            true => self.plan_again(inputs, properties, options).ok()?,
            false => None,
        }
    }

    /// Whether the stock plan has the last word after `error`. It may never read the row that failed, or need less memory.
    /// If it `may_stop`, a limit above may need only its first rows.
    pub(super) fn decides(&self, error: &DataFusionError, may_stop: bool) -> bool {
        match error.find_root() {
            _ if is_device_fault(error) => self.mode == Mode::Auto,
            DataFusionError::External(cause) if cause.is::<HarmfulInput>() => false,
            // A store is not asked twice for what the stock plan is sure to ask for too.
            _ if is_store_error(error) => {
                may_stop
                    || self
                        .plan
                        .exists(|node| Ok(may_skip_rows(node)))
                        .unwrap_or(true)
            }
            DataFusionError::ResourcesExhausted(_) | DataFusionError::Internal(_) => {
                self.mode != Mode::Strict
            }
            _ => true,
        }
    }
}

/// Whether `node` may leave some of its input, or of its files, unread.
fn may_skip_rows(node: &Plan) -> bool {
    let source = node.downcast_ref().map(DataSourceExec::data_source);
    let files = source.and_then(|source| source.downcast_ref::<FileScanConfig>());
    node.children().len() > 1
        || node.fetch().is_some()
        || files.is_some_and(|files| files.file_source.filter().is_some())
}

/// The stock `node` in a fresh state, with `inputs` in the place of its `sources`. It has one child, or one for each source.
/// If it `has_neighbour`, the same keys must lie in the same partitions of another input.
fn rebuilt(node: &Plan, sources: &[Plan], inputs: &[Plan], has_neighbour: bool) -> Result<Plan> {
    if let ([source], [input]) = (sources, inputs)
        && Arc::ptr_eq(node, source)
    {
        let (mut plan, schema) = (Arc::clone(input), source.schema());
        if plan.schema().fields().len() > schema.fields().len() {
            let columns = schema.fields().iter().enumerate().map(|(index, field)| {
                (
                    Arc::new(Column::new(field.name(), index)) as Expr,
                    field.name().clone(),
                )
            });
            plan = Arc::new(ProjectionExec::try_new(columns, plan)?);
        }
        // An input that has been spread anew is hashed, so one that its scan has partitioned must be too.
        let wanted = source.output_partitioning();
        if has_neighbour && is_by_keys(wanted) && !is_by_exchange(source) {
            plan = exchanged(plan, wanted, source.output_ordering().is_some())?;
        }
        return arranged(plan, source.properties());
    }
    let children = node.children();
    let has_neighbour = has_neighbour || children.len() > 1;
    let each = sources.len() / children.len().max(1);
    let below = children
        .into_iter()
        .zip(sources.chunks(each).zip(inputs.chunks(each)));
    let children =
        below.map(|(child, (sources, inputs))| rebuilt(child, sources, inputs, has_neighbour));
    replace_children_if_necessary(Arc::clone(node), children.collect::<Result<_>>()?)?.reset_state()
}
