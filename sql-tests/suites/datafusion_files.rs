//! Every record of DataFusion's own files that passes in mode `off` passes in mode `always`, or
//! shows one of the listed differences.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::Args;
use datafusion_cuda::CudaSessionExt;
use parking_lot::Mutex;

use super::{Share, conclude, in_parallel};
use crate::harness::compare::{self, Agreement};
use crate::harness::script::{self, Outcome, Record, Script};
use crate::harness::{Result, Session, ensure};

/// Where the files lie in the outside folder. They expect to be run from there.
pub const FOLDER: &str = "datafusion/datafusion/sqllogictest";
const SCRATCH: &str = "test_files/scratch";
/// Lines of `file:line reason`, for the differences that no comparison can recognise.
const KNOWN_DIFFERENCES: &str = include_str!("known_differences.txt");
/// A long file is split among jobs. Each runs all of its statements, and this many of its queries.
const QUERIES_A_JOB: usize = 40;
const REASONS_SHOWN: usize = 25;

#[derive(Args)]
pub struct Options {
    /// The folder of outside test data.
    outside: PathBuf,
    #[command(flatten)]
    share: Share,
}

/// The records of a file, each with whether this job reports on it.
type Job = Vec<(Record, bool)>;

#[derive(Default)]
struct Tally {
    passed: usize,
    failed_in_off: usize,
    plan_text: usize,
    on_device: usize,
    without_operator: usize,
    /// Why queries ran on the CPU, with the number of each and the place of one.
    reasons: BTreeMap<String, (usize, String)>,
    differences: Vec<String>,
    failures: usize,
}

impl Options {
    pub fn run(self) -> Result {
        let folder = self.outside.join(FOLDER);
        std::env::set_current_dir(&folder).map_err(|e| format!("{}: {e}", folder.display()))?;
        let mut jobs = Vec::new();
        for path in glob::glob("test_files/**/*.slt")? {
            let path = path?;
            if path.to_string_lossy().contains(&self.share.only) {
                jobs.extend(self.jobs(&path)?);
            }
        }
        ensure!(
            !jobs.is_empty(),
            "found nothing to run in {}",
            folder.display()
        );
        let tally = Mutex::default();
        let broken = in_parallel(self.share.jobs, &jobs, async |job| run(job, &tally).await);
        let tally: Tally = tally.into_inner();
        let failures = tally.failures + broken;
        ensure!(tally.on_device + failures > 0, "no query used the device");
        tally.print();
        conclude(failures)
    }

    fn jobs(&self, path: &Path) -> Result<Vec<(String, Job)>> {
        let records = script::parse(path)?;
        let queries = (0..records.len()).filter(|&index| only_reads(&records[index]));
        let queries: Vec<_> = queries.step_by(self.share.every.get()).collect();
        let job = |(number, own): (usize, &[usize])| {
            let records = records.iter().enumerate();
            let records = records.filter_map(|(index, record)| match only_reads(record) {
                true => own.contains(&index).then(|| (record.clone(), true)),
                false if self.share.every.get() == 1 && number == 0 => Some((record.clone(), true)),
                false => own
                    .last()
                    .is_some_and(|&last| index < last)
                    .then(|| (record.clone(), false)),
            });
            (path.display().to_string(), records.collect())
        };
        Ok(queries.chunks(QUERIES_A_JOB).enumerate().map(job).collect())
    }
}

/// The words of a record's SQL in lower case, without comments.
fn words(record: &Record) -> Vec<String> {
    let sql = script::located_sql(record).map_or("", |(_, sql)| sql);
    let code = sql
        .lines()
        .filter(|line| !line.trim_start().starts_with("--"));
    let words = code.flat_map(|line| line.split(|c: char| !c.is_alphanumeric() && c != '_'));
    words
        .filter(|word| !word.is_empty())
        .map(str::to_lowercase)
        .collect()
}

fn only_reads(record: &Record) -> bool {
    let words = words(record);
    let reads = |first: &String| ["select", "with", "explain"].contains(&first.as_str());
    words.first().is_some_and(reads) && !words.iter().any(|word| word == "into")
}

/// A session that writes its files to a folder of its own.
struct Side {
    session: Session,
    script: Script,
    scratch: tempfile::TempDir,
}

impl Side {
    fn new(mode: &str) -> Result<Self> {
        let session = Session::new(mode)?;
        session.set("cuda.cache_limit", "50%")?;
        Ok(Self {
            script: Script::new(&session, "DataFusion"),
            session,
            scratch: tempfile::tempdir()?,
        })
    }

