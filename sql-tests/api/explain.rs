//! `EXPLAIN` and `cuda_explain`.

use datafusion_cuda::CudaSessionExt;

use super::{SMALL, SMALL_SUMS, SUMS};
use crate::harness::{Result, Route, Session, ensure_says, trials};

trials![
    every_format_shows_the_nodes_and_what_they_fused,
    analyze_shows_strategies_bytes_and_times,
    placements_say_where_and_why,
    placements_name_the_expressions_left_to_the_cpu,
    joins_sorts_and_windows_are_in_the_short_form,
    a_reason_names_the_operator_in_the_way,
    explaining_executes_nothing,
];

const QUERY: &str = "SELECT k, sum(v * 77) AS s FROM t WHERE v > 42 GROUP BY k ORDER BY s LIMIT 2";
const NODES: [&str; 3] = ["CudaTopKExec", "CudaAggregateExec", "CudaScanExec"];

async fn text(session: &Session, sql: &str) -> Result<String> {
    Ok(session.run(sql).await?.rows().join("\n"))
}

async fn every_format_shows_the_nodes_and_what_they_fused() -> Result {
    let session = Session::with(&[SMALL]).await?;
    session.set("datafusion.explain.physical_plan_only", true)?;
    session.take(Route::Pinned).await?;
    for format in ["", "VERBOSE", "FORMAT indent", "FORMAT tree"] {
        let plan = text(&session, &format!("EXPLAIN {format} {QUERY}")).await?;
        ensure_says(&plan, &NODES)?;
        ensure_says(&plan, &["42", "77"])?;
        assert!(
            format == "VERBOSE" || !plan.contains("FilterExec"),
            "{plan}"
        );
    }
    // These two show the logical plan.
    for format in ["pgjson", "graphviz"] {
        let plan = text(&session, &format!("EXPLAIN FORMAT {format} {QUERY}")).await?;
        ensure_says(&plan, &["Aggregate"])?;
    }
    let plan = session.run(QUERY).await?.plan;
    let plan = datafusion::physical_plan::displayable(plan.as_ref());
    ensure_says(&plan.graphviz().to_string(), &NODES)?;
    session.set("datafusion.explain.show_statistics", true)?;
    session.set("datafusion.explain.show_schema", true)?;
    let plan = text(&session, &format!("EXPLAIN {QUERY}")).await?;
    ensure_says(
        &plan,
        &["CudaScanExec", "Rows=Exact(100)", "schema=[k:Int64"],
    )
}

async fn analyze_shows_strategies_bytes_and_times() -> Result {
    let session = Session::with(&[SMALL]).await?;
    session.set("cuda.back_end", "compiled")?;
    for level in ["dev", "summary"] {
        session.set("datafusion.explain.analyze_level", level)?;
        let plan = text(&session, &format!("EXPLAIN ANALYZE {QUERY}")).await?;
        ensure_says(&plan, &NODES[..2])?;
        ensure_says(
            &plan,
            &["strategy_global_table=", "strategy_priority_queue="],
        )?;
        ensure_says(
            &plan,
            &["bytes_to_device=", "bytes_to_host=", "output_rows=2"],
        )?;
        ensure_says(&plan, &["copy_time=", "compile_time=", "kernel_time="])?;
    }
    let analyzed = session.run(&format!("EXPLAIN ANALYZE {QUERY}")).await?;
    analyzed.ensure_counted(&["copy_time"])?;
    analyzed.ensure_counted(&["kernel_time"])?;
    let run = session.run(QUERY).await?;
    run.ensure_counted(&["bytes_to_device"])?;
    run.ensure_counted(&["bytes_to_host"])?;
    assert_eq!(run.metric("kernel_time"), 0, "only EXPLAIN ANALYZE times");
    Ok(())
}

async fn placements_say_where_and_why() -> Result {
    let session = Session::with(&[SMALL]).await?;
    let placements = session.ctx.cuda_explain(QUERY).await?;
    let mut operators: Vec<_> = placements.iter().map(|p| &p.operator).collect();
    operators.sort();
    assert_eq!(operators, ["aggregate", "top-k"]);
    assert!(placements.iter().all(|p| p.on_device));
    assert!(placements.iter().any(|p| p.detail.contains("sum")));

    // It answers in `strict`, where the query itself would be refused.
    let rows = "SELECT operator, runs_on, reason, detail, cpu_expressions FROM cuda_explain";
    let weighted = "SELECT approx_percentile_cont_with_weight(v, v, 0.5) FROM t";
    let rows = text(&session, &format!("{rows}('{weighted}')")).await?;
    assert!(
        rows.starts_with("aggregate cpu ") && rows.lines().count() == 1,
        "{rows}"
    );
    let refused = session.ctx.cuda_explain(weighted).await?;
    ensure_says(&refused[0].reason, &["with_weight"])?;

    let runs_on = format!("SELECT runs_on FROM cuda_explain('{SUMS}')");
    assert_eq!(text(&session, &runs_on).await?, "gpu");
    assert!(
        session
            .ctx
            .cuda_explain("SELECT v FROM t")
            .await?
            .is_empty()
    );
    session.set("cuda.mode", "off")?;
    assert_eq!(text(&session, &runs_on).await?, "cpu");
    ensure_says(&session.ctx.cuda_explain(SUMS).await?[0].reason, &["off"])
}

