//! What users meet beside the large single-table workloads, where the device may well not help.

use std::time::Instant;

use clap::ValueEnum;
use datafusion::common::Result;
use datafusion::prelude::SessionContext;

use crate::workload::{TPCH_SCALE_FACTOR, Workload, own_files};
use crate::{Options, Route, Tally, clients, first_use, tpch_queries};

const SMALL_ROWS: f64 = 1e3;
const MICRO_ROWS: f64 = 1e8;
/// Queries that take a millisecond can afford more runs, and need them.
const SMALL_RUNS: u32 = 21;
const SMALL_FILES: f64 = 1e4;
const SORTED_ROWS: f64 = 5e7;
const SORTED_FILES: u64 = 25;

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Situation {
    /// The cases of `micro.sql`, on 1,000 rows.
    Small,
    /// Sorted Parquet files that a top-k or a filter prunes, and a join on them.
    Pruned,
    /// A fresh process's first query, and a new query shape: interpreted, compiled, and from the disk cache.
    FirstUse,
    /// 100 million pinned rows, and ten times as many.
    Billion,
    /// Groups that take 4 times, and 12 times, the device's memory limit.
    Spill,
    /// All 22 TPC-H queries at scale factor 10.
    Tpch,
    /// The same, from Parquet files.
    TpchParquet,
    /// A fresh process whose only query is TPC-H's first, from start to exit. It takes `--tpch-files`.
    OnlyQuery,
    /// A Parquet file of 1,000 rows, and 10,000 such files.
    SmallFiles,
    /// The cases of `micro.sql` on a pin, from one client and from sixteen.
    Clients,
}

pub async fn measure(options: &Options, mut situations: &[Situation], tally: &mut Tally) {
    if situations.is_empty() {
        situations = Situation::value_variants();
    }
    let situations = situations.iter().filter(|situation| {
        options.tpch_files.is_some()
            || situations.len() == 1
            || !matches!(situation, Situation::OnlyQuery)
    });
    let mut options = options.clone();
    options.paths.retain(|&route| route != Route::Streamed);
    for situation in situations {
        let (start, options) = (Instant::now(), options.clone());
        let outcome = match situation {
            Situation::Small => small(options, tally).await,
            Situation::Pruned => pruned(options, tally).await,
            Situation::FirstUse => first_use::measure(&options),
            Situation::OnlyQuery => first_use::measure_only_query(&options),
            Situation::SmallFiles => small_files(options, tally).await,
            Situation::Clients => clients::measure(&options).await,
            Situation::Billion => billion(options, tally).await,
            Situation::Spill => spill(options, tally).await,
            Situation::Tpch => tpch(options, tally).await,
            Situation::TpchParquet => {
                tpch(
                    Options {
                        parquet: true,
                        ..options
                    },
                    tally,
                )
                .await
            }
        };
        if let Err(error) = outcome {
            eprintln!("{situation:?} FAILED: {error}");
            tally.failures += 1;
        }
        eprintln!("{situation:?} took {:.1?}", start.elapsed());
    }
}

async fn small(mut options: Options, tally: &mut Tally) -> Result<()> {
    let mut workload = Workload::read(&own_files()[0])?;
    for case in &mut workload.cases {
        case.name.insert_str(0, "small_");
    }
    options.scale = SMALL_ROWS / MICRO_ROWS;
    (options.runs, options.stock_runs) = (options.runs.max(SMALL_RUNS), None);
    options.measure(workload, tally).await
}

async fn small_files(mut options: Options, tally: &mut Tally) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (location, first) = (
        folder.path().display().to_string().replace('\'', "''"),
        folder.path().join("0.parquet"),
    );
    let rows = SessionContext::new()
        .sql("SELECT value * 7919 % 100 AS k, value * 48271 % 1000003 AS v FROM range(1000)")
        .await?;
    rows.write_parquet(&first.to_string_lossy(), Default::default(), None)
        .await?;
    for file in 1..(SMALL_FILES * options.scale) as usize {
        std::fs::copy(&first, folder.path().join(format!("{file}.parquet")))?;
    }
    (options.parquet, options.stock_runs) = (false, None);
    options.paths.retain(|&route| route != Route::Pinned);
    for (name, files, runs) in [
        ("one_small_file", "0.parquet", SMALL_RUNS),
        ("many_small_files", "", 0),
    ] {
        let text = format!(
            "CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION '{location}/{files}';
             /*{name}*/ SELECT k, sum(v) FROM t GROUP BY k;"
        );
        let options = Options {
            runs: options.runs.max(runs),
            ..options.clone()
        };
        options.measure(Workload::parse(&text), tally).await?;
    }
    Ok(())
}

