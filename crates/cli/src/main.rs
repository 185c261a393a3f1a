//! The program `datafusion-cuda`.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    let shown = env_logger::Env::new().default_filter_or("error,datafusion_cuda=warn");
    env_logger::init_from_env(shown);
    datafusion_cuda::exit_at_once(datafusion_cuda_cli::run_shell(std::env::args_os()))
}
