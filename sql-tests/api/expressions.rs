//! No function costs a query its pin: the device computes it, looks it up, or sends only its columns to the host.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use datafusion::arrow::array::{AsArray, Int64Array};
use datafusion::arrow::compute::{cast, concat_batches};
use datafusion::arrow::datatypes::{DataType, Float64Type, Int64Type};
use datafusion::common::exec_err;
use datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
use datafusion_cuda::CudaSessionExt;

use crate::harness::{Result, Route, Session, ensure_says, trials};

trials![
    text_is_built_on_the_device,
    a_small_dictionary_is_looked_up,
    stock_sees_each_value_once,
    stock_sees_only_the_rows_that_pass,
    only_a_surviving_value_fails,
    a_dropped_query_stops_calling_its_function,
    a_partition_column_is_compared,
    functions_in_every_operator,
    built_text_fits_a_memory_limit,
    many_functions_fall_to_stock_nodes,
    real_functions_are_within_2_ulps,
    exact_results_are_exact,
];

const TABLE: &str = "CREATE TABLE t AS SELECT value AS id, value * 2654435761 AS wide, value % 50 AS n, \
    'Größe ' || nullif(value % 20, 7) AS coded, 'c' || (value % 3) AS other, 'the Name of row ' || value AS name, \
    CAST(CAST(value % 400 AS INT) AS DATE) AS day FROM range(3000)";

/// A session with `t` pinned, and a function `half` that fails on 13 and counts its values.
async fn with_function() -> Result<(Session, Arc<AtomicUsize>)> {
    let (session, calls) = (
        Session::with(&[TABLE]).await?,
        Arc::<AtomicUsize>::default(),
    );
    let count = Arc::clone(&calls);
    let half = move |arguments: &[ColumnarValue]| {
        let values = ColumnarValue::values_to_arrays(arguments)?;
        let values = values[0].as_primitive::<Int64Type>();
        count.fetch_add(values.len(), Ordering::Relaxed);
        if values.iter().any(|value| value == Some(13)) {
            return exec_err!("13 is unlucky");
        }
        Ok(ColumnarValue::Array(Arc::new(Int64Array::from_unary(
            values,
            |value| value / 2,
        ))))
    };
    let half = create_udf(
        "half",
        vec![DataType::Int64],
        DataType::Int64,
        Volatility::Immutable,
        Arc::new(half),
    );
    session.ctx.register_udf(half);
    session.take(Route::Pinned).await?;
    Ok((session, calls))
}

async fn text_is_built_on_the_device() -> Result {
    let session = Session::with(&[TABLE]).await?;
    let sql = "SELECT upper(name) || '-' || CAST(n AS VARCHAR), count(*) FROM t WHERE name ~ '[1-3]7$' GROUP BY 1";
    for run in session.same_both_ways(sql).await? {
        assert_eq!(run.metric("host_values"), 0, "{run}");
    }
    session.ensure_fused(sql).await
}

async fn a_small_dictionary_is_looked_up() -> Result {
    let session = Session::with(&[TABLE]).await?;
    for key in [
        "upper(coded)",
        "other || '-' || coded",
        "coded ~ '[12]$'",
        "regexp_replace(coded, '[0-4]', '')",
        "ascii(other)",
    ] {
        for sql in [
            format!("SELECT {key} AS k, count(*), count(DISTINCT n), max({key}) FROM t GROUP BY 1"),
            format!("SELECT {key} AS k, id FROM t ORDER BY k DESC, id LIMIT 40"),
        ] {
            let run = session.same_by(Route::Pinned, &sql).await?;
            assert!((1..400).contains(&run.metric("host_values")), "{run}");
        }
    }
    Ok(())
}

async fn stock_sees_each_value_once() -> Result {
    let (session, calls) = with_function().await?;
    let sql = "SELECT half(n), count(*) FROM t WHERE n > 20 GROUP BY 1";
    session.run(sql).await?.ensure_on_device(Route::Pinned)?;
    assert_eq!(calls.load(Ordering::Relaxed), 29);
    session.same(sql).await?;
    assert_eq!(
        session.ctx.cuda_explain(sql).await?[0].cpu_expressions,
        ["half(n@0)"]
    );
    let run = session
        .same_by(
            Route::Pinned,
            "SELECT to_char(day, '%C-%m'), sum(id) FROM t GROUP BY 1",
        )
        .await?;
    assert_eq!(run.metric("host_values"), 400, "{run}");
    Ok(())
}

async fn stock_sees_only_the_rows_that_pass() -> Result {
    let (session, calls) = with_function().await?;
    let sql = "SELECT max(name), sum(id) FROM t WHERE half(wide) % 3 = 0 AND n = 4";
    let run = session.run(sql).await?;
    run.ensure_on_device(Route::Pinned)?;
    assert_eq!(calls.load(Ordering::Relaxed), 60);
    assert!(run.metric("bytes_to_host") < 1000, "{run}");
    session.same(sql).await.map(drop)
}

