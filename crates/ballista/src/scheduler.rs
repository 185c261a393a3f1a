//! Ballista's scheduler, which drops the settings that it does not know.

use std::sync::Arc;

use ballista_core::object_store::{session_config_with_s3_support, session_state_with_s3_support};
use ballista_scheduler::config::{Config, SchedulerConfig};
use ballista_scheduler::scheduler_process::start_grpc_service;
use clap::Args;
use datafusion_cuda::distributed::with_settings;

use crate::address::{BindHost, LOOPBACK};
use crate::losses::watched_scheduler;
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
        let config = SchedulerConfig::try_from(ballista)?
            .with_override_config_producer(Arc::new(settings))
            .with_override_session_builder(Arc::new(session_state_with_s3_support));
        config.validate()?;
        log::info!("The scheduler listens on {address}");
        Ok(start_grpc_service(address, watched_scheduler(config).await?).await?)
    }
}
