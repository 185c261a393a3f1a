//! Finds the stock subplans that the device can run, replaces them, and records why.
//!
//! [`PinPlanner`] points scans at pins before DataFusion plans a query. [`CudaRule`] is the last
//! physical rule, and sees the plan that would otherwise run.

mod aggregate;
mod explain;
mod fuse;
mod pins;
mod placement;
mod projected;
mod report;
mod restore;
mod rewrite;
mod scans;
mod streaming;
mod top_k;
mod window;

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::{Result, plan_err};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::sanity_checker::SanityCheckPlan;

use self::rewrite::Rewriter;
use crate::config::{CudaOptions, Mode};
use crate::device::Budget;
use crate::exec::Plan;

pub(crate) use explain::explain;
pub(crate) use pins::PinPlanner;
pub use placement::Placement;
pub(crate) use report::Report;

/// What the plans that a rule gets are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Extent {
    Query,
    /// Some partitions of a part of a query. What reads them, and by which hash their rows were
    /// placed, is not known, so no row may change its partition.
    Stage,
}

#[derive(Debug)]
pub(crate) struct CudaRule {
    budget: Arc<Budget>,
    extent: Extent,
}

impl CudaRule {
    pub fn new(budget: Arc<Budget>, extent: Extent) -> Self {
        Self { budget, extent }
    }
}

impl PhysicalOptimizerRule for CudaRule {
    fn optimize(&self, stock: Plan, config: &ConfigOptions) -> Result<Plan> {
        let options = CudaOptions::of(config);
        if options.mode == Mode::Off && options.report.is_none() {
            return Ok(stock);
        }
        let (mut plan, mut placements) =
            Rewriter::run(&stock, options.gpu(&self.budget), config, self.extent)?;
        // The leaves of a stage need not declare the partitioning that they have.
        if self.extent == Extent::Query
            && !Arc::ptr_eq(&plan, &stock)
            && let Err(error) = SanityCheckPlan::new().optimize(Arc::clone(&plan), config)
        {
            log::debug!("a plan stays on the CPU: {error}");
            plan = stock;
            for placement in placements
                .iter_mut()
                .map(|placed| &mut placed.placement)
                .filter(|placement| placement.on_device)
            {
                placement.on_device = false;
                placement.reason =
                    "a node above it needs an order or a partitioning that the device cannot give"
                        .into();
            }
        }
        let refused = placements
            .iter()
            .find(|placed| !placed.placement.on_device && !placed.is_excused);
        if let Some(report) = &options.report {
            *report.placements.lock() = placements
                .into_iter()
                .map(|placed| placed.placement)
                .collect();
        } else if let Some(refused) = refused.filter(|_| options.mode == Mode::Strict) {
            let Placement {
                operator,
                detail,
                reason,
                ..
            } = &refused.placement;
            return plan_err!(
                "cuda.mode is strict, and the {operator} {detail} would run on the CPU: {reason}"
            );
        }
        Ok(plan)
    }

    fn name(&self) -> &str {
        "cuda"
    }

    fn schema_check(&self) -> bool {
        true
    }
}
