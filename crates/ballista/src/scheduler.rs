//! Ballista's scheduler, which drops the settings that it does not know.
//!
//! It corrects these plans of Ballista's, for every executor:
//!
//! | Query | In Ballista 55 | Here |
//! |---|---|---|
//! | `UNION ALL` with an input in one partition, such as an aggregate without keys, or a `LIMIT` | Every task of the stage gives that input's rows. | One task runs the stage (`slices.rs`), on one executor. |
//! | An outer, semi or anti join whose partitions share their left input, as without equal keys | Each task decides alone which left rows matched. | The same |
//! | `UNION ALL` with a row of constants, or `VALUES` with a `LIMIT` | Rows are lost, the query never ends, or the limit is dropped. | The leaf is replaced by one that tasks can share. |
//! | Windows over different keys, as in TPC-DS query 57, or another use of an earlier stage's order | The shuffle loses an order that the plan relies on. | The stage sorts its input (`order.rs`). |
//! | A window over no rows, or a union sorted by a constant of each input | The adaptive planner never ends the query. | Two more rules (`replanning.rs`) let it finish. |
//! | A sort, a window or an aggregate by a constant that an outer join or a grouping set pads with nulls | The key is dropped, as in DataFusion 55. | The scheduler and each executor hide the constant (`HideConstants`). |
//! | A hash join under the static planner | A broadcast is undone below nodes that rely on it. | Only Ballista chooses broadcasts. |

use std::sync::{Arc, OnceLock};

use ballista_core::ConfigProducer;
use ballista_core::extension::SessionConfigExt;
use ballista_core::object_store::{session_config_with_s3_support, session_state_with_s3_support};
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::cluster::memory::{InMemoryClusterState, InMemoryJobState};
use ballista_scheduler::config::{Config, SchedulerConfig, TaskDistributionPolicy};
use ballista_scheduler::scheduler_process::{create_scheduler, start_grpc_service};
use clap::Args;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::prelude::SessionConfig;
use datafusion_cuda::distributed::with_settings;

use crate::address::{BindHost, LOOPBACK};
use crate::failures::{Failures, Scheduler};
use crate::losses::Watch;
use crate::replanning::Planner;
use crate::stalls::fail_stalled_queries;
use crate::tasks::Tasks;
use crate::{Result, start_log};

#[derive(Args)]
#[command(mut_arg("bind_host", |flag| flag.default_value(LOOPBACK)))]
#[command(mut_arg("stage_max_failures", |flag| flag.default_value("1")))]
pub struct Options {
    /// Leaves the plugin out, so that each executor's --cuda-mode applies
    #[arg(long)]
    stock: bool,
    #[command(flatten)]
    ballista: Config,
}

impl Options {
    pub async fn run(self) -> Result<()> {
        let Self { stock, ballista } = self;
        start_log(&ballista.log_level_setting, ballista.log_dir.as_deref())?;
        let host = BindHost::parse(&ballista.bind_host)?;
        host.check_external(&ballista.external_host)?;
        host.warn_of_exposure(
            &[ballista.bind_port],
            "run queries that read and write files with the cluster's rights, \
             and join as an executor to receive other clients' rows and S3 keys",
        );
        if ballista.stage_max_failures > 1 {
            return Err("--stage-max-failures cannot be above 1: \
                a query whose stage runs again can count rows twice, or never end"
                .into());
        }
        let address = host.with_port(ballista.bind_port);
        let settings = move || match stock {
            true => session_config_with_s3_support(),
            false => with_settings(session_config_with_s3_support()),
        };
        let scheduler = assemble(ballista.try_into()?, Arc::new(settings)).await?;
        log::info!("The scheduler listens on {address}");
        Ok(start_grpc_service(address, scheduler).await?)
    }
}

fn session(mut settings: SessionConfig) -> datafusion::common::Result<SessionState> {
    // The static planner undoes some of DataFusion's broadcasts, under nodes that rely on the join's partitions
    // and order. So it alone chooses them.
    if !settings.ballista_adaptive_query_planner_enabled() {
        let optimizer = &mut settings.options_mut().optimizer;
        optimizer.hash_join_single_partition_threshold = 0;
        optimizer.hash_join_single_partition_threshold_rows = 0;
    }
    let stock = SessionStateBuilder::new_from_existing(session_state_with_s3_support(settings)?);
    Ok(stock.with_query_planner(Arc::new(Planner)).build())
}

async fn assemble(mut config: SchedulerConfig, settings: ConfigProducer) -> Result<Scheduler> {
    config.validate()?;
    // Ballista's own assembly shares the statistics of files between all clients, by path, size and time
    // alone. A client's `count` or `max` could then come from another's bucket, or a file it may not read.
    let sessions = Arc::new(session);
    let jobs = Arc::new(InMemoryJobState::new(
        &config.scheduler_id,
        sessions,
        settings,
    ));
    let failures = Arc::new(Failures {
        jobs: Arc::clone(&jobs) as _,
        scheduler: OnceLock::new(),
    });
    config.task_distribution = TaskDistributionPolicy::Custom(Arc::new(Tasks {
        take_turns: matches!(config.task_distribution, TaskDistributionPolicy::RoundRobin),
        failures: Arc::clone(&failures),
    }));
    let executors = Watch {
        executors: InMemoryClusterState::default(),
        failures: Arc::clone(&failures),
    };
    let cluster = BallistaCluster::new(Arc::new(executors), jobs);
    let scheduler = create_scheduler(cluster, Arc::new(config)).await?;
    let watched = failures.scheduler.get_or_init(|| scheduler.clone()).clone();
    tokio::spawn(async move { fail_stalled_queries(&watched, &failures).await });
    Ok(scheduler)
}
