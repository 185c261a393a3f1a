//! The benchmark's cases equal stock DataFusion's answers, and run wholly on the device when pinned.

use clap::Args;

use super::{Share, conclude, in_parallel, report};
use crate::harness::{Result, Route, Run, Session, block_on, ensure};
use crate::workload::{Workload, own_files};

/// A final projection or full sort, and the nodes that only move its batches.
const MAY_FINISH: [&str; 6] = [
    "ProjectionExec",
    "SortExec",
    "SortPreservingMergeExec",
    "CoalescePartitionsExec",
    "RepartitionExec",
    "CooperativeExec",
];

#[derive(Args)]
pub struct Options {
    /// Multiplies the size of the tables. At 1 they have up to 100 million rows.
    #[arg(long, default_value_t = 0.01)]
    scale: f64,
    #[command(flatten)]
    share: Share,
}

impl Options {
    pub fn run(self) -> Result {
        let session = Session::new("strict")?;
        let mut cases = Vec::new();
        for file in own_files() {
            let workload = Workload::read(&file)?;
            block_on(workload.load(&session.ctx, self.scale))?;
            cases.extend(workload.cases.into_iter().map(|case| (case.name, case.sql)));
        }
        let cases = self.share.pick(cases)?;
        let mut failures = 0;
        for route in Route::BOTH {
            block_on(session.take(route))?;
            let failed = in_parallel(self.share.jobs, &cases, async |sql| {
                let run = session.same(sql).await?;
                run.ensure_on_device(route)?;
                match route {
                    Route::Streamed => Ok(()),
                    Route::Pinned | Route::Cached => ensure_wholly_on_device(&run),
                }
            });
            failures += report(&format!("Workloads, {route}"), cases.len(), failed);
        }
        conclude(failures)
    }
}

fn ensure_wholly_on_device(run: &Run) -> Result {
    let names = run.node_names().into_iter();
    let mut below = names.skip_while(|name| MAY_FINISH.contains(name));
    let whole = below.all(|name| name.starts_with("Cuda"));
    ensure!(whole, "the CPU does more than finish\n{run}");
    Ok(())
}
