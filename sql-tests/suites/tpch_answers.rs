//! The 22 TPC-H queries give the answers in DataFusion's files, in mode `strict`, with no stock join or aggregate.
//! They run streamed and pinned from memory, and through the cache from Parquet, with no stock scan.

use std::path::PathBuf;

use clap::Args;
use datafusion::parquet::basic::Compression;
use datafusion::parquet::file::properties::WriterProperties;

use super::datafusion_files::FOLDER;
use super::{Share, conclude, in_parallel, report};
use crate::harness::script::{self, Script};
use crate::harness::{Result, Route, Session, block_on, ensure};
use crate::tpch;

const SCALE_FACTOR: f64 = 0.1;
const TABLES: &str = "customer lineitem nation orders part partsupp region supplier";

#[derive(Args)]
pub struct Options {
    /// The folder of outside test data.
    outside: PathBuf,
    #[command(flatten)]
    share: Share,
}

impl Options {
    pub fn run(self) -> Result {
        let folder = self.outside.join(FOLDER).join("test_files/tpch/answers");
        let mut queries = Vec::new();
        for number in 1..=22 {
            let records = script::parse(&folder.join(format!("q{number}.slt.part")))?;
            let mut records = records.into_iter();
            let query = records.find(|record| script::located_sql(record).is_some());
            queries.push((format!("q{number}"), query.ok_or("a file has no query")?));
        }
        let queries = self.share.pick(queries)?;

        let session = Session::new("strict")?;
        for name in TABLES.split(' ') {
            session.register(name, tpch::table(name, SCALE_FACTOR, 4)?)?;
        }
        let (mut failures, folder) = (0, tempfile::tempdir()?);
        for route in [Route::Streamed, Route::Pinned, Route::Cached] {
            for name in TABLES.split(' ').filter(|_| route == Route::Cached) {
                let (path, properties) = (
                    folder.path().join(format!("{name}.parquet")),
                    WriterProperties::builder().set_compression(Compression::SNAPPY),
                );
                block_on(session.write_parquet(
                    &format!("SELECT * FROM {name}"),
                    &path,
                    properties.set_max_row_group_row_count(Some(100_000)),
                ))?;
                block_on(session.register_parquet(name, &path))?;
            }
            block_on(session.take(route))?;
            let failed = in_parallel(self.share.jobs, &queries, async |query| {
                let (verdict, outcome) = Script::new(&session, "").run(query.clone()).await;
                verdict?;
                let run = outcome.ok_or("the query did not run")?.run?;
                let is_stock = |name: &&str| {
                    !name.starts_with("Cuda")
                        && (name.ends_with("JoinExec")
                            || *name == "AggregateExec"
                            || (route == Route::Cached && *name == "DataSourceExec"))
                };
                let stock = Vec::from_iter(run.node_names().into_iter().filter(is_stock));
                ensure!(stock.is_empty(), "{stock:?} are stock's in\n{run}");
                run.ensure_on_device(route)
            });
            failures += report(&format!("TPC-H, {route}"), queries.len(), failed);
        }
        conclude(failures)
    }
}