async fn placements_name_the_expressions_left_to_the_cpu() -> Result {
    let session = Session::with(&[SMALL]).await?;
    let sql = "SELECT k, sum(gcd(v, 6) + 1) FROM t GROUP BY k";
    for route in Route::BOTH {
        session.take(route).await?;
        let placements = session.ctx.cuda_explain(sql).await?;
        assert!(placements[0].on_device);
        ensure_says(&placements[0].cpu_expressions.join(" "), &["gcd"])?;
    }
    let column = format!("SELECT cpu_expressions FROM cuda_explain('{sql}')");
    ensure_says(&text(&session, &column).await?, &["gcd"])
}

async fn joins_sorts_and_windows_are_in_the_short_form() -> Result {
    let session = Session::with(&[SMALL]).await?;
    let sql = "SELECT sum(a.v) OVER (PARTITION BY b.k) AS s FROM t a JOIN t b USING (v) ORDER BY s";
    let short = session.ctx.cuda_explain(sql).await?;
    let operators = Vec::from_iter(short.iter().map(|p| (&*p.operator, p.on_device)));
    assert_eq!(
        operators,
        [("sort", true), ("window", true), ("join", true)]
    );
    let all = session.ctx.cuda_explain_all(sql).await?;
    assert!(all.len() == 5 && all.starts_with(&short), "{all:?}");
    Ok(())
}

async fn a_reason_names_the_operator_in_the_way() -> Result {
    let session = Session::with(&[SMALL]).await?;
    session.set("datafusion.optimizer.prefer_hash_join", false)?;
    let merged = "SELECT a.k FROM t a JOIN t b USING (v) ORDER BY a.v";
    for (sql, operator, name) in [
        (merged, "join", "needs the order"),
        (
            "SELECT sum(x) FROM (SELECT unnest(unnest([[k, v]])) AS x FROM t)",
            "scan",
            "UnnestExec",
        ),
        ("SELECT sum(value) FROM range(9)", "scan", "LazyMemoryExec"),
        ("SELECT v FROM t", "scan", "the query's result"),
    ] {
        let all = session.ctx.cuda_explain_all(sql).await?;
        let placement = all.iter().find(|p| p.operator == operator).ok_or(sql)?;
        assert!(!placement.on_device, "{placement:?}");
        ensure_says(&placement.reason, &[name])?;
    }
    ensure_says(
        &session.error(merged).await?,
        &["cuda.mode is strict", "needs the order"],
    )
}

async fn explaining_executes_nothing() -> Result {
    let session = Session::with(&[SMALL]).await?;
    session.run("EXPLAIN SELECT * FROM cuda_pin('t')").await?;
    session
        .ctx
        .cuda_explain("SELECT sum(rows) FROM cuda_pin('t')")
        .await?;
    assert!(session.pinned().await?.is_empty());
    assert_eq!(
        session
            .ctx
            .cuda_explain("SELECT sum(1 / v) FROM t")
            .await?
            .len(),
        1
    );

    for write in [
        "DELETE FROM t",
        "UPDATE t SET v = 0",
        "DROP TABLE t",
        "SET cuda.mode = off",
        "EXPLAIN ANALYZE DELETE FROM t",
    ] {
        let error = session
            .error(&format!("SELECT * FROM cuda_explain('{write}')"))
            .await?;
        ensure_says(&error, &["cuda_explain", "quer"])?;
    }
    let folder = tempfile::tempdir()?;
    for write in [
        format!("INSERT INTO t {SUMS}"),
        format!("CREATE TABLE u AS {SUMS}"),
        format!("COPY ({SUMS}) TO '{}/a/b.parquet'", folder.path().display()),
    ] {
        let placements = session.ctx.cuda_explain(&write).await?;
        assert!(
            matches!(&placements[..], [sum] if sum.on_device),
            "{placements:?}"
        );
    }
    assert_eq!(folder.path().read_dir()?.count(), 0);
    assert!(!session.ctx.table_exist("u")?);
    let run = session.same_by(Route::Streamed, SUMS).await?;
    assert_eq!(run.sorted_rows(), SMALL_SUMS);
    Ok(())
}
