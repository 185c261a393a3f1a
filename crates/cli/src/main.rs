//! The program `datafusion-cuda`.

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let shown = env_logger::Env::new().default_filter_or("error,datafusion_cuda=warn");
    env_logger::init_from_env(shown);
    datafusion_cuda_cli::run_shell(std::env::args_os()).into()
}
