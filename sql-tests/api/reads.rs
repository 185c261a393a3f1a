//! Reads of a local file share their buffers, and the link reads those that serve often where they lie. Each test runs
//! in a child, as all of a process shares them.

use datafusion::parquet::basic::Compression;
use datafusion::parquet::file::properties::WriterVersion;
use tempfile::TempDir;

use super::child::in_children;
use super::scans::in_groups_of;
use crate::harness::parquet::settle;
use crate::harness::{Result, Session};

in_children![a_long_scan_needs_no_staging];

/// Each row group is a morsel, and fills a buffer. The chunks of `raw` are staged, between others that are not.
async fn a_long_scan_needs_no_staging() -> Result {
    const GROUP_ROWS: usize = 12_000;
    let rows = format!(
        "SELECT value % 5 AS k, nullif(sha512(CAST(value AS TEXT)), sha512('9')) AS a, \
         md5(CAST(value AS TEXT)) AS raw, nullif(value * 48271 % 1009, 5) AS v FROM range({})",
        12 * GROUP_ROWS
    );
    let zstd = Compression::ZSTD(Default::default());
    for (codec, version) in [
        (Compression::SNAPPY, WriterVersion::PARQUET_1_0),
        (zstd, WriterVersion::PARQUET_2_0),
    ] {
        let (session, folder) = (Session::new("always")?, TempDir::new()?);
        let properties = in_groups_of(GROUP_ROWS)
            .set_compression(codec)
            .set_writer_version(version)
            .set_data_page_size_limit(20_000)
            .set_dictionary_enabled(false)
            .set_column_compression("raw".into(), Compression::UNCOMPRESSED);
        let path = folder.path().join("t.parquet");
        session.write_parquet(&rows, &path, properties).await?;
        settle().await;
        session.register_parquet("t", &path).await?;
        session.set_partitions(1)?;
        session.set("cuda.memory_limit", "128M")?;
        let sql = "SELECT k, max(a), count(a), min(raw), sum(v), count(v) FROM t GROUP BY k";
        let run = session.same(sql).await?;
        run.ensure_decoded()?;
        run.ensure_counted(&["bytes_from_locked_memory"])?;
        assert_eq!(run.metric("columns_from_host"), 0);
    }
    Ok(())
}