/// Every value fails, and finding that out would take two calls for each.
async fn a_dropped_query_stops_calling_its_function() -> Result {
    let session = Session::with(&[TABLE]).await?;
    let calls = Arc::<AtomicUsize>::default();
    let count = Arc::clone(&calls);
    let slow = move |_: &[ColumnarValue]| {
        count.fetch_add(1, Ordering::Relaxed);
        std::thread::sleep(Duration::from_millis(5));
        exec_err!("no value will do")
    };
    let (int, volatility) = (DataType::Int64, Volatility::Immutable);
    let slow = create_udf("slow", vec![int.clone()], int, volatility, Arc::new(slow));
    session.ctx.register_udf(slow);
    session.take(Route::Pinned).await?;
    let rows = session.ctx.sql("SELECT sum(slow(wide)) FROM t").await?;
    let query = tokio::spawn(rows.collect());
    while calls.load(Ordering::Relaxed) == 0 && !query.is_finished() {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    query.abort();
    assert!(query.await.is_err_and(|error| error.is_cancelled()));
    session.take(Route::Streamed).await?;
    session.ensure_memory_returns().await?;
    assert!(calls.load(Ordering::Relaxed) < 1000);
    Ok(())
}

async fn only_a_surviving_value_fails() -> Result {
    let (session, _) = with_function().await?;
    for route in Route::BOTH {
        session.take(route).await?;
        for sql in [
            "SELECT sum(half(n)) FROM t WHERE n <> 13",
            "SELECT sum(CASE WHEN n > 13 THEN half(n) END) FROM t",
            "SELECT sum(half(id)) FILTER (WHERE id <> 13) FROM t",
        ] {
            session.same_by(route, sql).await?;
        }
        let run = session
            .run("SELECT count(*) FROM t WHERE half(n) = 6 AND half(wide) >= 0 AND n <> 13")
            .await?;
        assert_eq!(run.rows(), ["60"]);
        for sql in [
            "SELECT sum(half(n)) FROM t",
            "SELECT id FROM t ORDER BY half(id)",
        ] {
            ensure_says(&session.error(sql).await?, &["13 is unlucky"])?;
        }
        session
            .same_by(
                route,
                "SELECT sum(CAST(substr(coded, 7) AS INT)), max(TRY_CAST(coded AS INT)) FROM t",
            )
            .await?;
        ensure_says(
            &session
                .error("SELECT sum(CAST(coded AS INT)) FROM t WHERE n = 12 AND id < 20")
                .await?,
            &["Größe 12"],
        )?;
    }
    Ok(())
}

async fn a_partition_column_is_compared() -> Result {
    let folder = tempfile::tempdir()?;
    let path = folder.path().display();
    let session = Session::with(&[
        &format!("COPY (SELECT value AS v, CAST(2012 + value % 3 AS VARCHAR) AS year FROM range(3000)) TO '{path}/' STORED AS PARQUET PARTITIONED BY (year)"),
        &format!("CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION '{path}/'"),
    ])
    .await?;
    crate::harness::parquet::settle().await;
    let run = session
        .same_by(
            Route::Pinned,
            "SELECT count(*), sum(v) FROM t WHERE year = 2013",
        )
        .await?;
    assert_eq!(run.rows(), ["1000 1499500"]);
    Ok(())
}

async fn functions_in_every_operator() -> Result {
    let session = Session::with(&[TABLE]).await?;
    for (computed, by_stock) in [
        ("lower(name)", false),
        ("reverse(name)", true),
        ("initcap(coded)", true),
    ] {
        for sql in [
            format!("SELECT {computed} AS e, id FROM t WHERE n < 9 ORDER BY e DESC, id LIMIT 20"),
            format!("SELECT id FROM t ORDER BY {computed}, id"),
            format!(
                "SELECT id, lag({computed}) OVER w, max({computed}) OVER w FROM t WINDOW w AS (PARTITION BY n ORDER BY id)"
            ),
            format!(
                "SELECT count(*), max(b.e) FROM (SELECT {computed} AS e FROM t) a JOIN (SELECT {computed} AS e FROM t WHERE id < 9) b USING (e)"
            ),
            format!(
                "SELECT other, {computed}, count(*) FROM t WHERE id < 90 GROUP BY ROLLUP (other, {computed})"
            ),
        ] {
            for run in session.same_both_ways(&sql).await? {
                assert_eq!(run.metric("host_values") > 0, by_stock, "{run}");
            }
        }
    }
    Ok(())
}

async fn built_text_fits_a_memory_limit() -> Result {
    let session = Session::with(&[
        "CREATE TABLE t AS SELECT 'row ' || (value % 15000) AS s, value AS v FROM range(30000)",
    ])
    .await?;
    for route in Route::BOTH {
        session.set("cuda.memory_limit", "none")?;
        session.take(route).await?;
        let pinned = session.ctx.cuda_memory_used()?;
        session.set("cuda.memory_limit", pinned + (2 << 20))?;
        session
            .same_by(
                route,
                "SELECT lpad(s, 150, 'xy'), max(md5(s)), max(reverse(s)), sum(v) FROM t GROUP BY 1",
            )
            .await?;
        session.ensure_memory_returns_to(pinned).await?;
    }
    Ok(())
}

async fn many_functions_fall_to_stock_nodes() -> Result {
    let session = Session::with(&[TABLE]).await?;
    let calls = Vec::from_iter((0..34).map(|n| format!("max(name || '{n}')")));
    let sql = format!("SELECT {} FROM t WHERE id < 10", calls.join(", "));
    assert_eq!(
        session.ctx.cuda_explain(&sql).await?[0]
            .cpu_expressions
            .len(),
        2
    );
    Ok(())
}

async fn real_functions_are_within_2_ulps() -> Result {
    let session = Session::new("strict")?;
    let rows = if session.is_emulated().await? {
        2000
    } else {
        2_000_000
    };
    session
        .run(&format!(
            "CREATE TABLE t AS SELECT id, (a - 0.5) * power(2, id % 40 - 20) AS x, \
             b * power(10, id % 600 - 300) AS positive, 2 * c - 1 AS unit FROM ( \
               SELECT value AS id, value * sqrt(2) % 1 AS a, value * sqrt(3) % 1 AS b, value * sqrt(5) % 1 AS c \
               FROM generate_series(1, {rows}))"
        ))
        .await?;
    let calls = "sqrt(positive); cbrt(x); exp(x); ln(positive); log2(positive); log10(positive); log10(1 + unit); \
        sin(x); cos(x); tan(x); sin(positive); asin(unit); acos(unit); atan(x); atan2(x, unit); power(abs(x), unit * 9); \
        power(x, id % 70 - 9); ln(CAST(abs(x) AS REAL)); sin(CAST(unit AS REAL))";
    let calls = Vec::from_iter(calls.split(';'));
    let aggregates = Vec::from_iter(
        calls
            .iter()
            .enumerate()
            .map(|(index, call)| format!("any_value({call}) AS c{index}")),
    );
    let sql = format!(
        "SELECT id, {} FROM t GROUP BY id ORDER BY id",
        aggregates.join(", ")
    );
    session.ensure_fused(&sql).await?;
    let [actual, expected] = [session.run(&sql).await?, session.run_stock(&sql).await?];
    actual.ensure_on_device(Route::Streamed)?;
    let [actual, expected] =
        [actual, expected].map(|run| concat_batches(&run.plan.schema(), &run.batches));
    let (actual, expected, mut far) = (actual?, expected?, Vec::new());
    for (index, call) in (1..).zip(calls) {
        let step = if *actual.column(index).data_type() == DataType::Float32 {
            1 << 29
        } else {
            1
        };
        let [a, b] =
            [&actual, &expected].map(|batch| cast(batch.column(index), &DataType::Float64));
        let (a, b) = (a?, b?);
        let [a, b] = [&a, &b].map(|column| column.as_primitive::<Float64Type>().values().iter());
        let ulps = a
            .zip(b)
            .map(|(a, b)| a.to_bits().abs_diff(b.to_bits()) / step)
            .max();
        far.extend(ulps.filter(|ulps| *ulps > 2).map(|ulps| (call, ulps)));
    }
    assert_eq!(far, []);
    Ok(())
}

async fn exact_results_are_exact() -> Result {
    let session = Session::with(&["CREATE TABLE t AS SELECT value AS n, CAST('1e' || (value % 23) AS DOUBLE) AS ten FROM range(1, 200)"]).await?;
    for test in [
        "floor(log10(ten)) = n % 23 AND log10(1 / ten) = -(n % 23) AND power(10, n % 23) = ten",
        "power(n, 5) = n * n * n * n * n AND power(-n / 4.0, 3) = -n * n * n / 64.0 AND power(n * n, 1.5) = n * n * n",
        "log2(power(2, n * 5)) = n * 5 AND power(2, -n) * power(4, n / 2.0) = 1 AND cbrt(n * n * n) = n AND sqrt(n * n) = n",
        "exp(n - n) = 1 AND ln(n / n) = 0 AND cos(n - n) = 1 AND acos(n / n) = 0",
    ] {
        let sql = format!("SELECT count(*) FROM t WHERE {test}");
        session.ensure_fused(&sql).await?;
        assert_eq!(session.run(&sql).await?.rows(), ["199"], "{test}");
    }
    Ok(())
}
