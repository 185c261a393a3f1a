//! CSV and JSON files, which are parsed once and the cache then keeps. Each test runs in a child.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::object_store::Error;
use datafusion_cuda::CudaSessionExt;
use tempfile::TempDir;

use super::child::in_children;
use crate::harness::parquet::settle;
use crate::harness::store::Store;
use crate::harness::{Result, Route, Session, ensure_says};

in_children![
    each_format_is_parsed_once,
    a_change_of_files_shows,
    other_options_give_other_rows,
    a_range_may_have_no_rows,
    a_bad_cell_fails_as_in_stock,
    a_file_that_the_cache_will_not_keep_streams,
    a_session_gets_only_what_it_may_read,
    auto_caches_a_large_file_for_a_plain_sum,
];

const ROWS: &str = "SELECT value % 7 AS k, nullif(value * 7919 % 1009, 3) AS v, value * 0.25 AS f, \
    'a text, not inline ' || nullif(value % 13, 2) AS s, value % 2 = 0 AS b FROM range";
const ALL: &str =
    "SELECT k, sum(v), count(v), max(f), min(s), count(s), bool_and(b) FROM t GROUP BY k";
const SUM: &str = "SELECT sum(v) FROM t";

struct Files {
    session: Session,
    folder: TempDir,
}

impl Files {
    /// A scan cuts even the smallest of them into ranges.
    async fn new(files: &[(&str, &str)]) -> Result<Self> {
        let (session, folder) = (Session::new("strict")?, TempDir::new()?);
        session.take(Route::Cached).await?;
        session.set_partitions(3)?;
        session.set("datafusion.optimizer.repartition_file_min_size", 1)?;
        for (name, text) in files {
            fs::write(folder.path().join(name), text)?;
        }
        Ok(Self { session, folder })
    }

    fn path(&self, name: &str) -> String {
        format!("'{}/{name}'", self.folder.path().display())
    }

    async fn declare(&self, how: &str, name: &str) -> Result {
        settle().await;
        let path = self.path(name);
        let create = format!("CREATE OR REPLACE EXTERNAL TABLE t {how} LOCATION {path}");
        Ok(self.session.run(&create).await.map(drop)?)
    }

    /// The columns that `sql` parses, and those that it finds in the cache. It has stock's answer.
    async fn counts(&self, sql: &str) -> Result<[usize; 2]> {
        let run = self.session.same(sql).await?;
        assert_eq!(run.count("CudaTextExec"), 1, "{run}");
        Ok(["columns_loaded", "columns_cached"].map(|name| run.metric(name)))
    }
}

async fn each_format_is_parsed_once() -> Result {
    let files = Files::new(&[]).await?;
    let gzip = "OPTIONS ('format.compression' 'gzip')";
    for (name, how) in [
        ("a.csv", "STORED AS CSV".into()),
        ("a.json", "STORED AS JSON".into()),
        ("a.csv.gz", format!("STORED AS CSV {gzip}")),
        ("hive/", "STORED AS CSV PARTITIONED BY (k)".into()),
    ] {
        let copy = format!("COPY ({ROWS}(3000)) TO {} {how}", files.path(name));
        files.session.run(&copy).await?;
        files.declare(&how, name).await?;
        assert_eq!(files.counts(SUM).await?, [1, 0], "{name}");
        assert_eq!(files.counts(ALL).await?, [4, 1], "{name}");
        assert_eq!(files.counts(ALL).await?, [0, 5], "{name}");
        // DataFusion moves the product into the scan.
        let shared = "SELECT sum(v * f), max(v * f) FROM t";
        assert_eq!(files.counts(shared).await?, [0, 2], "{name}");
    }
    let cached = files.session.ctx.cuda_cache().await?;
    let of_json = cached
        .iter()
        .filter(|column| column.source.ends_with("a.json"));
    assert_eq!(Vec::from_iter(of_json.map(|column| column.rows)), [3000; 5]);
    files.session.ctx.cuda_clear_cache().await?;
    files.session.ensure_memory_returns().await
}

async fn a_change_of_files_shows() -> Result {
    let files = Files::new(&[("a.csv", "v\n1\n2\n"), ("b.csv", "v\n30\n")]).await?;
    files.declare("STORED AS CSV", "").await?;
    assert_eq!(files.session.same(SUM).await?.rows(), ["33"]);
    // The first has as many bytes as before, and other rows.
    for (name, text, sum) in [("a.csv", "v\n400\n", "430"), ("c.csv", "v\n5\n", "435")] {
        fs::write(files.folder.path().join(name), text)?;
        assert_eq!(files.session.same(SUM).await?.rows(), [sum]);
        settle().await;
        assert_eq!(files.session.same(SUM).await?.rows(), [sum]);
        assert_eq!(files.counts(SUM).await?, [0, 1]);
    }
    Ok(())
}

