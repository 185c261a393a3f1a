//! Each mistake gives a message that names its cause, and the session goes on working.

use std::ffi::OsStr;

use datafusion_cuda::CudaSessionExt;

use super::child::run_child;
use super::{SMALL, SMALL_SUMS, SUMS, table};
use crate::harness::{Result, Session, ensure_says, trials};

trials![
    bad_settings,
    bad_arguments,
    a_card_that_is_not_there,
    a_pin_that_does_not_fit,
    a_division_by_zero_frees_its_memory,
    no_driver,
    no_nvrtc,
    no_card,
    a_card_that_is_too_old_or_too_new,
];

async fn ensure_still_works(session: &Session) -> Result {
    session
        .run(&SMALL.replace("CREATE", "CREATE OR REPLACE"))
        .await?;
    for run in session.same_both_ways(SUMS).await? {
        assert_eq!(run.sorted_rows(), SMALL_SUMS);
    }
    Ok(())
}

async fn bad_settings() -> Result {
    let session = Session::new("strict")?;
    for (setting, parts) in [
        (
            "cuda.mode = 'fast'",
            &["fast", "auto", "always", "strict", "off"][..],
        ),
        ("cuda.mode = ''", &["cuda.mode", "auto"]),
        ("cuda.device = 'first'", &["cuda.device", "first"]),
        ("cuda.device = -1", &["cuda.device", "-1"]),
        ("cuda.memory_limit = 'lots'", &["cuda.memory_limit", "lots"]),
        ("cuda.memory_limit = '-5M'", &["cuda.memory_limit", "-5M"]),
        (
            "cuda.memory_limit = '99999999999999999999G'",
            &["cuda.memory_limit"],
        ),
        ("cuda.memory_limit = 'NaNG'", &["cuda.memory_limit", "NaNG"]),
        ("cuda.memory_limit = 'infM'", &["cuda.memory_limit", "infM"]),
        ("cuda.memory_limit = '5é'", &["cuda.memory_limit"]),
        (
            "cuda.repeatable_sums = 'often'",
            &["true or false", "often"],
        ),
        ("cuda.mood = 'auto'", &["mood", "mode"]),
    ] {
        ensure_says(&session.error(&format!("SET {setting}")).await?, parts)?;
    }
    ensure_still_works(&session).await
}

async fn bad_arguments() -> Result {
    let lists = "CREATE TABLE lists AS SELECT [arrow_cast(v, 'Float16')] AS list FROM t";
    let session = Session::with(&[SMALL, lists]).await?;
    for (call, cause) in [
        ("cuda_pin('nowhere')", "nowhere"),
        ("cuda_pin('no.such.place')", "no"),
        ("cuda_pin('t', 'nothing')", "nothing"),
        ("cuda_pin('t; DROP TABLE t')", "DROP TABLE"),
        ("cuda_pin('lists')", "list"),
        ("cuda_pin()", "cuda_pin"),
        ("cuda_pin(1)", "cuda_pin"),
        ("cuda_pin(NULL)", "cuda_pin"),
        ("cuda_unpin()", "cuda_unpin"),
        ("cuda_unpin('t', 'k')", "cuda_unpin"),
        ("cuda_tables('t')", "cuda_tables"),
        ("cuda_device(0)", "cuda_device"),
        ("cuda_explain()", "cuda_explain"),
        ("cuda_explain('SELEKT 1')", "SELEKT"),
        ("cuda_explain('SELECT sum(v) FROM nowhere')", "nowhere"),
    ] {
        ensure_says(
            &session.error(&format!("SELECT * FROM {call}")).await?,
            &[cause],
        )?;
    }
    assert!(session.pinned().await?.is_empty());
    session.run("DROP TABLE lists").await?;

    let plain = datafusion::prelude::SessionContext::new();
    let error = plain.cuda_tables().await.err().ok_or("no error")?;
    ensure_says(&error.to_string(), &["with_cuda"])?;
    ensure_still_works(&session).await
}

async fn a_card_that_is_not_there() -> Result {
    let session = Session::with(&[SMALL, "SET cuda.device = 99"]).await?;
    for sql in [SUMS, "SELECT * FROM cuda_pin('t')"] {
        ensure_says(&session.error(sql).await?, &["cuda.device is 99"])?;
    }
    session.run("SET cuda.device = 0").await?;
    ensure_still_works(&session).await
}

async fn a_pin_that_does_not_fit() -> Result {
    let session = Session::with(&[&table(600_000, 5), "SET cuda.memory_limit = '1M'"]).await?;
    let error = session.error("SELECT * FROM cuda_pin('t')").await?;
    ensure_says(&error, &["cuda.memory_limit"])?;
    assert!(session.pinned().await?.is_empty());
    session.ensure_memory_returns().await?;
    session.run("SET cuda.memory_limit = '1G'").await?;
    session.same_both_ways(SUMS).await.map(drop)
}

