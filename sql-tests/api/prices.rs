//! What `auto` chooses, by its estimates.

use datafusion_cuda::{CudaSessionExt, Placement};

use super::scans::in_groups_of;
use crate::harness::{Result, Session, ensure_says, trials};

trials![
    files_are_priced_by_what_is_read,
    text_files_are_priced_by_their_size,
    a_guessed_filter_hides_no_large_scan,
    a_small_memory_limit_has_its_price,
];

const ROWS: &str = "SELECT value AS id, value * 48271 % 1000003 AS k FROM range(1000000)";

async fn placement(session: &Session, sql: &str) -> Result<Placement> {
    let placement = session.ctx.cuda_explain(sql).await?.remove(0);
    ensure_says(&placement.reason, &["ms on the GPU and", "ms on the CPU"])?;
    Ok(placement)
}

async fn files_are_priced_by_what_is_read() -> Result {
    let (session, folder) = (Session::new("auto")?, tempfile::tempdir()?);
    session.set_partitions(1)?;
    session
        .write_parquet(
            ROWS,
            &folder.path().join("large/t.parquet"),
            in_groups_of(50_000),
        )
        .await?;
    let small = folder.path().join("small/0.parquet");
    session
        .write_parquet(
            &ROWS.replace("range(1000000)", "range(1000)"),
            &small,
            in_groups_of(1000),
        )
        .await?;
    (1..1000).try_for_each(|file| {
        std::fs::copy(&small, small.with_file_name(format!("{file}.parquet"))).map(drop)
    })?;
    for (table, test, on_device) in [
        ("large", "true", true),
        ("large", "id = 777777", false),
        ("small", "true", false),
    ] {
        session
            .register_parquet("t", &folder.path().join(table))
            .await?;
        let placement = placement(
            &session,
            &format!("SELECT k, sum(id) FROM t WHERE {test} GROUP BY k"),
        )
        .await?;
        assert_eq!(
            placement.on_device, on_device,
            "{table}, {test}: {}",
            placement.reason
        );
    }
    Ok(())
}

async fn text_files_are_priced_by_their_size() -> Result {
    let (session, folder) = (Session::new("auto")?, tempfile::tempdir()?);
    session.set_partitions(1)?;
    for (format, rows) in [("csv", 300_000), ("json", 300_000), ("csv", 300)] {
        let path = format!("'{}/{rows}.{format}'", folder.path().display());
        session
            .run(&format!("COPY ({ROWS} LIMIT {rows}) TO {path}"))
            .await?;
        session
            .run(&format!(
                "CREATE OR REPLACE EXTERNAL TABLE t STORED AS {format} LOCATION {path}"
            ))
            .await?;
        let placement = placement(&session, "SELECT k, sum(id) FROM t GROUP BY k").await?;
        assert_eq!(placement.on_device, rows > 300, "{}", placement.reason);
    }
    Ok(())
}

async fn a_guessed_filter_hides_no_large_scan() -> Result {
    let session = Session::new("auto")?;
    session.run(&format!("CREATE TABLE t AS {ROWS}")).await?;
    let placement = placement(
        &session,
        "SELECT k, sum(id) FROM t WHERE md5(CAST(id AS VARCHAR)) > '0' GROUP BY k",
    )
    .await?;
    assert!(placement.on_device, "{}", placement.reason);
    Ok(())
}

async fn a_small_memory_limit_has_its_price() -> Result {
    let session = Session::new("auto")?;
    session.set_partitions(1)?;
    session.run(&format!("CREATE TABLE t AS {ROWS}")).await?;
    // Only the first holds its rows.
    let queries = [
        "SELECT * FROM t ORDER BY k",
        "SELECT k % 9, sum(id) FROM t GROUP BY 1",
    ];
    for (limit, expected) in [("none", [true, true]), ("20M", [false, true])] {
        session.set("cuda.memory_limit", limit)?;
        for (sql, on_device) in queries.into_iter().zip(expected) {
            let placement = placement(&session, sql).await?;
            assert_eq!(placement.on_device, on_device, "{limit}: {placement:?}");
        }
    }
    Ok(())
}
