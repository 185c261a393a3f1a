//! Random schemas, data, settings and queries, each made from one seed, equal stock's answers.
//!
//! Neighbouring seeds share a schema and the shape of a query, and so their kernels. They differ in
//! data, literals and settings.

mod back_ends;
mod data;
mod nested;
mod query;

use std::collections::BTreeMap;
use std::num::NonZero;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use clap::Args;
use datafusion::parquet::file::properties::EnabledStatistics;
use datafusion_cuda::CudaSessionExt;
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use sqllogictest::harness::Trial;

use super::{conclude, cores, in_parallel};
use crate::harness::machine::BACK_END;
use crate::harness::parquet::{any_way, settle, write};
use crate::harness::{Result, Route, Session, block_on, compare, ensure, trial};

const SEEDS_A_SHAPE: u64 = 5;
const QUICK_SHAPES: u64 = 54;
const QUICK_NESTED_SHAPES: u64 = 16;
/// After the quick shapes, one in so many has nested values.
const SHAPES_A_NESTED: u64 = 7;
/// Under every back end, one quick shape in so many is held against the others.
const SHAPES_A_COMPARISON: u64 = 13;
const SHAPES_A_REPORT: usize = 50;
/// A run of this many queries must have met every strategy.
const THOROUGH: u64 = 5000;
/// From this seed on, one in so many has a huge table. The seeds before it are quick.
const FIRST_HUGE: u64 = 2000;
const SEEDS_A_HUGE: u64 = 100;
/// One seed in so many turns repeatable sums off.
const SEEDS_A_PLAIN_SUM: u64 = 23;
/// One in so many runs in `always`, one changes its table after any pin, and one optimizes its plan twice.
const SEEDS_AN_ALWAYS: u64 = 7;
const SEEDS_A_CHANGE: u64 = 19;
const SEEDS_A_SECOND_PASS: u64 = 11;
/// One shape in so many is a join. Its first two tables make at most so many pairs, unless their keys are unique.
const SHAPES_A_JOIN: u64 = 3;
/// One in so many of the others has sorts, windows and functions.
const SHAPES_AN_ANALYSIS: u64 = 2;
const MOST_PAIRS: usize = 100_000;
/// A limit on device memory leaves this much for each row, which is too little for many groups.
const ROOM_BYTES_A_ROW: usize = 100;
const STRATEGIES: [&str; 23] = [
    "strategy_reduce",
    "strategy_global_table",
    "strategy_shared_table",
    "table_growths",
    "strategy_partitioned",
    "strategy_reduce_by_key",
    "strategy_priority_queue",
    "strategy_sort",
    "strategy_host_sort",
    "spilled_to_host_bytes",
    "strategy_ungrouped",
    "strategy_dense_join",
    "strategy_hashed_join",
    "strategy_repeated_keys",
    "strategy_band_join",
    "strategy_host_join",
    "strategy_radix_sort",
    "strategy_bounded_ranks",
    "strategy_host_window",
    "sorted_runs",
    "host_values",
    "row_groups_decoded",
    "columns_cached",
];
const COLLECTED: [&str; 4] = ["approx_distinct", "array_agg", "string_agg", "nth_value(k1"];
const USED_DEVICE: &str = "used the device";
const BOTH_FAIL: &str = "the same kind of error as stock";

#[derive(Args)]
pub struct Options {
    /// The first seed.
    #[arg(long, default_value_t = 0)]
    seed: u32,
    /// The number of seeds.
    #[arg(long, default_value_t = 1)]
    queries: u32,
    /// The queries that run at once.
    #[arg(long, default_value_t = cores())]
    jobs: NonZero<usize>,
    #[command(flatten)]
    focus: Focus,
}

#[derive(Args, Clone, Copy, Default)]
struct Focus {
    /// Makes only joins.
    #[arg(long)]
    joins: bool,
    /// Makes only sorts, windows, collected aggregates and functions.
    #[arg(long, conflicts_with = "joins")]
    analyses: bool,
    /// Makes only queries of lists, structs and maps.
    #[arg(long, conflicts_with_all = ["joins", "analyses"])]
    nested: bool,
    /// Gives every query a tight limit on device memory.
    #[arg(long)]
    tight: bool,
    /// Also runs each query under each back end, and holds their results against each other bit for bit.
    #[arg(long)]
    back_ends: bool,
    /// Gives each query a new shape, interprets it, and checks that the fixed set of kernels is all that is loaded.
    #[arg(long, conflicts_with = "back_ends")]
    no_compiles: bool,
}

