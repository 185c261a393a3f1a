//! Times one case on several paths. They take turns, so that a host that drifts slows all alike.

use std::time::{Duration, Instant};

use clap::ValueEnum;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, exec_err};
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_plan::display::DisplayableExecutionPlan;
use datafusion::prelude::SessionContext;

use crate::checksum::Checksum;
use crate::timing::{Run, median, set_mode};
use crate::workload::Case;
use crate::{Options, plan};

const MOST_WARM_UP: Duration = Duration::from_secs(30);
const WARM_UP_PAUSE: Duration = Duration::from_millis(50);
/// A scan that a join prunes is cached only once that would have paid, which takes up to so many runs.
const MOST_CACHING_RUNS: usize = 25;
/// Mode `off` does stock's work, so a greater difference between them is the host's.
const MOST_NOISE: f64 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Route {
    /// DataFusion without the plugin.
    Stock,
    /// Mode `off`, as a control.
    Off,
    /// Mode `always` with no cache: every query uploads.
    Streamed,
    /// The default settings, as a query finds them after one run.
    Auto,
    /// Mode `auto` with no cache.
    Uncached,
    /// Mode `auto`, once the query's columns are cached.
    Cached,
    /// The same, with `reuse_plan`.
    Reused,
    /// Mode `auto`, on pinned tables.
    Pinned,
}

impl Route {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    fn is_stock(self) -> bool {
        matches!(self, Self::Stock | Self::Off)
    }
}

/// What the cases so far have come to.
#[derive(Default)]
pub struct Tally {
    pub failures: usize,
    /// The time of mode `off` over stock's, for each case.
    controls: Vec<f64>,
}

impl Tally {
    /// Says whether the host was steady enough for the times to be compared.
    pub fn report_noise(&self) {
        if self.controls.is_empty() {
            return;
        }
        let (cases, is_off) = (self.controls.len(), |ratio: f64| {
            (ratio - 1.).abs() > MOST_NOISE
        });
        let mean = (self.controls.iter().map(|ratio| ratio.ln()).sum::<f64>() / cases as f64).exp();
        let strays = self.controls.iter().filter(|ratio| is_off(**ratio)).count();
        let verdict = if is_off(mean) { "NOISY" } else { "steady" };
        eprintln!(
            "this run is {verdict}: mode off took {mean:.3} times stock's time in the geometric mean, \
             and differed by over 10% in {strays} of {cases} cases"
        );
    }
}

/// One path's runs of a case.
struct Lane<'a> {
    route: Route,
    ctx: &'a SessionContext,
    sql: &'a str,
    answer: &'a (SchemaRef, Checksum),
    runs: u32,
    times: Vec<f64>,
    /// What there is to say of the last run.
    notes: String,
}

fn uses_device(run: &Run) -> bool {
    plan::metric(&run.plan, "kernel_launches") > 0
}

fn reads_files(run: &Run) -> bool {
    let nodes = plan::nodes(&run.plan);
    let has_stock_scan = nodes.iter().any(|node| {
        let scan = node.downcast_ref::<DataSourceExec>();
        scan.is_some_and(|scan| scan.data_source().is::<FileScanConfig>())
    });
    has_stock_scan || plan::metric(&run.plan, "row_groups_decoded") > 0
}

