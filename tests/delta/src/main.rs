//! Checks the scans of `deltalake` tables against stock DataFusion. With a folder of Parquet tables and one of
//! queries, it times those queries instead, warm, over the files and over Delta tables of the same files.

use std::path::Path;
use std::time::{Duration, Instant};

use datafusion::arrow::util::pretty::pretty_format_batches;
use datafusion::physical_plan::displayable;
use datafusion::prelude::SessionContext;
use datafusion_cuda::{CudaDataFrameExt, CudaExt, CudaSessionExt};
use deltalake_core::operations::convert_to_delta::ConvertToDeltaBuilder;
use deltalake_core::operations::write::SchemaMode;
use deltalake_core::{DeltaTable, open_table};
use url::Url;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn url_of(folder: &Path) -> Result<Url> {
    Url::from_directory_path(folder.canonicalize()?).map_err(|()| "no folder".into())
}

async fn register(ctx: &SessionContext, name: &str, table: &DeltaTable) -> Result {
    table.update_datafusion_session(&ctx.state())?;
    ctx.deregister_table(name)?;
    ctx.register_table(name, table.table_provider().await?)?;
    Ok(())
}

/// The rows of `sql` in `mode`, and its plan with the metrics.
async fn run(ctx: &SessionContext, mode: &str, sql: &str) -> Result<(String, String)> {
    ctx.sql(&format!("SET cuda.mode = '{mode}'")).await?;
    let plan = ctx.sql(sql).await?.create_physical_plan().await?;
    let rows = datafusion::physical_plan::collect(plan.clone(), ctx.task_ctx()).await?;
    let shown = datafusion::physical_plan::display::DisplayableExecutionPlan::with_metrics(&*plan);
    Ok((
        pretty_format_batches(&rows)?.to_string(),
        shown.indent(false).to_string(),
    ))
}

const QUERIES: [&str; 5] = [
    "SELECT p, d, count(*), sum(v), max(s) FROM t GROUP BY p, d ORDER BY p, d",
    "SELECT sum(v) FROM t WHERE p = 'part 1' AND v % 7 = 3",
    "SELECT count(*) FROM t WHERE s LIKE '%17%' AND (p IS NULL OR v > 2000)",
    "SELECT a.p, sum(b.v) FROM t a JOIN t b ON a.v = b.v + 1 WHERE b.v < 500 GROUP BY 1 ORDER BY 1",
    "SELECT * FROM t ORDER BY s DESC, v LIMIT 5",
];

/// Each query gives stock's rows from the device's scan, then from the cache, and then from a kept plan.
async fn check(ctx: &SessionContext, table: &DeltaTable, queries: &[&str]) -> Result {
    register(ctx, "t", table).await?;
    // A file that has just been written is not cached.
    tokio::time::sleep(Duration::from_millis(50)).await;
    for sql in queries {
        let (expected, _) = run(ctx, "off", sql).await?;
        for metric in ["CudaParquetExec", "columns_cached"] {
            let (rows, plan) = run(ctx, "always", sql).await?;
            assert_eq!(rows, expected, "{sql}");
            assert!(
                plan.contains(metric) && !plan.contains("DeltaScanExec"),
                "{sql}\n{plan}"
            );
        }
        for _ in 0..4 {
            let rows = ctx.sql(sql).await?.reuse_plan()?.collect().await?;
            assert_eq!(pretty_format_batches(&rows)?.to_string(), expected, "{sql}");
        }
    }
    // Only the copy of a kept plan has a node that lends it its subqueries.
    let sql = "SELECT sum(v + 1) FROM t WHERE v > (SELECT avg(v) FROM t)";
    for _ in 0..4 {
        ctx.sql(sql).await?.reuse_plan()?.collect().await?;
    }
    let plan = ctx
        .sql(sql)
        .await?
        .reuse_plan()?
        .create_physical_plan()
        .await?;
    let plan = displayable(&*plan).indent(false).to_string();
    assert!(plan.contains("SubqueryLoanExec"), "{plan}");
    Ok(())
}

