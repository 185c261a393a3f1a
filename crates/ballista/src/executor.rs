//! Ballista's executor, with the plugin's engine.

use std::sync::Arc;
use std::time::Duration;

use ballista_core::object_store::{
    S3Options, runtime_env_with_s3_support, session_config_with_s3_support,
};
use ballista_executor::config::Config;
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use ballista_executor::health::spawn_health_server;
use clap::Args;
use datafusion::prelude::SessionContext;
use datafusion_cuda::distributed::with_settings;
use datafusion_cuda::primitives::Device;
use datafusion_cuda::{CudaExt, CudaSessionExt};
use tokio::sync::oneshot;

use crate::address::{BindHost, LOOPBACK};
use crate::connections::Connections;
use crate::engine::Engine;
use crate::{Result, start_log};

#[derive(Args)]
#[command(mut_arg("bind_host", |flag| flag.default_value(LOOPBACK)))]
pub struct Options {
    /// The number of this executor's GPU
    #[arg(long, value_name = "NUMBER", default_value_t = 0)]
    cuda_device: usize,
    /// The most GPU memory that all its tasks hold together, such as 8G
    #[arg(long, value_name = "SIZE", default_value = "none")]
    cuda_memory_limit: String,
    /// The most of that which keeps columns for later tasks: a size, or a percentage
    #[arg(long, value_name = "SIZE", default_value = "50%")]
    cuda_cache_limit: String,
    /// auto, always, strict or off, for tasks from a scheduler that passes no cuda.mode
    #[arg(long, value_name = "MODE", default_value = "auto")]
    cuda_mode: String,
    /// Leaves the plugin out, for a machine without a GPU
    #[arg(long, conflicts_with_all = ["cuda_device", "cuda_memory_limit", "cuda_cache_limit", "cuda_mode"])]
    stock: bool,
    #[command(flatten)]
    ballista: Config,
}

impl Options {
    pub async fn run(self) -> Result<()> {
        let ballista = self.ballista;
        start_log(&ballista.log_level_setting, ballista.log_dir.as_deref())?;
        let health_address = checked_host(&ballista)?.with_port(ballista.bind_health_port);
        let mut process = ExecutorProcessConfig::try_from(ballista)?;
        let mut settings = session_config_with_s3_support();
        let mut gpu = None;
        if !self.stock {
            let own = vec![
                ("cuda.device", self.cuda_device.to_string()),
                ("cuda.memory_limit", self.cuda_memory_limit),
                ("cuda.cache_limit", self.cuda_cache_limit),
            ];
            settings = with_settings(settings);
            for (key, value) in own.iter().chain([&("cuda.mode", self.cuda_mode)]) {
                settings.options_mut().set(key, value)?;
            }
            match tokio::task::spawn_blocking(move || Device::open(self.cuda_device)).await? {
                Ok(device) => log::info!("Tasks run on {}", device.name()),
                Err(error) => return Err(format!("{error}. With --stock, none is needed").into()),
            }
            SessionContext::new_with_config(settings.clone())
                .with_cuda()?
                .start_cuda()?;
            gpu = Some(own);
        }
        let connections = Connections::new(Duration::from_secs(process.client_ttl));
        process.override_execution_engine = Some(Arc::new(Engine::new(gpu, connections)));
        // All clones of an `S3Options` share its values, so one client's keys would sign for the next.
        let of_one_task = move || settings.clone().with_option_extension(S3Options::default());
        process.override_config_producer = Some(Arc::new(of_one_task));
        process.override_runtime_producer = Some(Arc::new(runtime_env_with_s3_support));

        let (_serves_until_dropped, dropped) = oneshot::channel();
        spawn_health_server(health_address, process.health.clone(), dropped);
        Ok(start_executor_process(Arc::new(process)).await?)
    }
}

fn checked_host(flags: &Config) -> Result<BindHost> {
    let host = BindHost::parse(&flags.bind_host)?;
    host.check_peer("--scheduler-host", &flags.scheduler_host)?;
    if let Some(external) = &flags.external_host {
        host.check_external(external)?;
    }
    host.warn_of_exposure(
        &[
            flags.bind_port,
            flags.bind_grpc_port,
            flags.bind_health_port,
        ],
        "run tasks that read and write files with this process's rights, \
         fetch the rows of other clients' queries, and stop this executor",
    );
    Ok(host)
}
