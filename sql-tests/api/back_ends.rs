//! When row programs are interpreted, and when generated kernels take over.

use std::time::Duration;

use datafusion_cuda::CudaSessionExt;

use super::child::run_child;
use super::process::is_compiling;
use super::table;
use crate::harness::machine::{CACHE_VARIABLE, cache_entries, cache_with_fixed_set};
use crate::harness::{Result, Route, Run, Session, ensure_says, trials};

trials![
    new_queries_need_no_compile,
    each_back_end_is_obeyed,
    only_a_repeated_shape_is_compiled_and_then_found_on_disk,
];

const SQL: &str = "SELECT k, sum(v % 13 + k) FROM t WHERE v % 5 > 1 GROUP BY k";

fn launches(run: &Run) -> [usize; 2] {
    ["back_end_interpreted", "back_end_specialised"].map(|name| run.metric(name))
}

async fn new_queries_need_no_compile() -> Result {
    let arguments = "generator --no-compiles --seed 1000 --queries 200";
    let (lines, _) = run_child(&Vec::from_iter(arguments.split(' ')), &[])?;
    ensure_says(&lines.join("\n"), &["200 queries of 200 shapes"])
}

async fn each_back_end_is_obeyed() -> Result {
    let session = Session::with(&[&table(100_000, 10)]).await?;
    // So that there are many morsels.
    session.set("cuda.memory_limit", "1M")?;
    for (back_end, expected) in [
        ("interpreted", [true, false]),
        ("compiled", [false, true]),
        ("alternating", [true, true]),
    ] {
        session.set("cuda.back_end", back_end)?;
        let run = session.same_by(Route::Streamed, SQL).await?;
        assert_eq!(launches(&run).map(|count| count > 0), expected, "{run}");
    }
    let error = session.error("SET cuda.back_end = 'fast'").await?;
    ensure_says(&error, &["fast", "auto, interpreted, compiled"])
}

async fn only_a_repeated_shape_is_compiled_and_then_found_on_disk() -> Result {
    let cache = cache_with_fixed_set()?;
    let generated_after = |test| {
        let variables = [(CACHE_VARIABLE, cache.path().as_os_str())];
        run_child(&["child", "back_ends", test], &variables)?;
        cache_entries(cache.path(), false)
    };
    assert!(generated_after("once")?.is_empty());
    let compiled = generated_after("repeated")?;
    assert!(!compiled.is_empty());
    assert_eq!(generated_after("from_disk")?, compiled);
    Ok(())
}

/// Runs the query in a new process, where nothing but the fixed set is loaded.
pub async fn in_child(test: &str) -> Result {
    let session = Session::with(&[&table(1000, 10)]).await?;
    session.set("cuda.back_end", "auto")?;
    let device = session.ctx.cuda_ready().await?;
    let fixed = device.programs_loaded();
    let run = async || {
        let run = session.same_by(Route::Streamed, SQL).await?;
        // DataFusion counts each timer that was touched as a nanosecond.
        assert!(run.metric("compile_time") < 1000, "{run}");
        Result::Ok(launches(&run))
    };
    let pause = || tokio::time::sleep(Duration::from_millis(50));
    assert!(run().await?[0] > 0);
    match test {
        "once" => {
            while is_compiling()? {
                pause().await;
            }
            assert_eq!(device.programs_loaded(), fixed);
        }
        "repeated" => {
            while run().await?[0] > 0 {
                pause().await;
            }
            assert!(run().await?[1] > 0);
        }
        _ => {
            while device.programs_loaded() == fixed {
                pause().await;
            }
        }
    }
    Ok(())
}