impl Focus {
    fn expects(self, strategy: &str) -> bool {
        let compiles = ["compiled", "alternating"].contains(&&**BACK_END) && !self.no_compiles;
        match (self.joins, self.analyses) {
            _ if strategy == "strategy_partitioned" && !compiles => false,
            _ if self.nested => ["row_groups_decoded", "columns_cached"].contains(&strategy),
            (true, _) => strategy.contains("join"),
            (_, true) => ["radix", "ranks", "window", "runs", "values"]
                .iter()
                .any(|word| strategy.contains(word)),
            _ => true,
        }
    }
}

/// How many queries showed each trait.
type Tally = Mutex<BTreeMap<&'static str, u64>>;

impl Options {
    pub fn run(self) -> Result {
        let (first, queries) = (u64::from(self.seed), u64::from(self.queries));
        let end = first + queries;
        let shapes = (first / SEEDS_A_SHAPE..end.div_ceil(SEEDS_A_SHAPE)).map(|shape| {
            let seeds = seeds(shape);
            (
                format!("shape {shape}"),
                seeds.start.max(first)..seeds.end.min(end),
            )
        });
        let shapes = match self.focus.no_compiles {
            true => Vec::from_iter(
                (first..)
                    .step_by(SEEDS_A_SHAPE as usize)
                    .take(queries as usize)
                    .map(|seed| (format!("seed {seed}"), seed..seed + 1)),
            ),
            false => shapes.collect(),
        };
        let device = block_on(Session::new("always")?.ctx.cuda_ready())?;
        let (fixed, tally) = (device.programs_loaded(), Tally::default());
        let done = AtomicUsize::new(0);
        let failures = in_parallel(self.jobs, &shapes, async |seeds| {
            let outcome = check(seeds.clone(), self.focus, &tally).await;
            let done = done.fetch_add(1, Ordering::Relaxed) + 1;
            if done.is_multiple_of(SHAPES_A_REPORT) {
                eprintln!("{done} of {} shapes run", shapes.len());
            }
            outcome
        });
        let tally = tally.into_inner();
        println!(
            "Generator: {queries} queries of {} shapes, {failures} shapes failed",
            shapes.len()
        );
        for (name, count) in &tally {
            println!("{count:>8}  {name}");
        }
        if self.focus.no_compiles {
            let more = device.programs_loaded() - fixed;
            ensure!(
                more == 0,
                "{more} programs were loaded beside the fixed {fixed}. RUST_LOG=datafusion_cuda=debug shows them"
            );
            let on_device = tally.get(USED_DEVICE).unwrap_or(&0);
            ensure!(
                on_device * 2 > queries,
                "too few queries used the device to prove much"
            );
        }
        if queries >= THOROUGH {
            let unmet: Vec<_> = STRATEGIES
                .iter()
                .filter(|s| !tally.contains_key(*s) && self.focus.expects(s))
                .collect();
            ensure!(unmet.is_empty(), "no query counted {unmet:?}");
            let errors = tally.get(BOTH_FAIL).unwrap_or(&0);
            ensure!(
                errors * 10 < queries,
                "too many queries end in an error to prove much"
            );
        }
        conclude(failures)
    }
}

pub fn quick_trials() -> Vec<Trial> {
    let test = |(shape, nested)| {
        let name = format!(
            "generator::{}_{shape:02}",
            if nested { "nested" } else { "shape" }
        );
        trial(name, async move || {
            let back_ends = *BACK_END == "compiled" || shape % SHAPES_A_COMPARISON == 0;
            let focus = Focus {
                back_ends,
                nested,
                ..Focus::default()
            };
            check(seeds(shape), focus, &Tally::default()).await
        })
    };
    let nested = (0..QUICK_NESTED_SHAPES).map(|shape| (shape, true));
    (0..QUICK_SHAPES)
        .map(|shape| (shape, false))
        .chain(nested)
        .map(test)
        .collect()
}

fn seeds(shape: u64) -> Range<u64> {
    shape * SEEDS_A_SHAPE..(shape + 1) * SEEDS_A_SHAPE
}

