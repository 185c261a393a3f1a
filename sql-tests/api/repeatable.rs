//! Sums of floats have the same bits whatever the order of their rows, and lose few digits.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, Float64Array, Int64Array, RecordBatch};
use datafusion::arrow::datatypes::{Float64Type, Int64Type};
use datafusion::datasource::MemTable;
use datafusion::prelude::col;
use rand::prelude::*;

use super::strategies::MANY_GROUPS;
use crate::harness::{Result, Route, Run, Session, trials};

trials![
    the_bits_depend_on_the_values_alone,
    sums_are_rounded_once,
    extremes_stay_right,
    equal_sums_of_one_query_are_equal,
    the_setting_turns_them_off,
];

type Rows = Vec<(i64, f64)>;
/// The bits of the first groups' sums and averages.
type Bits = BTreeMap<i64, [u64; 2]>;

const SUMS: &str = "SELECT k, sum(x), avg(x) FROM t GROUP BY k";
const GROUPS: i64 = 6;

fn table(rows: &[(i64, f64)], batch_rows: usize, partitions: usize) -> Result<MemTable> {
    let mut batches = vec![Vec::new(); partitions];
    for (index, rows) in rows.chunks(batch_rows).enumerate() {
        let k: ArrayRef = Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.0)));
        let x: ArrayRef = Arc::new(Float64Array::from_iter_values(rows.iter().map(|row| row.1)));
        batches[index % partitions].push(RecordBatch::try_from_iter([("k", k), ("x", x)])?);
    }
    Ok(MemTable::try_new(batches[0][0].schema(), batches)?)
}

fn bits(run: &Run) -> Bits {
    let rows = run.batches.iter().flat_map(|batch| {
        let bits = |column, row| {
            batch
                .column(column)
                .as_primitive::<Float64Type>()
                .value(row)
                .to_bits()
        };
        let keys = batch.column(0).as_primitive::<Int64Type>().values().iter();
        keys.enumerate()
            .map(move |(row, key)| (*key, [bits(1, row), bits(2, row)]))
    });
    rows.filter(|row| row.0 < GROUPS).collect()
}

async fn the_bits_depend_on_the_values_alone() -> Result {
    let random = &mut StdRng::seed_from_u64(5);
    // Each group spreads its values over more magnitudes than the one before.
    let row = |row: i64| {
        let spread = [0, 5, 30, 70, 200, 1000][(row % GROUPS) as usize];
        let exponent = random.random_range(-spread..=spread);
        (
            row % GROUPS,
            random.random_range(-1.0..1.0) * 2f64.powi(exponent),
        )
    };
    let mut rows: Rows = (0..6000).map(row).collect();
    let session = Session::new("strict")?;
    session.register("t", table(&rows, 6000, 1)?)?;
    let first = session.same(SUMS).await?;
    first.ensure_counted(&["strategy_global_table"])?;
    let expected = bits(&first);

    for (more_keys, partitions, limit, metrics) in [
        (3, 1, "none", &["strategy_shared_table"][..]),
        (150_000, 2, "none", &MANY_GROUPS),
        (150_000, 5, "6M", &["spilled_to_host_bytes"]),
    ] {
        let mut rows = rows.clone();
        rows.extend((0..150_000).map(|row| (GROUPS + row % more_keys, 1.0)));
        rows.shuffle(random);
        session.set_partitions(partitions)?;
        session.register("t", table(&rows, 1000 * partitions + 1, partitions)?)?;
        for route in Route::BOTH {
            session.set("cuda.memory_limit", "none")?;
            session.take(route).await?;
            session.set("cuda.memory_limit", limit)?;
            let run = session.run(SUMS).await?;
            run.ensure_on_device(route)?;
            run.ensure_counted(metrics)?;
            assert_eq!(bits(&run), expected, "{run}");
        }
    }

    session.set("datafusion.optimizer.prefer_existing_sort", true)?;
    rows.sort_by_key(|row| row.0);
    for partitions in [1, 3] {
        let order = vec![vec![col("k").sort(true, false)]];
        session.set_partitions(partitions)?;
        session.register("t", table(&rows, 70, partitions)?.with_sort_order(order))?;
        let run = session.run(&format!("{SUMS} ORDER BY k")).await?;
        run.ensure_counted(&["strategy_reduce_by_key"])?;
        assert_eq!(bits(&run), expected, "{run}");
    }

    let run = session
        .run("SELECT 4, sum(x), avg(x) FROM t WHERE k = 4")
        .await?;
    run.ensure_counted(&["strategy_reduce"])?;
    assert_eq!(bits(&run)[&4], expected[&4]);
    Ok(())
}

