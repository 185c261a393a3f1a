//! Random stacks of operators, over tables and settings that give stock's plans orders and partitions to rely on,
//! equal stock's answers.

mod stack;
mod tables;

use std::collections::BTreeMap;
use std::num::NonZero;
use std::path::Path;

use clap::Args;
use parking_lot::Mutex;
use rand::prelude::*;
use sqllogictest::harness::Trial;

use self::stack::{Stack, TABLES};
use super::{conclude, cores, in_parallel, report};
use crate::harness::parquet::settle;
use crate::harness::{Result, Run, Session, block_on, ensure};

const QUICK_PLANS: u64 = 40;
/// Seeds whose pins once changed what stock's plan relied on.
const PINNED_SEEDS: [u64; 6] = [1519, 2205, 3617, 3627, 7647, 9207];
/// Whether stock reaches a row that fails can depend on a race between its partitions, so it gets so many tries.
const STOCK_TRIES: usize = 30;
const NODES: [&str; 11] = [
    "CudaAggregateExec",
    "CudaFilterExec",
    "CudaJoinExec",
    "CudaLimitExec",
    "CudaParquetExec",
    "CudaScanExec",
    "CudaSortExec",
    "CudaTextExec",
    "CudaTopKExec",
    "CudaUnionExec",
    "CudaWindowExec",
];

#[derive(Args)]
pub struct Options {
    /// The first seed.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The number of seeds.
    #[arg(long, default_value_t = 1)]
    plans: u64,
    /// Has the tables that are one file in CSV or JSON, and not in Parquet.
    #[arg(long)]
    text: bool,
    /// The queries that run at once.
    #[arg(long, default_value_t = cores())]
    jobs: NonZero<usize>,
}

impl Options {
    pub fn run(self) -> Result {
        let folder = tempfile::tempdir()?;
        block_on(async {
            tables::write_files(folder.path()).await?;
            settle().await;
            Result::Ok(())
        })?;
        let seeds = (self.seed..self.seed + self.plans)
            .map(|seed| (format!("`plans --seed {seed}`"), seed));
        let (seeds, tally) = (Vec::from_iter(seeds), Mutex::new(BTreeMap::<_, u64>::new()));
        let failures = in_parallel(self.jobs, &seeds, async |seed| {
            for name in check(*seed, folder.path(), self.text).await? {
                *tally.lock().entry(name).or_default() += 1;
            }
            Ok(())
        });
        let tally = tally.into_inner();
        tally
            .iter()
            .for_each(|(name, count)| println!("{count:>8}  {name}"));
        let on_device = tally.get("used the device").unwrap_or(&0);
        ensure!(
            self.plans < QUICK_PLANS || 2 * on_device > self.plans,
            "too few plans used the device to prove much"
        );
        conclude(report("Plans", seeds.len(), failures))
    }
}

pub fn quick_trial() -> Trial {
    Trial::test("plans::quick", || {
        for (seed, plans, text) in [(0, QUICK_PLANS, false), (QUICK_PLANS, QUICK_PLANS, true)]
            .into_iter()
            .chain(PINNED_SEEDS.map(|seed| (seed, 1, false)))
        {
            Options {
                seed,
                plans,
                text,
                jobs: NonZero::<usize>::MIN,
            }
            .run()?;
        }
        Ok(())
    })
}

fn answer(stack: &Stack, run: &Run) -> Vec<String> {
    match stack.is_ordered {
        true => run.rows(),
        false => run.sorted_rows(),
    }
}

/// The answer with each level made into a table first, so that no optimizer sees two of them. A row that fails gives a
/// null, as the query may never need it.
async fn level_by_level(stack: &Stack) -> Result<Vec<String>> {
    let session = Session::new("off")?;
    session.set_partitions(1)?;
    let tables = TABLES.map(|table| (table.to_owned(), tables::rows_of(table)));
    let levels = stack.levels.iter().enumerate().map(|(index, level)| {
        (
            format!("r{index}"),
            level
                .replace("100 / (id - ", "100 / nullif(id - ")
                .replace(") AS v /* fails */", ", 0) AS v"),
        )
    });
    for (name, rows) in tables.into_iter().chain(levels) {
        session
            .run(&format!("CREATE TABLE {name} AS {rows}"))
            .await?;
    }
    Ok(answer(stack, &session.run(&stack.top).await?))
}

/// Compares the plan of one seed with stock DataFusion, and returns its traits.
async fn check(seed: u64, folder: &Path, is_text: bool) -> Result<Vec<&'static str>> {
    let mut random = StdRng::seed_from_u64(seed);
    let stack = Stack::new(&mut random);
    let ((session, description), sql) = (
        tables::session(folder, is_text, &mut random).await?,
        stack.sql(),
    );
    let compared = async {
        let Ok(expected) = session.run_stock(&sql).await else {
            // The device may skip a row that fails, but must not hang or panic.
            return Ok(vec![
                session
                    .run(&sql)
                    .await
                    .map_or("both fail", |_| "only stock fails"),
            ]);
        };
        let run = match session.run(&sql).await {
            Ok(run) => run,
            Err(error) => {
                for _ in 0..STOCK_TRIES {
                    if session.run_stock(&sql).await.is_err() {
                        return Ok(vec!["stock fails at times"]);
                    }
                }
                // DataFusion can lose the order below an offset, and with it a row that fails. In `auto`, the
                // plugin keeps that order, and runs so few rows on the CPU.
                session.set("cuda.mode", "auto")?;
                if sql.contains("OFFSET") && session.run(&sql).await.is_err() {
                    return Ok(vec!["fails where stock skips the wrong rows"]);
                }
                return Err(format!("{error}\nwhere stock ran\n{expected}").into());
            }
        };
        let mut traits = Vec::from_iter(NODES.into_iter().filter(|node| run.count(node) > 0));
        traits.extend(run.used_device().then_some("used the device"));
        traits.extend((run.metric("strategy_stock") > 0).then_some("started again on the CPU"));
        ensure!(
            run.plan.schema() == expected.plan.schema(),
            "another schema in\n{run}"
        );
        let (found, wanted) = (answer(&stack, &run), answer(&stack, &expected));
        if found != wanted {
            let right = level_by_level(&stack).await.ok();
            let (found_text, wanted) = (found.join(", "), wanted.join(", "));
            ensure!(
                right == Some(found),
                "{found_text:.300} from\n{run}where stock has {wanted:.300} from\n{expected}"
            );
            traits.push("right where stock is wrong");
        }
        Result::Ok(traits)
    };
    compared
        .await
        .map_err(|error| format!("\n{description};\n{sql};\n{error}").into())
}
