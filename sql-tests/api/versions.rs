//! A session gets cached or pinned rows only if they are current, and only if it could read them itself.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use async_trait::async_trait;
use datafusion::arrow::array::{Int64Array, RecordBatch};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{self, TableProvider};
use datafusion::datasource::MemTable;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::DefaultParquetFileReaderFactory;
use datafusion::datasource::physical_plan::{
    FileScanConfigBuilder, ParquetFileReaderFactory, ParquetSource,
};
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::Result as Planned;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::object_store::{self, GetOptions, ObjectStore};
use datafusion::parquet::arrow::async_reader::AsyncFileReader;
use datafusion::parquet::file::properties::{EnabledStatistics, WriterProperties};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion::prelude::SessionContext;
use datafusion_cuda::{CudaExt, CudaSessionExt};
use tempfile::TempDir;

use crate::harness::parquet::settle;
use crate::harness::store::Store;
use crate::harness::{Result, Route, Session, ensure, ensure_says, trials};

trials![
    a_link_that_moves_during_a_load_leaves_nothing_stale,
    a_rewrite_shows_through_any_store,
    another_wrapper_of_a_store_finds_the_cache,
    a_refused_read_is_sent_once_and_gets_no_cached_rows,
    a_reader_of_the_users_own_is_not_bypassed,
    a_session_lists_and_clears_only_what_it_has_read,
    a_folder_is_seen_as_it_is,
    a_pin_follows_a_providers_batches,
    prepared_statements_are_not_dropped,
];

type Plan = Arc<dyn ExecutionPlan>;

const SUM: &str = "SELECT sum(v) FROM t";

async fn caching() -> Result<Session> {
    let session = Session::new("always")?;
    session.take(Route::Cached).await?;
    Ok(session)
}

/// Writes two rows of `value`. All such files have the same size and the same footer, and more bytes after their rows
/// than a version holds.
async fn write(path: &Path, value: i64) -> Result {
    let properties = WriterProperties::builder()
        .set_dictionary_enabled(false)
        .set_statistics_enabled(EnabledStatistics::None)
        .set_created_by("x".repeat(2000));
    let rows = format!("SELECT value * 0 + {value} AS v FROM range(2)");
    Session::new("off")?
        .write_parquet(&rows, path, properties)
        .await
}

fn set_time(path: &Path, like: &Path) -> Result {
    Ok(fs::File::options()
        .write(true)
        .open(path)?
        .set_modified(fs::metadata(like)?.modified()?)?)
}

fn use_store(session: &Session, url: &str, store: Arc<dyn ObjectStore>) -> Result {
    session
        .ctx
        .register_object_store(ObjectStoreUrl::parse(url)?.as_ref(), store);
    Ok(())
}

async fn sum(session: &Session) -> Result<String> {
    Ok(session.run(SUM).await?.rows().concat())
}

async fn a_link_that_moves_during_a_load_leaves_nothing_stale() -> Result {
    let folder = TempDir::new()?;
    let [first, second, link] =
        ["1.parquet", "5.parquet", "link.parquet"].map(|name| folder.path().join(name));
    write(&first, 1).await?;
    write(&second, 5).await?;
    set_time(&second, &first)?;
    settle().await;
    for load in [SUM, "SELECT rows FROM cuda_pin('t')"] {
        // The link points elsewhere for just one request, each in turn.
        for moved in 1.. {
            let (session, requests) = (caching().await?, Arc::new(AtomicUsize::new(0)));
            let (paths, counted) = (
                [&first, &second, &link].map(Clone::clone),
                Arc::clone(&requests),
            );
            let point = move |to: usize| {
                let _ = fs::remove_file(&paths[2]);
                symlink(&paths[to], &paths[2]).unwrap();
            };
            point(0);
            session.register_parquet("t", &link).await?;
            let hook = move |_: &GetOptions| {
                point((counted.fetch_add(1, SeqCst) + 1 == moved).into());
                Ok(())
            };
            use_store(&session, "file://", Store::new(false, hook))?;
            session.run(load).await?;
            let has_moved = requests.swap(usize::MAX / 2, SeqCst) >= moved;
            assert_eq!(sum(&session).await?, "2", "request {moved} of {load}");
            session.register_parquet("t", &first).await?;
            assert_eq!(sum(&session).await?, "2", "request {moved} of {load}");
            session.ctx.cuda_clear_cache().await?;
            if !has_moved {
                ensure!(moved > 3, "{load} made too few requests");
                break;
            }
        }
    }
    Ok(())
}

