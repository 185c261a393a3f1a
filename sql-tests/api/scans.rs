//! All that DataFusion's scan of Parquet does, when the device reads the files.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::ParquetAccessPlan;
use datafusion::datasource::physical_plan::{FileScanConfigBuilder, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::parquet::basic::Compression;
use datafusion::parquet::file::properties::{WriterProperties, WriterPropertiesBuilder};
use datafusion::physical_plan::collect;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_planner::DefaultPhysicalPlanner;
use datafusion::prelude::ParquetReadOptions;
use datafusion_cuda::CudaSessionExt;
use tempfile::TempDir;

use crate::harness::{Result, Run, Session, ensure_says, trials};
use crate::plan::{metric, nodes};

trials![
    statistics_prune_files_and_row_groups,
    a_small_table_prunes_the_scan_that_it_joins,
    hive_partitions_and_files_of_other_schemas,
    byte_ranges_and_access_plans,
    filters_and_expressions_in_the_scan,
    a_search_runs_on_the_device,
    what_stays_with_stock_says_why,
    wrong_statistics_give_stocks_answer,
    a_huge_page_is_refused,
    files_past_the_memory_limit_stream,
    the_order_of_rows_is_kept,
    a_scan_too_long_to_fuse_is_stocks,
];

const SUMS: &str = "SELECT k, sum(v), max(s) FROM t GROUP BY k";

pub(super) fn rows(range: std::ops::Range<usize>) -> String {
    format!(
        "SELECT value AS id, value % 7 AS k, value * 48271 % 1009 AS v, 'a text that is not inline ' || (value % 13) AS s FROM range({}, {})",
        range.start, range.end
    )
}

pub(super) fn in_groups_of(rows: usize) -> WriterPropertiesBuilder {
    WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_max_row_group_row_count(Some(rows))
}

/// `t`: four files of four row groups of 500 rows, in the order of `id`.
async fn sorted_files(session: &Session) -> Result<TempDir> {
    let folder = TempDir::new()?;
    for file in 0..4 {
        session
            .write_parquet(
                &rows(file * 2000..(file + 1) * 2000),
                &folder.path().join(format!("{file}.parquet")),
                in_groups_of(500),
            )
            .await?;
    }
    session.register_parquet("t", folder.path()).await?;
    Ok(folder)
}

async fn statistics_prune_files_and_row_groups() -> Result {
    let session = Session::new("strict")?;
    let _folder = sorted_files(&session).await?;
    for (test, groups) in [
        ("id >= 0", 16),
        ("id BETWEEN 1900 AND 2600", 3),
        ("id IN (7, 7007)", 2),
        ("id < 0", 0),
        ("1000 / (id - 3) > 0 AND id > 499", 15),
    ] {
        let run = session
            .same(&format!(
                "SELECT k, sum(v), max(s) FROM t WHERE {test} GROUP BY k"
            ))
            .await?;
        assert_eq!(run.metric("row_groups_decoded"), groups, "{run}");
    }
    Ok(())
}

async fn a_small_table_prunes_the_scan_that_it_joins() -> Result {
    let session =
        Session::with(&["CREATE TABLE few AS SELECT value AS id FROM range(2400, 2600)"]).await?;
    let _folder = sorted_files(&session).await?;
    let run = session
        .same("SELECT k, sum(v) FROM few JOIN t USING (id) GROUP BY k")
        .await?;
    assert_eq!(
        (
            run.metric("row_groups_decoded"),
            run.metric("row_groups_pruned_dynamically")
        ),
        (2, 14),
        "{run}"
    );
    Ok(())
}

async fn hive_partitions_and_files_of_other_schemas() -> Result {
    let (session, folder) = (Session::new("strict")?, TempDir::new()?);
    let files = [
        ("year=2013/city=a city with a long name", "id, k, v, s"),
        ("year=2013/city=Oslo", "s, v, k, id"),
        ("year=2014/city=Oslo", "id, 3 AS k, v"),
        (
            "year=2015/city=Oslo",
            "id, k, CAST(v AS INT) AS v, CAST(NULL AS VARCHAR) AS s",
        ),
    ];
    for (index, (path, columns)) in files.into_iter().enumerate() {
        let sql = format!(
            "SELECT {columns} FROM ({})",
            rows(index * 700..(index + 1) * 700)
        );
        session
            .write_parquet(
                &sql,
                &folder.path().join(path).join("0.parquet"),
                in_groups_of(400),
            )
            .await?;
    }
    let table = "CREATE EXTERNAL TABLE t (id BIGINT, k BIGINT, v BIGINT, s VARCHAR, year INT, city VARCHAR) STORED AS PARQUET PARTITIONED BY (year, city)";
    session
        .run(&format!("{table} LOCATION '{}/'", folder.path().display()))
        .await?;
    let sql = |test| {
        format!(
            "SELECT year, city, k, s, sum(v), count(*) FROM t WHERE {test} GROUP BY year, city, k, s"
        )
    };
    session.same(&sql("year < 2015")).await?.ensure_decoded()?;
    // Only the file whose column must be cast is DataFusion's.
    let run = session.same(&sql("true")).await?;
    assert_eq!(
        (
            run.metric("row_groups_decoded"),
            run.metric("row_groups_on_host")
        ),
        (6, 2),
        "{run}"
    );

    let options = ParquetReadOptions::new().table_partition_cols(vec![(
        "city".into(),
        DataType::Dictionary(DataType::UInt16.into(), DataType::Utf8.into()),
    )]);
    session
        .ctx
        .register_parquet(
            "u",
            folder.path().join("year=2013/").to_string_lossy(),
            options,
        )
        .await?;
    session
        .same("SELECT city, sum(v) FROM u GROUP BY city")
        .await?
        .ensure_decoded()
}

async fn byte_ranges_and_access_plans() -> Result {
    let (session, folder) = (Session::new("always")?, TempDir::new()?);
    let path = folder.path().join("t.parquet");
    session
        .write_parquet(&rows(0..4000), &path, in_groups_of(500))
        .await?;
    session.register_parquet("t", &path).await?;
    session.set("datafusion.optimizer.repartition_file_min_size", 1)?;
    assert_eq!(session.same(SUMS).await?.metric("row_groups_decoded"), 8);

    session.set_partitions(1)?;
    let (size, schema) = (
        fs::metadata(&path)?.len(),
        session.ctx.table_provider("t").await?.schema(),
    );
    let (file, mut one_group) = (
        PartitionedFile::new(path.to_string_lossy(), size),
        ParquetAccessPlan::new_none(8),
    );
    one_group.scan(5);
    let stock = session
        .run_stock("SELECT id, k, v, s, count(*) FROM t GROUP BY id, k, v, s")
        .await?
        .plan;
    for file in [
        file.clone().with_range(size as i64 / 4, size as i64 / 2),
        file.with_extension(one_group),
    ] {
        let config = FileScanConfigBuilder::new(
            ObjectStoreUrl::local_filesystem(),
            Arc::new(ParquetSource::new(schema.clone())),
        );
        let aggregate = nodes(&stock)
            .into_iter()
            .find(|node| node.name() == "AggregateExec")
            .ok_or("no aggregate")?
            .clone();
        let mut counts = Vec::new();
        for state in [session.stock_state(), session.ctx.state()] {
            let plan = replace_children_if_necessary(
                aggregate.clone(),
                vec![DataSourceExec::from_data_source(
                    config.clone().with_file(file.clone()).build(),
                )],
            )?;
            let plan = DefaultPhysicalPlanner::default().optimize_physical_plan(
                plan,
                &state,
                |_, _| (),
            )?;
            let rows: usize = collect(plan.clone(), state.task_ctx())
                .await?
                .iter()
                .map(|batch| batch.num_rows())
                .sum();
            counts.push((rows, metric(&plan, "row_groups_decoded") * 500));
        }
        assert!((500..2000).contains(&counts[0].0), "{counts:?}");
        assert_eq!(counts[1], (counts[0].0, counts[0].0));
    }
    Ok(())
}

async fn filters_and_expressions_in_the_scan() -> Result {
    for pushes_down in [false, true] {
        let session = Session::new("strict")?;
        session.set("datafusion.execution.parquet.pushdown_filters", pushes_down)?;
        let _folder = sorted_files(&session).await?;
        for sql in [
            "SELECT k, sum(v * 2 + 1), avg(v * 2 + 1) FROM t WHERE s LIKE '%1_' AND id % 3 = 1 GROUP BY k",
            "SELECT a.k, count(*) FROM t a JOIN t b ON a.v = b.v + 1 WHERE a.k > 4 AND b.k = 2 GROUP BY a.k",
            "SELECT v, s FROM t WHERE k = 3 ORDER BY v, s LIMIT 9",
            "SELECT count(*) FROM t WHERE v > (SELECT avg(v) FROM t)",
        ] {
            session.same(sql).await?.ensure_decoded()?;
        }
        let sql = "SELECT sum(100 / v) FROM t WHERE k > 0";
        assert_eq!(
            session.error(sql).await?,
            session
                .run_stock(sql)
                .await
                .err()
                .ok_or("no error")?
                .to_string()
        );
    }
    Ok(())
}

async fn a_search_runs_on_the_device() -> Result {
    let (session, folder) = (Session::new("always")?, TempDir::new()?);
    let (rows, path) = (
        "SELECT value AS id, value * 7919 % 101 AS v, 'note ' || (value % 53) AS s FROM range(20000)",
        folder.path().join("t.parquet"),
    );
    session
        .write_parquet(rows, &path, in_groups_of(5000))
        .await?;
    session.register_parquet("t", &path).await?;
    for (rest, is_search) in [
        ("WHERE v = 7", true),
        ("WHERE s LIKE '%e 4%' AND v > 90", true),
        ("WHERE v IN (1, 2, 3, 5, 8) OR s = 'note 3'", true),
        ("WHERE v > 7", false),
        ("WHERE s NOT LIKE '%e 4%'", false),
        ("WHERE v = 7 AND id < 50 LIMIT 9", false),
    ] {
        let run = session
            .same(&format!("SELECT id + 1, s FROM t {rest}"))
            .await?;
        assert_eq!(run.count("CudaFilterExec"), usize::from(is_search), "{run}");
        if is_search {
            run.ensure_decoded()?;
        }
    }
    Ok(())
}

async fn what_stays_with_stock_says_why() -> Result {
    let session = Session::new("always")?;
    let folder = sorted_files(&session).await?;
    let nested = folder.path().join("nested/n.parquet");
    session
        .write_parquet(
            "SELECT value AS id, [arrow_cast(value, 'Float16')] AS list FROM range(100)",
            &nested,
            in_groups_of(50),
        )
        .await?;
    session.register_parquet("n", &nested).await?;
    for (sql, cause) in [
        ("SELECT * FROM t", "go to the query's result"),
        (
            "SELECT count(*), sum(1) FROM (SELECT v FROM t LIMIT 700)",
            "it has a LIMIT",
        ),
        ("SELECT sum(v + length(uuid())) FROM t", "CPU"),
        (
            "SELECT * FROM n ORDER BY id % 7, id LIMIT 3",
            "does not hold the column \"list\"",
        ),
        (
            "SELECT id, v FROM t ORDER BY id DESC LIMIT 3",
            "about in the order that is asked for",
        ),
        (
            "SELECT count(*) FROM (SELECT a.id FROM t a JOIN t b USING (v) LIMIT 5)",
            "a LIMIT may need few",
        ),
    ] {
        let run = session.same(sql).await?;
        assert_eq!(run.count("CudaParquetExec"), 0, "{run}");
        let placements = session.ctx.cuda_explain_all(sql).await?;
        let scan = placements
            .last()
            .filter(|scan| scan.operator == "scan" && !scan.on_device)
            .ok_or("no scan is on the CPU")?;
        ensure_says(&scan.reason, &[cause])?;
    }
    session
        .same("SELECT sum(id) FROM n")
        .await?
        .ensure_decoded()?;
    assert!(
        session
            .ctx
            .cuda_explain_all(SUMS)
            .await?
            .iter()
            .map(|placement| (&*placement.operator, placement.on_device))
            .eq([("aggregate", true), ("scan", true)])
    );
    assert_eq!(session.ctx.cuda_explain(SUMS).await?.len(), 1);
    Ok(())
}

/// Replaces each `old` in the footer of a file.
fn falsify(path: &Path, old: i64, new: i64) -> Result {
    let mut bytes = fs::read(path)?;
    let footer =
        bytes.len() - 8 - u32::from_le_bytes(bytes[bytes.len() - 8..][..4].try_into()?) as usize;
    let places = Vec::from_iter(
        (footer..bytes.len() - 8).filter(|at| bytes[*at..][..8] == old.to_le_bytes()),
    );
    assert!(!places.is_empty());
    places
        .into_iter()
        .for_each(|at| bytes[at..][..8].copy_from_slice(&new.to_le_bytes()));
    Ok(fs::write(path, bytes)?)
}

async fn wrong_statistics_give_stocks_answer() -> Result {
    // A range that is too narrow, one that claims a constant, and one that is upside down.
    for (group_rows, least, greatest) in [(500, 1000, 1600), (1000, 1000, 1000), (500, 1000, -5)] {
        let (session, folder) = (Session::new("strict")?, TempDir::new()?);
        let path = folder.path().join("t.parquet");
        session
            .write_parquet(&rows(least..2000), &path, in_groups_of(group_rows))
            .await?;
        falsify(&path, 1999, greatest)?;
        session.register_parquet("t", &path).await?;
        for test in ["true", "id > 1700", "id < 1700"] {
            let run = session
                .same(&format!(
                    "SELECT id, sum(v) FROM t WHERE {test} GROUP BY id"
                ))
                .await?;
            if test == "true" {
                run.ensure_decoded()?;
            }
        }
    }
    Ok(())
}

async fn a_huge_page_is_refused() -> Result {
    let (session, folder) = (Session::new("strict")?, TempDir::new()?);
    let path = folder.path().join("t.parquet");
    session
        .write_parquet(
            "SELECT value % 2 AS v FROM range(200000)",
            &path,
            in_groups_of(1 << 20)
                .set_dictionary_enabled(false)
                .set_data_page_row_count_limit(1 << 20)
                .set_data_page_size_limit(1 << 22),
        )
        .await?;
    // After the magic and the page's type comes its inflated size, in four bytes.
    let mut bytes = fs::read(&path)?;
    assert_eq!((bytes[6], bytes[9] >> 7, bytes[10] >> 7), (0x15, 1, 0));
    bytes[7..11].copy_from_slice(&[0xfe, 0xff, 0xff, 0x7f]);
    std::io::Write::write_all(&mut File::create(&path)?, &bytes)?;
    session.register_parquet("t", &path).await?;
    ensure_says(
        &session.error("SELECT sum(v) FROM t").await?,
        &["t.parquet", "column \"v\" is damaged", "134217727"],
    )
}

async fn files_past_the_memory_limit_stream() -> Result {
    let (session, folder) = (Session::new("strict")?, TempDir::new()?);
    let path = folder.path().join("t.parquet");
    let sql = "SELECT value % 7 AS k, value * 7919 * 1e-3 AS v, 'text ' || (value % 13) AS s FROM range(200000)";
    session
        .write_parquet(sql, &path, in_groups_of(4000))
        .await?;
    session.register_parquet("t", &path).await?;
    session.set("cuda.memory_limit", "4M")?;
    let runs: [Run; 2] = [
        session
            .same("SELECT k, max(v), max(s) FROM t GROUP BY k")
            .await?,
        session
            .same("SELECT * FROM t ORDER BY k, v LIMIT 5")
            .await?,
    ];
    for run in runs {
        run.ensure_counted(&["row_groups_decoded"])?;
        assert_eq!(run.metric("columns_loaded"), 0, "{run}");
    }
    session.ensure_memory_returns().await
}

async fn the_order_of_rows_is_kept() -> Result {
    let session = Session::new("strict")?;
    session.set_partitions(1)?;
    let _folder = sorted_files(&session).await?;
    session
        .same("SELECT k, first_value(id), last_value(s) FROM t GROUP BY k")
        .await?
        .ensure_decoded()
}

async fn a_scan_too_long_to_fuse_is_stocks() -> Result {
    let session = Session::new("strict")?;
    let _folder = sorted_files(&session).await?;
    // Each column is within the limit on operations, and all together are not.
    let column = |column| {
        Vec::from_iter((0..40).map(|term| format!("v * {}", 2 + 40 * column + term))).join(" + ")
    };
    let columns =
        Vec::from_iter((0..105).map(|index| format!("{} AS c{index}", column(index)))).join(", ");
    let sums = Vec::from_iter((0..105).map(|index| format!("sum(c{index})"))).join(", ");
    let run = session
        .same(&format!("SELECT {sums} FROM (SELECT {columns} FROM t)"))
        .await?;
    assert!(
        run.used_device() && run.count("DataSourceExec") == 1,
        "{run}"
    );
    Ok(())
}
