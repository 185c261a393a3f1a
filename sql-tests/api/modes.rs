//! Registration, and the four modes.

use datafusion::arrow::datatypes::DataType;
use datafusion::execution::SessionStateBuilder;
use datafusion::functions_aggregate::min_max::max_udaf;
use datafusion::functions_aggregate::sum::sum;
use datafusion::logical_expr::{ColumnarValue, Volatility, create_udaf, create_udf};
use datafusion::prelude::{SessionConfig, SessionContext, col, lit};
use datafusion_cuda::{CudaExt, CudaSessionExt};
use std::sync::Arc;

use super::{SMALL, SMALL_SUMS, SUMS, table};
use crate::harness::{Result, Route, Run, Session, ensure_says, trials};

trials![
    registers_on_a_context_with_tables,
    registers_on_a_state_builder,
    registering_twice_changes_nothing,
    registering_keeps_a_users_override,
    a_copied_config_gets_a_plugin_of_its_own,
    sizes_are_binary_however_they_are_written,
    the_device_is_described_in_sql,
    off_gives_stock_plans_and_ignores_pins,
    auto_keeps_small_host_data_on_the_cpu,
    auto_runs_pinned_data_on_the_device,
    auto_runs_a_new_shape_on_the_device_unless_it_is_light,
    always_falls_back_and_strict_refuses,
    settings_are_listed_and_private_to_a_session,
    dataframes_run_on_the_device,
    a_users_function_is_not_taken_for_a_built_in,
];

async fn ensure_runs_on_the_device(session: Session) -> Result {
    session.run("SET cuda.mode = 'always'").await?;
    let run = session.same_by(Route::Streamed, SUMS).await?;
    assert_eq!(run.sorted_rows(), SMALL_SUMS);
    Ok(())
}

async fn registers_on_a_context_with_tables() -> Result {
    let ctx = SessionContext::new();
    ctx.sql(SMALL).await?;
    let ctx = ctx.with_cuda()?;
    ensure_runs_on_the_device(Session { ctx }).await
}

async fn registers_on_a_state_builder() -> Result {
    let builder = SessionStateBuilder::new().with_default_features();
    let ctx = SessionContext::new_with_state(builder.with_cuda()?.build());
    ctx.sql(SMALL).await?;
    ctx.sql("SELECT * FROM cuda_tables()").await?;
    ensure_runs_on_the_device(Session { ctx }).await
}

async fn registering_twice_changes_nothing() -> Result {
    let session = Session::with(&[SMALL]).await?;
    session.take(Route::Pinned).await?;
    let ctx = session.ctx.with_cuda()?;
    let state = ctx.state();
    let rules = state.physical_optimizers().iter();
    assert_eq!(rules.filter(|rule| rule.name() == "cuda").count(), 1);
    Session { ctx }
        .same(SUMS)
        .await?
        .ensure_on_device(Route::Pinned)
}

async fn registering_keeps_a_users_override() -> Result {
    // `length` is an alias of `character_length`. The order in which those come back is random.
    for _ in 0..30 {
        let (ctx, int) = (SessionContext::new(), DataType::Int64);
        let unchanged = Arc::new(|arguments: &[ColumnarValue]| Ok(arguments[0].clone()));
        ctx.register_udf(create_udf(
            "length",
            vec![int.clone()],
            int,
            Volatility::Immutable,
            unchanged,
        ));
        ctx.deregister_udf("md5");
        let session = Session {
            ctx: ctx.with_cuda()?,
        };
        assert_eq!(
            session
                .run("SELECT length(123), char_length('ab')")
                .await?
                .rows(),
            ["123 2"]
        );
        ensure_says(&session.error("SELECT md5('a')").await?, &["md5"])?;
    }
    Ok(())
}

async fn a_copied_config_gets_a_plugin_of_its_own() -> Result {
    let first = Session::with(&[SMALL]).await?;
    first.take(Route::Pinned).await?;
    let builder =
        SessionStateBuilder::new_with_default_features().with_config(first.ctx.copied_config());
    for ctx in [
        SessionContext::new_with_config(first.ctx.copied_config()).with_cuda()?,
        SessionContext::new_with_state(builder.with_cuda()?.build()),
    ] {
        assert!(ctx.cuda_tables().await?.is_empty());
        ctx.sql(SMALL).await?;
        ensure_runs_on_the_device(Session { ctx }).await?;
    }
    assert_eq!(first.pinned().await?, ["t"]);
    Ok(())
}

