//! Finds the stock subplans that the device can run, replaces them, and records why.
//!
//! [`PinPlanner`] points scans at pins before DataFusion plans a query. [`CudaRule`] is the last
//! physical rule, and sees the plan that would otherwise run. It works in three passes: `recognise`,
//! `place` and `emit`.

mod constants;
mod cost;
mod emit;
mod late_sorts;
mod needs;
mod offsets;
mod optimized;
mod origin;
mod pins;
mod place;
mod query_session;
mod recognise;
mod report;
mod rewrites;
mod scans;
mod seam;
mod sorted_files;
mod streaming;
mod twins;

use std::any::Any;
use std::sync::Arc;

use datafusion::catalog::Session;
use datafusion::common::config::ConfigOptions;
use datafusion::common::{Result, plan_err};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::sanity_checker::SanityCheckPlan;
use datafusion::physical_plan::ExecutionPlanProperties;

use self::cost::Machine;
use self::emit::Emitter;
use self::late_sorts::with_late_sorts;
use self::needs::Needs;
use self::place::{Placer, Verdict};
use self::recognise::{Recogniser, Tree, with_top_step};
use self::scans::{Refusal, ScanPlanner};
use self::streaming::Reading;
use crate::cache::{Cache, CacheUser};
use crate::device::Budget;
use crate::pipeline::{Gpu, Plan};
use crate::plan::{start, start_for, with_whole_write};
use crate::settings::{CudaOptions, Mode};

pub(crate) use constants::HideConstants;
pub(crate) use optimized::Optimized;
pub(crate) use pins::PinPlanner;
pub use place::Placement;
pub(crate) use report::Report;

pub(crate) type Rule = Arc<dyn PhysicalOptimizerRule + Send + Sync>;

/// What the plans that a rule gets are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Extent {
    Query,
    /// Some partitions of a part of a query. Other tasks have the rest, so no exchange here could give
    /// rows their partitions back. They change them only where nothing relies on that, here or in later stages.
    Stage {
        keeps_partitions: bool,
    },
}

#[derive(Clone, Debug)]
pub(crate) struct CudaRule {
    budget: Arc<Budget>,
    extent: Extent,
    /// False for a query with no `ORDER BY`. A physical plan does not show whether its order was asked
    /// for or is an accident.
    may_be_sorted: bool,
    /// Whether the query is that of an `EXPLAIN ANALYZE`, whose node the rule does not see.
    is_analyzed: bool,
    /// That of the query, which has the footers of its files.
    runtime: Option<Arc<RuntimeEnv>>,
    /// Where `cuda_explain` has planning leave its decisions.
    report: Option<Arc<Report>>,
    /// Whether the query's rows are to stay on the device.
    keeps_rows: bool,
    /// A rule for stages has no session to keep the cache alive.
    _cache: Arc<CacheUser>,
}

impl CudaRule {
    pub fn new(budget: Arc<Budget>, extent: Extent) -> Self {
        Self {
            budget,
            extent,
            may_be_sorted: true,
            is_analyzed: false,
            runtime: None,
            report: None,
            keeps_rows: false,
            _cache: Arc::default(),
        }
    }

    pub fn cast(rule: &Rule) -> Option<&Self> {
        (&**rule as &dyn Any).downcast_ref()
    }

    pub fn of(session: &dyn Session) -> Option<&Self> {
        session
            .physical_optimizers()
            .iter()
            .rev()
            .find_map(Self::cast)
    }

    pub fn for_stage(&self, keeps_partitions: bool, runtime: Arc<RuntimeEnv>) -> Self {
        Self {
            extent: Extent::Stage { keeps_partitions },
            runtime: Some(runtime),
            ..self.clone()
        }
    }

    pub fn reporting_to(&self, report: &Arc<Report>) -> Self {
        Self {
            report: Some(Arc::clone(report)),
            ..self.clone()
        }
    }

    pub fn keeping_rows(&self) -> Self {
        Self {
            keeps_rows: true,
            ..self.clone()
        }
    }

    /// Rows that must end on the device gain nothing from the CPU.
    fn mode(&self, options: &CudaOptions) -> Mode {
        match options.mode {
            Mode::Auto if self.keeps_rows => Mode::Always,
            mode => mode,
        }
    }

    /// Applies the settings of a query that is about to run, and gives its card.
    fn begin_query(&self, config: &ConfigOptions) -> Gpu {
        self.budget.choice.begin_query();
        Gpu::apply(&CudaOptions::of(config), &self.budget)
    }

