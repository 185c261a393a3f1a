//! The stock plan that a device node replaced. It runs while the device is not ready, and when the
//! node runs out of memory before its first row.

use std::any::Any;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DataFusionError, Result};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::memory_pool::MemoryPool;
use datafusion::physical_expr::Partitioning;
use datafusion::physical_expr::expressions::{Column, DynamicFilterPhysicalExpr, lit};
use datafusion::physical_plan::PlanProperties;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::execution_plan::{replace_children_if_necessary, reset_plan_states};
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::memory::LazyMemoryExec;
use datafusion::physical_plan::placeholder_row::PlaceholderRowExec;
use datafusion::physical_plan::projection::ProjectionExec;
use futures::{StreamExt, TryStreamExt, future, stream};

use super::arrange::{arranged, partitioned};
use super::{CudaReadExec, CudaScanExec};
use crate::codegen::Expr;
use crate::pipeline::{HostStream, Plan, blocking};
use crate::source::MemorySource;

const LONGEST_WINDING_DOWN: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub(crate) struct Fallback {
    plan: Plan,
    /// The nodes of `plan` whose rows the device node's inputs give, each with whether the plugin reads it by itself.
    sources: Vec<(Plan, bool)>,
    /// Whether the device node still has the input that it was planned with.
    is_current: bool,
    pub stands_in: Option<StandIn>,
}

/// Lets the stock plan run in the device's place.
#[derive(Clone, Debug)]
pub(crate) struct StandIn {
    /// Whether it does. Nodes that must run in one place share this, and the first to start sets it.
    pub runs: Arc<OnceLock<bool>>,
    /// The seconds by which a device that is ready should be faster. If it is not, it only loads the cache.
    pub gain: f64,
}

impl Fallback {
    pub fn new(plan: &Plan, sources: Vec<(Plan, bool)>, stands_in: Option<StandIn>) -> Self {
        Self {
            plan: Arc::clone(plan),
            sources,
            is_current: true,
            stands_in,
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
                    (false, true) => Arc::clone(source).reset_state(),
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
                    rebuilt(&self.plan, &sources, &self.inputs(inputs)?)?,
                    properties,
                )
            }
        }
    }

    /// As [`Self::plan`], but in one partition, for `inputs` that have been read in part. There is
    /// none unless all their rows can be read again.
    pub(super) fn plan_again(
        &self,
        inputs: &[Plan],
        properties: &PlanProperties,
    ) -> Result<Option<Plan>> {
        for source in self.inputs(inputs)? {
            if source.exists(|node| Ok(!can_run_again(node)))? {
                return Ok(None);
            }
        }
        // Scans still hold the bounds that the first run gave them.
        for plan in inputs.iter().chain([&self.plan]) {
            plan.apply(|node| {
                for filter in node.dynamic_expressions_produced() {
                    let filter = filter as Arc<dyn Any + Send + Sync>;
                    if let Some(filter) = filter.downcast_ref::<DynamicFilterPhysicalExpr>() {
                        filter.update(lit(true))?;
                    }
                }
                Ok(TreeNodeRecursion::Continue)
            })?;
        }
        let plan = reset_plan_states(self.plan(inputs, properties)?)?;
        let in_order = properties.output_ordering().is_some();
        partitioned(plan, &Partitioning::UnknownPartitioning(1), in_order).map(Some)
    }
}

/// The stock `node` in a fresh state, with `inputs` in the place of its `sources`. It has one child, or one for each source.
fn rebuilt(node: &Plan, sources: &[Plan], inputs: &[Plan]) -> Result<Plan> {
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
        return arranged(plan, source.properties());
    }
    let children = node.children();
    let each = sources.len() / children.len().max(1);
    let below = children
        .into_iter()
        .zip(sources.chunks(each).zip(inputs.chunks(each)));
    let children = below.map(|(child, (sources, inputs))| rebuilt(child, sources, inputs));
    replace_children_if_necessary(Arc::clone(node), children.collect::<Result<_>>()?)?.reset_state()
}

fn can_run_again(node: &Plan) -> bool {
    if let Some(scan) = node.downcast_ref::<DataSourceExec>() {
        let source = scan.data_source();
        return source.is::<FileScanConfig>()
            || source.is::<MemorySourceConfig>()
            || source.is::<MemorySource>();
    }
    if node.children().is_empty() {
        return node.is::<CudaScanExec>()
            || node.is::<CudaReadExec>()
            || node.is::<LazyMemoryExec>()
            || node.is::<EmptyExec>()
            || node.is::<PlaceholderRowExec>();
    }
    // A limit that is still winding down could bound the second run's scans. A join's bounds are the same each time.
    node.is::<HashJoinExec>()
        || (node.fetch().is_none() && node.dynamic_expressions_produced().is_empty())
}

/// Whether one run of a node has started again on the CPU. Its first row settles that it will not.
#[derive(Clone, Default)]
pub(super) struct Restart(Arc<OnceLock<bool>>);

impl Restart {
    /// One partition's `batches`. If they lack memory before any partition has given a row, `again`
    /// gives all the node's rows here, and the other partitions end.
    pub fn guard(
        self,
        batches: HostStream,
        pool: Arc<dyn MemoryPool>,
        again: impl FnOnce() -> Result<Option<HostStream>> + Send + 'static,
    ) -> HostStream {
        let before = pool.reserved();
        let start = async move {
            let mut batches = batches.try_filter(|batch| future::ready(batch.num_rows() > 0));
            let Some(first) = batches.next().await else {
                return Ok(stream::empty().boxed());
            };
            let root = first.as_ref().err().map(DataFusionError::find_root);
            let is_full = matches!(root, Some(DataFusionError::ResourcesExhausted(_)));
            let mut is_first = false;
            let restarts = *self.0.get_or_init(|| {
                is_first = true;
                is_full
            });
            match first {
                Err(error) if restarts && is_first => {
                    drop(batches);
                    log::debug!("an operator starts again on the CPU: {error}");
                    let again = again()?.ok_or(error)?;
                    // The failed run's other tasks need a moment to give their memory back.
                    let deadline = Instant::now() + LONGEST_WINDING_DOWN;
                    while pool.reserved() > before && Instant::now() < deadline {
                        blocking(|| {
                            std::thread::sleep(Duration::from_millis(2));
                            Ok(())
                        })
                        .await?;
                    }
                    Result::<_>::Ok(again)
                }
                _ if restarts => Ok(stream::empty().boxed()),
                first => Ok(stream::iter([first]).chain(batches).boxed()),
            }
        };
        stream::once(start).try_flatten().boxed()
    }
}
