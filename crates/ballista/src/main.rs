//! Apache Ballista's scheduler and executor, with each stage's work on a GPU.

mod address;
mod connections;
mod engine;
mod executor;
mod failures;
mod local;
mod loopback;
mod losses;
mod metrics;
mod order;
mod partitions;
mod replanning;
mod scheduler;
mod slices;
mod stalls;
mod tasks;
mod text;

use std::error::Error;
use std::process::ExitCode;

use clap::Parser;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Planning recurses deeply, and Ballista's own scheduler has this much.
const STACK_BYTES: usize = 32 << 20;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Apache Ballista, with scans, joins, aggregates and sorts on NVIDIA GPUs.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Runs Ballista's scheduler, which passes the cuda.* settings on
    Scheduler(scheduler::Options),
    /// Runs an executor on one GPU
    Executor(executor::Options),
    /// Starts a scheduler and two executors on loopback, runs SQL, and stops them
    Local(local::Options),
}

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("Error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<()> {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime
        .enable_all()
        .thread_stack_size(STACK_BYTES)
        .build()?;
    runtime.block_on(async {
        match command {
            Command::Scheduler(options) => options.run().await,
            Command::Executor(options) => options.run().await,
            Command::Local(options) => options.run().await,
        }
    })
}

/// Follows Ballista's flags for logs, unless `RUST_LOG` is set.
fn start_log(levels: &str, folder: Option<&str>) -> Result<()> {
    if folder.is_some() {
        return Err("--log-dir is not supported. Redirect standard error instead".into());
    }
    env_logger::init_from_env(env_logger::Env::new().default_filter_or(levels));
    Ok(())
}
