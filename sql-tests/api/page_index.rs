//! A scan that is not cached reads only the pages that the page index leaves.

use std::fs::{self, File};
use std::path::Path;

use datafusion::parquet::file::metadata::ParquetMetaDataReader;
use datafusion::parquet::file::properties::WriterPropertiesBuilder;
use rand::prelude::*;
use tempfile::TempDir;

use super::scans::in_groups_of;
use crate::harness::parquet::{any_way, codecs, settle};
use crate::harness::{Result, Route, Run, Session, trials};

trials![
    a_scan_reads_the_rows_that_stock_reads,
    files_written_in_any_way,
    a_column_that_needs_a_cast,
    the_cache_takes_whole_row_groups,
    a_damaged_index_is_not_used,
];

const ROWS: usize = 6000;
const SKIPPED: &str = "rows_pruned_by_page_index";

/// `id` rises through the file, and `place` through each 1000 rows.
fn rows() -> String {
    format!(
        "SELECT value AS id, value % 1000 AS place, CAST(nullif(value * 48271 % 1009, 5) AS INT) AS v, 3 AS same, \
         nullif(repeat('a long text ', value % 4) || (value % 700), '8') AS s FROM range({ROWS})"
    )
}

/// Columns of different widths end their pages at different rows.
fn in_small_pages() -> WriterPropertiesBuilder {
    in_groups_of(1000)
        .set_write_batch_size(10)
        .set_dictionary_page_size_limit(3000)
        .set_data_page_size_limit(200)
}

async fn register(session: &Session, path: &Path, properties: WriterPropertiesBuilder) -> Result {
    session.write_parquet(&rows(), path, properties).await?;
    session.register_parquet("t", path).await
}

fn query(test: &str) -> String {
    format!("SELECT id, place, v, same, s, count(*) FROM t WHERE {test} GROUP BY ALL")
}

/// What the leaf of a plan gave.
fn rows_read(run: &Run) -> usize {
    let mut plan = &run.plan;
    while let [child] = plan.children()[..] {
        plan = child;
    }
    let rows = plan.metrics().and_then(|metrics| metrics.output_rows());
    rows.expect("a scan counts its rows")
}

async fn a_scan_reads_the_rows_that_stock_reads() -> Result {
    let (session, folder) = (Session::new("strict")?, TempDir::new()?);
    let path = folder.path().join("t.parquet");
    register(&session, &path, in_small_pages()).await?;
    let all = session.same(&query("id >= 0")).await?;
    assert_eq!((rows_read(&all), all.metric(SKIPPED)), (ROWS, 0), "{all}");
    for test in [
        "id = 2500",
        "id BETWEEN 900 AND 4100",
        "id IN (7, 990, 2002, 3500, 4800, 5999)",
        "place < 100 OR place > 950",
        "id > 3000 AND place BETWEEN 400 AND 450",
    ] {
        let run = session.same(&query(test)).await?;
        run.ensure_decoded()?;
        run.ensure_counted(&[SKIPPED])?;
        let stock = session.run_stock(&query(test)).await?;
        assert_eq!(rows_read(&run), rows_read(&stock), "{run}");
    }
    // Each test leaves pages of the first row group, but not the same ones.
    let none = session.same(&query("id < 100 AND place > 900")).await?;
    assert_eq!(
        (rows_read(&none), none.metric(SKIPPED)),
        (0, 1000),
        "{none}"
    );

    let part = session.same(&query("place < 20")).await?;
    assert!(
        part.metric("bytes_to_device") < all.metric("bytes_to_device") / 2,
        "{part}"
    );
    session.set("datafusion.execution.parquet.enable_page_index", "false")?;
    session.register_parquet("t", &path).await?;
    assert_eq!(rows_read(&session.same(&query("place < 20")).await?), ROWS);
    Ok(())
}

async fn files_written_in_any_way() -> Result {
    let (session, folder) = (Session::new("strict")?, TempDir::new()?);
    let schema = session.run_stock(&rows()).await?.plan.schema();
    let mut random = StdRng::seed_from_u64(1);
    for (index, codec) in codecs().into_iter().enumerate() {
        let properties = any_way(&schema, ROWS, &mut random)?
            .set_compression(codec)
            .set_write_batch_size(50)
            .set_data_page_row_count_limit(300)
            .set_data_page_size_limit(1500);
        let path = folder.path().join(format!("{index}.parquet"));
        register(&session, &path, properties).await?;
        let first = random.random_range(500..4000);
        let test = format!("id BETWEEN {first} AND {} OR id = 5500", first + 400);
        let run = session.same(&query(&test)).await?;
        run.ensure_decoded()?;
        run.ensure_counted(&[SKIPPED])?;
    }
    Ok(())
}

async fn a_column_that_needs_a_cast() -> Result {
    let (session, folder) = (Session::new("strict")?, TempDir::new()?);
    let path = folder.path().join("t.parquet");
    session
        .write_parquet(&rows(), &path, in_small_pages())
        .await?;
    let table = "CREATE EXTERNAL TABLE t (id BIGINT, place BIGINT, v BIGINT, same BIGINT, s VARCHAR) STORED AS PARQUET";
    session
        .run(&format!("{table} LOCATION '{}'", path.display()))
        .await?;
    let run = session.same(&query("id BETWEEN 900 AND 1100")).await?;
    assert_eq!(run.metric("row_groups_on_host"), 2, "{run}");
    assert_eq!(rows_read(&run) + run.metric(SKIPPED), 2000, "{run}");
    run.ensure_counted(&[SKIPPED])
}

async fn the_cache_takes_whole_row_groups() -> Result {
    let (session, folder) = (Session::new("strict")?, TempDir::new()?);
    session.take(Route::Cached).await?;
    session
        .write_parquet(&rows(), &folder.path().join("t.parquet"), in_small_pages())
        .await?;
    settle().await;
    session.register_parquet("t", folder.path()).await?;
    for (test, decoded) in [("id = 2100", 1), ("id = 2900", 0)] {
        let run = session.same(&query(test)).await?;
        let counts = [SKIPPED, "row_groups_decoded"].map(|name| run.metric(name));
        assert_eq!(counts, [0, decoded], "{run}");
    }
    Ok(())
}

async fn a_damaged_index_is_not_used() -> Result {
    let (session, folder) = (Session::new("strict")?, TempDir::new()?);
    let (path, sql) = (folder.path().join("t.parquet"), query("id = 2500"));
    register(&session, &path, in_small_pages()).await?;
    let (sound, expected) = (fs::read(&path)?, session.same(&sql).await?);
    let footer = ParquetMetaDataReader::new().parse_and_finish(&File::open(&path)?)?;
    let offsets = footer.row_group(2).column(2).offset_index_offset();
    let offsets = usize::try_from(offsets.ok_or("there is no index")?)?;
    // The first byte leaves no index at all, and the fifth moves the first page.
    for at in [offsets, offsets + 4] {
        let (mut bytes, path) = (sound.clone(), folder.path().join(format!("{at}.parquet")));
        bytes[at] ^= if at == offsets { bytes[at] } else { 2 };
        fs::write(&path, bytes)?;
        session.register_parquet("t", &path).await?;
        let run = session.run(&sql).await?;
        assert_eq!(run.sorted_rows(), expected.sorted_rows());
        assert_eq!(rows_read(&run), 1000, "{run}");
        run.ensure_decoded()?;
    }
    Ok(())
}
