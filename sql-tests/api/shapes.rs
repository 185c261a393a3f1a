//! The shapes that stock plans take. Each test first shows that the stock plan has its shape.

use datafusion::physical_plan::displayable;

use super::{SMALL, SUMS, table};
use crate::harness::{Result, Route, Run, Session, ensure, trials};

trials![
    a_merge_over_a_projection_over_a_sort,
    final_over_coalesce_over_partial,
    final_partitioned_over_repartition_over_partial,
    single,
    single_partitioned,
    stacked_aggregates,
    partial_over_a_filter_over_round_robin,
    a_partitioned_join_over_final_partitioned,
    partly_sorted_input_is_sorted_again_only_for_an_order_by,
    only_the_top_rows_of_a_grouping_come_back,
    a_new_literal_compiles_nothing,
];

const ROWS: usize = 20_000;

/// Checks that lines of the stock plan start with `shape`, in that order. Then runs the query
/// streamed and pinned, and checks that `nodes` device operators replaced all stock ones.
async fn check(session: &Session, sql: &str, shape: &[&str], nodes: usize) -> Result<[Run; 2]> {
    let stock = session.run_stock(sql).await?;
    let text = displayable(stock.plan.as_ref()).indent(false).to_string();
    let mut lines = text.lines().map(str::trim_start);
    for start in shape {
        let found = lines.any(|line| line.starts_with(start));
        ensure!(found, "the stock plan lacks {start}:\n{text}");
    }
    let runs = session.same_both_ways(sql).await?;
    for run in &runs {
        let device = run.count("CudaAggregateExec") + run.count("CudaTopKExec");
        assert_eq!(device, nodes, "{run}");
        for stock in ["AggregateExec", "SortExec(TopK)", "FilterExec"] {
            assert_eq!(run.count(stock), 0, "{run}");
        }
    }
    Ok(runs)
}

/// A session whose `t` has four partitions.
async fn session() -> Result<Session> {
    let session = Session::with(&[&table(ROWS, 500)]).await?;
    let batches = session.run("SELECT * FROM t").await?.batches;
    let all = datafusion::arrow::compute::concat_batches(&batches[0].schema(), &batches)?;
    let quarter = |n| vec![all.slice(n * ROWS / 4, ROWS / 4)];
    session.register_batches("t", (0..4).map(quarter).collect())?;
    Ok(session)
}

async fn a_merge_over_a_projection_over_a_sort() -> Result {
    let sql = "SELECT k AS key, sum(v) AS s FROM t GROUP BY k ORDER BY s DESC, key LIMIT 5";
    let shape = [
        "SortPreservingMergeExec",
        "ProjectionExec",
        "SortExec: TopK",
    ];
    for run in check(&session().await?, sql, &shape, 2).await? {
        assert_eq!(run.count("SortPreservingMergeExec"), 0, "{run}");
    }
    Ok(())
}

async fn final_over_coalesce_over_partial() -> Result {
    let shape = [
        "AggregateExec: mode=Final,",
        "CoalescePartitionsExec",
        "AggregateExec: mode=Partial",
    ];
    check(&session().await?, "SELECT sum(v) FROM t", &shape, 1)
        .await
        .map(drop)
}

async fn final_partitioned_over_repartition_over_partial() -> Result {
    let shape = [
        "AggregateExec: mode=FinalPartitioned",
        "RepartitionExec: partitioning=Hash",
        "AggregateExec: mode=Partial",
    ];
    check(&session().await?, SUMS, &shape, 1).await.map(drop)
}

async fn single() -> Result {
    let session = Session::new("strict")?;
    session.set_partitions(1)?;
    session.run(SMALL).await?;
    for sql in [SUMS, "SELECT sum(v) FROM t"] {
        check(&session, sql, &["AggregateExec: mode=Single,"], 1).await?;
    }
    Ok(())
}

async fn single_partitioned() -> Result {
    let sql = "SELECT k, max(s) FROM (SELECT k, sum(v) AS s FROM t GROUP BY k) GROUP BY k";
    let shape = ["AggregateExec: mode=SinglePartitioned"];
    check(&session().await?, sql, &shape, 2).await.map(drop)
}