impl Lane<'_> {
    async fn run(&self) -> Result<Run> {
        Run::of(self.ctx, self.sql, self.route == Route::Reused).await
    }

    /// Runs the query until the device is ready for it, and checks the first and the last answer.
    async fn warm_up(&mut self) -> Result<()> {
        let start = Instant::now();
        // Its columns are then cached even if `auto` would not have loaded them.
        if matches!(self.route, Route::Cached | Route::Reused | Route::Uncached) {
            set_mode(self.ctx, "always").await?;
            self.run().await?;
            set_mode(self.ctx, "auto").await?;
        }
        for round in 0.. {
            let run = self.run().await?;

            // In `auto`, stock runs while the card starts. `--everyday first-use` times that.
            let is_stock = plan::metric(&run.plan, "strategy_stock") > 0;
            let may_cache = matches!(self.route, Route::Cached | Route::Reused)
                && round < MOST_CACHING_RUNS
                && reads_files(&run);
            let is_last = !(is_stock || may_cache) || start.elapsed() > MOST_WARM_UP;
            let (schema, answer) = self.answer;
            if (round == 0 || is_last)
                && (run.plan.schema() != *schema || !run.checksum()?.matches(answer))
            {
                return exec_err!("the answer is not stock DataFusion's");
            }
            if is_last {
                break;
            }
            if is_stock {
                tokio::time::sleep(WARM_UP_PAUSE).await;
            }
        }
        Ok(())
    }

    async fn time(&mut self, shows_plan: bool) -> Result<()> {
        let run = self.run().await?;
        let is_stock = plan::metric(&run.plan, "strategy_stock") > 0;
        if self.route == Route::Streamed && (is_stock || !uses_device(&run)) {
            return exec_err!("it ran on the CPU");
        }
        self.times.push(run.ms);
        let place = if uses_device(&run) { "device" } else { "CPU" };
        let [loaded, cached] =
            ["columns_loaded", "columns_cached"].map(|name| plan::metric(&run.plan, name));
        self.notes = format!(
            "on the {place}; {loaded} columns loaded and {cached} cached; planning takes {:.2} ms",
            run.planning_ms
        );
        if shows_plan {
            let plan = DisplayableExecutionPlan::with_metrics(run.plan.as_ref());
            self.notes += &format!("\n{}", plan.indent(false));
        }
        Ok(())
    }
}

/// Prints the time of `case` in each of `sessions`. `stock` gives the right answer.
pub async fn measure(
    options: &Options,
    case: &Case,
    stock: &SessionContext,
    sessions: &[(Route, SessionContext)],
    tally: &mut Tally,
) -> Result<()> {
    let first = Run::new(stock, &case.sql).await?;
    let (answer, first_ms) = ((first.plan.schema(), first.checksum()?), first.ms);
    drop(first);
    let mut lanes = Vec::new();
    for (route, ctx) in sessions {
        let stock_runs = options.stock_runs.filter(|_| route.is_stock());
        let runs = stock_runs.unwrap_or(options.runs);
        let mut lane = Lane {
            route: *route,
            ctx,
            sql: &case.sql,
            answer: &answer,
            runs,
            times: Vec::new(),
            notes: String::new(),
        };
        let outcome = match route {
            Route::Off if runs == 0 => continue,
            Route::Stock | Route::Off => Ok(()),
            _ => lane.warm_up().await,
        };
        lanes.push((lane, outcome));
    }
    let (count, rounds) = (
        lanes.len(),
        options.runs.max(options.stock_runs.unwrap_or(0)),
    );
    for round in 0..rounds {
        // Every other round goes backwards, so that no path always follows the same one.
        for turn in 0..count {
            let (lane, outcome) = &mut lanes[if round % 2 == 0 {
                turn
            } else {
                count - 1 - turn
            }];
            if outcome.is_ok() && round < lane.runs {
                *outcome = lane.time(options.analyze).await;
            }
        }
    }
    let mut stock_times = Vec::new();
    for (lane, outcome) in lanes {
        let label = format!("{},{}", case.name, lane.route.name());
        if let Err(error) = outcome {
            eprintln!("{label} FAILED: {error}");
            tally.failures += 1;
            continue;
        }
        let ms = if lane.times.is_empty() {
            first_ms
        } else {
            median(lane.times)
        };
        println!("{label},{ms:.3}");
        match lane.route.is_stock() {
            true => stock_times.push((lane.route, ms)),
            false => eprintln!("{label}: {}", lane.notes),
        }
    }
    if let [(Route::Stock, stock), (Route::Off, off)] | [(Route::Off, off), (Route::Stock, stock)] =
        stock_times[..]
    {
        tally.controls.push(off / stock);
    }
    Ok(())
}
