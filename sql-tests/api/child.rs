//! Runs this binary again, for what can happen only once in a process.

use std::env;
use std::ffi::OsStr;
use std::process::Command;

use crate::harness::{Result, ensure};

/// As `trials!`, for tests that each need a process of their own.
macro_rules! in_children {
    ($($test:ident),+ $(,)?) => {
        pub fn trials() -> Vec<sqllogictest::harness::Trial> {
            let module = module_path!().rsplit("::").next().unwrap();
            let child = |test: &'static str| {
                let run = async move || super::child::run_child(&["child", module, test], &[]).map(drop);
                $crate::harness::trial(format!("{module}::{test}"), run)
            };
            vec![$(child(stringify!($test))),+]
        }

        pub async fn in_child(test: &str) -> Result {
            match test {
                $(stringify!($test) => $test().await,)+
                _ => Err("there is no such test".into()),
            }
        }
    };
}

pub(super) use in_children;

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
    let lines = String::from_utf8(output.stdout)?;
    let last = Vec::from_iter(lines.lines().chain(log.lines()).rev().take(40));
    ensure!(
        output.status.success(),
        "{arguments:?} failed. Its last lines, last first: {last:#?}"
    );
    Ok((lines.lines().map(Into::into).collect(), log))
}
