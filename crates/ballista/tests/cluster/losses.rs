//! An executor that ends in any stage of a query leaves the right answer or a clear error.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::loopback::{Cluster, Node};
use crate::queries::Oracle;
use crate::{Result, rows, start};

const QUERY: &str = "SELECT n, count(*) FROM (SELECT total % 10 AS m, count(*) AS n FROM \
    (SELECT id % 5000, sum(v) AS total FROM t GROUP BY 1) GROUP BY m) GROUP BY n ORDER BY n";
const WATCHFUL: &[&str] = &[
    "--executor-timeout-seconds=10",
    "--expire-dead-executor-interval-seconds=1",
];
const BEATING: &[&str] = &["--executor-heartbeat-interval-seconds=1", "--vcores=2"];

pub async fn a_lost_executor_ends_an_adaptive_query() -> Result {
    lose_executors(true).await
}

pub async fn a_lost_executor_ends_a_static_query() -> Result {
    lose_executors(false).await
}

async fn lose_executors(is_adaptive: bool) -> Result {
    let (mut cluster, client) = start(WATCHFUL, &[]).await?;
    cluster.add_executor(BEATING)?;
    let oracle = Oracle::beside(&client).await?;
    let setting = format!("SET ballista.planner.adaptive.enabled = {is_adaptive}");
    rows(&client, &setting).await?;
    let expected = rows(&oracle.0, QUERY).await?;
    let is_answered = |outcome: Result<_>| match outcome {
        Ok(found) => {
            assert_eq!(expected, found);
            true
        }
        Err(error) => {
            let message = error.to_string().to_lowercase();
            // An executor that ends while its rows are read shows as a broken connection.
            let causes = ["executor", "connection", "transport error"];
            assert!(
                causes.iter().any(|cause| message.contains(cause)),
                "{error}"
            );
            false
        }
    };
    for stages in 1..=3 {
        cluster.add_executor(BEATING)?;
        let query = loop {
            let earlier = cluster.executors.iter().flat_map(jobs).collect();
            let mut query = Box::pin(rows(&client, QUERY));
            tokio::select! {
                outcome = &mut query => assert_eq!(outcome?, expected),
                () = shuffled(&cluster, &earlier, stages) => break query,
            }
        };
        cluster.executors.pop();
        is_answered(timeout(Duration::from_secs(120), query).await?);
        // The scheduler may learn of the loss only from the next query.
        assert!(is_answered(rows(&client, QUERY).await) || is_answered(rows(&client, QUERY).await));
    }
    Ok(())
}

/// Returns once `stages` stages of a new job have begun to write, and the last executor holds a part.
async fn shuffled(cluster: &Cluster, earlier: &HashSet<PathBuf>, stages: usize) {
    let written = |executor: &Node| {
        let new = jobs(executor).filter(|job| !earlier.contains(job));
        let stages = new.flat_map(|job| entries(&job));
        HashSet::<_>::from_iter(stages.map(|stage| stage.file_name().unwrap().to_owned()))
    };
    loop {
        let [kept, lost] = [0, 1].map(|index| written(&cluster.executors[index]));
        if !lost.is_empty() && kept.union(&lost).count() >= stages {
            return;
        }
        sleep(Duration::from_millis(1)).await;
    }
}

fn jobs(executor: &Node) -> impl Iterator<Item = PathBuf> + use<> {
    entries(executor.folder.path())
}

/// A folder that the executor has just cleaned away has none.
pub fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}