async fn other_options_give_other_rows() -> Result {
    let files = Files::new(&[("a.csv", "1,20\n300,4000\n"), ("a.json", "[{\"v\": 7}]")]).await?;
    for (columns, header, sum) in [
        ("v INT, w INT", false, "301"),
        ("v INT, w INT", true, "300"),
        ("w INT, v INT", true, "4000"),
    ] {
        let how = format!("({columns}) STORED AS CSV OPTIONS ('format.has_header' '{header}')");
        files.declare(&how, "a.csv").await?;
        assert_eq!(files.session.same(SUM).await?.rows(), [sum]);
        assert_eq!(files.counts(SUM).await?, [0, 1]);
    }
    files
        .session
        .set("datafusion.optimizer.repartition_file_scans", false)?;
    let json =
        |lines| format!("(v INT) STORED AS JSON OPTIONS ('format.newline_delimited' '{lines}')");
    files.declare(&json(false), "a.json").await?;
    assert_eq!(
        [files.counts(SUM).await?, files.counts(SUM).await?],
        [[1, 0], [0, 1]]
    );
    files.declare(&json(true), "a.json").await?;
    ensure_says(&files.session.error(SUM).await?, &["Json error"])
}

async fn a_range_may_have_no_rows() -> Result {
    let long = format!("v,s\n1,{}\n", "x".repeat(1000));
    let files = Files::new(&[("a.csv", &long), ("header.csv", "v,s\n")]).await?;
    files.declare("(v INT, s TEXT) STORED AS CSV", "").await?;
    assert_eq!(
        [files.counts(SUM).await?, files.counts(SUM).await?],
        [[1, 0], [0, 1]]
    );
    files
        .declare("(v INT, s TEXT) STORED AS CSV", "header.csv")
        .await?;
    for _ in 0..2 {
        assert_eq!(files.session.same(SUM).await?.rows(), ["NULL"]);
    }
    Ok(())
}

async fn a_bad_cell_fails_as_in_stock() -> Result {
    let files = Files::new(&[("a.csv", "v,w\n1,2\n3,oops\n")]).await?;
    files
        .declare("(v INT, w INT) STORED AS CSV", "a.csv")
        .await?;
    for _ in 0..2 {
        assert_eq!(files.session.same(SUM).await?.rows(), ["4"]);
        ensure_says(
            &files.session.error("SELECT sum(v), sum(w) FROM t").await?,
            &["oops"],
        )?;
    }
    Ok(())
}

async fn a_session_gets_only_what_it_may_read() -> Result {
    let files = Files::new(&[("a.csv", "v\n1\n2\n")]).await?;
    let (is_refused, reads) = (
        Arc::new(AtomicBool::new(false)),
        Arc::new(AtomicUsize::new(0)),
    );
    let (refuses, counted) = (Arc::clone(&is_refused), Arc::clone(&reads));
    let store = Store::new(false, move |options| match options.head {
        false if refuses.load(Relaxed) => Err(Error::PermissionDenied {
            path: "a.csv".into(),
            source: "no GET".into(),
        }),
        is_head => Ok(_ = counted.fetch_add(usize::from(!is_head), Relaxed)),
    });
    files
        .session
        .ctx
        .register_object_store(ObjectStoreUrl::local_filesystem().as_ref(), store);
    files.declare("STORED AS CSV", "a.csv").await?;
    assert_eq!(files.counts(SUM).await?, [1, 0]);
    reads.store(0, Relaxed);
    assert_eq!(files.session.run(SUM).await?.rows(), ["3"]);
    assert_eq!(reads.load(Relaxed), 1);
    is_refused.store(true, Relaxed);
    ensure_says(&files.session.error(SUM).await?, &["no GET"])
}

async fn auto_caches_a_large_file_for_a_plain_sum() -> Result {
    let files = Files::new(&[]).await?;
    files.session.set_partitions(1)?;
    files.session.set("cuda.mode", "auto")?;
    files.session.ctx.cuda_ready().await?;
    for (name, rows) in [("small.csv", 100), ("large.csv", 300_000)] {
        let copy = format!("COPY ({ROWS}({rows})) TO {}", files.path(name));
        files.session.run(&copy).await?;
        files.declare("STORED AS CSV", name).await?;
        assert_eq!(files.session.same(SUM).await?.used_device(), rows > 100);
    }
    assert_eq!(files.counts(SUM).await?, [0, 1]);
    Ok(())
}

async fn a_file_that_the_cache_will_not_keep_streams() -> Result {
    let files = Files::new(&[("a.csv", "v\n1\n2\n4\n")]).await?;
    files.session.set("cuda.cache_limit", 0)?;
    files.declare("STORED AS CSV", "a.csv").await?;
    let placements = files.session.ctx.cuda_explain_all(SUM).await?;
    ensure_says(&format!("{placements:?}"), &["read in parts"])?;
    let run = files.session.run(SUM).await?;
    run.ensure_counted(&["segments_parsed"])?;
    assert_eq!(
        (run.rows(), run.metric("columns_loaded")),
        (vec!["7".to_owned()], 0)
    );
    Ok(())
}
