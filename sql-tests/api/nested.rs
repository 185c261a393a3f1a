//! Lists, maps and structs, and the fields that a scan reads as flat columns.

use std::fs;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch, StructArray};
use datafusion::arrow::datatypes::{DataType, Field};
use datafusion_cuda::CudaSessionExt;
use rand::prelude::*;
use tempfile::TempDir;

use super::scans::in_groups_of;
use crate::harness::parquet::{VERSIONS, any_way, settle, write};
use crate::harness::{Result, Route, Session, ensure_says, trials};

trials![
    a_field_is_decoded_from_its_own_leaf,
    a_required_field_of_a_null_struct,
    files_whose_structs_differ,
    whole_values_are_decoded,
    files_that_nest_in_other_ways,
    unnest_and_lists_stay_on_the_device,
    a_list_with_no_room_goes_to_the_host,
    vectors_of_two_lengths_fail,
    deep_nesting_stays_on_the_cpu,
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
        cached.iter().any(|column| column.column == "labels"),
        "{cached:?}"
    );
    Ok(())
}

async fn whole_values_are_decoded() -> Result {
    let (session, folder) = (Session::new("strict")?, TempDir::new()?);
    let rows = session.run_stock(ROWS).await?;
    let (schema, path) = (rows.plan.schema(), folder.path().join("t.parquet"));
    for seed in 0..12 {
        let properties = any_way(&schema, 3000, &mut StdRng::seed_from_u64(seed))?;
        write(&path, &schema, &rows.batches, properties)?;
        session.register_parquet("t", &path).await?;
        for columns in ["*", "id, v['tags'], v['device'], labels['b']"] {
            let sql = format!("SELECT {columns} FROM t WHERE id > 100 ORDER BY id DESC");
            session.same(&sql).await?.ensure_decoded()?;
        }
    }
    Ok(())
}

async fn files_that_nest_in_other_ways() -> Result {
    let (session, folder) = (Session::new("strict")?, TempDir::new()?);
    for (name, list) in [
        ("a", ", [value] AS l"),
        ("b", ", CASE WHEN value > 1 THEN [value, NULL] END AS l"),
        ("c", ""),
    ] {
        let (rows, path) = (
            format!("SELECT value AS id{list} FROM range(5)"),
            folder.path().join(format!("{name}.parquet")),
        );
        session.write_parquet(&rows, &path, in_groups_of(9)).await?;
    }
    let path = folder.path().display();
    session
        .run(&format!(
            "CREATE EXTERNAL TABLE t (id BIGINT, l BIGINT[]) STORED AS PARQUET LOCATION '{path}/'"
        ))
        .await?;
    let run = session
        .same("SELECT count(l), sum(l[1]), sum(array_length(l)), sum(id) FROM t")
        .await?;
    assert_eq!(run.rows(), ["8 19 11 30"]);
    run.ensure_decoded()
}

async fn unnest_and_lists_stay_on_the_device() -> Result {
    let table = "CREATE TABLE t AS SELECT value AS id, value % 7 AS k, repeat('ab ', value % 9) || value AS s, [value, 2.5] AS v FROM range(2000)";
    let session = Session::with(&[table]).await?;
    for (sql, unnests) in [
        (
            "SELECT w, count(*) FROM (SELECT unnest(string_to_array(s, ' ')) AS w FROM t) GROUP BY 1",
            1,
        ),
        (
            "SELECT e % 5, count(*) FROM (SELECT unnest(l) AS e FROM (SELECT array_agg(id) AS l FROM t GROUP BY k)) GROUP BY 1",
            1,
        ),
        (
            "SELECT array_agg(v ORDER BY id DESC), string_agg(nullif(s, '0'), ' and a long separator ' ORDER BY id DESC) FROM t",
            0,
        ),
        (
            "SELECT id FROM t ORDER BY array_distance(v, (SELECT first_value(v ORDER BY id) FROM t WHERE id > 50)), id LIMIT 3",
            0,
        ),
    ] {
        for route in [Route::Pinned, Route::Cached] {
            let run = session.same_by(route, sql).await?;
            assert_eq!(
                [
                    run.count("CudaUnnestExec"),
                    run.count("UnnestExec"),
                    run.metric("host_values")
                ],
                [unnests, 0, 0],
                "{run}"
            );
        }
    }
    Ok(())
}

async fn a_list_with_no_room_goes_to_the_host() -> Result {
    let table = "CREATE TABLE t AS SELECT value AS id, array_repeat(value, CASE WHEN (value = 700) THEN 90000 ELSE value % 50 END) AS l FROM range(1000)";
    let session = Session::with(&[table]).await?;
    session.take(Route::Pinned).await?;
    session.set(
        "cuda.memory_limit",
        session.ctx.cuda_memory_used()? + (1200 << 10),
    )?;
    let run = session
        .same("SELECT count(*), sum(e), sum(id) FROM (SELECT id, unnest(l) AS e FROM t)")
        .await?;
    assert_eq!(run.count("CudaUnnestExec"), 1, "{run}");
    run.ensure_counted(&["bytes_to_host"])
}

async fn vectors_of_two_lengths_fail() -> Result {
    let session = Session::with(&[
        "CREATE TABLE t AS SELECT array_repeat(0.5, 1 + value % 2) AS v FROM range(10)",
    ])
    .await?;
    for function in ["array_distance", "cosine_distance", "inner_product"] {
        let sql = format!("SELECT max({function}(v, [1.0])) FROM t");
        session.ensure_fused(&sql).await?;
        ensure_says(&session.error(&sql).await?, &["same length"])?;
    }
    Ok(())
}

async fn deep_nesting_stays_on_the_cpu() -> Result {
    let session = Session::new("always")?;
    let (mut values, ids) = (
        Arc::new(Int64Array::from(vec![2, 1])) as ArrayRef,
        Int64Array::from(vec![2, 1]),
    );
    for depth in 1..=33 {
        values = Arc::new(StructArray::from(vec![(
            Arc::new(Field::new("f", values.data_type().clone(), true)),
            values,
        )]));
        let batch = RecordBatch::try_from_iter([
            ("id", Arc::new(ids.clone()) as ArrayRef),
            ("v", values.clone()),
        ])?;
        session.register_batches("t", vec![vec![batch]])?;
        if depth >= 32 {
            let sql = "SELECT * FROM t ORDER BY id";
            assert_eq!(session.same(sql).await?.used_device(), depth == 32);
            let reason = &session.ctx.cuda_explain(sql).await?[0].reason;
            assert_eq!(
                reason.contains("nested over 32 deep"),
                depth == 33,
                "{reason}"
            );
        }
    }
    Ok(())
}