/// Stops at the first seed that fails.
async fn check(seeds: Range<u64>, focus: Focus, tally: &Tally) -> Result {
    for seed in seeds {
        let mut shape = StdRng::seed_from_u64(seed / SEEDS_A_SHAPE);
        let mut values = StdRng::seed_from_u64(!seed);
        let mut columns = data::columns(&mut shape);
        let number = seed / SEEDS_A_SHAPE;
        let is_nested = focus.nested
            || (!focus.joins
                && !focus.analyses
                && number >= QUICK_SHAPES
                && number % SHAPES_A_NESTED == 1);
        let is_join = focus.joins || (!is_nested && !focus.analyses && number % SHAPES_A_JOIN == 2);
        let is_huge = !is_join
            && !is_nested
            && !focus.analyses
            && seed >= FIRST_HUGE
            && seed.is_multiple_of(SEEDS_A_HUGE);
        let rule = if is_nested {
            columns.extend(nested::columns(&mut shape));
            "nested"
        } else if is_join {
            "join"
        } else if is_huge {
            "huge"
        } else if focus.analyses || number % SHAPES_AN_ANALYSIS == 1 {
            "analysis"
        } else {
            "query"
        };
        let query = query::Query::new(&columns, rule, &mut shape, &mut values);
        let (table, rows, mut description) = data::table(&columns, &query, is_huge, &mut values)?;

        let mut mode = if seed % SEEDS_AN_ALWAYS == 1 {
            "always"
        } else {
            "strict"
        };
        let session = Session::new("off")?;
        if focus.no_compiles {
            session.set("cuda.back_end", "interpreted")?;
        }
        session.register("t", table)?;
        if is_join {
            description += &add_samples(&session, &query.sql, rows, &mut values).await?;
        }
        let (partitions, batch_size) = (
            pick(&mut values, &[1, 2, 4, 16]),
            pick(&mut values, &[100, 8192]),
        );
        session.set("cuda.mode", mode)?;
        session.set_partitions(partitions)?;
        session.set("datafusion.execution.batch_size", batch_size)?;
        session.set(
            "datafusion.optimizer.enable_window_topn",
            values.random_bool(0.5),
        )?;
        let route = pick(
            &mut values,
            &[Route::Streamed, Route::Pinned, Route::Cached],
        );
        let (folder, changes) = (
            tempfile::tempdir()?,
            seed % SEEDS_A_CHANGE == 1 && !query.sorted_input,
        );
        if route != Route::Pinned && !changes && !query.sorted_input && values.random_bool(0.4) {
            description += &move_to_parquet(&session, folder.path(), &mut values).await?;
        }
        session.take(route).await?;
        if route == Route::Cached && (changes || values.random()) {
            // It fills the cache. Whether it fails is for the comparison to judge.
            let _ = session.run(&query.sql).await;
        }
        if changes {
            session.run("DELETE FROM t WHERE id % 3 = 1").await?;
        }
        let mut limit = "none".to_owned();
        if (values.random_ratio(1, 3) || focus.tight) && !is_huge {
            let room = if route == Route::Pinned { 1100 } else { 300 };
            // In the least room, a large table would take tens of thousands of turns.
            let room = (rows * ROOM_BYTES_A_ROW / 1024).max(room);
            limit = format!("{}K", session.ctx.cuda_memory_used()? / 1024 + room);
        }
        session.set("cuda.memory_limit", &limit)?;
        // One group's collected values must fit. Otherwise the stock plan runs, which `strict` refuses.
        if limit != "none" && COLLECTED.iter().any(|name| query.sql.contains(name)) {
            mode = "always";
            session.set("cuda.mode", mode)?;
        }
        session.set(
            "cuda.repeatable_sums",
            !seed.is_multiple_of(SEEDS_A_PLAIN_SUM),
        )?;
        let compared = async {
            let mut traits = compare(&session, &query, seed % SEEDS_A_SECOND_PASS == 1).await?;
            if focus.back_ends {
                traits.push(back_ends::compare(&session, &query).await?);
            }
            Result::Ok(traits)
        };
        match compared.await {
            Ok(traits) => traits
                .into_iter()
                .for_each(|name| *tally.lock().entry(name).or_default() += 1),
            Err(error) => {
                let settings = format!(
                    "{mode}, {route}, {partitions} partitions, batch size {batch_size}, memory limit {limit}"
                );
                let sql = query.sql;
                return Err(format!(
                    "`generator --seed {seed}`, with the same other flags\n{sql}\n{description}; {settings}\n{error}"
                )
                .into());
            }
        }
    }
    Ok(())
}

