//! DataFusion's SQL shell, with the GPU plugin. It is a library so that the Python wheel can hold it.

mod card;
mod doctor;
pub mod files;
mod options;
mod place;
mod progress;
mod prompt;
mod script;
mod session;
mod shell;

pub use place::scanned_rows;

use std::error::Error;
use std::ffi::OsString;

use clap::Parser;
use datafusion::DATAFUSION_VERSION;
use datafusion_cuda::CudaSessionExt;

use options::Options;
use script::{Script, count_queries};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Runs the shell with this command line, as a process's only task. Returns the exit status.
#[tokio::main]
pub async fn run_shell(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let options = Options::parse_from(arguments);
    let outcome = match options.doctor {
        true => doctor::examine().await,
        false => run(options).await,
    };
    match outcome {
        Ok(()) => 0,
        Err(error) => {
            eprintln!("Error: {error}");
            1
        }
    }
}

async fn run(options: Options) -> Result<()> {
    // All are read first, so that a missing one stops the run before it has changed anything.
    let scripts = options.scripts().into_iter().map(Script::read);
    let scripts = scripts.collect::<Result<Vec<_>>>()?;
    if let Some(folder) = &options.data_path {
        std::env::set_current_dir(folder)
            .map_err(|error| format!("{}: {error}", folder.display()))?;
    }
    // A lone query comes too soon after its tables to gain by an earlier start, and may be too short for the card.
    let texts = scripts
        .iter()
        .map(Script::text)
        .chain(options.command.clone());
    let awaits_table = options.is_interactive() || texts.map(count_queries).sum::<usize>() > 1;
    let (ctx, mut printing) = session::start(&options, awaits_table).await?;
    progress::show_pins(&ctx)?;
    if !options.quiet {
        let version = env!("CARGO_PKG_VERSION");
        println!("datafusion-cuda {version} (DataFusion {DATAFUSION_VERSION})");
    }
    for script in scripts {
        match script.run(&ctx, &printing).await {
            Err(error) if options.is_interactive() => eprintln!("{error}"),
            outcome => outcome?,
        }
    }
    if options.is_interactive() {
        // The scripts may have chosen another card, or none.
        ctx.start_cuda()?;
        return prompt::run(&ctx, &mut printing).await;
    }
    for sql in options.command {
        shell::run(&ctx, &printing, sql).await?;
    }
    Ok(())
}