    async fn run(&mut self, mut record: Record) -> (Result, Option<Outcome>) {
        if let Record::Statement { sql, .. } | Record::Query { sql, .. } = &mut record {
            *sql = sql.replace(SCRATCH, &self.scratch.path().to_string_lossy());
        }
        self.script.run(record).await
    }
}

async fn run(job: &Job, tally: &Mutex<Tally>) -> Result {
    let (mut off, mut always) = (Side::new("off")?, Side::new("always")?);
    for (record, reported) in job {
        let (in_off, stock) = off.run(record.clone()).await;
        let (verdict, outcome) = always.run(record.clone()).await;
        let (true, Some((place, _)), Some(stock), Some(outcome)) =
            (reported, script::located_sql(record), stock, outcome)
        else {
            continue;
        };
        let is_plan = words(record).first().is_some_and(|word| word == "explain");
        if let (Ok(_), Err(error)) = (&stock.run, &outcome.run) {
            println!("FAILED {place}: {error}\n");
            tally.lock().failures += 1;
        } else if is_plan && stock.run.is_ok() {
            tally.lock().plan_text += 1;
        } else if in_off.is_err() {
            tally.lock().failed_in_off += 1;
        } else if let Err(error) = verdict {
            let difference = difference(&always.session, &place, &outcome).await;
            let mut tally = tally.lock();
            match difference {
                Some(reason) => tally.differences.push(format!("{place} {reason}")),
                None => {
                    println!("FAILED {place}: {error}\n");
                    tally.failures += 1;
                }
            }
        } else {
            tally.lock().passed += 1;
        }
        if only_reads(record) && !is_plan {
            count_placement(&always.session, &place, &outcome, tally).await;
        }
    }
    Ok(())
}

/// Which of the allowed differences makes this answer other than the file's, if one does.
async fn difference(session: &Session, place: &str, outcome: &Outcome) -> Option<&'static str> {
    let mut known = KNOWN_DIFFERENCES
        .lines()
        .filter_map(|line| line.split_once(' '));
    let run = outcome.run.as_ref().ok()?;
    if let Some((_, reason)) = known.find(|(known, _)| *known == place) {
        return Some(reason);
    }
    if !script::is_query(&run.logical) || !run.used_device() {
        return None;
    }
    match compare::with_stock(&session.stock_state(), run)
        .await
        .ok()?
    {
        Agreement::RowByRow if compare::has_float_sums(run) => {
            Some("the last digits of a float sum")
        }
        Agreement::RowByRow => None,
        Agreement::OpenOrder => Some("the same rows, and no ORDER BY"),
        Agreement::Ties => Some("another choice among rows that tie"),
    }
}

async fn count_placement(session: &Session, place: &str, outcome: &Outcome, tally: &Mutex<Tally>) {
    let Ok(run) = &outcome.run else { return };
    let placements = session
        .ctx
        .cuda_explain(&outcome.sql)
        .await
        .unwrap_or_default();
    let mut tally = tally.lock();
    match placements
        .into_iter()
        .find(|placement| !placement.on_device)
    {
        Some(left) => {
            tally
                .reasons
                .entry(left.reason)
                .or_insert((0, place.into()))
                .0 += 1
        }
        None if run.used_device() => tally.on_device += 1,
        None => tally.without_operator += 1,
    }
}

impl Tally {
    fn print(mut self) {
        self.differences.sort();
        println!("Records that differ as they may:");
        for difference in &self.differences {
            println!("  {difference}");
        }
        let mut reasons: Vec<_> = self.reasons.into_iter().collect();
        reasons.sort_by_key(|(_, (count, _))| std::cmp::Reverse(*count));
        println!("The commonest reasons for the CPU:");
        for (reason, (count, place)) in reasons.iter().take(REASONS_SHOWN) {
            println!("{count:>6}  {reason} ({place})");
        }
        println!(
            "Records: {} passed, {} differ as they may, {} failed. Not judged: {} are plan text, {} fail in mode off too.",
            self.passed,
            self.differences.len(),
            self.failures,
            self.plan_text,
            self.failed_in_off
        );
        println!(
            "Queries: {} ran every aggregate and top-k on the device, {} left one on the CPU, {} had none to run.",
            self.on_device,
            reasons.iter().map(|(_, (count, _))| count).sum::<usize>(),
            self.without_operator
        );
    }
}