async fn a_rewrite_shows_through_any_store() -> Result {
    for (url, is_remote) in [("file://", false), ("file://", true), ("web://host", true)] {
        for is_pinned in [false, true] {
            let (session, folder) = (caching().await?, TempDir::new()?);
            let [path, clock] = ["t.parquet", "clock"].map(|name| folder.path().join(name));
            use_store(&session, url, Store::new(is_remote, |_| Ok(())))?;
            fs::write(&clock, "")?;
            for value in 1..4 {
                write(&path, value).await?;
                // A local file may keep its time, as `rsync` has it. The server's is the same within a second.
                if url == "file://" {
                    set_time(&path, &clock)?;
                }
                settle().await;
                if value == 1 {
                    session
                        .register_parquet("t", Path::new(&format!("{url}{}", path.display())))
                        .await?;
                }
                assert_eq!(
                    sum(&session).await?,
                    (2 * value).to_string(),
                    "{url}, {is_remote}, {is_pinned}"
                );
                if is_pinned && value == 1 {
                    session.ctx.cuda_pin("t", &[]).await?;
                    session.run(SUM).await?.ensure_on_device(Route::Pinned)?;
                }
            }
        }
    }
    Ok(())
}

async fn another_wrapper_of_a_store_finds_the_cache() -> Result {
    let (session, folder) = (caching().await?, TempDir::new()?);
    let path = folder.path().join("t.parquet");
    write(&path, 1).await?;
    settle().await;
    session.register_parquet("t", &path).await?;
    session
        .run(SUM)
        .await?
        .ensure_counted(&["columns_loaded"])?;
    use_store(&session, "file://", Store::new(false, |_| Ok(())))?;
    session.run(SUM).await?.ensure_counted(&["columns_cached"])
}

async fn a_refused_read_is_sent_once_and_gets_no_cached_rows() -> Result {
    let (session, folder) = (caching().await?, TempDir::new()?);
    let path = folder.path().join("t.parquet");
    write(&path, 1).await?;
    settle().await;
    session.register_parquet("t", &path).await?;
    session
        .run(SUM)
        .await?
        .ensure_counted(&["columns_loaded"])?;
    session.ctx.cuda_pin("t", &[]).await?;
    let refusals = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&refusals);
    let refuse = move |request: &GetOptions| match request.head {
        true => Ok(()),
        false => {
            counted.fetch_add(1, SeqCst);
            Err(object_store::Error::PermissionDenied {
                path: String::new(),
                source: "no GET for you".into(),
            })
        }
    };
    use_store(&session, "file://", Store::new(false, refuse))?;
    ensure_says(&session.error(SUM).await?, &["no GET for you"])?;
    for route in [Route::Cached, Route::Streamed] {
        session.take(route).await?;
        refusals.store(0, SeqCst);
        ensure_says(&session.error(SUM).await?, &["no GET for you"])?;
        assert_eq!(refusals.load(SeqCst), 1, "{route}");
    }
    Ok(())
}

/// A table whose scan is whatever a function makes.
struct Provider<F>(SchemaRef, F);

impl<F> std::fmt::Debug for Provider<F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Provider")
    }
}

#[async_trait]
impl<F: Fn() -> Plan + Send + Sync + 'static> TableProvider for Provider<F> {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.0)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        _: &dyn catalog::Session,
        _: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Planned<Plan> {
        Ok(self.1())
    }
}

/// Reads another file than the one that is named, as a reader that decrypts gives other bytes. It has the name of one
/// of DataFusion's.
#[derive(Debug)]
struct CachedParquetFileReaderFactory(object_store::path::Path);

impl ParquetFileReaderFactory for CachedParquetFileReaderFactory {
    fn create_reader(
        &self,
        partition: usize,
        mut file: PartitionedFile,
        hint: Option<usize>,
        metrics: &ExecutionPlanMetricsSet,
    ) -> Planned<Box<dyn AsyncFileReader + Send>> {
        file.object_meta.location = self.0.clone();
        DefaultParquetFileReaderFactory::new(Store::new(false, |_| Ok(())))
            .create_reader(partition, file, hint, metrics)
    }
}

async fn a_reader_of_the_users_own_is_not_bypassed() -> Result {
    let (session, folder) = (caching().await?, TempDir::new()?);
    let [named, other] = ["t.parquet", "other.parquet"].map(|name| folder.path().join(name));
    write(&named, 1).await?;
    write(&other, 5).await?;
    settle().await;
    let location = |path: &Path| object_store::path::Path::from_filesystem_path(path);
    let meta = object_store::ObjectStoreExt::head(
        &object_store::local::LocalFileSystem::new(),
        &location(&named)?,
    )
    .await?;
    for _ in 0..2 {
        session.register_parquet("t", &named).await?;
        assert_eq!(sum(&session).await?, "2");
        let schema = session.ctx.table_provider("t").await?.schema();
        let source = ParquetSource::new(Arc::clone(&schema)).with_parquet_file_reader_factory(
            Arc::new(CachedParquetFileReaderFactory(location(&other)?)),
        );
        let files =
            FileScanConfigBuilder::new(ObjectStoreUrl::local_filesystem(), Arc::new(source));
        let files = files.with_file(meta.clone().into()).build();
        session.register(
            "t",
            Provider(schema, move || {
                DataSourceExec::from_data_source(files.clone()) as Plan
            }),
        )?;
        let run = session.run(SUM).await?;
        assert_eq!(run.rows(), ["10"]);
        run.ensure_decoded()?;
    }
    Ok(())
}

