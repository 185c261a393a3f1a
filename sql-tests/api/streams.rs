//! Input that is endless, large, failing or pruned, and queries that are dropped.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::common::exec_err;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::physical_plan::collect;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use datafusion::prelude::col;
use datafusion_cuda::CudaSessionExt;
use futures::StreamExt;
use futures::future::try_join_all;
use tokio::time::{sleep, timeout};

use super::table;
use crate::harness::{Result, Route, Session, ensure_says, trials};
use crate::plan::{metric, nodes};

trials![
    distinct_with_a_limit_stops_early,
    a_top_k_with_a_sorted_prefix_stops_early,
    unbounded_sorted_input_keeps_streaming,
    a_cancelled_sum_stops_and_frees_its_memory,
    an_error_from_the_input_arrives_unchanged,
    many_top_ks_at_once_with_some_dropped,
    the_dynamic_filter_prunes_parquet,
    page_locked_memory_is_bounded,
    narrow_values_cross_the_link_narrow,
    a_selective_filter_keeps_rows_off_the_link,
    a_single_threaded_runtime_suffices,
];

const BATCH_ROWS: i64 = 8192;

fn batch<const N: usize>(rows: i64, columns: [(&str, &dyn Fn(i64) -> i64); N]) -> RecordBatch {
    let columns = columns.map(|(name, value)| {
        let values = Int64Array::from_iter_values((0..rows).map(value));
        (name, Arc::new(values) as ArrayRef)
    });
    RecordBatch::try_from_iter(columns).expect("the columns are equally long")
}

/// Batches without end, or until one fails. `n` is the batch's number, and `v` is 0 to 9 in turn.
#[derive(Debug)]
struct Endless {
    schema: SchemaRef,
    fails_at: Option<i64>,
}

impl Endless {
    fn batch(number: i64) -> RecordBatch {
        batch(BATCH_ROWS, [("n", &|_| number), ("v", &|row| row % 10)])
    }

    fn table(fails_at: Option<i64>) -> Result<StreamingTable> {
        let schema = Self::batch(0).schema();
        let table =
            StreamingTable::try_new(schema.clone(), vec![Arc::new(Self { schema, fails_at })]);
        Ok(table?.with_sort_order(vec![col("n").sort(true, false)]))
    }
}

impl PartitionStream for Endless {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let fails_at = self.fails_at;
        let batches =
            futures::stream::iter(0..).map(move |number| match Some(number) == fails_at {
                true => exec_err!("the disk caught fire"),
                false => Ok(Self::batch(number)),
            });
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches))
    }
}

fn endless(mode: &str, table: StreamingTable) -> Result<Session> {
    let session = Session::new(mode)?;
    session.set_partitions(1)?;
    session.register("t", table)?;
    Ok(session)
}

async fn ensure_stops_early(sql: &str, rows: usize) -> Result {
    let session = endless("always", Endless::table(None)?)?;
    let placements = session.ctx.cuda_explain(sql).await?;
    assert!(!placements[0].on_device && !placements[0].reason.is_empty());
    assert_eq!(session.run(sql).await?.rows().len(), rows);
    Ok(())
}

async fn distinct_with_a_limit_stops_early() -> Result {
    ensure_stops_early("SELECT DISTINCT v FROM t LIMIT 3", 3).await
}

async fn a_top_k_with_a_sorted_prefix_stops_early() -> Result {
    ensure_stops_early("SELECT n, v FROM t ORDER BY n, v DESC LIMIT 4", 4).await
}

async fn unbounded_sorted_input_keeps_streaming() -> Result {
    for unbounded in [true, false] {
        let session = endless(
            "always",
            Endless::table(None)?.with_infinite_table(unbounded),
        )?;
        let run = session
            .run("SELECT n, sum(v) FROM t GROUP BY n LIMIT 2")
            .await?;
        assert_eq!(run.rows(), ["0 36856", "1 36856"]);
        assert!(unbounded || run.used_device(), "{run}");
    }
    Ok(())
}

async fn a_cancelled_sum_stops_and_frees_its_memory() -> Result {
    let session = endless("strict", Endless::table(None)?)?;
    let query = session.ctx.sql("SELECT sum(v) FROM t").await?;
    let plan = query.create_physical_plan().await?;
    let task = tokio::spawn(collect(plan.clone(), session.ctx.task_ctx()));
    while metric(&plan, "kernel_launches") == 0 && !task.is_finished() {
        sleep(Duration::from_millis(5)).await;
    }
    task.abort();
    let ended = timeout(Duration::from_secs(30), task).await?;
    assert!(ended.is_err_and(|error| error.is_cancelled()));
    drop(plan);
    session.ensure_memory_returns().await
}

async fn an_error_from_the_input_arrives_unchanged() -> Result {
    for fails_at in [0, 9] {
        let session = endless("strict", Endless::table(Some(fails_at))?)?;
        for sql in [
            "SELECT sum(v) FROM t",
            "SELECT v, sum(n) FROM t GROUP BY v",
            "SELECT n FROM t ORDER BY v LIMIT 1",
        ] {
            assert_eq!(
                session.error(sql).await?,
                "Execution error: the disk caught fire"
            );
        }
        let error = session.error("SELECT * FROM cuda_pin('t')").await?;
        ensure_says(&error, &["the disk caught fire"])?;
        session.ensure_memory_returns().await?;
    }
    Ok(())
}

