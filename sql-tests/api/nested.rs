//! Fields of structs and keys of maps, which a scan reads as flat columns.

use std::fs;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch, StructArray};
use datafusion::arrow::datatypes::{DataType, Field};
use datafusion_cuda::CudaSessionExt;
use rand::prelude::*;
use tempfile::TempDir;

use super::scans::in_groups_of;
use crate::harness::parquet::{VERSIONS, any_way, settle, write};
use crate::harness::{Result, Route, Session, trials};

trials![
    a_field_is_decoded_from_its_own_leaf,
    a_required_field_of_a_null_struct,
    files_whose_structs_differ,
    a_key_of_a_map_and_a_field_of_json_are_cached,
];

/// Each level has nulls.
const ROWS: &str = "SELECT value AS id, [value] AS list, map(['a', 'b'], [value % 5, nullif(value % 7, 2)]) AS labels, \
    CASE WHEN value % 11 > 0 THEN {id: nullif(value % 100, 3), tags: ['x'], name: 'a name, not inline ' || nullif(value % 9, 4), \
    device: CASE WHEN value % 5 > 0 THEN {os: nullif(value % 4, 1) * 0.5, deep: {on: nullif(value % 3, 1) = 0}} END} END AS v FROM range(3000)";
const FIELDS: &str = "SELECT v['name'], count(*), sum(v['id']), count(v['id']), sum(v['device']['os'] + id), \
    count(v['device']['deep']['on']), bool_and(v['device']['deep']['on']) FROM t WHERE v['id'] IS DISTINCT FROM 7 GROUP BY 1";

async fn a_field_is_decoded_from_its_own_leaf() -> Result {
    let (session, folder) = (Session::new("strict")?, TempDir::new()?);
    let rows = session.run_stock(ROWS).await?;
    let (schema, path) = (rows.plan.schema(), folder.path().join("t.parquet"));
    for seed in 0..12 {
        let properties = any_way(&schema, 3000, &mut StdRng::seed_from_u64(seed))?;
        write(&path, &schema, &rows.batches, properties)?;
        session.register_parquet("t", &path).await?;
        session.set(
            "datafusion.execution.parquet.pushdown_filters",
            seed % 2 == 0,
        )?;
        session.same(FIELDS).await?.ensure_decoded()?;
    }
    Ok(())
}

async fn a_required_field_of_a_null_struct() -> Result {
    let (session, folder) = (Session::new("strict")?, TempDir::new()?);
    let (fields, values) = (
        vec![Field::new("n", DataType::Int64, false)],
        Int64Array::from(vec![1, 20, 300]),
    );
    let structs = StructArray::new(
        fields.into(),
        vec![Arc::new(values)],
        Some(vec![true, false, true].into()),
    );
    let batch = RecordBatch::try_from_iter([("v", Arc::new(structs) as ArrayRef)])?;
    for version in VERSIONS {
        let path = folder.path().join(format!("{version:?}.parquet"));
        write(
            &path,
            &batch.schema(),
            std::slice::from_ref(&batch),
            in_groups_of(9).set_writer_version(version),
        )?;
        session.register_parquet("t", &path).await?;
        // Stock gives such a field whatever its buffer holds.
        let run = session
            .run("SELECT count(v['n']), sum(v['n']) FROM t")
            .await?;
        assert_eq!(run.rows(), ["2 301"]);
        run.ensure_decoded()?;
    }
    Ok(())
}

async fn files_whose_structs_differ() -> Result {
    let (session, folder) = (Session::new("strict")?, TempDir::new()?);
    for (name, value) in [
        ("same", "{a: value, b: 10 * value}"),
        ("swapped", "{b: 10 * value, a: value}"),
        ("narrow", "{a: CAST(value AS INT), b: 10 * value}"),
        ("lacking", "{b: 10 * value}"),
    ] {
        let rows = format!("SELECT {value} AS v FROM range(1, 5)");
        session
            .write_parquet(
                &rows,
                &folder.path().join(format!("{name}.parquet")),
                in_groups_of(9),
            )
            .await?;
    }
    let path = folder.path().display();
    session.run(&format!("CREATE EXTERNAL TABLE t (v STRUCT<a BIGINT, b BIGINT>) STORED AS PARQUET LOCATION '{path}/'")).await?;
    let run = session
        .same("SELECT sum(v['a']), sum(v['b']) FROM t")
        .await?;
    assert_eq!(run.rows(), ["30 400"]);
    assert_eq!(
        ["row_groups_decoded", "row_groups_on_host"].map(|name| run.metric(name)),
        [2, 2]
    );
    Ok(())
}

async fn a_key_of_a_map_and_a_field_of_json_are_cached() -> Result {
    let (session, folder) = (Session::new("strict")?, TempDir::new()?);
    let (parquet, json) = (
        folder.path().join("t.parquet"),
        folder.path().join("j.json"),
    );
    session
        .write_parquet(ROWS, &parquet, in_groups_of(1000))
        .await?;
    fs::write(
        &json,
        "{\"v\": {\"a\": 1, \"b\": 20}}\n{\"v\": null}\n{\"v\": {\"a\": 300}}\n",
    )?;
    session.register_parquet("t", &parquet).await?;
    session
        .ctx
        .register_json("j", json.to_string_lossy(), Default::default())
        .await?;
    settle().await;
    for sql in [
        "SELECT labels['a'], sum(labels['b']), count(labels['c']), sum(v['id']) FROM t GROUP BY 1",
        "SELECT sum(v['a']), sum(v['b']) FROM j",
    ] {
        session.same_by(Route::Cached, sql).await?;
        session
            .same_by(Route::Cached, sql)
            .await?
            .ensure_counted(&["columns_cached"])?;
    }
    let cached = session.ctx.cuda_cache().await?;
    assert!(
        cached.iter().any(|column| column.column == "labels['b']"),
        "{cached:?}"
    );
    Ok(())
}
