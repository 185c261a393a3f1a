//! A task that fails on a disk runs again, unless that could repeat rows.

use std::fs;

use crate::loopback::Node;
use crate::queries::Oracle;
use crate::{Result, rows, start};

const SORTED: &str = "SELECT id, v FROM t WHERE k = 3 ORDER BY v, id";

/// Runs `work` while every task of `executor` fails, because a file is in the place of its folder.
async fn with_broken_disk(executor: &Node, work: impl Future<Output = Result>) -> Result {
    let folder = executor.folder.path();
    fs::remove_dir_all(folder)?;
    fs::write(folder, "")?;
    let outcome = work.await;
    fs::remove_file(folder)?;
    outcome
}

pub async fn a_task_that_runs_again_counts_once() -> Result {
    let (mut cluster, client) = start(&["--task-max-failures=100000"], &[&[]]).await?;
    // This one gets a task of the first stage, and later ones only while the other is busy.
    cluster.add_executor(&["--vcores=1"])?;
    let oracle = Oracle::beside(&client).await?;
    with_broken_disk(&cluster.executors[1], async {
        for is_adaptive in [true, false] {
            let setting = format!("SET ballista.planner.adaptive.enabled = {is_adaptive}");
            rows(&client, &setting).await?;
            assert_eq!(rows(&client, SORTED).await?, rows(&oracle.0, SORTED).await?);
        }
        Ok(())
    })
    .await
}

pub async fn a_task_that_writes_files_runs_once() -> Result {
    let (cluster, client) = start(&[], &[&[]]).await?;
    let folder = tempfile::tempdir()?;
    let copy = format!("COPY (VALUES (1)) TO '{}/t.csv'", folder.path().display());
    rows(&client, &copy).await?;
    with_broken_disk(&cluster.executors[0], async {
        for (sql, cause) in [
            ("VALUES (1)", "failed 4 times"),
            (&copy, "could write its rows twice"),
        ] {
            let error = rows(&client, sql).await.unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
        Ok(())
    })
    .await
}
