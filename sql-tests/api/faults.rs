//! Calls to the driver and the compiler that fail. Only the emulator can make them, and for a whole
//! process, so each test runs in a child.

use std::ffi::CString;
use std::time::Duration;

use datafusion_cuda::CudaSessionExt;
use datafusion_cuda::primitives::DeviceVec;
use sqllogictest::harness::Trial;

use super::child::run_child;
use super::scans::in_groups_of;
use super::{SUMS, table};
use crate::harness::machine::{BACK_END_VARIABLE, CACHE_VARIABLE, cache_with_fixed_set, emulator};
use crate::harness::parquet::settle;
use crate::harness::{Result, Route, Session, ensure, ensure_says, trial};

const KINDS: [&str; 5] = ["alloc", "copy", "launch", "compile", "hostalloc"];

/// A query under this limit makes thousands of calls, so only some of them are failed.
const SPILLING: &str = "500K";

/// Each query, its table's rows, and its room on the device.
const QUERIES: [(&str, usize, &str); 17] = [
    (
        "SELECT k, sum(v) AS s FROM t GROUP BY k HAVING s > 0 ORDER BY s, k LIMIT 3",
        300,
        "none",
    ),
    (
        "SELECT name, median(v), count(DISTINCT k) FROM t GROUP BY name",
        300,
        "none",
    ),
    (
        "SELECT name, v FROM t QUALIFY rank() OVER (PARTITION BY k ORDER BY v) = 1",
        300,
        "none",
    ),
    (
        "SELECT value, count(*) FROM range(100) GROUP BY value",
        1,
        "none",
    ),
    (
        "SELECT a.v, b.name FROM t a FULL JOIN t b ON a.k = b.k AND a.v < b.v - 900000",
        40,
        "none",
    ),
    (
        "SELECT a.v, b.v FROM t a LEFT JOIN t b ON a.v BETWEEN b.v - 9 AND b.v",
        40,
        "none",
    ),
    (
        "SELECT v, lag(nullif(k, 0), 2) IGNORE NULLS OVER w, var(k) OVER w FROM t WINDOW w AS (ORDER BY v)",
        40,
        "none",
    ),
    (
        "SELECT count(*), sum(k) FROM (SELECT a.k FROM t a JOIN t b USING (v) UNION ALL SELECT k FROM t)",
        300,
        "none",
    ),
    (
        "SELECT v, sum(k) OVER w, lag(k) OVER w FROM t WINDOW w AS (ORDER BY v ROWS 3 PRECEDING) ORDER BY k, v",
        100,
        "none",
    ),
    (
        "SELECT upper(name) || name, max(reverse(name)), min(md5(name)) FROM t GROUP BY 1",
        100,
        "none",
    ),
    (
        "SELECT k, array_agg(v ORDER BY v) FROM t GROUP BY k",
        100,
        "none",
    ),
    (
        "SELECT e, string_agg(name, ',' ORDER BY name) FROM (SELECT name, unnest(l) AS e FROM \
         (SELECT name, array_agg(k) AS l FROM t WHERE random() < 2 GROUP BY name)) GROUP BY e",
        100,
        "none",
    ),
    (
        "WITH w AS (SELECT a.v, b.name, b.k, count(*) AS n FROM t a JOIN t b USING (v) JOIN t c USING (v) GROUP BY ALL) \
         SELECT * FROM w x JOIN w y USING (v)",
        40,
        "none",
    ),
    ("SELECT rows FROM cuda_pin('t')", 300, "none"),
    (
        "SELECT count(*), sum(s) FROM (SELECT v, sum(k) AS s FROM t GROUP BY v)",
        6000,
        "700K",
    ),
    (
        "SELECT count(*), max(a.name), sum(b.k) FROM t a JOIN t b USING (v)",
        5000,
        SPILLING,
    ),
    (
        "SELECT max(n), min(name) FROM (SELECT name, sum(v) OVER (PARTITION BY v % 99) AS n FROM t)",
        5000,
        SPILLING,
    ),
];

/// Makes `calls` fail from now on, and says whether any had since the last time.
fn fail(calls: &str) -> Result<bool> {
    let (fail, calls) = (
        emulator().ok_or("this is not the emulator")?,
        CString::new(calls)?,
    );
    // SAFETY: the argument is a C string.
    Ok(unsafe { fail(calls.as_ptr()) } > 0)
}