/// Gives the one file of the table in `folder` a deletion vector.
fn delete_two_rows(folder: &Path) -> Result {
    /// A portable Roaring bitmap of the rows 3 and 7, in Z85.
    const VECTOR: &str = r#""deletionVector":{"storageType":"i","pathOrInlineDv":"^Bg9^0rr910000000000iXQKl0rr91000315c8Xg0@@Ma","sizeInBytes":36,"cardinality":2},"#;
    let commit = |version: usize| folder.join(format!("_delta_log/{version:020}.json"));
    let first = std::fs::read_to_string(commit(0))?;
    let added = first
        .lines()
        .find_map(|line| line.strip_prefix(r#"{"add":{"#))
        .ok_or("no file")?;
    Ok(std::fs::write(
        commit(1),
        format!("{{\"remove\":{{{added}\n{{\"add\":{{{VECTOR}{added}\n"),
    )?)
}

async fn check_all(ctx: &SessionContext) -> Result {
    ctx.sql("SET cuda.back_end = 'interpreted'").await?;
    let rows = async |range: &str, more: &str| {
        let sql = format!(
            "SELECT nullif('part ' || (value % 3), 'part 0') AS p, CAST(CAST(value % 2 AS INT) AS DATE) AS d, \
             value AS v, 'text ' || (value * 7919 % 1009) AS s {more} FROM range({range})"
        );
        ctx.sql(&sql).await?.collect().await
    };
    for partitions in [vec![], vec!["p", "d"]] {
        let folder = tempfile::tempdir()?;
        let table = DeltaTable::try_from_url(url_of(folder.path())?).await?;
        let table = table
            .write(rows("3000", "").await?)
            .with_partition_columns(partitions)
            .await?;
        check(ctx, &table, &QUERIES).await?;
        let appended = table.write(rows("3000, 4000", ", value * 2 AS w").await?);
        let table = appended.with_schema_mode(SchemaMode::Merge).await?;
        check(ctx, &table, &["SELECT count(w), sum(v), sum(w) FROM t"]).await?;
        let (table, _) = table.delete().with_predicate("v % 10 = 1").await?;
        check(ctx, &table, &QUERIES).await?;
    }
    let configured = async |key: &str, value: &str, partitions: &[&str]| {
        let folder = tempfile::tempdir()?;
        let table = DeltaTable::try_from_url(url_of(folder.path())?).await?;
        let write = table
            .write(rows("3000", "").await?)
            .with_configuration([(key, Some(value))]);
        Result::Ok((
            write.with_partition_columns(partitions.to_vec()).await?,
            folder,
        ))
    };
    let (mapped, _folder) = configured("delta.columnMapping.mode", "name", &["p"]).await?;
    check(ctx, &mapped, &QUERIES).await?;

    let (table, folder) = configured("delta.enableDeletionVectors", "true", &[]).await?;
    check(ctx, &table, &QUERIES).await?;
    delete_two_rows(folder.path())?;
    register(ctx, "t", &open_table(url_of(folder.path())?).await?).await?;
    let sql = "SELECT count(v + 1), sum(v) FROM t";
    let (rows, _) = run(ctx, "always", sql).await?;
    assert!(rows.contains("2998") && rows.contains("4498490"), "{rows}");
    println!("Delta tables give stock's rows.");
    Ok(())
}

async fn time(ctx: &SessionContext, tables: &Path, queries: &Path) -> Result {
    let (plain, folder) = (
        SessionContext::new().with_cuda()?,
        tempfile::tempdir_in(tables.join(".."))?,
    );
    for file in tables.read_dir()? {
        let file = file?.path();
        let name = file.file_stem().ok_or("no name")?.to_string_lossy();
        plain
            .register_parquet(&*name, file.to_string_lossy(), Default::default())
            .await?;
        let own = folder.path().join(&*name);
        std::fs::create_dir(&own)?;
        std::fs::copy(&file, own.join("0.parquet"))?;
        register(
            ctx,
            &name,
            &ConvertToDeltaBuilder::new()
                .with_location(url_of(&own)?)
                .await?,
        )
        .await?;
    }
    for ctx in [&plain, ctx] {
        ctx.sql("SET cuda.back_end = 'compiled'").await?;
    }
    println!("case,path,median_ms");
    for file in queries.read_dir()? {
        let file = file?.path();
        let sql = std::fs::read_to_string(&file)?;
        for (path, ctx) in [
            ("parquet", &plain),
            ("delta", ctx),
            ("parquet_reused", &plain),
            ("delta_reused", ctx),
        ] {
            let mut times = Vec::new();
            for _ in 0..11 {
                let start = Instant::now();
                let frame = ctx.sql(&sql).await?;
                let frame = if path.ends_with("reused") {
                    frame.reuse_plan()?
                } else {
                    frame
                };
                frame.collect().await?;
                times.push(start.elapsed().as_secs_f64() * 1e3);
            }
            times.sort_by(f64::total_cmp);
            let plan = ctx.sql(&sql).await?.create_physical_plan().await?;
            assert!(
                displayable(&*plan)
                    .indent(false)
                    .to_string()
                    .contains("CudaParquetExec")
            );
            println!(
                "{},{path},{:.3}",
                file.file_stem().ok_or("no name")?.display(),
                times[5]
            );
        }
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result {
    let ctx = SessionContext::new().with_cuda()?;
    eprintln!("{}", ctx.cuda_ready().await?.name());
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [] => check_all(&ctx).await,
        [tables, queries] => time(&ctx, tables.as_ref(), queries.as_ref()).await,
        _ => Err("it takes nothing, or a folder of Parquet tables and one of queries".into()),
    }
}