async fn a_session_lists_and_clears_only_what_it_has_read() -> Result {
    let ([owner, other], folder) = ([caching().await?, caching().await?], TempDir::new()?);
    for (name, value) in [("public.parquet", 1), ("secret.parquet", 5)] {
        write(&folder.path().join(name), value).await?;
    }
    settle().await;
    owner.register_parquet("t", folder.path()).await?;
    assert_eq!(sum(&owner).await?, "12");
    assert_eq!(
        (
            other.ctx.cuda_cache().await?,
            other.ctx.cuda_clear_cache().await?
        ),
        (Vec::new(), 0)
    );
    assert_eq!(owner.ctx.cuda_cache().await?.len(), 2);
    other
        .register_parquet("t", &folder.path().join("public.parquet"))
        .await?;
    other.run(SUM).await?.ensure_counted(&["columns_cached"])?;
    let listed = other.ctx.cuda_cache().await?;
    ensure!(
        listed.len() == 1 && listed[0].source.ends_with("public.parquet"),
        "{listed:?}"
    );
    Ok(())
}

async fn a_folder_is_seen_as_it_is() -> Result {
    let (session, folder) = (caching().await?, TempDir::new()?);
    let mut files = 0;
    let mut add = async || {
        files += 1;
        write(&folder.path().join(format!("{files}.parquet")), 1).await
    };
    add().await?;
    session.register_parquet("t", folder.path()).await?;
    for expected in ["2", "4"] {
        assert_eq!(sum(&session).await?, expected);
        add().await?;
    }
    // The user's own choice stands.
    session
        .run("SET datafusion.runtime.list_files_cache_ttl = '60m'")
        .await?;
    assert_eq!(sum(&session).await?, "6");
    add().await?;
    assert_eq!(sum(&session).await?, "6");
    Ok(())
}

async fn a_pin_follows_a_providers_batches() -> Result {
    let (session, value) = (Session::new("always")?, Arc::new(AtomicUsize::new(1)));
    let batch = |value: usize| {
        RecordBatch::try_from_iter([("v", Arc::new(Int64Array::from(vec![value as i64; 2])) as _)])
            .unwrap()
    };
    let (schema, read) = (batch(0).schema(), Arc::clone(&value));
    let scan = move || {
        let rows = batch(read.load(SeqCst));
        datafusion::datasource::memory::MemorySourceConfig::try_new_exec(
            &[vec![rows.clone()]],
            rows.schema(),
            None,
        )
        .unwrap() as Plan
    };
    session.register("t", Provider(Arc::clone(&schema), scan))?;
    assert!(session.ctx.cuda_pin("t", &[]).await?.notices_changes);
    session.run(SUM).await?.ensure_on_device(Route::Pinned)?;
    value.store(5, SeqCst);
    assert_eq!(sum(&session).await?, "10");
    assert!(session.pinned().await?.is_empty());

    let series = session
        .ctx
        .sql("SELECT value AS v FROM range(3)")
        .await?
        .create_physical_plan()
        .await?;
    session.register("t", Provider(series.schema(), move || Arc::clone(&series)))?;
    assert!(!session.ctx.cuda_pin("t", &[]).await?.notices_changes);
    session.register("t", MemTable::try_new(schema, vec![vec![batch(1)]])?)?;
    assert!(session.ctx.cuda_pin("t", &[]).await?.notices_changes);
    Ok(())
}

async fn prepared_statements_are_not_dropped() -> Result {
    let ctx = SessionContext::new();
    ctx.sql("PREPARE one AS SELECT 1").await?;
    let error = ctx
        .clone()
        .with_cuda()
        .err()
        .ok_or("with_cuda() gave no error")?;
    ensure_says(
        &error.to_string(),
        &["prepared statements", "before PREPARE"],
    )?;
    assert_eq!(ctx.sql("EXECUTE one").await?.count().await?, 1);
    ctx.sql("DEALLOCATE one").await?;
    Ok(ctx.with_cuda().map(drop)?)
}
