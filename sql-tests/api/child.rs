//! Runs this binary again, for what can happen only once in a process.

use std::env;
use std::ffi::OsStr;
use std::process::Command;

use crate::harness::{Result, ensure};

/// The lines that a subcommand prints, and its log.
pub fn run_child(
    arguments: &[&str],
    variables: &[(&str, &OsStr)],
) -> Result<(Vec<String>, String)> {
    let mut child = Command::new(env::current_exe()?);
    child
        .args(arguments)
        .env("RUST_LOG", "datafusion_cuda=warn");
    let output = child.envs(variables.iter().copied()).output()?;
    let log = String::from_utf8(output.stderr)?;
    let last = Vec::from_iter(log.lines().rev().take(20));
    ensure!(
        output.status.success(),
        "{arguments:?} failed. Its last lines, last first: {last:#?}"
    );
    let lines = String::from_utf8(output.stdout)?;
    Ok((lines.lines().map(Into::into).collect(), log))
}