async fn many_top_ks_at_once_with_some_dropped() -> Result {
    let session = Session::new("strict")?;
    session.set_partitions(16)?;
    session.run(&table(140_000, 5000)).await?;
    let top = |k| format!("SELECT k, v FROM t ORDER BY k DESC, v LIMIT {k}");
    for route in Route::BOTH {
        session.same_by(route, &top(1)).await?;
        let clients = (0..16).map(|client| {
            let (session, sql) = (session.clone(), top(1 + client * 20));
            tokio::spawn(async move {
                for patience in [100, 1000, 10_000] {
                    let patience = Duration::from_micros(patience * client);
                    if let Ok(finished) = timeout(patience, session.run(&sql)).await {
                        finished?;
                    }
                }
                session.same(&sql).await?.ensure_on_device(route)
            })
        });
        try_join_all(clients)
            .await?
            .into_iter()
            .collect::<Result>()?;
    }
    session.take(Route::Streamed).await?;
    session.ensure_memory_returns().await
}

async fn the_dynamic_filter_prunes_parquet() -> Result {
    const FILES: i64 = 40;
    let folder = tempfile::tempdir()?;
    for file in 0..FILES {
        let rows = batch(
            BATCH_ROWS,
            [("v", &|row| file * BATCH_ROWS + row * 77 % BATCH_ROWS)],
        );
        let file = File::create(folder.path().join(format!("{file:02}.parquet")))?;
        let mut writer = ArrowWriter::try_new(file, rows.schema(), None)?;
        writer.write(&rows)?;
        writer.close()?;
    }
    let session = Session::new("strict")?;
    session.set_partitions(1)?;
    let location = format!("{}/", folder.path().display());
    session
        .ctx
        .register_parquet("t", location, Default::default())
        .await?;
    let run = session
        .same_by(Route::Streamed, "SELECT v FROM t ORDER BY v LIMIT 3")
        .await?;
    assert_eq!(run.rows(), ["0", "1", "2"]);
    ensure_says(&run.to_string(), &["DynamicFilter"])?;
    let scan = nodes(&run.plan).pop().and_then(|scan| scan.metrics());
    let read = scan
        .and_then(|metrics| metrics.output_rows())
        .ok_or("no metrics")?;
    assert!(read < (FILES * BATCH_ROWS / 2) as usize, "{run}");
    Ok(())
}

async fn page_locked_memory_is_bounded() -> Result {
    const LIMIT: usize = 256 << 20;
    const BATCHES: usize = 80;
    let noise = |row: i64| row.wrapping_mul(0x1e37_79b9_7f4a_7c15);
    let rows = batch(
        BATCH_ROWS,
        ["a", "b", "c", "d"].map(|name| (name, &noise as _)),
    );
    let session = Session::new("strict")?;
    session.set_partitions(16)?;
    session.register_batches("t", vec![vec![rows; BATCHES]; 16])?;
    let run = session
        .same_by(Route::Streamed, "SELECT sum(a + b + c + d) FROM t")
        .await?;
    assert!(run.metric("bytes_to_device") > LIMIT, "{run}");
    let held = session.ctx.cuda_device().await?.page_locked_bytes();
    assert!((1..=LIMIT).contains(&held), "{held} bytes are page-locked");
    Ok(())
}

async fn narrow_values_cross_the_link_narrow() -> Result {
    const ROWS: usize = 40_000;
    let session = Session::new("strict")?;
    session.set_partitions(1)?;
    for (value, data_type, most_bytes) in [
        ("value % 100 - 50", "Int32", 1),
        ("value * 1000 - 4000000000000000000", "Int64", 4),
        ("value % 100 - 50", "Decimal128(38, 0)", 2),
        ("NULLIF(value % 100, 7)", "Float32", 5),
        ("'id' || (value % 10)", "Utf8View", 1),
        ("'id' || (value % 10)", "Utf8", 5),
        ("repeat('é', value % 9)", "LargeUtf8", 12),
        // These views cannot shrink, and the long strings add 30 bytes to every 9 rows.
        ("repeat('ab', value % 9)", "BinaryView", 20),
    ] {
        let table = format!(
            "CREATE OR REPLACE TABLE t AS SELECT arrow_cast({value}, '{data_type}') AS k FROM range({ROWS})"
        );
        session.run(&table).await?;
        let sql = "SELECT k, count(*) FROM t GROUP BY k";
        let bytes = session
            .same_by(Route::Streamed, sql)
            .await?
            .metric("bytes_to_device");
        assert!(bytes < ROWS * most_bytes + 1000, "{bytes} for {data_type}");
    }
    Ok(())
}

async fn a_selective_filter_keeps_rows_off_the_link() -> Result {
    let table = "CREATE TABLE t AS SELECT CAST(NULLIF(value % 100, 3) AS INT) AS day, value % 7 AS k, \
        value * 48271 * 2147483647 AS v FROM range(400000)";
    let session = Session::new("strict")?;
    session.set_partitions(1)?;
    session.run(table).await?;
    let mut bytes = Vec::new();
    for days in [5, 95] {
        let sql = format!("SELECT k, max(v) FROM t WHERE day < {days} AND v % 3 > 0 GROUP BY k");
        let run = session.same_by(Route::Streamed, &sql).await?;
        bytes.push(run.metric("bytes_to_device"));
    }
    assert!(bytes[0] * 5 < bytes[1], "{bytes:?}");
    Ok(())
}

async fn a_single_threaded_runtime_suffices() -> Result {
    let test = async {
        let session = Session::with(&[&table(30_000, 500)]).await?;
        let sql = "SELECT k AS key, sum(v) AS s FROM t GROUP BY k ORDER BY s DESC, key LIMIT 5";
        session.same_both_ways(sql).await.map(drop)
    };
    let runtime = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
    };
    tokio::task::spawn_blocking(move || runtime()?.block_on(test)).await?
}