async fn stacked_aggregates() -> Result {
    let shape = [
        "AggregateExec: mode=Final,",
        "AggregateExec: mode=Partial",
        "AggregateExec: mode=FinalPartitioned",
        "AggregateExec: mode=Partial",
    ];
    for run in check(
        &session().await?,
        "SELECT count(DISTINCT v) FROM t",
        &shape,
        2,
    )
    .await?
    {
        assert_eq!(run.rows(), [ROWS.to_string()]);
        assert!(run.metric("bytes_to_host") < ROWS / 2, "{run}");
    }
    Ok(())
}

async fn partial_over_a_filter_over_round_robin() -> Result {
    let session = Session::new("strict")?;
    session.set_partitions(1)?;
    session.run(&table(ROWS, 500)).await?;
    let folder = tempfile::tempdir()?;
    let file = format!("{}/t.parquet", folder.path().display());
    session.run(&format!("COPY t TO '{file}'")).await?;
    session.run("DROP TABLE t").await?;
    session
        .ctx
        .register_parquet("t", file, Default::default())
        .await?;
    session.set_partitions(4)?;
    let (partial, deal) = (
        "AggregateExec: mode=Partial",
        "RepartitionExec: partitioning=RoundRobin",
    );
    check(&session, SUMS, &[partial, deal], 1).await?;
    let filtered = "SELECT k, sum(v) FROM t WHERE v % 7 > 2 GROUP BY k";
    check(&session, filtered, &[partial, "FilterExec", deal], 1)
        .await
        .map(drop)
}

async fn a_partitioned_join_over_final_partitioned() -> Result {
    let session = session().await?;
    session.set(
        "datafusion.optimizer.hash_join_single_partition_threshold",
        0,
    )?;
    session.set(
        "datafusion.optimizer.hash_join_single_partition_threshold_rows",
        0,
    )?;
    let sql = "SELECT v, s FROM (SELECT k, sum(v) AS s FROM t GROUP BY k) a JOIN t USING (k)";
    let shape = [
        "HashJoinExec: mode=Partitioned",
        "AggregateExec: mode=FinalPartitioned",
    ];
    for run in check(&session, sql, &shape, 1).await? {
        assert_eq!(run.rows().len(), ROWS);
    }
    Ok(())
}

async fn partly_sorted_input_is_sorted_again_only_for_an_order_by() -> Result {
    let session = Session::new("strict")?;
    session.set_partitions(1)?;
    let sql =
        "SELECT round(v, -3) AS a, v % 50, count(*) FROM generate_series(20000) t(v) GROUP BY 1, 2";
    for (sql, sorts) in [(sql.to_owned(), 0), (format!("{sql} ORDER BY a"), 1)] {
        assert_eq!(session.run_stock(&sql).await?.count("SortExec"), 0);
        let run = session.same_by(Route::Streamed, &sql).await?;
        assert_eq!(run.count("SortExec"), sorts, "{run}");
    }
    Ok(())
}

async fn only_the_top_rows_of_a_grouping_come_back() -> Result {
    let session = session().await?;
    for sql in [
        "SELECT v, sum(k) AS s FROM t GROUP BY v ORDER BY s DESC, v LIMIT 10",
        "SELECT v, sum(k) FROM t GROUP BY v HAVING sum(k) = 1000003",
    ] {
        for run in session.same_both_ways(sql).await? {
            assert!(run.metric("bytes_to_host") < ROWS / 2, "{run}");
        }
    }
    Ok(())
}

async fn a_new_literal_compiles_nothing() -> Result {
    let session = Session::with(&[SMALL]).await?;
    let sql = |n: u32| {
        format!(
            "SELECT k, sum(v * {n}) FROM t WHERE v > {} GROUP BY k",
            n % 50
        )
    };
    for route in Route::BOTH {
        session.set("cuda.back_end", "compiled")?;
        session.same_by(route, &sql(1_000_003)).await?;
        // Whatever is not loaded is now interpreted. No earlier run has used this literal. It is as wide as the first,
        // because a literal's width chooses the arithmetic.
        session.set("cuda.back_end", "auto")?;
        let run = session
            .same_by(route, &sql(rand::random_range(1 << 20..1 << 30)))
            .await?;
        assert_eq!(run.metric("back_end_interpreted"), 0, "{run}");
        run.ensure_counted(&["back_end_specialised"])?;
    }
    Ok(())
}
