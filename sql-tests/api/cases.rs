//! Kinds of fault that other engines have shipped, each with its right answer, on every strategy.

use std::sync::Arc;

use datafusion::arrow::array::*;
use datafusion::arrow::compute::{
    SortColumn, concat_batches, lexsort_to_indices, take_record_batch,
};
use datafusion::arrow::datatypes::Int8Type;
use datafusion::datasource::MemTable;
use datafusion::prelude::col;

use super::strategies::MANY_GROUPS;
use crate::harness::{Result, Route, Session, cells, trials};

trials![
    nans_and_zeros_make_two_groups,
    float_extremes_use_total_order,
    no_key_is_a_sentinel_and_nulls_are_skipped,
    decimal_sums_carry_across_words,
    nulls_stay_on_their_rows_in_slices,
    dictionaries_group_by_value,
    null_sorts_before_the_empty_string,
    a_group_of_nulls_is_kept_by_a_top_k,
    long_distinct_keys_are_all_present,
    statistics_exist_near_overflow_in_any_order,
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Strategy {
    GlobalTable,
    SharedTable,
    ManyGroups,
    ReduceByKey,
}

/// Enough rows for the streamed chunks to grow large, and for over 100,000 groups.
const FILLER_ROWS: usize = 150_000;

fn batch<const N: usize>(columns: [(&str, ArrayRef); N]) -> Result<RecordBatch> {
    let columns = columns.map(|(name, column)| (name, column, true));
    Ok(RecordBatch::try_from_iter_with_nullable(columns)?)
}

fn array(array: impl Array + 'static) -> ArrayRef {
    Arc::new(array)
}

/// `rows` with a first column, `pad`.
fn padded(rows: &RecordBatch, pad: impl Fn(usize) -> usize) -> Result<RecordBatch> {
    let pad = Int64Array::from_iter_values((0..rows.num_rows()).map(|row| pad(row) as i64));
    let schema = rows.schema();
    let names = schema.fields().iter().map(|field| field.name().as_str());
    let columns = names
        .zip(rows.columns())
        .map(|(name, c)| (name, c.clone(), true));
    let columns = [("pad", array(pad), false)].into_iter().chain(columns);
    Ok(RecordBatch::try_from_iter_with_nullable(columns)?)
}

/// A table in which `pad` is 0 on the case's rows. Copies of them with other pads steer the
/// aggregate to `strategy`.
fn table(case: &[RecordBatch], strategy: Strategy) -> Result<MemTable> {
    let mut batches = case
        .iter()
        .map(|rows| padded(rows, |_| 0))
        .collect::<Result<Vec<_>>>()?;
    let schema = batches[0].schema();
    match strategy {
        Strategy::GlobalTable => {}
        Strategy::SharedTable | Strategy::ManyGroups => {
            let pads = if strategy == Strategy::SharedTable {
                3
            } else {
                FILLER_ROWS
            };
            let cycle = (0..case[0].num_rows() as u32).cycle().take(FILLER_ROWS);
            let filler = take_record_batch(&case[0], &UInt32Array::from_iter_values(cycle))?;
            let filler = padded(&filler, |row| 1 + row % pads)?;
            let piece = |n| filler.slice(n * FILLER_ROWS / 20, FILLER_ROWS / 20);
            let (before, after) = ((0..12).map(piece), (12..20).map(piece));
            batches = before.chain(batches).chain(after).collect();
        }
        Strategy::ReduceByKey => {
            let all = concat_batches(&schema, &batches)?;
            let key = SortColumn {
                values: all.column(1).clone(),
                options: None,
            };
            let sorted = take_record_batch(&all, &lexsort_to_indices(&[key], None)?)?;
            let order = ["pad", "k"].map(|name| col(name).sort(true, true));
            let table = MemTable::try_new(schema, vec![vec![sorted]])?;
            return Ok(table.with_sort_order(vec![order.into()]));
        }
    }
    Ok(MemTable::try_new(schema, vec![batches])?)
}

/// Groups the case by its first column, `k`, with each strategy, streamed and pinned.
async fn check(case: &[RecordBatch], aggregates: &str, expected: &[&str]) -> Result {
    let session = Session::new("strict")?;
    session.set_partitions(1)?;
    let sql = format!("SELECT pad, k, {aggregates} FROM t GROUP BY pad, k");
    for (strategy, metrics) in [
        (Strategy::GlobalTable, &["strategy_global_table"][..]),
        (Strategy::SharedTable, &["strategy_shared_table"]),
        (Strategy::ManyGroups, &MANY_GROUPS),
        (Strategy::ReduceByKey, &["strategy_reduce_by_key"]),
    ] {
        session.register("t", table(case, strategy)?)?;
        for route in Route::BOTH {
            session.take(route).await?;
            let run = session.run(&sql).await?;
            let mut rows = Vec::new();
            for batch in &run.batches {
                let zero = Int64Array::new_scalar(0);
                let is_case = datafusion::arrow::compute::kernels::cmp::eq(batch.column(0), &zero)?;
                let case = datafusion::arrow::compute::filter_record_batch(batch, &is_case)?;
                rows.extend(cells::rows(&[case])?.iter().map(|row| row[1..].join(" ")));
            }
            rows.sort();
            assert_eq!(rows, expected, "{strategy:?}, {route}");
            run.ensure_on_device(route)?;
            // A pin need not keep its source's order.
            if (strategy, route) != (Strategy::ReduceByKey, Route::Pinned) {
                run.ensure_counted(metrics)?;
            }
        }
    }
    Ok(())
}

async fn nans_and_zeros_make_two_groups() -> Result {
    let keys = [f64::NAN, 0.0, f64::NAN, -0.0];
    let case = batch([("k", array(Float64Array::from(keys.to_vec())))])?;
    check(&[case], "count(*)", &["0 2", "NaN 2"]).await?;

    let session = Session::new("strict")?;
    let rows = if session.is_emulated().await? {
        100_000
    } else {
        1_000_000
    };
    let keys = Float64Array::from_iter_values(keys.into_iter().cycle().take(rows));
    session.register_batches("t", vec![vec![batch([("k", array(keys))])?]])?;
    for run in session
        .same_both_ways("SELECT k, count(*) FROM t GROUP BY k")
        .await?
    {
        assert_eq!(
            run.sorted_rows(),
            ["0", "NaN"].map(|key| format!("{key} {}", rows / 2))
        );
    }
    Ok(())
}

async fn float_extremes_use_total_order() -> Result {
    let (nan, infinity) = (f64::NAN, f64::INFINITY);
    let case = batch([
        ("k", array(Int64Array::from(vec![1, 1, 2, 2, 3, 4]))),
        (
            "v",
            array(Float64Array::from(vec![
                nan, 1.0, 1.0, nan, -infinity, infinity,
            ])),
        ),
    ])?;
    let expected = [
        "1 1 NaN",
        "2 1 NaN",
        "3 -Infinity -Infinity",
        "4 Infinity Infinity",
    ];
    check(&[case], "min(v), max(v)", &expected).await
}

async fn no_key_is_a_sentinel_and_nulls_are_skipped() -> Result {
    let (min, max) = (Some(i64::MIN), Some(i64::MAX));
    let keys = vec![
        min,
        max,
        Some(-1),
        Some(0),
        None,
        Some(0),
        Some(0),
        Some(-1),
    ];
    let values = vec![max, min, None, Some(2), Some(0), None, Some(4), None];
    let case = batch([
        ("k", array(Int64Array::from(keys))),
        ("v", array(Int64Array::from(values))),
    ])?;
    let expected = [
        "-1 2 0 NULL NULL NULL NULL",
        "-9223372036854775808 1 1 9223372036854775807 9223372036854775807 9223372036854775807 7",
        "0 3 2 6 2 4 3",
        "9223372036854775807 1 1 -9223372036854775808 -9223372036854775808 -9223372036854775808 -8",
        "NULL 1 1 0 0 0 0",
    ];
    check(
        &[case],
        "count(*), count(v), sum(v), min(v), max(v), avg(v % 10)",
        &expected,
    )
    .await
}

async fn decimal_sums_carry_across_words() -> Result {
    const WORD: i128 = 1 << 64;
    let decimals = |values: [i128; 6]| -> Result<ArrayRef> {
        Ok(array(
            Decimal128Array::from(values.to_vec()).with_precision_and_scale(25, 0)?,
        ))
    };
    let a = [WORD - 1, 1, WORD - 1, -WORD, 1, -1];
    let b = [-1, 1 - WORD, WORD / 2, WORD / 2, WORD / 2, -3];
    let case = batch([
        ("k", array(Int64Array::from(vec![1, 1, 1, 2, 2, 2]))),
        ("a", decimals(a)?),
        ("b", decimals(b)?),
    ])?;
    let first = format!("1 {} {} {}", 2 * WORD - 1, -WORD / 2, 1 - WORD);
    let second = format!("2 {} {} -3", -WORD, WORD - 3);
    check(&[case], "sum(a), sum(b), min(b)", &[&first, &second]).await
}

async fn nulls_stay_on_their_rows_in_slices() -> Result {
    let rows = || 0..100i64;
    let keys: BooleanArray = rows().map(|n| (n % 3 != 0).then_some(n % 3 == 1)).collect();
    let values: Int64Array = rows().map(|n| (n % 2 == 0).then_some(n)).collect();
    let text: StringArray = rows()
        .map(|n| (n % 5 != 0).then(|| n.to_string()))
        .collect();
    let all = batch([("k", array(keys)), ("v", array(values)), ("s", array(text))])?;
    // The rows 13 to 19, and 70 to 72.
    let case = [all.slice(13, 7), all.slice(3, 0), all.slice(70, 3)];
    let expected = ["NULL 3 90 2 18", "false 3 14 3 14", "true 4 86 3 13"];
    check(&case, "count(*), sum(v), count(s), min(s)", &expected).await
}

async fn dictionaries_group_by_value() -> Result {
    let coded = |codes: Vec<Option<i8>>, values: Vec<Option<&str>>| {
        let column =
            DictionaryArray::<Int8Type>::try_new(codes.into(), array(StringArray::from(values)))?;
        batch([("k", array(column))])
    };
    let case = [
        coded(
            vec![Some(0), Some(1), Some(2), Some(3), None],
            vec![Some("a"), Some("b"), Some("a"), None],
        )?,
        coded(
            vec![Some(0), Some(1), Some(3)],
            vec![None, Some("c"), Some("unused"), Some("a")],
        )?,
    ];
    check(
        &case,
        "count(*), count(k)",
        &["NULL 3 0", "a 3 3", "b 1 1", "c 1 1"],
    )
    .await
}

async fn null_sorts_before_the_empty_string() -> Result {
    let session =
        Session::with(&["CREATE TABLE t (s VARCHAR) AS VALUES ('x'), (''), (NULL)"]).await?;
    let sql = "SELECT DISTINCT s FROM t ORDER BY s NULLS FIRST LIMIT 1";
    for run in session.same_both_ways(sql).await? {
        assert_eq!(run.rows(), ["NULL"]);
    }
    Ok(())
}

async fn a_group_of_nulls_is_kept_by_a_top_k() -> Result {
    let table = "CREATE TABLE t (k INT, v INT) AS VALUES (1, 5), (2, NULL), (3, 4), (2, NULL)";
    let session = Session::with(&[table]).await?;
    for route in Route::BOTH {
        session.take(route).await?;
        let sql = "SELECT k, max(v) FROM t GROUP BY k ORDER BY max(v) NULLS FIRST LIMIT 2";
        let run = session.run(sql).await?;
        assert_eq!(run.rows(), ["2 NULL", "3 4"]);
        run.ensure_on_device(route)?;
    }
    Ok(())
}

/// On a GPU, the keys hold more bytes than one Utf8 array can.
async fn long_distinct_keys_are_all_present() -> Result {
    let session = Session::new("strict")?;
    let rows = if session.is_emulated().await? {
        10_000
    } else {
        3_000_000
    };
    let key = "arrow_cast(repeat('-', 990) || (1000000000 + value), 'Utf8')";
    session
        .run(&format!(
            "CREATE TABLE t AS SELECT {key} AS k FROM range({rows})"
        ))
        .await?;
    for route in Route::BOTH {
        session.take(route).await?;
        let run = session.run("SELECT DISTINCT k FROM t").await?;
        run.ensure_on_device(route)?;
        assert!(run.batches.len() > 1);
        let mut seen = vec![0; rows];
        for batch in &run.batches {
            for key in batch.column(0).as_string::<i32>() {
                seen[key.ok_or("a null key")?[991..].parse::<usize>()?] += 1;
            }
        }
        assert!(seen.iter().all(|&times| times == 1));
    }
    Ok(())
}

async fn statistics_exist_near_overflow_in_any_order() -> Result {
    let session = Session::new("strict")?;
    let tests = "abs(var_pop(x) / 2.2222222222222222e307 - 1) < 1e-12, \
        abs(stddev(x) / 5.773502691896258e153 - 1) < 1e-12, abs(corr(x, x) - 1) < 1e-12, \
        abs(covar_pop(x, -x) / 2.2222222222222222e307 + 1) < 1e-12, regr_avgy(y, 1), regr_avgx(1, -y)";
    for (large, partitions) in [(0, 1), (1, 1), (2, 1), (0, 3), (2, 3)] {
        let x = |row| Float64Array::from(vec![if row == large { 1e154 } else { 0. }; 2]);
        let y = |row| Float64Array::from(vec![(row == large).then_some(f64::INFINITY); 2]);
        let mut rows = vec![Vec::new(); partitions];
        for row in 0..3 {
            let keys = array(Int8Array::from(vec![0, 1]));
            rows[row % partitions].push(batch([
                ("k", keys),
                ("x", array(x(row))),
                ("y", array(y(row))),
            ])?);
        }
        session.register_batches("t", rows)?;
        for route in Route::BOTH {
            session.take(route).await?;
            for (end, groups) in [("WHERE k = 0", 1), ("GROUP BY k", 2)] {
                let run = session.run(&format!("SELECT {tests} FROM t {end}")).await?;
                assert_eq!(
                    run.rows(),
                    vec!["true true true true Infinity -Infinity"; groups]
                );
                run.ensure_on_device(route)?;
            }
        }
    }
    Ok(())
}