/// There are none on a real card, where `scripts/test` runs them on the emulator.
pub fn trials() -> Vec<Trial> {
    let each_call = KINDS.map(|kind| {
        trial(format!("faults::every_{kind}"), async move || {
            if kind != "compile" {
                return run_child(&["faults", kind], &[]).map(drop);
            }
            // A kernel that is cached is not compiled.
            let cache = cache_with_fixed_set()?;
            let variables = [
                (CACHE_VARIABLE, cache.path().as_os_str()),
                (BACK_END_VARIABLE, "compiled".as_ref()),
            ];
            run_child(&["faults", kind], &variables).map(drop)
        })
    });
    let others = [
        trial("faults::a_lost_context".into(), a_lost_context),
        trial("faults::a_small_card".into(), a_small_card),
        trial("faults::a_busy_card".into(), a_busy_card),
        trial("faults::a_crowded_card".into(), a_crowded_card),
    ];
    let all = each_call.into_iter().chain(others);
    all.filter(|_| emulator().is_some()).collect()
}

async fn a_lost_context() -> Result {
    for launch in ["trap:1", "trap:2", "launch:1=810"] {
        let (_, log) = run_child(&["faults", launch], &[])?;
        let warnings = Vec::from_iter(log.lines().filter(|line| line.contains("WARN")));
        assert_eq!(warnings.len(), 1, "{log}");
        ensure_says(warnings[0], &["context was lost", "CPU"])?;
    }
    Ok(())
}

async fn a_busy_card() -> Result {
    for busy in ["context=46", "context=807"] {
        run_child(&["faults", busy], &[])?;
    }
    Ok(())
}

async fn a_small_card() -> Result {
    run_child(
        &["faults", "small"],
        &[("CUDA_EMULATOR_MEMORY", "3000000".as_ref())],
    )
    .map(drop)
}

async fn a_crowded_card() -> Result {
    run_child(
        &["faults", "crowded"],
        &[("CUDA_EMULATOR_MEMORY", "64000000".as_ref())],
    )
    .map(drop)
}

pub async fn in_child(kind: &str) -> Result {
    match kind {
        "small" => on_a_small_card().await,
        "crowded" => crowd_the_cache_out().await,
        _ if kind.starts_with("context") => find_the_card_busy(kind).await,
        _ if kind.contains(':') => lose_the_context(kind).await,
        _ => fail_each_call(kind).await,
    }
}

async fn fail_each_call(kind: &str) -> Result {
    let mut failures = 0;
    for (sql, rows, limit) in QUERIES {
        let text = format!(
            "CREATE TABLE t AS SELECT value % 7 AS k, value * 48271 % 1000003 AS v, \
             'a name that is not inline ' || (value % 5) AS name FROM range({rows})"
        );
        let (session, is_pin) = (Session::with(&[&text]).await?, sql.contains("cuda_pin"));
        session.set_partitions(1)?;
        session.set("cuda.memory_limit", limit)?;
        let expected = match is_pin {
            true => vec![rows.to_string()],
            false => session.run_stock(sql).await?.sorted_rows(),
        };
        let pins = limit == "none" && !is_pin && rows > 1;
        // The last route reads files, for the queries of text: CSV for a median, and else Parquet.
        let (folder, routes) = (
            tempfile::tempdir()?,
            [Route::Streamed, Route::Pinned, Route::Cached],
        );
        for route in routes
            .into_iter()
            .take(1 + usize::from(pins) + usize::from(pins && sql.contains("name")))
        {
            if route == Route::Cached && sql.contains("median") {
                let path = format!("{}/t.csv", folder.path().display());
                session.run(&format!("COPY t TO '{path}'")).await?;
                session.ctx.deregister_table("t")?;
                session
                    .ctx
                    .register_csv("t", path, Default::default())
                    .await?;
                settle().await;
            } else if route == Route::Cached {
                let path = folder.path().join("t.parquet");
                session
                    .write_parquet("SELECT * FROM t", &path, in_groups_of(200))
                    .await?;
                session.register_parquet("t", &path).await?;
                settle().await;
            }
            session.take(route).await?;
            let held = session.ctx.cuda_memory_used()?;
            let stride = |call: &usize| Some(call + 1 + usize::from(limit == SPILLING) * call / 4);
            for call in std::iter::successors(Some(1), stride) {
                // Kernels and pages stay once they are made, so the second is always the next.
                // The first of all may be one that the card's start can do without.
                let lasts = kind == "compile" || kind == "hostalloc";
                fail(&match call {
                    1 if lasts => format!("{kind}:1,{kind}:2"),
                    _ if lasts => format!("{kind}:2"),
                    _ => format!("{kind}:{call}"),
                })?;
                let outcome = session.run(sql).await;
                let has_failed = fail("")?;
                match outcome {
                    Ok(run) => {
                        assert_eq!(run.sorted_rows(), expected, "{kind} {call}: {sql}");
                        if limit == SPILLING && !has_failed {
                            run.ensure_counted(&["join_parts", "key_ranges"])?;
                        }
                    }
                    Err(error) => {
                        let error = error.to_string();
                        let is_clear = ["out of GPU memory", "driver could not", "did not compile"];
                        let is_clear = is_clear.iter().any(|cause| error.contains(cause));
                        ensure!(has_failed && is_clear, "{kind} {call}: {sql}: {error}");
                    }
                }
                if is_pin {
                    session.take(Route::Streamed).await?;
                }
                if route == Route::Cached {
                    session.ctx.cuda_clear_cache().await?;
                }
                session.ensure_memory_returns_to(held).await?;
                if !has_failed {
                    break;
                }
                failures += 1;
            }
        }
    }
    println!("{failures} calls failed");
    ensure!(failures > 0, "no call failed");
    Ok(())
}