/// The sum of each list of values.
async fn sums(lists: &[&[f64]]) -> Result<Vec<f64>> {
    let rows = (0..)
        .zip(lists)
        .flat_map(|(key, list)| list.iter().map(move |x| (key, *x)));
    let session = Session::new("strict")?;
    session.register("t", table(&Vec::from_iter(rows), 1000, 1)?)?;
    let run = session
        .run("SELECT sum(x) FROM t GROUP BY k ORDER BY k")
        .await?;
    run.ensure_on_device(Route::Streamed)?;
    let sums = run
        .batches
        .iter()
        .map(|batch| batch.column(0).as_primitive::<Float64Type>());
    Ok(sums.flat_map(|sums| sums.values().to_vec()).collect())
}

/// Integers of up to 66 bits have an exact sum to compare with, at any scale.
async fn sums_are_rounded_once() -> Result {
    let random = &mut StdRng::seed_from_u64(6);
    let (mut lists, mut expected) = (Vec::new(), Vec::new());
    for exponent in (-1074..940).step_by(7) {
        let scale = |x: f64| x * 2f64.powi(exponent / 2) * 2f64.powi(exponent - exponent / 2);
        let mut integer = || {
            (random.random_range(-1_i128 << 53..1 << 53) >> random.random_range(0..53))
                << random.random_range(0..13)
        };
        let integers = Vec::from_iter((0..20).map(|_| integer()));
        expected.push(scale(integers.iter().sum::<i128>() as f64));
        lists.push(Vec::from_iter(integers.iter().map(|x| scale(*x as f64))));
    }
    assert_eq!(
        sums(&Vec::from_iter(lists.iter().map(Vec::as_slice))).await?,
        expected
    );
    Ok(())
}

async fn extremes_stay_right() -> Result {
    let (infinity, nan, least) = (f64::INFINITY, f64::NAN, f64::from_bits(1));
    let new_nan = std::hint::black_box(infinity) - std::hint::black_box(infinity);
    let cases: [(&[f64], f64); 14] = [
        (&[1e-300, 1e-300], 2e-300),
        (&[1e300, 1e300], 2e300),
        (&[least, least, least], 3.0 * least),
        (&[f64::MIN_POSITIVE, -least], f64::MIN_POSITIVE - least),
        (&[f64::MAX, f64::MAX], infinity),
        (&[f64::MAX, f64::MAX, f64::MIN], f64::MAX),
        (&[1e16, 1.0, -1e16], 1.0),
        (&[0.1; 10], 1.0),
        (&[-0.0, 0.5, -0.5], 0.0),
        (&[infinity, -1e300], infinity),
        (&[-infinity, 1.0], -infinity),
        (&[infinity, -infinity], new_nan),
        (&[1.0, nan, infinity], nan),
        (&[1.0, -nan], -nan),
    ];
    let sums = sums(&cases.map(|case| case.0)).await?;
    for ((values, expected), sum) in cases.into_iter().zip(sums) {
        assert_eq!(sum.to_bits(), expected.to_bits(), "{sum} for {values:?}");
    }
    Ok(())
}

const BEST: &str = "WITH revenue AS (SELECT k, sum(x * 0.9) AS total FROM t GROUP BY k) \
    SELECT k FROM revenue WHERE total = (SELECT max(total) FROM revenue)";

fn sales(rows: usize) -> String {
    format!("CREATE TABLE t AS SELECT value % 10 AS k, sqrt(value) AS x FROM range({rows})")
}

async fn equal_sums_of_one_query_are_equal() -> Result {
    let session = Session::new("strict")?;
    let rows = if session.is_emulated().await? {
        2000
    } else {
        1_000_000
    };
    session.run(&sales(rows)).await?;
    for route in Route::BOTH {
        session.take(route).await?;
        for _ in 0..100 {
            let run = session.run(BEST).await?;
            assert_eq!(run.rows(), ["9"]);
            run.ensure_on_device(route)?;
        }
    }
    Ok(())
}

async fn the_setting_turns_them_off() -> Result {
    let session = Session::with(&["CREATE TABLE t (k BIGINT, x DOUBLE) AS VALUES (0, 1e308), (0, 1e308), (0, 1e308), (0, -1e308)"]).await?;
    session.run("SET cuda.repeatable_sums = false").await?;
    session
        .run("INSERT INTO t VALUES (1, 0.1), (1, 0.2), (2, NULL)")
        .await?;
    session.same_both_ways(SUMS).await?;
    // A plain sum takes a word, where a repeatable one takes four.
    let many = Vec::from_iter((1..120).map(|n| format!("sum(x * {n})"))).join(", ");
    let sql = format!("SELECT {many} FROM t WHERE x IS NOT NULL");
    session.ensure_fused(&sql).await?;
    session.run("SET cuda.repeatable_sums = true").await?;
    assert!(session.ensure_fused(&sql).await.is_err());
    Ok(())
}
