//! Many clients of one session run queries, pins and inserts at once, and drop some midway. Each also rewrites a file of
//! its own, and the card's cache is too small for all that they read.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use clap::Args;
use datafusion::parquet::file::properties::WriterProperties;
use datafusion_cuda::CudaSessionExt;
use futures::future::try_join_all;
use rand::prelude::*;
use tokio::time::timeout;

use crate::harness::parquet::settle;
use crate::harness::{Result, Route, Session, ensure, ensure_says};

#[derive(Args, Clone, Copy)]
pub struct Stress {
    #[arg(long, default_value_t = 64)]
    pub clients: u64,
    #[arg(long, default_value_t = 180)]
    pub seconds: u64,
    /// The rows of the large table. The device's memory limit is 128 bytes for each.
    #[arg(long, default_value_t = 2_000_000)]
    pub rows: usize,
}

const QUERIES: [&str; 12] = [
    "SELECT count(*), max(a.name), sum(b.k % 7) FROM t a JOIN (SELECT v, k FROM t) b USING (v)",
    "SELECT sum(v), min(name) FROM (SELECT * FROM t ORDER BY k, v OFFSET 100)",
    "SELECT sum(n), min(name) FROM (SELECT name, sum(v % 9) OVER (PARTITION BY k ORDER BY v) AS n FROM t)",
    "SELECT count(*), sum(v), min(name) FROM t WHERE v % 3 > 0",
    "SELECT name, sum(v), max(k) FROM t GROUP BY name",
    "SELECT k, sum(v) AS s FROM t GROUP BY k ORDER BY s DESC, k LIMIT 20",
    "SELECT count(*), sum(n) FROM (SELECT k, name, count(*) AS n FROM t GROUP BY k, name)",
    "SELECT name, median(v), count(DISTINCT k) FROM t GROUP BY name",
    "SELECT v, name FROM t ORDER BY v DESC LIMIT 50",
    "SELECT sum(v) FROM (SELECT v FROM t ORDER BY k, v LIMIT 5000)",
    "SELECT sum(v) FROM (SELECT v FROM t QUALIFY row_number() OVER (PARTITION BY k % 999 ORDER BY v) <= 2)",
    "SELECT count(*) FROM (SELECT k, sum(v) AS s FROM t GROUP BY k) a \
     JOIN (SELECT k, min(v) AS m FROM t GROUP BY k) b USING (k) WHERE s > 3 * m",
];

#[derive(Debug, Default)]
struct Counts {
    answers: AtomicUsize,
    pinned_answers: AtomicUsize,
    spilled_answers: AtomicUsize,
    cached_answers: AtomicUsize,
    answers_from_host: AtomicUsize,
    rewrites: AtomicUsize,
    cancellations: AtomicUsize,
    pins: AtomicUsize,
    refused_pins: AtomicUsize,
    inserts_begun: AtomicUsize,
    inserts_done: AtomicUsize,
    most_bytes: AtomicUsize,
}

struct Shared {
    session: Session,
    expected: Vec<Vec<String>>,
    counts: Counts,
    folder: tempfile::TempDir,
}

impl Stress {
    pub async fn run(self) -> Result {
        let (rows, limit_kib) = (self.rows, self.rows / 8);
        let table = format!(
            "CREATE TABLE t AS SELECT value * 7919 % {} * 1000003 AS k, value * 48271 % 2147483647 AS v, \
             'a name that is not inline ' || (value % 11) AS name FROM range({rows})",
            rows / 3
        );
        let log = "CREATE TABLE log (k BIGINT, v BIGINT) AS VALUES (0, 1), (0, -1)";
        let session = Session::with(&[&table, log]).await?;
        session.set("cuda.memory_limit", format!("{limit_kib}K"))?;
        session.set("cuda.cache_limit", "25%")?;
        let folder = tempfile::tempdir()?;
        let (path, groups) = (
            folder.path().join("t.parquet"),
            WriterProperties::builder().set_max_row_group_row_count(Some(rows / 20)),
        );
        session
            .write_parquet("SELECT * FROM t", &path, groups)
            .await?;
        session.register_parquet("t_file", &path).await?;
        let mut expected = Vec::new();
        for sql in QUERIES {
            expected.push(session.run_stock(sql).await?.sorted_rows());
        }
        let shared = Arc::new(Shared {
            session: session.clone(),
            expected,
            counts: Counts::default(),
            folder,
        });
        let end = Instant::now() + Duration::from_secs(self.seconds);
        let clients = (0..self.clients).map(|client| {
            let shared = Arc::clone(&shared);
            let task = tokio::spawn(async move {
                let (mut random, mut steps) = (StdRng::seed_from_u64(client), 0);
                while steps < QUERIES.len() || Instant::now() < end {
                    shared.step(client, &mut random).await?;
                    steps += 1;
                }
                Result::Ok(())
            });
            async { task.await? }
        });
        try_join_all(clients).await?;
        println!(
            "{} clients, a limit of {limit_kib} KiB: {:?}",
            self.clients, shared.counts
        );
        ensure!(
            shared.counts.most_bytes.load(SeqCst) <= limit_kib * 1024,
            "the limit was passed"
        );
        session.take(Route::Streamed).await?;
        session.ensure_memory_returns().await
    }
}