    /// The first two passes.
    fn decide(
        &self,
        (stock, needs): (&Plan, Needs),
        config: &ConfigOptions,
        gpu: &Gpu,
        trusts_readers: bool,
    ) -> Result<(Tree, Vec<Verdict>)> {
        let options = CudaOptions::of(config);
        let recogniser = Recogniser {
            extent: self.extent,
            repeatable_sums: options.repeatable_sums,
            is_auto: self.mode(&options) == Mode::Auto,
            keeps_rows: self.keeps_rows,
            may_be_sorted: self.may_be_sorted,
            trusts_readers,
        };
        let reading = Reading {
            needs,
            may_stop: false,
        };
        let mut tree = recogniser.recognise(stock, reading)?;
        let cores = match self.extent {
            Extent::Query => config.execution.target_partitions,
            Extent::Stage { .. } => stock.output_partitioning().partition_count(),
        };
        let cache = gpu.device().map(|device| Cache::new(gpu, device));
        let scan_planner = ScanPlanner {
            gpu,
            runtime: self.runtime.as_deref(),
            cache: cache.inspect(Cache::tidy),
        };
        scan_planner.plan(&mut tree, Some(Refusal::Result), &[]);
        let placer = Placer {
            gpu,
            mode: self.mode(&options),
            is_stage: self.extent != Extent::Query,
            batch_rows: config.execution.batch_size.get(),
            machine: Machine::new(cores, gpu),
            report: self.report.as_deref(),
        };
        let mut verdicts = placer.place(&mut tree, false)?;
        if trusts_readers && tree.moves_rows(needs, self.extent) {
            return self.decide((stock, needs), config, gpu, false);
        }
        if self.report.is_some() {
            let mut scans = Vec::new();
            scans::placements(&tree, None, &mut scans);
            verdicts.extend(scans.into_iter().map(|placement| Verdict {
                placement,
                is_excused: true,
            }));
        }
        Ok((tree, verdicts))
    }
}

impl PhysicalOptimizerRule for CudaRule {
    fn optimize(&self, stock: Plan, config: &ConfigOptions) -> Result<Plan> {
        let mut options = CudaOptions::of(config);
        options.mode = self.mode(&options);
        let options = &options;
        if options.mode == Mode::Off && self.report.is_none() {
            return Ok(stock);
        }
        let stock = if self.keeps_rows {
            with_top_step(stock)?
        } else {
            stock
        };
        let is_stage = self.extent != Extent::Query;
        let gpu = &Gpu {
            // A stage does not show whether its query is analyzed.
            is_timed: is_stage || self.is_analyzed,
            ..self.begin_query(config)
        };
        let needs = match self.extent {
            Extent::Query => Needs::of_root(&stock, self.may_be_sorted),
            Extent::Stage { keeps_partitions } => Needs {
                partitioning: keeps_partitions,
                order: true,
                ..Needs::of_root(&stock, true)
            },
        };
        let (mut tree, mut placements) = self.decide((&stock, needs), config, gpu, true)?;
        if !is_stage && let Some(other) = with_late_sorts(&stock)? {
            let joins = |verdicts: &[Verdict]| {
                let is_placed =
                    |it: &&Verdict| it.placement.on_device && it.placement.operator == "join";
                verdicts.iter().filter(is_placed).count()
            };
            let decided = self.decide((&other, needs), config, gpu, true)?;
            if joins(&decided.1) > joins(&placements) {
                (tree, placements) = decided;
            }
        }
        let emitter = Emitter {
            gpu,
            options,
            float_sums_are_stock: Arc::default(),
            twins: Default::default(),
        };
        let uses_device = placements.iter().any(|verdict| verdict.placement.on_device);
        let emitted = emitter.emit(&tree, needs, false).and_then(|plan| {
            // The leaves of a stage need not declare the partitioning that they have.
            match uses_device && !is_stage {
                true => SanityCheckPlan::new().optimize(plan, config),
                false => Ok(plan),
            }
        });
        let plan = emitted.unwrap_or_else(|error| {
            log::debug!("a plan stays on the CPU: {error}");
            for placement in placements
                .iter_mut()
                .map(|verdict| &mut verdict.placement)
                .filter(|placement| placement.on_device)
            {
                placement.on_device = false;
                placement.reason =
                    "a node above it needs an order or a partitioning that the device cannot give"
                        .into();
            }
            stock
        });
        let refused = placements
            .iter()
            .find(|verdict| !verdict.placement.on_device && !verdict.is_excused);
        if let Some(report) = &self.report {
            *report.placements.lock() = placements
                .into_iter()
                .map(|verdict| verdict.placement)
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
        if uses_device {
            match (options.mode, tree.gain_of_waiting()) {
                (Mode::Auto, Some(gain)) => start_for(gpu, gain),
                _ => start(gpu),
            }
        }
        with_whole_write(plan)
    }

    fn name(&self) -> &str {
        "cuda"
    }

    fn schema_check(&self) -> bool {
        true
    }
}