async fn find_the_card_busy(call: &str) -> Result {
    let session = Session::with(&[&table(100, 3)]).await?;
    // The card's start and the query both try to open it.
    fail(&Vec::from_iter((1..9).map(|count| call.replace('=', &format!(":{count}=")))).join(","))?;
    let cause = if call.ends_with("46") {
        "nvidia-smi"
    } else {
        "("
    };
    ensure_says(&session.error(SUMS).await?, &["driver could not", cause])?;
    fail("")?;
    session.same_both_ways(SUMS).await.map(drop)
}

async fn lose_the_context(launch: &str) -> Result {
    let session = Session::new("auto")?;
    session.run(&table(2_000_000, 10)).await?;
    session.take(Route::Pinned).await?;
    fail(launch)?;
    ensure_says(&session.error(SUMS).await?, &["context was lost"])?;
    for _ in 0..2 {
        let run = session.same(SUMS).await?;
        assert!(!run.used_device() && !run.reads_pin(), "{run}");
    }
    assert!(session.pinned().await?.is_empty());
    session.ensure_memory_returns().await?;
    session.set("cuda.mode", "always")?;
    ensure_says(
        &session.error(SUMS).await?,
        &["context was lost", "Restart"],
    )
}

async fn on_a_small_card() -> Result {
    let session = Session::with(&[&table(200_000, 190_027)]).await?;
    session
        .same(SUMS)
        .await?
        .ensure_counted(&["spilled_to_host_bytes"])?;
    let error = session.error("SELECT * FROM cuda_pin('t')").await?;
    ensure_says(&error, &["was not pinned", "the card has 2906250"])?;

    session.run(&table(2_000_000, 10)).await?;
    session.same_by(Route::Streamed, SUMS).await?;
    session.set("cuda.mode", "auto")?;
    let placement = session.ctx.cuda_explain(SUMS).await?.remove(0);
    assert!(!placement.on_device);
    ensure_says(&placement.reason, &["no memory"])?;
    session
        .same(SUMS)
        .await?
        .ensure_counted(&["strategy_stock"])
}

async fn crowd_the_cache_out() -> Result {
    let session = Session::with(&[&table(10_000, 7)]).await?;
    session.same_by(Route::Cached, SUMS).await?;
    tokio::time::sleep(Duration::from_millis(500)).await;
    assert_eq!(session.ctx.cuda_cache().await?.len(), 2);
    // This stands for another program: the cache is not asked for the memory, and has to notice.
    let _taken = DeviceVec::from_slice(
        &session.ctx.cuda_device().await?.stream()?,
        &vec![0_u8; 61_000_000],
    )?;
    for _ in 0..100 {
        tokio::time::sleep(Duration::from_millis(100)).await;
        if session.ctx.cuda_cache().await?.is_empty() {
            return Ok(());
        }
    }
    Err("the cache stays on a card that is nearly full".into())
}