async fn a_division_by_zero_frees_its_memory() -> Result {
    let session = Session::with(&[&table(50_000, 1000)]).await?;
    for sql in [
        "SELECT k, sum(k / v) FROM t GROUP BY k",
        "SELECT k FROM t ORDER BY k / v LIMIT 5",
    ] {
        ensure_says(&session.error(sql).await?, &["Divide by zero"])?;
        session.ensure_memory_returns().await?;
    }
    ensure_still_works(&session).await
}

/// Prints what each use of the device comes to. The libraries load once in a process, so the tests
/// below run this in a child.
pub async fn probe() -> Result {
    // The sums are the small table's, from enough rows for `auto` to want the device.
    let large = "CREATE TABLE large AS SELECT value % 3 AS k, \
        CASE WHEN value < 100 THEN value END AS v FROM range(10000000)";
    let session = Session::with(&[SMALL]).await?;
    // With a usable card, nothing is to be warned of, and the small table will do.
    let large_sums = match session.ctx.cuda_device().await {
        Ok(_) => SUMS,
        Err(_) => session
            .run(large)
            .await
            .map(|_| "SELECT k, sum(v) FROM large GROUP BY k")?,
    };
    // Each round resets the plan's nodes.
    let recursive = format!(
        "WITH RECURSIVE r AS (SELECT 0 AS n, 0 AS k, 0 AS s UNION ALL \
        SELECT n + 1, g.k, g.s FROM r JOIN ({large_sums}) g(k, s) ON g.k = n) SELECT k, s FROM r WHERE n > 0"
    );
    for (name, mode, sql) in [
        ("auto", "auto", SUMS),
        ("always", "always", SUMS),
        ("strict", "strict", SUMS),
        ("pin", "auto", "SELECT rows FROM cuda_pin('t')"),
        ("auto again", "auto", large_sums),
        ("auto once more", "auto", large_sums),
        ("auto, recursive", "auto", &recursive),
        ("off", "off", SUMS),
    ] {
        session.set("cuda.mode", mode)?;
        match session.run(sql).await {
            Ok(run) => println!("{name}: {:?}", run.sorted_rows()),
            Err(error) => println!("{name}: {}", error.to_string().replace('\n', " ")),
        }
    }
    Ok(())
}

fn ensure_no_gpu(variables: &[(&str, &OsStr)], cause: &[&str]) -> Result {
    let (lines, log) = run_child(&["probe"], variables)?;
    assert_eq!(lines.len(), 8, "{lines:?}");
    for line in lines {
        match line.starts_with("auto") || line.starts_with("off") {
            true => ensure_says(&line, &SMALL_SUMS)?,
            false => ensure_says(&line, cause)?,
        }
    }
    assert_eq!(log.lines().count(), 1, "one warning was expected: {log}");
    ensure_says(&log, cause)
}

async fn no_driver() -> Result {
    // The loader gives up at an empty file of the library's name, whatever else is installed.
    let folder = tempfile::tempdir()?;
    for name in ["libcuda.so", "libcuda.so.1"] {
        std::fs::write(folder.path().join(name), "")?;
    }
    let variables = [("LD_LIBRARY_PATH", folder.path().as_os_str())];
    ensure_no_gpu(&variables, &["NVIDIA driver", "libcuda.so.1", "Install"])
}

async fn no_nvrtc() -> Result {
    for library in ["/no/such/libnvrtc.so.12", "libm.so.6"] {
        let variables = [("DATAFUSION_CUDA_NVRTC", library.as_ref())];
        ensure_no_gpu(&variables, &["DATAFUSION_CUDA_NVRTC", library])?;
    }
    Ok(())
}

async fn no_card() -> Result {
    let variables = [
        ("CUDA_VISIBLE_DEVICES", "".as_ref()),
        ("CUDA_EMULATOR_DEVICES", "0".as_ref()),
    ];
    ensure_no_gpu(&variables, &["sees no GPU", "CUDA_VISIBLE_DEVICES"])
}

/// A real card cannot be made older, or newer than its NVRTC, so there this shows only that the check lets it through.
async fn a_card_that_is_too_old_or_too_new() -> Result {
    if Session::new("strict")?.is_emulated().await? {
        let variables = [("CUDA_EMULATOR_CAPABILITY", "7.0".as_ref())];
        ensure_no_gpu(&variables, &["compute capability 7.0", "7.5"])?;
        let variables = [("CUDA_EMULATOR_CAPABILITY", "12.0".as_ref())];
        ensure_no_gpu(
            &variables,
            &["compute capability 12.0, which NVRTC", "cannot compile for"],
        )?;
    }
    let (lines, log) = run_child(&["probe"], &[("CUDA_EMULATOR_CAPABILITY", "7.5".as_ref())])?;
    assert_eq!(log, "");
    ensure_says(&lines[2], &SMALL_SUMS)
}
