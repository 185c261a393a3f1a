//! A large table in memory is scanned by the columns that a query reads, with stock's outcome.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch};
use datafusion::datasource::MemTable;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_plan::{ExecutionPlan, collect, displayable};
use datafusion::prelude::col;

use crate::harness::{Result, Route, Session, trials};
use crate::plan;

trials![
    gives_the_plans_and_rows_of_stock,
    keeps_the_rows_of_its_planning,
    keeps_a_declared_order,
    plans_without_a_runtime
];

const COLUMNS: usize = 8;
/// Enough for several threads.
const BATCHES: i64 = 6000;
const SUMS: &str = "SELECT c5 % 7, sum(c2) FROM t GROUP BY 1";

/// Column `cN` has N + 1 times the row's number. Only some batches declare that they may have nulls.
fn table() -> Result<MemTable> {
    let batch = |number: i64| {
        let columns = (0..COLUMNS as i64).map(|column| {
            let values = [0, 1].map(|row| (2 * number + row) * (column + 1));
            let values = Arc::new(Int64Array::from_iter_values(values)) as ArrayRef;
            (format!("c{column}"), values, number % 5 == 0)
        });
        RecordBatch::try_from_iter_with_nullable(columns).unwrap()
    };
    let partitions = (0..3).map(|first| (first..BATCHES).step_by(3).map(batch).collect());
    let partitions = partitions.chain([Vec::new()]).collect();
    Ok(MemTable::try_new(batch(0).schema(), partitions)?)
}

fn session(mode: &str) -> Result<Session> {
    let session = Session::new(mode)?;
    session.register("t", table()?)?;
    Ok(session)
}

/// The plan's scans that are not DataFusion's own.
fn own_scans(plan: &Arc<dyn ExecutionPlan>) -> usize {
    let scans = plan::nodes(plan).into_iter();
    let scans = scans.filter_map(|node| node.downcast_ref::<DataSourceExec>());
    scans
        .filter(|scan| !scan.data_source().is::<MemorySourceConfig>())
        .count()
}

async fn gives_the_plans_and_rows_of_stock() -> Result {
    let (strict, auto, off) = (session("strict")?, session("auto")?, session("off")?);
    let twice = "SELECT max(c1) FROM t UNION ALL SELECT min(c7 - c3) FROM t WHERE c0 > 9";
    // With more partitions than the table's, DataFusion's source spreads the batches.
    for partitions in [4, 7] {
        for session in [&strict, &auto, &off] {
            session.set_partitions(partitions)?;
        }
        for (sql, scans) in [
            (SUMS, 1),
            ("SELECT c1, c6 FROM t ORDER BY c1 DESC LIMIT 3", 1),
            ("SELECT count(*) FROM t GROUP BY c4 % 2", 1),
            ("SELECT * FROM t ORDER BY c3 LIMIT 3", 1),
            (twice, 2),
        ] {
            let run = strict.same_by(Route::Streamed, sql).await?;
            let (on_cpu, stock) = (auto.same(sql).await?, off.run(sql).await?);
            let scans = if partitions == 4 { scans } else { 0 };
            let own = [&run, &on_cpu, &stock].map(|run| own_scans(&run.plan));
            assert_eq!(own, [scans, 0, 0], "{sql}");
            let [shown, stock] = [on_cpu, stock].map(|run| {
                let plan = displayable(run.plan.as_ref()).set_show_statistics(true);
                plan.indent(true).to_string()
            });
            assert_eq!(shown, stock);
        }
    }
    strict.set_partitions(4)?;
    for (sql, answer) in [
        ("SELECT count(*), count(c3) FROM t", "12000 12000"),
        (
            "SELECT c0 FROM t WHERE c1 = (SELECT max(c1) FROM t)",
            "11999",
        ),
        ("SELECT c6, c1 FROM t ORDER BY c1 LIMIT 1 OFFSET 1", "7 2"),
    ] {
        assert_eq!(strict.same(sql).await?.rows(), [answer]);
    }
    Ok(())
}

async fn keeps_the_rows_of_its_planning() -> Result {
    let (session, sql) = (session("strict")?, "SELECT max(c0) FROM t");
    let early = session.ctx.sql(sql).await?.create_physical_plan().await?;
    assert_eq!(own_scans(&early), 1);
    let insert = "INSERT INTO t (c0) SELECT max(c0) + 1 FROM t";
    assert_eq!(session.run(insert).await?.rows(), ["1"]);
    let mut run = session.same_by(Route::Streamed, sql).await?;
    assert_eq!(run.rows(), ["12000"]);
    run.batches = collect(early, session.ctx.task_ctx()).await?;
    assert_eq!(run.rows(), ["11999"]);
    Ok(())
}

async fn keeps_a_declared_order() -> Result {
    let session = Session::new("auto")?;
    let order = vec![vec![col("c0").sort(true, false)]];
    session.register("t", table()?.with_sort_order(order))?;
    let run = session.same("SELECT c0 FROM t ORDER BY c0 LIMIT 2").await?;
    assert!(run.to_string().contains("output_ordering"), "{run}");
    assert_eq!(run.rows(), ["0", "1"]);
    Ok(())
}

async fn plans_without_a_runtime() -> Result {
    let query = session("always")?.ctx.sql(SUMS).await?;
    let planning = move || futures::executor::block_on(query.create_physical_plan());
    assert_eq!(own_scans(&std::thread::spawn(planning).join().unwrap()?), 1);
    Ok(())
}
