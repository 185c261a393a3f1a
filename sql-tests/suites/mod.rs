//! The proof suites. Each compares many queries with stock DataFusion, on all cores.

mod clickbench;
mod damage;
mod datafusion_files;
mod generator;
mod parquet_files;
mod plans;
mod stress;
mod tpcds;
mod tpch_answers;
mod workloads;

use std::num::NonZero;
use std::panic::AssertUnwindSafe;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use clap::{Args, Subcommand};
use datafusion_cuda::CudaSessionExt;
use futures::FutureExt;
use parking_lot::Mutex;
use sqllogictest::harness::Trial;

use crate::harness::machine::BACK_END;
use crate::harness::{Result, Session, block_on, ensure, trial};

/// Work that takes longer is named, as it may never end.
const SLOW: Duration = Duration::from_secs(60);

#[derive(Subcommand)]
pub enum Suite {
    /// DataFusion's own sqllogictest files, in mode `always` against mode `off`.
    Datafusion(datafusion_files::Options),
    /// TPC-H at scale factor 0.1, against the given answers.
    Tpch(tpch_answers::Options),
    /// TPC-DS from Parquet, against stock DataFusion.
    Tpcds(tpcds::Options),
    /// ClickBench's queries on generated rows.
    Clickbench(clickbench::Options),
    /// The benchmark's workloads.
    Workloads(workloads::Options),
    /// Seeded random schemas, data and queries.
    Generator(generator::Options),
    /// Seeded random stacks of operators, under random settings of the planner.
    Plans(plans::Options),
    /// The Parquet files of a folder.
    Parquet(parquet_files::Options),
    /// Parquet files on an S3 server.
    S3(parquet_files::S3),
    /// Seeded random damage to Parquet files.
    Damage(damage::Damage),
    /// Many clients with queries, pins, writes and cancellations, under a memory limit.
    Stress(stress::Stress),
}

impl Suite {
    pub fn run(self) -> Result {
        let device = block_on(Session::new("always")?.ctx.cuda_ready())?;
        println!("On {}, with the back end `{}`", device.name(), *BACK_END);
        match self {
            Self::Datafusion(options) => options.run(),
            Self::Tpch(options) => options.run(),
            Self::Tpcds(options) => options.run(),
            Self::Clickbench(options) => options.run(),
            Self::Workloads(options) => options.run(),
            Self::Generator(options) => options.run(),
            Self::Plans(options) => options.run(),
            Self::Parquet(options) => options.run(),
            Self::S3(options) => options.run(),
            Self::Damage(options) => options.run(),
            Self::Stress(options) => block_on(options.run()),
        }
    }
}

/// The part of the suites that needs no outside files, and is quick.
pub fn quick_trials() -> Vec<Trial> {
    let stress = stress::Stress {
        clients: 8,
        seconds: 5,
        rows: 30_000,
    };
    let mut trials = generator::quick_trials();
    trials.push(plans::quick_trial());
    trials.push(Trial::test("damage::quick", || {
        Ok(damage::Damage {
            seed: 0,
            files: 400,
        }
        .run()?)
    }));
    trials.push(trial("stress::quick".into(), async move || {
        stress.run().await
    }));
    trials
}

/// How much of a suite runs, and on how many threads.
#[derive(Args)]
struct Share {
    /// Runs only every Nth query.
    #[arg(long, value_name = "N", default_value = "1")]
    every: NonZero<usize>,
    /// Runs only the queries or files whose names hold this.
    #[arg(long, default_value = "", hide_default_value = true)]
    only: String,
    /// The queries that run at once.
    #[arg(long, default_value_t = cores())]
    jobs: NonZero<usize>,
}

impl Share {
    fn pick<T>(&self, named: impl IntoIterator<Item = (String, T)>) -> Result<Vec<(String, T)>> {
        let wanted = named
            .into_iter()
            .filter(|(name, _)| name.contains(&self.only));
        let picked: Vec<_> = wanted.step_by(self.every.get()).collect();
        ensure!(!picked.is_empty(), "found nothing to run");
        Ok(picked)
    }
}

fn cores() -> NonZero<usize> {
    thread::available_parallelism().unwrap_or(NonZero::<usize>::MIN)
}

/// Runs `work` on each named item, prints failures as they come, and returns their number.
fn in_parallel<T: Sync>(
    jobs: NonZero<usize>,
    items: &[(String, T)],
    work: impl AsyncFn(&T) -> Result + Sync,
) -> usize {
    let (queue, failures) = (Mutex::new(items.iter()), Mutex::new(0));
    let next = || queue.lock().next();
    thread::scope(|scope| {
        for _ in 0..jobs.get() {
            scope.spawn(|| {
                while let Some((name, item)) = next() {
                    let (_running, ended) = mpsc::channel::<()>();
                    scope.spawn(move || {
                        if ended.recv_timeout(SLOW) == Err(RecvTimeoutError::Timeout) {
                            eprintln!("{name} has run for {SLOW:?}");
                        }
                    });
                    let outcome = block_on(AssertUnwindSafe(work(item)).catch_unwind());
                    if let Err(error) = outcome.unwrap_or_else(|_| Err("it panicked".into())) {
                        println!("FAILED {name}: {error}\n");
                        *failures.lock() += 1;
                    }
                }
            });
        }
    });
    failures.into_inner()
}

/// Prints a line of results, and returns the number of failures.
fn report(what: &str, queries: usize, failures: usize) -> usize {
    println!("{what}: {} of {queries} passed", queries - failures);
    failures
}

fn conclude(failures: usize) -> Result {
    ensure!(failures == 0, "{failures} failed");
    Ok(())
}
