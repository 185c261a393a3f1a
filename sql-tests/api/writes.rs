//! A write of files is all or nothing.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use datafusion::arrow::compute::concat_batches;
use datafusion::datasource::sink::DataSinkExec;
use datafusion::parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use datafusion::physical_plan::collect;

use crate::harness::{Result, Session, ensure, ensure_says, trials};

trials![
    a_failed_input_leaves_what_was_there,
    a_failed_encoder_leaves_what_was_there,
    a_dropped_write_leaves_what_was_there,
    a_write_that_ends_gives_all_its_rows,
    the_devices_rows_make_the_parquet_that_stock_makes,
    a_failure_after_some_row_groups_leaves_what_was_there,
];

const FORMATS: [&str; 4] = ["parquet", "csv", "json", "arrow"];
const FAILING: &str = "SELECT value % 3 AS k, 7 / (value - 40000) AS v FROM range(50000)";

/// The bytes of each file below `folder`.
fn files(folder: &Path) -> Result<BTreeMap<PathBuf, Vec<u8>>> {
    let paths = glob::glob(&format!("{}/**/*", folder.display()))?.flatten();
    let read = |path: PathBuf| Some((path.clone(), fs::read(path).ok()?));
    Ok(paths.filter_map(read).collect())
}

/// With `is_cut`, files are finished, and parts uploaded, while the rows still come.
fn session(is_cut: bool) -> Result<Session> {
    let session = Session::new("auto")?;
    if is_cut {
        session.set("datafusion.execution.soft_max_rows_per_output_file", 5000)?;
        session.set("datafusion.execution.minimum_parallel_output_files", 1)?;
        session.set("datafusion.execution.objectstore_writer_buffer_size", 256)?;
    }
    Ok(session)
}

/// Each path to write to, with the end of its `COPY`.
fn targets(folder: &Path, format: &str) -> [(String, String); 3] {
    [
        (format!("one.{format}"), ""),
        ("some/".into(), ""),
        ("parts/".into(), "PARTITIONED BY (k)"),
    ]
    .map(|(name, parts)| {
        let path = format!("{}/{name}", folder.display());
        (
            path.clone(),
            format!("TO '{path}' STORED AS {format} {parts}"),
        )
    })
}

async fn a_failed_input_leaves_what_was_there() -> Result {
    for (format, is_cut) in FORMATS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let (session, folder) = (session(is_cut)?, tempfile::tempdir()?);
        let targets = targets(folder.path(), format);
        let mut failing = Vec::new();
        for (_, target) in &targets {
            session
                .run(&format!("COPY (SELECT 1 AS k, 2 AS v) {target}"))
                .await?;
            failing.push(format!("COPY ({FAILING}) {target}"));
            // A scalar subquery puts a node above the sink.
            let filter = "WHERE value >= (SELECT min(value) FROM range(3))";
            failing.push(format!("COPY ({FAILING} {filter}) {target}"));
        }
        let table = format!(
            "CREATE EXTERNAL TABLE t (k BIGINT, v BIGINT) STORED AS {format} LOCATION '{}'",
            targets[1].0
        );
        session.run(&table).await?;
        failing.extend([
            format!("INSERT INTO t {FAILING}"),
            format!("EXPLAIN ANALYZE {}", failing[0]),
        ]);
        let before = files(folder.path())?;
        for sql in failing {
            ensure_says(&session.error(&sql).await?, &["Divide by zero"])?;
            ensure!(files(folder.path())? == before, "{sql} changed a file");
        }
    }
    Ok(())
}

async fn a_failed_encoder_leaves_what_was_there() -> Result {
    let (session, folder) = (session(false)?, tempfile::tempdir()?);
    let [(_, target), ..] = targets(folder.path(), "csv");
    session
        .run(&format!("COPY (SELECT 1 AS k) {target}"))
        .await?;
    let before = files(folder.path())?;
    let lists = format!("COPY (SELECT [value] AS k FROM range(9)) {target}");
    ensure_says(&session.error(&lists).await?, &["CSV"])?;
    assert_eq!(files(folder.path())?, before);
    Ok(())
}