async fn pruned(mut options: Options, tally: &mut Tally) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let location = folder.path().display().to_string().replace('\'', "''");
    let rows_a_file = ((SORTED_ROWS * options.scale) as u64 / SORTED_FILES).max(100);
    let mut text = String::new();
    for file in 0..SORTED_FILES {
        let (start, end) = (file * rows_a_file, (file + 1) * rows_a_file);
        text += &format!(
            "COPY (SELECT value AS ts, value * 7919 % 1000 AS k, value * 48271 % 1000003 AS v \
             FROM range({start}, {end})) TO '{location}/{file:02}.parquet';\n"
        );
    }
    let recent = SORTED_FILES * rows_a_file - rows_a_file / 10;
    text += &format!(
        "CREATE EXTERNAL TABLE events STORED AS PARQUET LOCATION '{location}/';
         CREATE TABLE kinds AS SELECT value AS k, value % 10 AS family FROM range(0, 1000);
         /*pruned_first_10*/ SELECT ts, v FROM events ORDER BY ts LIMIT 10;
         /*pruned_last_10*/ SELECT ts, v FROM events ORDER BY ts DESC LIMIT 10;
         /*pruned_lookup*/ SELECT k, sum(v) FROM events WHERE ts = {recent} GROUP BY k;
         /*pruned_filter*/ SELECT k, sum(v) FROM events WHERE ts >= {recent} GROUP BY k;
         /*pruned_join*/ SELECT family, sum(v) FROM events JOIN kinds USING (k)
           WHERE ts >= {recent} GROUP BY family;
         /*whole_join*/ SELECT family, sum(v) FROM events JOIN kinds USING (k) GROUP BY family;"
    );
    options.parquet = false;
    options.measure(Workload::parse(&text), tally).await
}

async fn billion(mut options: Options, tally: &mut Tally) -> Result<()> {
    options
        .paths
        .retain(|route| [Route::Stock, Route::Pinned].contains(route));
    options.stock_runs = Some(0);
    for (size, rows) in [("rows_100m", 100_000_000), ("rows_1b", 1_000_000_000)] {
        let text = format!(
            "CREATE TABLE {size} AS SELECT CAST(random() * 1000 AS BIGINT) * 79190000171 AS k,
               CAST(random() * 4e18 AS BIGINT) AS v FROM range({rows});
             /*{size}_sum*/ SELECT sum(v) FROM {size};
             /*{size}_group_1k*/ SELECT k, sum(v) FROM {size} GROUP BY k;
             /*{size}_top_10*/ SELECT v, k FROM {size} ORDER BY v, k LIMIT 10;"
        );
        options.measure(Workload::parse(&text), tally).await?;
    }
    Ok(())
}

async fn spill(mut options: Options, tally: &mut Tally) -> Result<()> {
    options
        .paths
        .retain(|route| ![Route::Cached, Route::Reused, Route::Pinned].contains(route));
    // A group takes 16 bytes.
    for (millions, limit_mb) in [(10, 40), (50, 200), (50, 64)] {
        let groups = ((millions * 1_000_000) as f64 * options.scale) as u64;
        let text = format!(
            "CREATE TABLE t AS SELECT value * 48271 % {groups} * 79190000171 AS k,
               value % 1000003 AS v FROM range(100000000);
             /*spill_{millions}m_groups_{limit_mb}_mb*/
               SELECT k, sum(v) AS s FROM t GROUP BY k ORDER BY s DESC, k LIMIT 10;"
        );
        let mut options = options.clone();
        let limit_kib = f64::from(limit_mb) * 1e6 * options.scale / 1024.;
        options
            .settings
            .push(format!("cuda.memory_limit={limit_kib:.0}K"));
        options.measure(Workload::parse(&text), tally).await?;
    }
    Ok(())
}

async fn tpch(mut options: Options, tally: &mut Tally) -> Result<()> {
    options.runs = options.tpch_runs;
    let workload = tpch_queries::workload(TPCH_SCALE_FACTOR * options.scale);
    options.measure(workload, tally).await
}
