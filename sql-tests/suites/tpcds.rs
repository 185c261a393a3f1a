//! TPC-DS's queries give stock DataFusion's answers from Parquet, with no stock join, aggregate or window.

use std::path::PathBuf;

use clap::Args;

use super::{Share, conclude, in_parallel, report};
use crate::harness::parquet::settle;
use crate::harness::{Result, Route, Session, block_on, ensure};
use crate::tpcds;

#[derive(Args)]
pub struct Options {
    /// The folder of outside test data.
    outside: PathBuf,
    #[arg(long, default_value_t = 0.1)]
    scale_factor: f64,
    #[command(flatten)]
    share: Share,
}

impl Options {
    pub fn run(self) -> Result {
        let cases = tpcds::queries(&self.outside.join("tpcds/queries"))?;
        let queries = self
            .share
            .pick(cases.into_iter().map(|case| (case.name, case.sql)))?;
        let (session, folder) = (Session::new("always")?, tempfile::tempdir()?);
        block_on(async {
            tpcds::register(&session.ctx, folder.path(), self.scale_factor).await?;
            settle().await;
            session.take(Route::Cached).await
        })?;
        let failures = in_parallel(self.share.jobs, &queries, async |sql| {
            let run = session.same(sql).await?;
            let is_stock = |name: &&str| {
                !name.starts_with("Cuda")
                    && ["JoinExec", "AggregateExec", "WindowAggExec"]
                        .iter()
                        .any(|end| name.ends_with(end))
            };
            let stock = Vec::from_iter(run.node_names().into_iter().filter(is_stock));
            ensure!(stock.is_empty(), "{stock:?} are stock's in\n{run}");
            run.ensure_on_device(Route::Cached)
        });
        conclude(report("TPC-DS", queries.len(), failures))
    }
}
