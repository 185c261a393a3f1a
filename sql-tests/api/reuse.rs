//! A query that comes again reuses its plan, which is never stale.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
use datafusion::prelude::{col, lit};
use datafusion_cuda::{CudaDataFrameExt, CudaSessionExt};

use super::SMALL;
use crate::harness::{Result, Session, trials};

trials![
    any_change_shows,
    a_change_of_files_shows,
    the_time_and_mode_off_keep_no_plan,
    plans_are_bounded_and_hold_no_table,
    a_reused_plan_can_be_built_on,
];

/// The first value of `sql`, and whether its plan was reused.
async fn ask(session: &Session, sql: &str) -> Result<(String, bool)> {
    let frame = session.ctx.sql(sql).await?.reuse_plan()?;
    let is_reused = frame.logical_plan().to_string().contains("reused=true");
    let batches = frame.collect().await?;
    Ok((array_value_to_string(batches[0].column(0), 0)?, is_reused))
}

fn define(session: &Session, value: i64) {
    let body = Arc::new(move |_: &[ColumnarValue]| Ok(ScalarValue::from(value).into()));
    session.ctx.register_udf(create_udf(
        "bound",
        vec![],
        DataType::Int64,
        Volatility::Immutable,
        body,
    ));
}

async fn any_change_shows() -> Result {
    let session = Session::with(&[
        SMALL,
        "CREATE VIEW w AS SELECT * FROM t",
        "CREATE TABLE u AS VALUES (0)",
    ])
    .await?;
    define(&session, 10);
    let sql = "SELECT v FROM (SELECT nullif(v, 7) AS v FROM w WHERE v < bound() AND k >= (SELECT max(column1) FROM u)) ORDER BY v DESC LIMIT 1";
    assert_eq!(ask(&session, sql).await?, (String::new(), false));
    for (change, value, is_reused) in [
        ("SELECT 1", "", true),
        (
            "SET datafusion.sql_parser.default_null_ordering = 'nulls_last'",
            "9",
            false,
        ),
        ("SET datafusion.execution.batch_size = 7", "9", false),
        ("INSERT INTO u VALUES (1)", "8", true),
        ("SELECT * FROM cuda_pin('t')", "8", true),
        ("DELETE FROM t WHERE v = 8", "5", true),
        ("CREATE OR REPLACE TABLE u AS VALUES (0)", "9", false),
        (
            "CREATE OR REPLACE VIEW w AS SELECT * FROM t WHERE k > 0",
            "5",
            false,
        ),
    ] {
        session.run(change).await?;
        assert_eq!(
            ask(&session, sql).await?,
            (value.into(), is_reused),
            "{change}"
        );
        assert_eq!(ask(&session, sql).await?, (value.into(), true), "{change}");
    }
    define(&session, 3);
    assert_eq!(ask(&session, sql).await?, ("2".into(), false));
    assert!(session.ctx.remove_optimizer_rule("push_down_filter"));
    assert_eq!(ask(&session, sql).await?, ("2".into(), false));
    Ok(())
}

async fn a_change_of_files_shows() -> Result {
    let (session, folder) = (Session::new("always")?, tempfile::tempdir()?);
    let path = folder.path().display();
    for (round, (name, rows, sum)) in [("a", 4, "6"), ("b", 3, "9"), ("a", 5, "13")]
        .into_iter()
        .enumerate()
    {
        session
            .run(&format!(
                "COPY (SELECT * FROM range({rows})) TO '{path}/{name}.parquet'"
            ))
            .await?;
        session
            .run(&format!(
                "CREATE EXTERNAL TABLE IF NOT EXISTS t STORED AS PARQUET LOCATION '{path}/'"
            ))
            .await?;
        assert_eq!(
            ask(&session, "SELECT sum(value) FROM t").await?,
            (sum.into(), round > 0)
        );
    }
    Ok(())
}

async fn the_time_and_mode_off_keep_no_plan() -> Result {
    let session = Session::with(&[SMALL, "CREATE VIEW w AS SELECT now() AS n FROM t"]).await?;
    for (sql, is_kept) in [
        ("SELECT max(n) FROM w", false),
        ("SELECT (SELECT now())", false),
        ("SELECT random()", true),
    ] {
        let [first, second] = [ask(&session, sql).await?, ask(&session, sql).await?];
        assert_eq!((first.0 == second.0, second.1), (false, is_kept), "{sql}");
    }
    session.set("cuda.mode", "off")?;
    ask(&session, "SELECT 1").await?;
    assert!(!ask(&session, "SELECT 1").await?.1);
    Ok(())
}

async fn plans_are_bounded_and_hold_no_table() -> Result {
    let session = Session::with(&[SMALL]).await?;
    let table = Arc::downgrade(&session.ctx.table_provider("t").await?);
    for sql in ["SELECT sum(v) FROM t", "SELECT repeat('a', 2000000)"] {
        ask(&session, sql).await?;
        assert_eq!(ask(&session, sql).await?.1, sql.ends_with('t'));
    }
    session.run("DROP TABLE t").await?;
    session.ctx.cuda_clear_cache().await?;
    assert_eq!(table.strong_count(), 0);
    for number in 0..300 {
        session
            .ctx
            .sql(&format!("SELECT {number}"))
            .await?
            .reuse_plan()?;
    }
    assert!(ask(&session, "SELECT 299").await?.1 && !ask(&session, "SELECT 0").await?.1);
    Ok(())
}

async fn a_reused_plan_can_be_built_on() -> Result {
    let session = Session::with(&[SMALL]).await?;
    let sums = session
        .ctx
        .sql("SELECT k, sum(v) AS s FROM t GROUP BY k")
        .await?
        .reuse_plan()?;
    assert_eq!(
        sums.clone().filter(col("s").gt(lit(1620)))?.count().await?,
        2
    );
    sums.explain(false, true)?.collect().await?;
    Ok(())
}
