//! Damaged Parquet files give stock DataFusion's rows, or fail as it does, and the device goes on working.

use std::collections::BTreeMap;
use std::fs;
use std::panic::AssertUnwindSafe;

use clap::Args;
use datafusion::parquet::file::properties::EnabledStatistics;
use futures::FutureExt;
use parking_lot::Mutex;
use rand::prelude::*;

use super::{conclude, cores, in_parallel};
use crate::harness::parquet::{any_way, write};
use crate::harness::{Result, Session, ensure};

const ROWS: usize = 300;
const FILES_A_WRITE: u64 = 10;
const COLUMNS: [&str; 9] = [
    "nullif(value * 37 % 101, 5)",
    "CAST(value * 7919 AS INT)",
    "nullif(value % 3, 1) = 0",
    "nullif(repeat('ab', value % 11) || (value % 5), '0')",
    "CAST(value % 17 - 9 AS DECIMAL(25, 2))",
    "value * 0.25",
    "CASE WHEN value % 9 > 0 THEN array_slice([value, NULL, value % 5], 1, value % 4) END",
    "array_slice([{n: nullif(value % 3, 1), s: ['a' || value]}, NULL, {n: 7, s: ['b', NULL]}], 1, value % 4)",
    "map(['k', 'l' || (value % 3)], [nullif(value % 5, 2), value])",
];

#[derive(Args, Clone, Copy)]
pub struct Damage {
    /// The first seed.
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// The number of damaged files.
    #[arg(long, default_value_t = 10_000)]
    pub files: u64,
}

impl Damage {
    pub fn run(self) -> Result {
        let seeds = Vec::from_iter((self.seed..self.seed + self.files / FILES_A_WRITE).map(
            |seed| {
                (
                    format!("`damage --seed {seed} --files {FILES_A_WRITE}`"),
                    seed,
                )
            },
        ));
        let tally = Mutex::new(BTreeMap::new());
        let failures = in_parallel(cores(), &seeds, async |seed| {
            check(*seed)
                .await?
                .into_iter()
                .for_each(|outcome| *tally.lock().entry(outcome).or_insert(0) += 1);
            Ok(())
        });
        let tally = tally.into_inner();
        println!("Damaged files: {tally:?}");
        ensure!(
            self.files < 200 || (tally.contains_key(DECODED) && tally.contains_key(BOTH_FAIL)),
            "the damage is all of one kind"
        );
        conclude(failures)
    }
}

const DECODED: &str = "the device gave stock's rows";
const BOTH_FAIL: &str = "both fail";

fn damaged(sound: &[u8], random: &mut StdRng) -> Vec<u8> {
    let mut bytes = sound.to_vec();
    let footer = bytes.len()
        - 8
        - u32::from_le_bytes(std::array::from_fn(|byte| bytes[bytes.len() - 8 + byte])) as usize;
    for _ in 0..random.random_range(1..3) {
        // Headers, levels and the first runs lie at the front.
        let end = [60.min(footer), footer, footer, bytes.len()][random.random_range(0..4)];
        let at = random.random_range(4..end);
        match random.random_range(0..20) {
            0 => return bytes[..at].to_vec(),
            1 => return [&bytes[..at.min(footer)], &bytes[footer..]].concat(),
            2 => bytes[at..end.min(at + 6)].fill(255),
            3..6 => bytes[at] = 0,
            6..10 => bytes[at] = random.random(),
            _ => bytes[at] ^= 1 << random.random_range(0..8),
        }
    }
    bytes
}

async fn check(seed: u64) -> Result<Vec<&'static str>> {
    let (mut random, folder, session) = (
        StdRng::seed_from_u64(seed),
        tempfile::tempdir()?,
        Session::new("always")?,
    );
    session.set_partitions(1)?;
    let column = COLUMNS[seed as usize % COLUMNS.len()];
    let rows = session
        .run_stock(&format!(
            "SELECT {column} AS c, value % 7 < 3 AS b FROM range({ROWS})"
        ))
        .await?;
    let (path, schema) = (folder.path().join("sound.parquet"), rows.plan.schema());
    let properties = any_way(&schema, ROWS, &mut random)?
        .set_statistics_enabled(EnabledStatistics::None)
        .set_offset_index_disabled(true);
    write(&path, &schema, &rows.batches, properties)?;
    let (sound, mut outcomes) = (fs::read(&path)?, Vec::new());
    // It gives every row, and its kernels hardly depend on the values.
    let sql = "SELECT * FROM t ORDER BY b LIMIT 1000";
    for file in 0..FILES_A_WRITE {
        let path = folder.path().join(format!("{file}.parquet"));
        fs::write(&path, damaged(&sound, &mut random))?;
        let stock = async {
            session.register_parquet("t", &path).await?;
            Result::Ok(session.run_stock(sql).await?)
        };
        // DataFusion's own reader panics on some files.
        let Ok(expected) = AssertUnwindSafe(stock).catch_unwind().await else {
            outcomes.push("stock panics");
            continue;
        };
        outcomes.push(match (expected, session.run(sql).await) {
            (Ok(expected), Ok(run)) => {
                ensure!(
                    run.sorted_rows() == expected.sorted_rows(),
                    "file {file} gives other rows than stock in\n{run}"
                );
                if run.ensure_decoded().is_ok() {
                    DECODED
                } else {
                    "DataFusion's reader gave the rows"
                }
            }
            (Err(expected), Err(error)) => {
                let (expected, error) = (expected.to_string(), error.to_string());
                ensure!(
                    error == expected
                        || error.contains("cannot inflate")
                        || error.contains("not found"),
                    "file {file}: {error}\nwhere stock has {expected}"
                );
                BOTH_FAIL
            }
            (Err(error), Ok(_)) => {
                return Err(format!("only stock fails on file {file}: {error}").into());
            }
            (Ok(_), Err(error)) => return Err(format!("stock reads file {file}: {error}").into()),
        });
    }
    session.register_parquet("t", &path).await?;
    session.same(sql).await?.ensure_decoded()?;
    session.ensure_memory_returns().await.map(|()| outcomes)
}
