//! Registration, pinning and the primitives, in turn: `cargo run --release --example tour`.

use datafusion::error::Result;
use datafusion::functions_aggregate::expr_fn::sum;
use datafusion::prelude::{SessionContext, col};
use datafusion_cuda::primitives::{Descending, Device, DeviceVec, HashMap, Sum};
use datafusion_cuda::{CudaExt, CudaSessionExt};

const BEST_ZONES: &str =
    "SELECT zone, sum(fare) AS s FROM trips GROUP BY zone ORDER BY s DESC, zone LIMIT 3";

#[tokio::main]
async fn main() -> Result<()> {
    let ctx = register().await?;
    pin(&ctx).await?;
    let device = ctx.cuda_device().await?;
    // The primitives block, so they stay off the runtime's workers.
    tokio::task::block_in_place(|| primitives(device))
}

/// One call adds the plugin. A table of this size is still quicker on the CPU, and stays there.
async fn register() -> Result<SessionContext> {
    let ctx = SessionContext::new().with_cuda()?;
    let trips = "SELECT value % 265 AS zone, value % 97 AS fare FROM range(100000)";
    ctx.sql(&format!("CREATE TABLE trips AS {trips}")).await?;
    explain(&ctx).await?;
    Ok(ctx)
}

/// SQL and DataFrames both read a pin.
async fn pin(ctx: &SessionContext) -> Result<()> {
    let pinned = ctx.cuda_pin("trips", &[]).await?;
    println!("Pinned {} rows in {} bytes", pinned.rows, pinned.bytes);
    explain(ctx).await?;
    ctx.sql(BEST_ZONES).await?.show().await?;
    let trips = ctx.table("trips").await?;
    trips
        .aggregate(vec![], vec![sum(col("fare"))])?
        .show()
        .await?;
    ctx.cuda_unpin("trips").await.map(drop)
}

async fn explain(ctx: &SessionContext) -> Result<()> {
    for placement in ctx.cuda_explain(BEST_ZONES).await? {
        let place = if placement.on_device { "GPU" } else { "CPU" };
        println!(
            "The {} runs on the {place}: {}",
            placement.operator, placement.reason
        );
    }
    Ok(())
}

/// A sum by key and a top-k, with no SQL.
fn primitives(device: Device) -> Result<()> {
    let stream = device.stream()?;
    let zones = DeviceVec::from_slice(&stream, &[7_i64, 3, 7, 5])?;
    let fares = DeviceVec::from_slice(&stream, &[20_i64, 30, 22, 9])?;
    let mut totals = HashMap::new(Sum);
    totals.insert_or_apply(&stream, &zones, &fares)?;
    let (_, totals) = totals.retrieve_all(&stream)?;
    let best = totals.top_k(&stream, 2, Descending)?.0.to_vec(&stream)?;
    assert_eq!(best, [42, 30]);
    println!("The greatest totals are {best:?}");
    Ok(())
}

#[test]
fn runs() -> Result<()> {
    main()
}
