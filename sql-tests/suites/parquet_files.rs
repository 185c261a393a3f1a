//! Any Parquet files give stock DataFusion's rows, or fail where it fails.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;
use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::parquet::basic::Compression;
use datafusion::parquet::file::metadata::ParquetMetaDataReader;
use datafusion_cuda::CudaSessionExt;
use object_store::aws::AmazonS3Builder;
use parking_lot::Mutex;

use super::{Share, conclude, in_parallel, report};
use crate::harness::{Result, Route, Session, block_on, ensure};

#[derive(Args)]
pub struct Options {
    /// A folder of Parquet files.
    folder: PathBuf,
    /// Fails a file unless the device decodes all of it, and inflates it too if it has the codec.
    #[arg(long)]
    all_on_device: bool,
    #[command(flatten)]
    share: Share,
}

impl Options {
    pub fn run(self) -> Result {
        let paths = glob::glob(&format!("{}/*.parquet", self.folder.display()))?
            .collect::<std::result::Result<Vec<_>, _>>()?;
        let files = self.share.pick(
            paths
                .into_iter()
                .map(|path| (path.display().to_string(), path)),
        )?;
        let others = Mutex::new(Vec::new());
        let failures = in_parallel(self.share.jobs, &files, async |path| {
            if let Some(cause) = compare(path).await? {
                ensure!(!self.all_on_device, "{cause}");
                others.lock().push(format!(
                    "{}: {cause}",
                    path.file_name().unwrap_or_default().display()
                ));
            }
            Ok(())
        });
        others
            .into_inner()
            .iter()
            .for_each(|file| println!("{file}"));
        conclude(report("Parquet files", files.len(), failures))
    }
}

/// Compares all the columns of a file, and gives why the device did not decode them, if it did not.
async fn compare(path: &Path) -> Result<Option<&'static str>> {
    let session = Session::new("always")?;
    if session.register_parquet("t", path).await.is_err() {
        return Ok(Some("DataFusion cannot open it"));
    }
    let schema = session.ctx.table_provider("t").await?.schema();
    let quoted = |field: &FieldRef| format!("\"{}\"", field.name().replace('"', "\"\""));
    let held = schema
        .fields()
        .iter()
        .filter(|field| *field.data_type() != DataType::Float16);
    let (nested, flat): (Vec<_>, Vec<_>) = held.partition(|field| field.data_type().is_nested());
    let [nested, flat] =
        [nested, flat].map(|fields| Vec::from_iter(fields.into_iter().map(quoted)));
    let columns = [&flat[..], &nested].concat().join(", ");
    let sql = match nested.first() {
        Some(first) => {
            format!("SELECT {columns}, rank() OVER (ORDER BY {first} IS NULL) AS n FROM t")
        }
        None if flat.is_empty() => "SELECT * FROM t ORDER BY 1 IS NULL LIMIT 1000000".to_owned(),
        None => format!("SELECT {columns}, count(*) FROM t GROUP BY {columns}"),
    };
    if let Err(expected) = session.run_stock(&sql).await {
        let error = session.error(&sql).await?;
        ensure!(
            error == expected.to_string(),
            "{error}\nwhere stock has {expected}"
        );
        return Ok(Some("DataFusion fails on it too"));
    }
    let run = session.same(&sql).await?;
    Ok(if columns.is_empty() {
        Some("the device holds none of its columns")
    } else if run.ensure_decoded().is_err() {
        Some("DataFusion's reader gave some of its rows")
    } else if run.ensure_inflated().is_err() && has_device_codecs(path)? {
        Some("the host inflated some of its pages")
    } else {
        None
    })
}

fn has_device_codecs(path: &Path) -> Result<bool> {
    use Compression::*;
    let footer = ParquetMetaDataReader::new().parse_and_finish(&File::open(path)?)?;
    let mut chunks = footer.row_groups().iter().flat_map(|group| group.columns());
    Ok(chunks.all(|chunk| matches!(chunk.compression(), SNAPPY | LZ4_RAW | ZSTD(_))))
}

#[derive(Args)]
pub struct S3 {
    /// That of a server with an empty bucket `tests`, which takes unsigned requests.
    endpoint: String,
}

impl S3 {
    pub fn run(self) -> Result {
        block_on(self.check())
            .map(|()| println!("S3: decoded, cached, and read again after each change"))
    }

    async fn session(&self) -> Result<Session> {
        let store = AmazonS3Builder::new()
            .with_endpoint(&self.endpoint)
            .with_allow_http(true)
            .with_bucket_name("tests")
            .with_skip_signature(true);
        let session = Session::new("strict")?;
        session
            .ctx
            .register_object_store(&"s3://tests".parse()?, Arc::new(store.build()?));
        session.take(Route::Cached).await?;
        Ok(session)
    }

    async fn check(&self) -> Result {
        let (writer, mut answers) = (self.session().await?, Vec::new());
        let mut cached = Vec::new();
        for (file, factor, groups) in [("a", 3, 5), ("b", 5, 5), ("a", 7, 5)] {
            let rows =
                format!("SELECT value % 9 AS k, value * {factor} % 1009 AS v FROM range(5000)");
            let options = "OPTIONS ('format.max_row_group_size' 1000, 'format.compression' snappy)";
            writer
                .run(&format!(
                    "COPY ({rows}) TO 's3://tests/t/{file}.parquet' {options}"
                ))
                .await?;
            // S3's times are whole seconds, so a younger file is not cached.
            tokio::time::sleep(std::time::Duration::from_millis(2100)).await;
            for groups in [groups, 0] {
                let session = self.session().await?;
                session
                    .register_parquet("t", Path::new("s3://tests/t/"))
                    .await?;
                let run = session.same("SELECT k, sum(v) FROM t GROUP BY k").await?;
                let is_right = run.count("CudaParquetExec") == 1
                    && run.metric("row_groups_decoded") == groups
                    && run.metric("row_groups_on_host") == 0;
                ensure!(is_right, "not {groups} row groups were decoded in\n{run}");
                answers.push(run.sorted_rows());
                cached = session.ctx.cuda_cache().await?;
            }
        }
        answers.dedup();
        let sources = Vec::from_iter(cached.into_iter().map(|column| column.source));
        ensure!(
            answers.len() == 3
                && sources
                    == ["a", "a", "b", "b"].map(|file| format!("s3://tests/t/{file}.parquet")),
            "the cache has {sources:?}"
        );
        Ok(())
    }
}