async fn sizes_are_binary_however_they_are_written() -> Result {
    let session = Session::with(&[&table(400_000, 5)]).await?;
    for size in [
        "2M",
        "2MB",
        "2 MiB",
        "2m",
        "2048k",
        "2097152",
        "0.001953125GB",
        ".001953125G",
    ] {
        session
            .run(&format!("SET cuda.memory_limit = '{size}'"))
            .await?;
        let refusal = session.error("SELECT * FROM cuda_pin('t')").await?;
        ensure_says(&refusal, &["cuda.memory_limit is 2097152"])?;
    }
    Ok(())
}

async fn the_device_is_described_in_sql() -> Result {
    let session = Session::with(&[&table(400_000, 5)]).await?;
    let name = session.ctx.cuda_device().await?.name().to_owned();
    let run = session
        .run("SELECT device, name FROM cuda_device()")
        .await?;
    assert_eq!(run.rows(), [format!("0 {name}")]);
    let bytes = session.ctx.cuda_pin("t", &[]).await?.bytes;
    let tests =
        format!("used_bytes >= {bytes}, free_bytes > 0, used_bytes + free_bytes <= total_bytes");
    let run = session
        .run(&format!("SELECT {tests} FROM cuda_device()"))
        .await?;
    assert_eq!(run.rows(), ["true true true"]);
    session.take(Route::Cached).await?;
    session.run(SUMS).await?;
    let sql = "SELECT process_bytes >= used_bytes + cached, cached > 0 \
        FROM cuda_device(), (SELECT sum(bytes) AS cached FROM cuda_cache())";
    session.set("cuda.mode", "off")?;
    assert_eq!(session.run(sql).await?.rows(), ["true true"]);
    Ok(())
}

async fn off_gives_stock_plans_and_ignores_pins() -> Result {
    let session = Session::with(&[SMALL]).await?;
    session.take(Route::Pinned).await?;
    session.run("SET cuda.mode = 'off'").await?;
    let config = SessionConfig::new().with_target_partitions(4);
    let ctx = SessionContext::new_with_config(config);
    ctx.sql(SMALL).await?;
    let stock = Session { ctx };
    for query in [SUMS, "SELECT v FROM t WHERE k = 1 ORDER BY v DESC LIMIT 3"] {
        let explain = format!("EXPLAIN {query}");
        assert_eq!(
            session.run(&explain).await?.rows(),
            stock.run(&explain).await?.rows()
        );
    }
    Ok(())
}

async fn auto_keeps_small_host_data_on_the_cpu() -> Result {
    let ctx = SessionContext::new().with_cuda()?;
    let session = Session { ctx };
    session.run(SMALL).await?;
    let run = session.run(SUMS).await?;
    assert_eq!(run.sorted_rows(), SMALL_SUMS);
    assert!(!run.used_device(), "{run}");
    let placements = session.ctx.cuda_explain(SUMS).await?;
    assert!(!placements[0].on_device && !placements[0].reason.is_empty());
    Ok(())
}

async fn auto_runs_pinned_data_on_the_device() -> Result {
    let session = Session::new("auto")?;
    session.run(&table(100_000, 10)).await?;
    session.same_by(Route::Pinned, SUMS).await?;
    let top = "SELECT k, v FROM t ORDER BY v LIMIT 10";
    session.same_by(Route::Pinned, top).await.map(drop)
}

async fn auto_runs_a_new_shape_on_the_device_unless_it_is_light() -> Result {
    let session = Session::new("auto")?;
    session.run(&table(2_000_000, 10)).await?;
    session.ctx.cuda_ready().await?;
    let sql = "SELECT k % 7 AS r, bit_xor(v % 11 + k) AS x FROM t GROUP BY r ORDER BY x, r LIMIT 3";
    let run = session.same(sql).await?;
    assert!(
        run.used_device() && run.metric("strategy_stock") == 0,
        "{run}"
    );
    for light in ["SELECT sum(v) FROM t", "SELECT v FROM t ORDER BY v LIMIT 9"] {
        ensure_says(
            &session.ctx.cuda_explain(light).await?[0].reason,
            &["Pin the table"],
        )?;
    }
    Ok(())
}

