//! ClickBench's 43 queries equal stock DataFusion's answers, on generated rows of its schema.

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use clap::Args;
use datafusion_cuda::CudaSessionExt;

use super::{Share, conclude, in_parallel, report};
use crate::harness::{Result, Route, Session, block_on};

/// Two days before July 2013, the month that the queries ask about.
const FIRST_DAY: i64 = 15_885;
const DAYS: i64 = 35;
const PRIME: i64 = 2_147_483_647;

#[derive(Args)]
pub struct Options {
    /// The folder of outside test data.
    outside: PathBuf,
    /// The rows to generate. With fewer, some `HAVING` and `OFFSET` clauses leave nothing.
    #[arg(long, default_value_t = 400_000, value_parser = clap::value_parser!(u32).range(1..))]
    rows: u32,
    #[command(flatten)]
    share: Share,
}

impl Options {
    pub fn run(self) -> Result {
        let read = |name: &str| {
            let path = self.outside.join("clickbench").join(name);
            fs::read_to_string(&path).map_err(|error| format!("{}: {error}", path.display()))
        };
        let mut queries = Vec::new();
        for name in (0..43).map(|number| format!("q{number}")) {
            let sql = read(&format!("queries/{name}.sql"))?;
            queries.push((name, sql));
        }
        let queries = self.share.pick(queries)?;

        // As in ClickBench's Parquet file, days are UInt16, and a view makes dates of them.
        let view = r#"CREATE VIEW hits AS SELECT * EXCEPT ("EventDate"),
            CAST(CAST("EventDate" AS INT) AS DATE) AS "EventDate" FROM hits_raw"#;
        let table = table(&read("hits_schema.sql")?, self.rows);
        let session = block_on(Session::with(&[&table, view]))?;
        let mut failures = 0;
        for route in Route::BOTH {
            block_on(session.take(route))?;
            let [on_device, from_pin, empty] = [0; 3].map(AtomicUsize::new);
            let failed = in_parallel(self.share.jobs, &queries, async |sql| {
                let run = session.same(sql).await?;
                on_device.fetch_add(run.used_device().into(), Relaxed);
                from_pin.fetch_add(run.reads_pin().into(), Relaxed);
                empty.fetch_add(run.rows().is_empty().into(), Relaxed);
                match session.ctx.cuda_explain(sql).await?.is_empty() {
                    true => Ok(()),
                    false => run.ensure_counted(&["kernel_launches"]),
                }
            });
            failures += report(&format!("ClickBench, {route}"), queries.len(), failed);
            println!(
                "  {on_device:?} used the device, {from_pin:?} read the pin, {empty:?} had no rows"
            );
        }
        conclude(failures)
    }
}

/// The statement that generates `hits_raw`, with the columns of the `CREATE TABLE` in `schema`.
fn table(schema: &str, rows: u32) -> String {
    let declarations = schema.lines().filter(|line| line.starts_with([' ', '\t']));
    let columns = declarations.zip(1..).filter_map(|(line, salt)| {
        let mut words = line.split([' ', '\t', ',']).filter(|word| !word.is_empty());
        let (name, kind) = (words.next()?, words.next()?);
        Some(format!("{} AS \"{name}\"", column(name, kind, salt, rows)))
    });
    let columns = columns.collect::<Vec<_>>().join(", ");
    format!("CREATE TABLE hits_raw AS SELECT {columns} FROM range({rows})")
}

/// Skewed values, among which the queries' constants are common enough to be found.
fn column(name: &str, kind: &str, salt: i64, rows: u32) -> String {
    let noise = format!("((value * value % {PRIME} * {salt} + value) % {PRIME} * 48271 % {PRIME})");
    let skewed = |values: u32| format!("CAST(pow({noise} / {PRIME}.0, 4) * {values} AS BIGINT)");
    let often = |percent: u32, common: &str, other: &str| {
        format!("CASE WHEN {noise} % 101 < {percent} THEN {common} ELSE {other} END")
    };
    let wide = format!("({} * 6364136223846793005)", skewed(rows));
    let seconds = format!("({FIRST_DAY} * 86400 + value * {DAYS} * 86400 / {rows})");
    let address = |host: &str| format!("'{host}/page/' || {} || '?q=поиск'", skewed(rows));
    let value = match (name, kind) {
        ("EventDate", _) => return format!("CAST({seconds} / 86400 AS SMALLINT UNSIGNED)"),
        (_, "TIMESTAMP") => return seconds,
        ("WatchID", _) => "value * 6364136223846793005".into(),
        ("UserID", _) => often(1, "435090932899640449", &wide),
        ("URLHash", _) => often(30, "2868770270353813622", &wide),
        ("RefererHash", _) => often(30, "3594120000172545465", &wide),
        ("CounterID", _) => often(60, "62", &skewed(500)),
        ("TraficSourceID", _) => format!("{noise} % 9 - 1"),
        ("IsRefresh" | "DontCountHits" | "IsLink" | "IsDownload", _) => often(85, "0", "1"),
        ("AdvEngineID" | "SearchEngineID", _) => often(70, "0", &skewed(30)),
        ("URL" | "Referer", _) => {
            let google = often(
                15,
                &address("http://google.com"),
                &address("https://www.google.ru"),
            );
            let other = often(25, &google, &address("https://example.org"));
            often(5, "''", &other)
        }
        ("Title", _) => format!(
            "{} || {}",
            often(20, "'Google '", "'Заголовок '"),
            skewed(rows)
        ),
        ("SearchPhrase", _) => often(60, "''", &format!("'как найти ' || {}", skewed(rows))),
        (_, "BIGINT") => wide,
        (_, "INTEGER") => format!("{} * 1999 - 1000", skewed(100_000)),
        (_, "SMALLINT") => skewed(2000),
        _ => often(50, "''", &format!("'text ' || {}", skewed(100))),
    };
    let kind = if kind.contains("INT") {
        kind
    } else {
        "VARCHAR"
    };
    format!("CAST({value} AS {kind})")
}
