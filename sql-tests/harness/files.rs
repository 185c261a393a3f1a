//! Makes three tests of each sqllogictest file: mode `off`, and mode `strict` streamed and pinned.

use std::path::{Path, PathBuf};

use sqllogictest::harness::Trial;

use super::script::{self, Outcome, Script};
use super::{Result, Route, Session, compare, ensure, trial};

const FOLDER: &str = "sql-tests/files";

pub fn own_trials() -> Result<Vec<Trial>> {
    let paths: Vec<_> = glob::glob(&format!("{FOLDER}/*.slt"))?.flatten().collect();
    ensure!(
        !paths.is_empty(),
        "no files in {FOLDER}: run from the repository's root"
    );
    Ok(trials(&paths))
}

pub fn trials(paths: &[PathBuf]) -> Vec<Trial> {
    let mut trials = Vec::new();
    for route in [Some(Route::Streamed), None, Some(Route::Pinned)] {
        for path in paths {
            let file = path.file_name().unwrap_or_default().display();
            let name = format!("{file}::{}", label(route));
            let path = path.clone();
            trials.push(trial(name, async move || run(&path, route).await));
        }
    }
    trials
}

pub async fn complete(paths: &[PathBuf]) -> Result {
    for path in paths {
        let ctx = Session::new("off")?.ctx.enable_url_table();
        let script = Script::new(&Session { ctx }, &label(None));
        script.complete(path).await?;
    }
    Ok(())
}

fn label(route: Option<Route>) -> String {
    route.map_or("off".into(), |route| route.to_string())
}

/// Runs a file in mode `strict` by `route`, or in mode `off`, and reports all its failures.
async fn run(path: &Path, route: Option<Route>) -> Result {
    let session = Session::new(if route.is_some() { "strict" } else { "off" })?;
    let mut script = Script::new(&session, &label(route));
    let is_own = path.parent().is_some_and(|folder| folder.ends_with(FOLDER));
    let (mut failures, mut used_device) = (Vec::new(), false);
    for record in script::parse(path)? {
        let place = script::located_sql(&record).map(|(place, _)| place);
        if route == Some(Route::Pinned) && matches!(record, script::Record::Query { .. }) {
            let pinned = session.take(Route::Pinned).await;
            // Other files may hold tables that cannot be pinned, or even read.
            if is_own {
                pinned?;
            }
        }
        let (mut verdict, outcome) = script.run(record).await;
        if let (Ok(()), Some(route), Some(outcome)) = (&verdict, route, outcome) {
            used_device |= outcome.run.as_ref().is_ok_and(|run| run.used_device());
            if is_own {
                verdict = prove(&session, route, &outcome).await;
            }
        }
        if let Err(error) = verdict {
            failures.push(format!("{}: {error}", place.unwrap_or_default()));
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n\n"));
    ensure!(used_device || route.is_none(), "no query used the device");
    Ok(())
}

/// Checks what expected rows cannot show: the exact types, bits and error text of mode `off`, and
/// that the device did all the work. Comment lines in the SQL ask for less, or more.
async fn prove(session: &Session, route: Route, Outcome { sql, run }: &Outcome) -> Result {
    let notes = |name: &'static str| {
        let comments = sql.lines().filter_map(|line| line.strip_prefix("-- "));
        comments.filter_map(move |comment| comment.strip_prefix(name)?.strip_prefix(": "))
    };
    let noted = |name| notes(name).next().is_some();
    let run = match run {
        Ok(run) if script::is_query(&run.logical) => run,
        Ok(_) => return Ok(()),
        Err(error) => {
            let stock = session.run_stock(sql).await.err().map(|e| e.to_string());
            let same = stock.as_ref() == Some(error) || noted("stock differs");
            ensure!(same, "the error is {error:?}, where stock has {stock:?}");
            return Ok(());
        }
    };
    if !noted("stock differs") {
        compare::with_stock(&session.stock_state(), run).await?;
    }
    if noted("no kernel") {
        return Ok(());
    }
    if noted("not fused") {
        return run.ensure_counted(&["kernel_launches"]);
    }
    run.ensure_on_device(route)?;
    session.ensure_fused(sql).await?;
    notes("metric").try_for_each(|metric| run.ensure_counted(&[metric]))
}
