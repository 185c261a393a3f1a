//! Sort-merge joins, which the device runs as hash joins.

use datafusion_cuda::CudaSessionExt;

use crate::harness::{Result, Session, ensure_says, trials};

trials![
    every_type_runs_without_its_sorts,
    a_needed_order_is_kept,
    sorted_input_streams_on_the_cpu,
];

async fn session(partitions: usize) -> Result<Session> {
    let session = Session::with(&[
        "CREATE TABLE l AS SELECT value AS id, nullif(value * 7 % 41, 3) AS k, value % 5 * -0.5 AS x FROM range(300)",
        "CREATE TABLE r AS SELECT value AS id, nullif(value * 11 % 53, 5) AS k, value % 3 * -0.5 AS x FROM range(200)",
    ])
    .await?;
    session.set("datafusion.optimizer.prefer_hash_join", false)?;
    session.set_partitions(partitions)?;
    Ok(session)
}

async fn every_type_runs_without_its_sorts() -> Result {
    let session = session(3).await?;
    let outer = ["", "LEFT", "RIGHT", "FULL"]
        .map(|kind| format!("SELECT l.id, r.x FROM l {kind} JOIN r ON l.k = r.k AND l.id > r.id"));
    let others = [
        "SELECT l.id, r.id FROM l JOIN r ON (l.k IS NOT DISTINCT FROM r.k) AND (l.x IS NOT DISTINCT FROM r.x)",
        "SELECT id FROM l WHERE EXISTS (SELECT 1 FROM r WHERE l.k = r.k AND l.x < r.x)",
        "SELECT id FROM l WHERE NOT EXISTS (SELECT 1 FROM r WHERE l.k = r.k + 20)",
        "SELECT id FROM l WHERE id < 9 OR EXISTS (SELECT 1 FROM r WHERE l.k = r.k + 20)",
        "SELECT r.x, count(*) FROM l JOIN r USING (k) GROUP BY r.x",
    ];
    for sql in outer.iter().map(String::as_str).chain(others) {
        let stock = session.run_stock(sql).await?;
        assert_eq!(stock.count("SortMergeJoinExec"), 1, "{stock}");
        for run in session.same_both_ways(sql).await? {
            let nodes = ["CudaJoinExec", "SortMergeJoinExec", "SortExec"];
            assert_eq!(nodes.map(|node| run.count(node)), [1, 0, 0], "{run}");
            run.ensure_counted(&["strategy_dense_join", "strategy_hashed_join"])?;
        }
    }
    Ok(())
}

async fn a_needed_order_is_kept() -> Result {
    let session = session(3).await?;
    session.set("cuda.mode", "always")?;
    for sql in [
        "SELECT l.k FROM l JOIN r USING (k) ORDER BY l.k",
        "SELECT l.k + 1 FROM l JOIN r USING (k) ORDER BY l.k LIMIT 70",
        "SELECT l.k, count(*) FROM l JOIN r USING (k) GROUP BY l.k",
        "SELECT count(*), sum(l.id + r.id + m.id) FROM l JOIN r USING (k) JOIN l m ON m.k = l.k",
    ] {
        session.same(sql).await?;
    }
    Ok(())
}

async fn sorted_input_streams_on_the_cpu() -> Result {
    let session = session(2).await?;
    session.set("cuda.mode", "always")?;
    let sql = "SELECT count(*) FROM range(50) s JOIN r ON s.value = r.k";
    session.set("datafusion.optimizer.enable_round_robin_repartition", false)?;
    assert_eq!(session.same(sql).await?.count("SortMergeJoinExec"), 1);
    let placements = session.ctx.cuda_explain(sql).await?;
    let join = placements.iter().find(|it| it.operator == "join");
    ensure_says(&join.ok_or("no join")?.reason, &["in order already"])
}