impl Shared {
    /// Rewrites the client's file in place, and reads it at once, when it can be cached, and when it is.
    async fn rewrite(&self, client: u64, random: &mut StdRng) -> Result {
        let (path, factor) = (
            self.folder.path().join(format!("{client}.parquet")),
            random.random_range(1..1000),
        );
        let properties = WriterProperties::builder().set_dictionary_enabled(false);
        self.session
            .write_parquet(
                &format!("SELECT value * {factor}.0 AS v FROM range(1000)"),
                &path,
                properties,
            )
            .await?;
        for _ in 0..3 {
            self.session
                .register_parquet(&format!("file{client}"), &path)
                .await?;
            let run = self
                .session
                .run(&format!(
                    "SELECT CAST(max(v + 0.5) AS BIGINT) FROM file{client}"
                ))
                .await?;
            ensure!(
                run.rows() == [(999 * factor).to_string()],
                "a stale answer from\n{run}"
            );
            settle().await;
        }
        self.counts.rewrites.fetch_add(1, SeqCst);
        Ok(())
    }

    async fn step(&self, client: u64, random: &mut StdRng) -> Result {
        let (session, counts) = (&self.session, &self.counts);
        let count =
            |counter: &AtomicUsize, happened: bool| counter.fetch_add(happened.into(), SeqCst);
        counts
            .most_bytes
            .fetch_max(session.ctx.cuda_memory_used()?, SeqCst);
        let table = ["t", "log"][random.random_range(0..2)];
        let patience = match random.random_ratio(1, 4) {
            true => Duration::from_micros(1 << random.random_range(7..21)),
            false => Duration::from_secs(3600),
        };
        match random.random_range(0..100) {
            0..4 => match timeout(patience, session.ctx.cuda_pin(table, &[])).await {
                Ok(Ok(_)) => drop(count(&counts.pins, true)),
                Ok(Err(error)) => {
                    ensure_says(&error.to_string(), &["was not pinned", "cuda.memory_limit"])?;
                    count(&counts.refused_pins, true);
                }
                Err(_) => drop(count(&counts.cancellations, true)),
            },
            4..6 => drop(session.ctx.cuda_unpin(table).await?),
            6..12 => {
                let k = count(&counts.inserts_begun, true);
                session
                    .run(&format!(
                        "INSERT INTO log VALUES ({k} % 5, {k}), ({k} % 5, -{k})"
                    ))
                    .await?;
                count(&counts.inserts_done, true);
            }
            12..24 => {
                let done = counts.inserts_done.load(SeqCst);
                let sql = "SELECT max(abs(s)), sum(n) / 2 - 1 FROM (SELECT sum(v) AS s, count(*) AS n FROM log GROUP BY k)";
                let row = session.run(sql).await?.rows().concat();
                let mut seen = (done..=counts.inserts_begun.load(SeqCst))
                    .map(|inserts| format!("0 {inserts}"));
                ensure!(
                    seen.any(|right| right == row),
                    "the log gave {row} after {done} inserts"
                );
            }
            24..34 => self.rewrite(client, random).await?,
            34 => drop(session.ctx.cuda_clear_cache().await?),
            _ => {
                let index = random.random_range(0..QUERIES.len());
                let sql = QUERIES[index].replace(
                    "FROM t",
                    ["FROM t", "FROM t_file"][random.random_range(0..2)],
                );
                let outcome = timeout(patience, session.run(&sql)).await;
                count(&counts.cancellations, outcome.is_err());
                if let Ok(run) = outcome {
                    let run = run?;
                    ensure!(
                        run.sorted_rows() == self.expected[index],
                        "a wrong answer from\n{run}"
                    );
                    ensure!(run.used_device(), "no kernel ran in\n{run}");
                    count(&counts.answers, true);
                    count(&counts.pinned_answers, run.reads_pin());
                    count(&counts.cached_answers, run.metric("columns_cached") > 0);
                    count(
                        &counts.answers_from_host,
                        run.metric("columns_from_host") > 0,
                    );
                    count(
                        &counts.spilled_answers,
                        run.metric("spilled_to_host_bytes") > 0,
                    );
                }
            }
        }
        Ok(())
    }
}
