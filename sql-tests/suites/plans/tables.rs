//! The tables and the settings under which a stack runs.

use std::path::Path;

use datafusion::datasource::MemTable;
use datafusion::prelude::col;
use rand::prelude::*;

use super::stack::TABLES;
use crate::harness::{Result, Session};

/// Each setting, and the values that it may have. The first is the likeliest.
const SETTINGS: [(&str, &[&str]); 20] = [
    (
        "execution.target_partitions",
        &["3", "1", "1", "2", "4", "16"],
    ),
    ("execution.batch_size", &["8192", "5", "64"]),
    ("execution.parquet.pushdown_filters", &["false", "true"]),
    (
        "execution.split_file_groups_by_statistics",
        &["false", "true"],
    ),
    ("execution.collect_statistics", &["true", "false"]),
    ("optimizer.preserve_file_partitions", &["1", "0"]),
    (
        "optimizer.hash_join_single_partition_threshold",
        &["0", "1048576"],
    ),
    (
        "optimizer.hash_join_single_partition_threshold_rows",
        &["0", "131072"],
    ),
    ("optimizer.prefer_hash_join", &["true", "true", "false"]),
    ("optimizer.prefer_existing_sort", &["false", "true"]),
    ("optimizer.prefer_existing_union", &["false", "true"]),
    ("optimizer.repartition_joins", &["true", "false"]),
    ("optimizer.repartition_aggregations", &["true", "false"]),
    ("optimizer.repartition_windows", &["true", "false"]),
    ("optimizer.repartition_sorts", &["true", "false"]),
    ("optimizer.repartition_file_min_size", &["10485760", "1"]),
    (
        "optimizer.enable_round_robin_repartition",
        &["true", "false"],
    ),
    (
        "optimizer.enable_dynamic_filter_pushdown",
        &["true", "false"],
    ),
    ("optimizer.enable_topk_aggregation", &["true", "false"]),
    ("optimizer.enable_window_topn", &["false", "true"]),
];

const TEXTS: [&str; 2] = ["csv", "json"];

/// The rows of `table`, in the order of their ids.
pub fn rows_of(table: &str) -> String {
    let (ids, step) = match table {
        "a" => (300, 1),
        "b" => (400, 3),
        _ => (8, 1),
    };
    format!(
        "SELECT value AS id, nullif(value * 7 % 6, 5) AS k, CAST('p' || (value * value % 7 % 4) AS VARCHAR) AS p, \
         nullif(value * 7919 % 101, 50) AS v FROM range(0, {ids}, {step})"
    )
}

/// Writes each table as a sorted file of each format, and as a folder for each value of `p`.
pub async fn write_files(folder: &Path) -> Result {
    let session = Session::new("off")?;
    session.set_partitions(1)?;
    for table in TABLES {
        let (rows, path) = (rows_of(table), folder.join(table));
        let options = "OPTIONS ('format.max_row_group_size' 64, 'format.data_page_row_count_limit' 16, 'format.write_batch_size' 16)";
        let path = path.display();
        for format in TEXTS {
            session
                .run(&format!("COPY ({rows} ORDER BY id) TO '{path}.{format}'"))
                .await?;
        }
        session
            .run(&format!(
                "COPY ({rows} ORDER BY id) TO '{path}.parquet' {options}"
            ))
            .await?;
        session
            .run(&format!(
                "COPY ({rows}) TO '{path}/' STORED AS parquet PARTITIONED BY (p) {options}"
            ))
            .await?;
    }
    Ok(())
}

/// A session in mode `always` with the tables, and a description of it.
pub async fn session(
    folder: &Path,
    is_text: bool,
    random: &mut StdRng,
) -> Result<(Session, String)> {
    let (session, mut description) = (Session::new("off")?, Vec::new());
    for (key, values) in SETTINGS {
        let value =
            values[random.random_range(0..values.len()) * usize::from(random.random_ratio(3, 4))];
        session.set(&format!("datafusion.{key}"), value)?;
        description.push(format!("SET datafusion.{key} = {value}"));
    }
    let all_in_folders = random.random_ratio(1, 5);
    for table in TABLES {
        let (path, rows) = (folder.join(table), rows_of(table));
        let external = format!("CREATE EXTERNAL TABLE {table} STORED AS parquet");
        let statement = match random.random_range(0..6) {
            kind if kind == 0 || all_in_folders => {
                format!("{external} LOCATION '{}/'", path.display())
            }
            1 => format!("{external} WITH ORDER (id) LOCATION '{}/'", path.display()),
            kind @ (2 | 3) if is_text => {
                let (format, path) = (TEXTS[kind - 2], path.display());
                format!(
                    "CREATE EXTERNAL TABLE {table} (id BIGINT, k BIGINT, p VARCHAR, v BIGINT) STORED AS {format} LOCATION '{path}.{format}'"
                )
            }
            2 | 3 => format!("{external} LOCATION '{}.parquet'", path.display()),
            4 => format!("CREATE TABLE {table} AS {rows}"),
            _ => {
                let maker = Session::new("off")?;
                maker.set_partitions(1)?;
                let all = maker.run(&rows).await?.batches.remove(0);
                let cut = all.num_rows() / random.random_range(1..4);
                let mut partitions = vec![
                    vec![all.slice(0, cut)],
                    vec![all.slice(cut, all.num_rows() - cut)],
                ];
                partitions.retain(|batches| batches[0].num_rows() > 0);
                description.push(format!(
                    "-- {table} is in {} partitions in memory, sorted by id",
                    partitions.len()
                ));
                let sorted = MemTable::try_new(all.schema(), partitions)?;
                session.register(
                    table,
                    sorted.with_sort_order(vec![vec![col("id").sort(true, false)]]),
                )?;
                continue;
            }
        };
        session.run(&statement).await?;
        description.push(statement);
    }
    let mut statements = vec!["SET cuda.mode = 'always'".to_owned()];
    let pins = TABLES.iter().filter(|_| random.random_ratio(1, 5));
    statements.extend(pins.map(|table| format!("SELECT * FROM cuda_pin('{table}')")));
    statements.extend(
        random
            .random_ratio(2, 3)
            .then(|| "SET cuda.cache_limit = '50%'".into()),
    );
    statements.extend(random.random_ratio(1, 12).then(|| {
        format!(
            "SET cuda.memory_limit = '{}'",
            ["0", "300K", "2M"][random.random_range(0..3)]
        )
    }));
    for statement in &statements {
        session.run(statement).await?;
    }
    Ok((session, [description, statements].concat().join(";\n")))
}
