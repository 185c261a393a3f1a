//! Pins whose tables change, pins that are refused, and pins that a query cannot read.

use std::fs;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::catalog::{SchemaProvider, TableProvider};
use datafusion::datasource::MemTable;
use datafusion::error::Result as Planned;
use datafusion_cuda::CudaSessionExt;
use futures::FutureExt;
use parking_lot::Mutex;

use super::{SMALL, SMALL_SUMS, SUMS, table};
use crate::harness::{Result, Route, Session, ensure_says, trials};

trials![
    a_rewritten_file_is_seen_whatever_the_listing_holds,
    a_catalog_that_makes_a_provider_for_each_lookup,
    a_pin_raises_no_error_of_a_pruned_row,
    a_failed_or_cancelled_pin_leaves_the_earlier_one,
    a_table_is_pinned_again_where_only_one_copy_fits,
    a_refused_pin_says_what_it_needs,
    explain_says_what_keeps_a_query_from_its_pin,
];

const SUM: &str = "SELECT sum(v) FROM t";

async fn a_rewritten_file_is_seen_whatever_the_listing_holds() -> Result {
    let (session, folder) = (Session::new("strict")?, tempfile::tempdir()?);
    let (file, folder) = (folder.path().join("a.csv"), folder.path().display());
    fs::write(&file, "v\n1\n2\n")?;
    session
        .run(&format!(
            "CREATE EXTERNAL TABLE t (v BIGINT) STORED AS CSV LOCATION '{folder}/'"
        ))
        .await?;
    assert_eq!(session.same_by(Route::Pinned, SUM).await?.rows(), ["3"]);
    session
        .run(&format!(
            "COPY (SELECT value AS v FROM range(4, 6)) TO '{folder}/a.csv'"
        ))
        .await?;
    assert_eq!(session.same(SUM).await?.rows(), ["9"]);
    for rows in ["v\n7\n8\n", "v\n100\n200\n300\n", "v\n1\n"] {
        let before = session.same_by(Route::Pinned, SUM).await?.rows();
        fs::write(&file, rows)?;
        let run = session.same(SUM).await?;
        assert!(!run.reads_pin() && run.rows() != before, "{run}");
    }
    Ok(())
}

#[derive(Debug, Default)]
struct Lookups(Mutex<Vec<RecordBatch>>);

#[async_trait]
impl SchemaProvider for Lookups {
    fn table_names(&self) -> Vec<String> {
        vec!["t".into()]
    }

    async fn table(&self, _: &str) -> Planned<Option<Arc<dyn TableProvider>>> {
        let rows = self.0.lock().clone();
        let Some(schema) = rows.first().map(RecordBatch::schema) else {
            return Ok(None);
        };
        Ok(Some(Arc::new(MemTable::try_new(schema, vec![rows])?)))
    }

    fn table_exist(&self, _: &str) -> bool {
        true
    }
}

async fn a_catalog_that_makes_a_provider_for_each_lookup() -> Result {
    let (session, schema) = (Session::new("strict")?, Arc::new(Lookups::default()));
    let catalog = session.ctx.catalog("datafusion").ok_or("no catalog")?;
    catalog.register_schema("public", schema.clone())?;
    for (first, sum) in [(0, "3"), (10, "33")] {
        let rows = format!("SELECT value + {first} AS v FROM range(3)");
        *schema.0.lock() = session.run(&rows).await?.batches;
        assert_eq!(session.same(SUM).await?.rows(), [sum]);
        assert_eq!(session.same_by(Route::Pinned, SUM).await?.rows(), [sum]);
    }
    Ok(())
}

async fn a_pin_raises_no_error_of_a_pruned_row() -> Result {
    let (session, folder) = (Session::new("strict")?, tempfile::tempdir()?);
    let path = format!("{}/t.parquet", folder.path().display());
    session.set_partitions(1)?;
    let rows =
        "SELECT value AS a, value / 1000 AS b, nullif(value / 1000, 0) AS c FROM range(4000)";
    session
        .run(&format!(
            "COPY ({rows}) TO '{path}' OPTIONS (max_row_group_size 1000)"
        ))
        .await?;
    session
        .ctx
        .register_parquet("t", &path, Default::default())
        .await?;
    for test in [
        "a / b > 1 AND b > 0",
        "a / b > 1 AND a / b < 1500 AND b > 0",
        "(a / b > 1 AND b = 1) OR b = 3",
        "(a / b > 1 AND c > 0) OR a > 3000",
    ] {
        session
            .same_both_ways(&format!("SELECT count(*), sum(a) FROM t WHERE {test}"))
            .await?;
        session
            .same_both_ways(&format!(
                "SELECT a FROM t WHERE {test} ORDER BY a % 7, a LIMIT 2"
            ))
            .await?;
    }
    for test in [
        "a / b > 1 AND b >= 0",
        "b < 2 AND a / b > 1",
        "a / b > 1 OR b = 0",
        "b = 1 OR a / b > 1",
    ] {
        let error = session
            .error(&format!("SELECT sum(a) FROM t WHERE {test}"))
            .await?;
        ensure_says(&error, &["Divide by zero"])?;
    }
    Ok(())
}

