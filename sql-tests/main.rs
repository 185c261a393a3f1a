//! Every SQL-level test and proof suite, in one binary, because each binary links all of DataFusion.
//! Run it from the repository's root; `README.md` beside this file has the commands.

mod api;
mod harness;
mod suites;

#[path = "../benches/sql/plan.rs"]
mod plan;
#[path = "../benches/sql/tpcds.rs"]
mod tpcds;
#[path = "../benches/sql/tpch.rs"]
mod tpch;
#[path = "../benches/sql/workload.rs"]
mod workload;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use sqllogictest::harness::Arguments;

use harness::{Result, block_on, files};

/// So that `auto` chooses alike on every card.
const RATES: &str = "3000e9,25e9,5e-6";

#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Options {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    tests: Arguments,
}

#[derive(Subcommand)]
enum Command {
    /// Runs any sqllogictest files in modes `off` and `strict`, streamed and pinned.
    Files {
        #[arg(required = true)]
        paths: Vec<PathBuf>,
    },
    /// Rewrites the expected results of sqllogictest files with those of mode `off`.
    Complete {
        #[arg(required = true)]
        paths: Vec<PathBuf>,
    },
    #[command(flatten)]
    Suite(suites::Suite),
    /// The child process of the tests that take the driver, NVRTC or the card away.
    #[command(hide = true)]
    Probe,
    /// The child process of the tests that make the emulator's calls fail.
    #[command(hide = true)]
    Faults { kind: String },
    /// The child process of the test of exit handlers.
    #[command(hide = true)]
    Exit,
    /// The child process of a test that needs one of its own.
    #[command(hide = true)]
    Child { module: String, test: String },
}

fn main() -> ExitCode {
    env_logger::init();
    // SAFETY: there is no other thread yet.
    unsafe { std::env::set_var("DATAFUSION_CUDA_RATES", RATES) };
    match run(Options::parse()) {
        Ok(code) => code,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: Options) -> Result<ExitCode> {
    let trials = match options.command {
        None => {
            let mut trials = files::own_trials()?;
            trials.extend(api::trials());
            trials.extend(suites::quick_trials());
            trials
        }
        Some(Command::Files { paths }) => files::trials(&paths),
        Some(Command::Complete { paths }) => {
            return block_on(files::complete(&paths)).map(|()| ExitCode::SUCCESS);
        }
        Some(Command::Suite(suite)) => return suite.run().map(|()| ExitCode::SUCCESS),
        Some(Command::Probe) => return block_on(api::probe()).map(|()| ExitCode::SUCCESS),
        Some(Command::Exit) => {
            return block_on(api::exit_during_a_compile()).map(|()| ExitCode::SUCCESS);
        }
        Some(Command::Child { module, test }) => {
            return block_on(api::in_child(&module, &test)).map(|()| ExitCode::SUCCESS);
        }
        Some(Command::Faults { kind }) => {
            return block_on(api::inject_faults(&kind)).map(|()| ExitCode::SUCCESS);
        }
    };
    Ok(sqllogictest::harness::run(&options.tests, trials).exit_code())
}