async fn always_falls_back_and_strict_refuses() -> Result {
    let session = Session::with(&[SMALL]).await?;
    for (sql, cause) in [
        (
            "SELECT k, approx_percentile_cont_with_weight(k, v, 0.5) FROM t GROUP BY k",
            "with_weight",
        ),
        ("SELECT count(*) FROM t GROUP BY make_array(k, 1)", "List"),
        ("SELECT v FROM t ORDER BY make_array(k, v) LIMIT 2", "List"),
        ("SELECT v FROM t ORDER BY make_array(k, v)", "the sort"),
        (
            "SELECT median(v) OVER (PARTITION BY k) FROM t",
            "the window",
        ),
        (
            "SELECT a.v FROM t a JOIN t b ON make_array(a.v) = make_array(b.k)",
            "the join",
        ),
    ] {
        session.run("SET cuda.mode = 'strict'").await?;
        ensure_says(&session.error(sql).await?, &["cuda.mode is strict", cause])?;
        session.run("SET cuda.mode = 'always'").await?;
        for route in Route::BOTH {
            session.take(route).await?;
            assert!(!session.same(sql).await?.used_device());
        }
    }
    // What the device can run still runs there, below what it cannot.
    let mixed = "SELECT max([s]) FROM (SELECT sum(v) AS s FROM t GROUP BY k)";
    session.same_both_ways(mixed).await?;
    // A query that only filters gives `strict` nothing to refuse.
    session.run("SET cuda.mode = 'strict'").await?;
    session.same("SELECT v FROM t WHERE k = 1").await.map(drop)
}

async fn settings_are_listed_and_private_to_a_session() -> Result {
    let (session, other) = (Session::new("auto")?, Session::new("auto")?);
    for session in [&session, &other] {
        session.set("datafusion.catalog.information_schema", true)?;
    }
    session.run("SET cuda.mode = always").await?;
    session.run("SET cuda.memory_limit = '64M'").await?;
    assert_eq!(
        session.run("SHOW cuda.mode").await?.rows(),
        ["cuda.mode always"]
    );
    assert_eq!(
        other.run("SHOW cuda.mode").await?.rows(),
        ["cuda.mode auto"]
    );
    let all = session.run("SHOW ALL").await?.rows().join("\n");
    ensure_says(&all, &["cuda.device 0", "cuda.memory_limit 64M"])
}

async fn dataframes_run_on_the_device() -> Result {
    let session = Session::with(&[SMALL]).await?;
    let (state, logical) = (session.ctx.table("t").await?)
        .filter(col("v").gt_eq(lit(90)))?
        .aggregate(vec![col("k")], vec![sum(col("v")).alias("s")])?
        .sort(vec![col("s").sort(false, false)])?
        .limit(0, Some(2))?
        .into_parts();
    let run = Run::new(&state, logical).await?;
    assert_eq!(run.rows(), ["0 378", "2 285"]);
    assert_eq!(run.count("CudaTopKExec"), 1, "{run}");
    run.ensure_on_device(Route::Streamed)
}

async fn a_users_function_is_not_taken_for_a_built_in() -> Result {
    let session = Session::with(&[SMALL]).await?;
    let (int, volatility) = (DataType::Int64, Volatility::Immutable);
    let unchanged = Arc::new(|arguments: &[ColumnarValue]| Ok(arguments[0].clone()));
    let abs = create_udf("abs", vec![int.clone()], int.clone(), volatility, unchanged);
    session.ctx.register_udf(abs);
    let run = session.same("SELECT sum(abs(-v)) FROM t").await?;
    assert_eq!(run.rows(), ["-4950"]);
    assert!(run.used_device(), "{run}");

    session.ctx.register_udaf(create_udaf(
        "sum",
        vec![int.clone()],
        Arc::new(int.clone()),
        volatility,
        Arc::new(|arguments| max_udaf().accumulator(arguments)),
        Arc::new(vec![int]),
    ));
    ensure_says(&session.error(SUMS).await?, &["cuda.mode is strict", "sum"])?;
    session.set("cuda.mode", "always")?;
    assert_eq!(
        session.run(SUMS).await?.sorted_rows(),
        ["0 99", "1 97", "2 98"]
    );
    Ok(())
}
