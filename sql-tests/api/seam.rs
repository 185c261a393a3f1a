//! The files of `sql-tests/seam/`: places where stock's plan relies on more than it declares, or reads less than it
//! might. They run in mode `always`, where the stock plan may have the last word.

use std::path::Path;

use sqllogictest::harness::Trial;

use crate::harness::parquet::settle;
use crate::harness::script::{self, Outcome, Script};
use crate::harness::{Result, Session, ensure, trial};

/// Each file's three tests: the label, the mode and the cache's limit.
const WAYS: [(&str, &str, &str); 3] = [
    ("off", "off", "0"),
    ("streamed", "always", "0"),
    ("cached", "always", "50%"),
];

pub fn trials() -> Vec<Trial> {
    let paths = glob::glob("sql-tests/seam/*.slt").expect("the pattern is valid");
    let trials = paths.flatten().flat_map(|path| {
        WAYS.map(|way| {
            let (file, path) = (
                path.file_stem().unwrap_or_default().display().to_string(),
                path.clone(),
            );
            trial(format!("seam::{file}::{}", way.0), async move || {
                run(&path, way).await
            })
        })
    });
    trials.collect()
}

async fn run(path: &Path, (label, mode, cache): (&str, &str, &str)) -> Result {
    let session = Session::new(mode)?;
    let session = Session {
        ctx: session.ctx.enable_url_table(),
    };
    session.set("cuda.cache_limit", cache)?;
    let (mut script, mut used_device) = (Script::new(&session, label), false);
    for record in script::parse(path)? {
        let place = script::located_sql(&record)
            .map(|(place, _)| place)
            .unwrap_or_default();
        let (verdict, outcome) = script.run(record).await;
        verdict.map_err(|error| format!("{place}: {error}"))?;
        let Some(Outcome { sql, run: Ok(run) }) = outcome else {
            continue;
        };
        if sql.contains("COPY") {
            settle().await;
        }
        used_device |= run.used_device();
        let bounds = sql
            .lines()
            .filter_map(|line| line.strip_prefix("-- at most: ")?.split_once(' '));
        let least = sql
            .lines()
            .filter_map(|line| line.strip_prefix("-- metric: "));
        for (most, name) in bounds.filter(|_| mode != "off") {
            let found = run.metric(name);
            ensure!(
                run.used_device() && found <= most.parse()?,
                "{place}: {found} {name} in\n{run}"
            );
        }
        least
            .filter(|_| mode != "off")
            .try_for_each(|metric| run.ensure_counted(&[metric]))?;
    }
    ensure!(used_device || mode == "off", "no query used the device");
    Ok(())
}