/// Makes the other tables of a join from the `rows` of `t`, and describes them.
async fn add_samples(
    session: &Session,
    sql: &str,
    rows: usize,
    random: &mut StdRng,
) -> Result<String> {
    let is_unique = sql.starts_with("SELECT a.id, b.id, b.k2");
    let most = if is_unique {
        rows
    } else {
        MOST_PAIRS / rows.max(1)
    };
    let mut description = String::new();
    for (name, most) in [("u", most), ("w", 4), ("z", 3)] {
        let (every, rows) = (
            pick(random, &[1, 2, 7]),
            pick(random, &[0, 1, most / 3, most, most, most]),
        );
        let sample = format!("SELECT * FROM t WHERE id % {every} = 0 ORDER BY id LIMIT {rows}");

        session
            .run(&format!("CREATE TABLE {name} AS {sample}"))
            .await?;
        description += &format!("; {name} is {sample}");
    }
    Ok(description)
}

/// Writes `t` to a file in any way, and reads it from there, unless Parquet lacks one of its types.
async fn move_to_parquet(session: &Session, folder: &Path, random: &mut StdRng) -> Result<String> {
    let (rows, path) = (
        session.run_stock("SELECT * FROM t").await?,
        folder.join("t.parquet"),
    );
    let (schema, count) = (
        rows.plan.schema(),
        rows.batches.iter().map(|batch| batch.num_rows()).sum(),
    );
    // DataFusion prunes NaNs and zeros by statistics, at times, and so differs from itself.
    let floats = schema
        .fields()
        .iter()
        .filter(|field| field.data_type().is_floating());
    let properties = any_way(&schema, count, random).map(|properties| {
        floats.fold(properties, |all, field| {
            all.set_column_statistics_enabled(field.name().as_str().into(), EnabledStatistics::None)
        })
    });
    if properties
        .and_then(|properties| write(&path, &schema, &rows.batches, properties))
        .is_err()
    {
        return Ok(String::new());
    }
    settle().await;
    session.register_parquet("t", &path).await?;
    Ok("; t is in Parquet".into())
}

/// Compares one query with stock DataFusion, and returns its traits.
async fn compare(
    session: &Session,
    query: &query::Query,
    has_second_pass: bool,
) -> Result<Vec<&'static str>> {
    let (expected, stock) = (
        session.run_stock(&query.for_stock()).await,
        session.stock_state(),
    );
    // Not all of stock's own plans survive a second pass.
    let survives = async || {
        let again = session
            .run_optimized_twice(&stock, &query.for_stock())
            .await
            .ok()?;
        compare::answers(&stock, expected.as_ref().ok()?, &again)
            .await
            .ok()
    };
    let run = match has_second_pass && survives().await.is_some() {
        true => {
            session
                .run_optimized_twice(&session.ctx.state(), &query.sql)
                .await
        }
        false => session.run(&query.sql).await,
    };
    let (expected, run) = match (expected, run) {
        (Ok(expected), Ok(run)) => (expected, run),
        (Ok(_), Err(error)) => return Err(error.into()),
        (Err(error), _) if error.to_string().starts_with("SanityCheckPlan") => {
            return Ok(vec!["not compared: stock refuses its own plan"]);
        }
        (Err(error), Ok(_)) => return Err(format!("only stock fails: {error}").into()),
        (Err(expected), Err(error)) => {
            // Which row fails first is open, so the values in the messages may differ.
            let kind = |e: &dyn ToString| e.to_string().split(':').take(2).collect::<String>();
            ensure!(
                kind(&expected) == kind(&error),
                "{error}\nwhere stock has {expected}"
            );
            return Ok(vec![BOTH_FAIL]);
        }
    };
    compare::answers(&stock, &expected, &run).await?;
    let mut traits: Vec<_> = STRATEGIES
        .into_iter()
        .filter(|s| run.metric(s) > 0)
        .collect();
    traits.extend((run.metric("strategy_stock") > 0).then_some("started again on the CPU"));
    traits.extend(run.used_device().then_some(USED_DEVICE));
    traits.extend(
        run.node_names()
            .iter()
            .any(|name| name.ends_with("JoinExec") && !name.starts_with("Cuda"))
            .then_some("left a join on the CPU"),
    );
    let has_stock_window = run
        .node_names()
        .iter()
        .any(|name| name.ends_with("WindowAggExec"));
    traits.extend(has_stock_window.then_some("left a window on the CPU"));
    traits.extend(run.reads_pin().then_some("read a pin"));
    Ok(traits)
}

fn pick<T: Clone>(random: &mut StdRng, choices: &[T]) -> T {
    choices[random.random_range(0..choices.len())].clone()
}