async fn a_failed_or_cancelled_pin_leaves_the_earlier_one() -> Result {
    let session = Session::with(&[&table(600_000, 5), "SELECT * FROM cuda_pin('t', 'k')"]).await?;
    let (pins, sql) = (
        session.ctx.cuda_tables().await?,
        "SELECT k, count(*) FROM t GROUP BY k",
    );
    let used = session.ctx.cuda_memory_used()?;
    assert!(session.ctx.cuda_pin("t", &[]).now_or_never().is_none());
    session.ensure_memory_returns_to(used).await?;
    assert_eq!(session.ctx.cuda_tables().await?, pins);

    session.set("cuda.memory_limit", "6M")?;
    for (columns, cause) in [("", "or unpin a table"), (", 'nothing'", "nothing")] {
        ensure_says(
            &session
                .error(&format!("SELECT * FROM cuda_pin('t'{columns})"))
                .await?,
            &[cause],
        )?;
        assert_eq!(session.ctx.cuda_tables().await?, pins);
        session.same(sql).await?.ensure_on_device(Route::Pinned)?;
    }
    Ok(())
}

async fn a_table_is_pinned_again_where_only_one_copy_fits() -> Result {
    let rows = "SELECT value / 3.0 AS a, value / 5.0 AS b, value / 7.0 AS c, value / 9.0 AS d FROM range(200000)";
    let session = Session::with(&[
        &format!("CREATE TABLE t AS {rows}"),
        "SET cuda.memory_limit = '11M'",
    ])
    .await?;
    let first = session.ctx.cuda_pin("t", &[]).await?;
    assert!(first.bytes * 2 > 11 << 20);
    assert_eq!(session.ctx.cuda_pin("t", &[]).await?, first);
    session
        .same("SELECT max(a), max(d) FROM t")
        .await?
        .ensure_on_device(Route::Pinned)
}

async fn a_refused_pin_says_what_it_needs() -> Result {
    let (session, folder) = (
        Session::with(&[&table(600_000, 5)]).await?,
        tempfile::tempdir()?,
    );
    let path = format!("{}/t.csv", folder.path().display());
    session.run(&format!("COPY t TO '{path}'")).await?;
    session
        .ctx
        .register_csv("c", &path, Default::default())
        .await?;
    for name in ["t", "c"] {
        session.set("cuda.memory_limit", "2M")?;
        let error = session
            .error(&format!("SELECT * FROM cuda_pin('{name}')"))
            .await?;
        ensure_says(&error, &["takes about 14.7 MB", "cuda.memory_limit"])?;
        assert!(!error.contains("unpin"), "{error}");
        session.set("cuda.memory_limit", "15M")?;
        session.ctx.cuda_pin(name, &[]).await?;
        session.ctx.cuda_unpin(name).await?;
    }
    Ok(())
}

async fn explain_says_what_keeps_a_query_from_its_pin() -> Result {
    let wide = "CREATE TABLE w AS SELECT value % 7 AS k, value AS v, value AS other, [arrow_cast(value, 'Float16')] AS list FROM range(200000)";
    let session =
        Session::with(&[SMALL, wide, "SELECT * FROM cuda_pin('w', 'k', 'v', 'list')"]).await?;
    assert_eq!(session.run(SUMS).await?.sorted_rows(), SMALL_SUMS);
    for mode in ["auto", "always"] {
        session.set("cuda.mode", mode)?;
        for (sql, says) in [
            (
                "SELECT k, sum(v) FROM w GROUP BY k",
                &["it reads the pin of \"w\""][..],
            ),
            (
                "SELECT gcd(k, 6), sum(v) FROM w GROUP BY 1",
                &["it reads the pin of \"w\""],
            ),
            (
                "SELECT sum(v) FROM w WHERE length(uuid()) < k",
                &["is not read", "uuid"],
            ),
            (
                "SELECT sum(other) FROM w",
                &["is not read", "column \"other\""],
            ),
            (
                "SELECT k FROM w ORDER BY v, list[1] LIMIT 3",
                &["is not read", "column \"list\""],
            ),
            (
                "SELECT sum(u) FROM (SELECT unnest(unnest([[v]])) AS u FROM w)",
                &["is not read", "Unnest"],
            ),
            (
                "SELECT sum(v) FROM (SELECT v FROM w LIMIT 150000)",
                &["is not read", "Limit"],
            ),
            (
                "SELECT k, approx_percentile_cont_with_weight(v, v, 0.5) FROM w GROUP BY k",
                &["is not read", "with_weight"],
            ),
        ] {
            let reason = session.ctx.cuda_explain(sql).await?.remove(0).reason;
            ensure_says(&reason, says)?;
            assert!(!reason.contains("Pin the table"), "{reason}");
            assert_eq!(
                session.run(sql).await?.reads_pin(),
                says.len() == 1,
                "{sql}"
            );
        }
        let reason = session.ctx.cuda_explain(SUMS).await?.remove(0).reason;
        assert!(!reason.contains("pin of"), "{reason}");
    }
    Ok(())
}