async fn a_dropped_write_leaves_what_was_there() -> Result {
    let (session, folder) = (session(true)?, tempfile::tempdir()?);
    for (_, target) in targets(folder.path(), "csv") {
        session
            .run(&format!("COPY (SELECT 1 AS k, 2 AS v) {target}"))
            .await?;
        let before = files(folder.path())?;
        let endless =
            format!("COPY (SELECT value % 3 AS k, value AS v FROM range(1000000000000)) {target}");
        let plan = session
            .ctx
            .sql(&endless)
            .await?
            .create_physical_plan()
            .await?;
        assert!(plan.is::<DataSinkExec>());
        let write = tokio::spawn(collect(plan, session.ctx.task_ctx()));
        let more = if target.contains("some/") { 3 } else { 1 };
        while files(folder.path())?.len() < before.len() + more {
            ensure!(!write.is_finished(), "{:?}", write.await);
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        write.abort();
        let mut tries = 0..2000;
        while files(folder.path())? != before {
            ensure!(
                tries.next().is_some(),
                "{:?} remain",
                files(folder.path())?.keys()
            );
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
    Ok(())
}

async fn a_write_that_ends_gives_all_its_rows() -> Result {
    for (format, is_cut) in FORMATS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let (session, folder) = (session(is_cut)?, tempfile::tempdir()?);
        for (path, target) in targets(folder.path(), format) {
            let copy =
                format!("COPY (SELECT value % 3 AS k, value AS v FROM range(20000)) {target}");
            assert_eq!(session.run(&copy).await?.rows(), ["20000"]);
            let table =
                format!("CREATE OR REPLACE EXTERNAL TABLE t STORED AS {format} LOCATION '{path}'");
            session.run(&table).await?;
            let run = session.run_stock("SELECT count(*), sum(v) FROM t").await?;
            assert_eq!(run.rows(), ["20000 199990000"], "{copy}");
        }
    }
    Ok(())
}

async fn the_devices_rows_make_the_parquet_that_stock_makes() -> Result {
    let session = Session::with(&["CREATE TABLE t AS SELECT value % 3 AS k, value * 7919 % 20011 AS v, \
        'text ' || nullif(value % 500, 7) AS s, [value, NULL] AS l, {a: value % 5, b: 0.5} AS r FROM range(20000)"]).await?;
    session.set("cuda.mode", "always")?;
    let options = "OPTIONS ('format.max_row_group_size' '3000', 'format.compression' 'snappy', \
        'format.bloom_filter_enabled::v' 'true', 'format.metadata::owner' 'me')";
    for (rows, name, parts) in [
        ("t", "one.parquet", ""),
        ("t", "parts/", "PARTITIONED BY (k)"),
        ("t WHERE v * v = 2", "none.parquet", ""),
    ] {
        let folders = [tempfile::tempdir()?, tempfile::tempdir()?];
        let [own, stock] = folders.each_ref().map(|folder| {
            let path = folder.path().join(name);
            format!("COPY (SELECT * FROM {rows} ORDER BY v DESC) TO '{}' STORED AS PARQUET {parts} {options}", path.display())
        });
        let (own, stock) = (session.run(&own).await?, session.run_stock(&stock).await?);
        assert_eq!(own.rows(), stock.rows());
        ensure_says(&own.to_string(), &["parallel_writes=1"])?;
        let [own, stock] = [files(folders[0].path())?, files(folders[1].path())?];
        assert_eq!(own.len(), stock.len());
        for (own, stock) in own.into_values().zip(stock.into_values()) {
            assert!(own.len().abs_diff(stock.len()) < stock.len() / 20);
            let read = |file: Vec<u8>| -> Result<_> {
                let reader = ParquetRecordBatchReaderBuilder::try_new(bytes::Bytes::from(file))?;
                let (footer, schema) = (reader.metadata().clone(), reader.schema().clone());
                let groups = footer.row_groups().iter().map(|group| {
                    let chunks = group.columns().iter().map(|chunk| {
                        (
                            chunk.compression(),
                            chunk.statistics().cloned(),
                            chunk.bloom_filter_length(),
                        )
                    });
                    (
                        group.num_rows(),
                        group.sorting_columns().cloned(),
                        Vec::from_iter(chunks),
                    )
                });
                let batches = reader
                    .build()?
                    .collect::<std::result::Result<Vec<_>, _>>()?;
                let notes = footer.file_metadata().key_value_metadata().cloned();
                Ok((
                    Vec::from_iter(groups),
                    notes,
                    concat_batches(&schema, &batches)?,
                ))
            };
            assert_eq!(read(own)?, read(stock)?);
        }
    }
    Ok(())
}

async fn a_failure_after_some_row_groups_leaves_what_was_there() -> Result {
    let (session, folder) = (session(true)?, tempfile::tempdir()?);
    session.set("cuda.mode", "always")?;
    session.set_partitions(1)?;
    session.set("datafusion.execution.parquet.max_row_group_size", 1000)?;
    for (_, target) in targets(folder.path(), "parquet") {
        let rows =
            "SELECT value % 3 AS k, row_number() OVER (ORDER BY -value) AS n FROM range(50000)";
        let run = session.run(&format!("COPY ({rows}) {target}")).await?;
        ensure_says(&run.to_string(), &["parallel_writes=1"])?;
        let before = files(folder.path())?;
        let failing = format!("COPY (SELECT k, 7 / (n - 40000) AS n FROM ({rows})) {target}");
        ensure_says(&session.error(&failing).await?, &["Divide by zero"])?;
        ensure!(files(folder.path())? == before, "{failing} changed a file");
    }
    Ok(())
}
