//! Results that stay on the device, and tables of tensors.

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::execution::SessionStateBuilder;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::{ExecutionPlan, collect};
use datafusion::prelude::DataFrame;
use datafusion_cuda::{CudaDataFrameExt, CudaSessionExt, DeviceTable, Tensor};
use parking_lot::Mutex;

use super::scans::in_groups_of;
use super::table;

use crate::harness::{Result, Run, Session, ensure_says, trials};

trials![
    rows_stay_on_the_device_in_their_order,
    rows_of_the_cpu_are_uploaded,
    a_tensor_may_have_any_strides,
    a_result_counts_against_the_limit,
    what_cannot_stay_says_why,
];

type Plan = Arc<dyn ExecutionPlan>;

#[derive(Debug, Default)]
struct LastPlan(Mutex<Option<Plan>>);

impl PhysicalOptimizerRule for LastPlan {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> datafusion::error::Result<Plan> {
        Ok(Arc::clone(self.0.lock().insert(plan)))
    }

    fn name(&self) -> &str {
        "last_plan"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

async fn kept(session: &Session, sql: &str) -> datafusion::error::Result<DeviceTable> {
    session.ctx.sql(sql).await?.to_device().await
}

async fn frame_of(session: &Session, tensors: Vec<(&str, Tensor)>) -> Result<DataFrame> {
    let tensors = tensors
        .into_iter()
        .map(|(name, tensor)| (name.into(), tensor));
    // SAFETY: each test keeps the tables of its tensors.
    Ok(unsafe { session.ctx.cuda_from_device(tensors.collect()) }.await?)
}

/// Checks that `sql` leaves stock's rows on the device, and gives its run.
async fn same(session: &Session, sql: &str) -> Result<Run> {
    let ((state, logical), last) = (
        session.ctx.sql(sql).await?.into_parts(),
        Arc::new(LastPlan::default()),
    );
    let watched = SessionStateBuilder::new_from_existing(state.clone())
        .with_physical_optimizer_rule(last.clone());
    let table = DataFrame::new(watched.build(), logical.clone())
        .to_device()
        .await?;
    let schema = table.schema();
    let tensors = schema
        .fields()
        .iter()
        .map(|field| Ok((&**field.name(), table.column(field.name())?.tensor()?)));
    let back = frame_of(session, tensors.collect::<Result<_>>()?).await?;
    let batches = collect(back.create_physical_plan().await?, state.task_ctx()).await?;
    let plan = last.0.lock().take().ok_or("no plan")?;
    let (own, stock) = (
        Run {
            logical,
            plan,
            batches,
        },
        session.run_stock(sql).await?,
    );
    match sql.contains("ORDER BY") {
        true => assert_eq!(own.rows(), stock.rows(), "{sql}"),
        false => assert_eq!(own.sorted_rows(), stock.sorted_rows(), "{sql}"),
    }
    Ok(own)
}

async fn rows_stay_on_the_device_in_their_order() -> Result {
    let (session, folder) = (Session::new("auto")?, tempfile::tempdir()?);
    let path = folder.path().join("t.parquet");
    let rows = "SELECT value % 1000 AS k, value * 7919 % 30011 AS v, [value * 0.5, 1.0] AS l FROM range(30000)";
    session
        .write_parquet(rows, &path, in_groups_of(4000))
        .await?;
    session.register_parquet("t", &path).await?;
    for sql in [
        "SELECT * FROM t",
        "SELECT v * 0.25 AS x, k < 500 AS low, CAST(k AS SMALLINT) AS s FROM t WHERE v % 3 = 1",
        "SELECT k, sum(v) / 2 AS half FROM t GROUP BY k",
        "SELECT a.v + b.k AS n FROM t a JOIN t b ON a.v = b.k",
        "SELECT k + 1 AS n, l FROM t ORDER BY v DESC",
        "SELECT v FROM t ORDER BY k, v LIMIT 900",
        "SELECT k FROM t WHERE v * v = 2",
    ] {
        let run = same(&session, sql).await?;
        let stock = run
            .node_names()
            .into_iter()
            .find(|name| !name.starts_with("Cuda"));
        assert!(
            stock.is_none() && run.metric("bytes_to_host") < 5000,
            "{run}"
        );
    }
    Ok(())
}

async fn rows_of_the_cpu_are_uploaded() -> Result {
    let session = Session::with(&[&table(5000, 100)]).await?;
    for mode in ["auto", "off"] {
        session.set("cuda.mode", mode)?;
        for sql in [
            "SELECT value FROM range(20000) ORDER BY value",
            "SELECT k, v FROM t ORDER BY [v]",
            "SELECT count(*) AS n FROM t WHERE v > (SELECT avg(v) FROM t)",
        ] {
            same(&session, sql).await?;
        }
        let error = kept(&session, "SELECT 1 / (k - k) FROM t")
            .await
            .err()
            .ok_or("no error")?;
        ensure_says(&error.to_string(), &["Divide by zero"])?;
    }
    Ok(())
}

async fn a_tensor_may_have_any_strides() -> Result {
    let session = Session::new("strict")?;
    let table = kept(
        &session,
        "SELECT CAST(value AS INT) AS v FROM range(6) ORDER BY 1",
    )
    .await?;
    let all = table.column("v")?.tensor()?;
    let view = |first: u64, shape: &[usize], strides: &[isize]| Tensor {
        address: all.address + 4 * first,
        shape: shape.into(),
        strides: strides.into(),
        ..all.clone()
    };
    let tensors = vec![
        ("back", view(5, &[3], &[-2])),
        ("same", view(4, &[3], &[0])),
        ("turned", view(0, &[3, 2], &[1, 3])),
    ];
    session
        .ctx
        .register_table("t", frame_of(&session, tensors).await?.into_view())?;
    drop(table);
    assert_eq!(
        session.run("SELECT * FROM t").await?.sorted_rows(),
        ["1 4 [2, 5]", "3 4 [1, 4]", "5 4 [0, 3]"]
    );
    let run = session
        .run("SELECT sum(back * turned[2]) FROM t JOIN range(4) ON back = value")
        .await?;
    assert_eq!(
        (run.rows(), run.count("CudaScanExec")),
        (vec!["17".into()], 1),
        "{run}"
    );
    Ok(())
}

async fn a_result_counts_against_the_limit() -> Result {
    let session = Session::new("auto")?;
    session.set("cuda.memory_limit", "32M")?;
    let column = kept(
        &session,
        "SELECT value AS a, -value AS b FROM range(100000)",
    )
    .await?
    .column("a")?;
    session.ensure_memory_returns_to(800_000).await?;
    let error = kept(&session, "SELECT * FROM range(5000000)")
        .await
        .err()
        .ok_or("no error")?;
    ensure_says(&error.to_string(), &["Resources exhausted", "GPU memory"])?;
    drop(column);
    session.ensure_memory_returns().await
}

async fn what_cannot_stay_says_why() -> Result {
    let session = Session::new("auto")?;
    for (value, cause) in [
        ("{a: value}", "cannot stay on the GPU"),
        ("range(value + 1)", "differ in length"),
        ("[nullif(value, 1)]", "hold nulls"),
        ("nullif(value, 1)", "has 1 nulls"),
        ("'text'", "the type Utf8"),
    ] {
        let table = kept(&session, &format!("SELECT {value} AS x FROM range(3)")).await;
        let error = table.and_then(|table| table.column("x")?.tensor()).err();
        ensure_says(&error.ok_or(value)?.to_string(), &["\"x\"", cause])?;
    }
    Ok(())
}
