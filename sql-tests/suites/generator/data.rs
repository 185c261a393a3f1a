//! Random schemas, and tables with edge values, nulls, skew, slices and uneven batches.

use std::sync::Arc;

use datafusion::arrow::array::*;
use datafusion::arrow::compute::{cast, sort, take};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::datasource::MemTable;
use datafusion::prelude::col;
use rand::Rng;
use rand::rngs::StdRng;

use super::query::Query;
use super::{nested, pick};
use crate::harness::Result;

const MOST_TUPLES: usize = 35_000;
const MOST_NESTED: usize = 8000;
const INTEGERS: &str = "Int8; Int16; Int32; Int64; UInt8; UInt16; UInt32; UInt64";
const FLOATS: &str = "Float32; Float64";
pub const TEXT: &str = "Utf8; LargeUtf8; Utf8View; Dictionary(Int32, Utf8)";
const DECIMALS: &str = "Decimal128(9, 2); Decimal128(15, 2); Decimal128(24, 5)";
const TIMESTAMPS: &str = r#"Timestamp(s); Timestamp(ns); Timestamp(ms, "America/New_York");
    Timestamp(µs, "+05:45")"#;
const OTHERS: &str = "Boolean; Date32; Date64; Time32(s); Time64(ns); Duration(ms); Binary; \
    LargeBinary; BinaryView; Decimal32(7, 2); Decimal64(16, 3); Decimal128(38, 6); \
    Dictionary(Int64, Int32)";
pub const ANY: [&str; 8] = [
    INTEGERS, INTEGERS, FLOATS, TEXT, DECIMALS, TIMESTAMPS, OTHERS, OTHERS,
];

/// The columns `k0` to `k2` have any type. `small` and `eighths` stay small, so that their sums and
/// products are exact as floats, in any order. `id` is unique.
pub fn columns(shape: &mut StdRng) -> Vec<Field> {
    let families = [
        ("k0", pick(shape, &ANY)),
        ("k1", pick(shape, &ANY)),
        ("k2", pick(shape, &ANY)),
        ("whole", INTEGERS),
        ("small", "Int16; Int32; Int64"),
        ("wild", FLOATS),
        ("eighths", FLOATS),
        ("money", DECIMALS),
        ("words", TEXT),
        ("moment", TIMESTAMPS),
        ("flag", "Boolean"),
    ];
    let fields = families
        .map(|(name, family)| Field::new(name, any_type(family, shape), shape.random_bool(0.7)));
    [&fields[..], &[Field::new("id", DataType::Int64, false)]].concat()
}

pub fn any_type(family: &str, shape: &mut StdRng) -> DataType {
    let types: Vec<_> = family.split(';').map(str::trim).collect();
    pick(shape, &types).parse().expect("a type's name")
}

/// A table with the columns that `query` names, its rows and its description. A huge one has the
/// rows that a large card needs before it partitions.
pub fn table(
    columns: &[Field],
    query: &Query,
    is_huge: bool,
    random: &mut StdRng,
) -> Result<(MemTable, usize, String)> {
    let rows = match random.random_range(0..100) {
        _ if is_huge => random.random_range(3_500_000..4_000_000),
        0..6 => random.random_range(0..3),
        6..35 => random.random_range(3..200),
        35..88 => random.random_range(200..5000),
        88..97 => random.random_range(40_000..70_000),
        _ => random.random_range(130_000..200_000),
    };
    // Stock counts distinct tuples that hold views in quadratic time.
    let rows = match query.sql.contains("DISTINCT (") {
        true => rows.min(MOST_TUPLES),
        false => rows,
    };
    let rows = if query.sql.contains(" n_") || query.sql.contains("(n_") {
        rows.min(MOST_NESTED)
    } else {
        rows
    };
    let named = |field: &&Field| field.name() == "id" || query.sql.contains(field.name());
    let fields: Vec<_> = columns.iter().filter(named).cloned().collect();
    let mut description = format!("{rows} rows");
    let mut arrays = Vec::new();
    for field in &fields {
        let null = if field.is_nullable() { "" } else { " not null" };
        description += &format!(", {} {}{null}", field.name(), field.data_type());
        let array = match field.data_type().is_nested() {
            true => nested::column(field, rows, random)?,
            false => column(field, rows, random)?,
        };
        let sorted = query.sorted_input && field.name() == "k0";
        arrays.push(if sorted { sort(&array, None)? } else { array });
    }

    // Batches are slices at odd offsets. Each gets a dictionary of its own.
    let schema = Arc::new(Schema::new(fields));
    let mut partitions = vec![Vec::new(); pick(random, &[1, 1, 3, 8])];
    let longest = pick(random, &[3, 70, 10_000, 100_000]).max(rows / 50);
    let mut start = 0;
    while start < rows {
        let len = random.random_range(0..=longest).min(rows - start);
        let pieces = arrays.iter().zip(schema.fields());
        let pieces = pieces.map(|(array, field)| cast(&array.slice(start, len), field.data_type()));
        let batch = RecordBatch::try_new(
            schema.clone(),
            pieces.collect::<std::result::Result<_, _>>()?,
        )?;
        let partition = random.random_range(0..partitions.len());
        partitions[partition].push(batch);
        start += len;
    }
    let mut table = MemTable::try_new(schema, partitions)?;
    if query.sorted_input {
        table = table.with_sort_order(vec![vec![col("k0").sort(true, true)]]);
        description += ", sorted by k0";
    }
    Ok((table, rows, description))
}

pub fn column(field: &Field, rows: usize, random: &mut StdRng) -> Result<ArrayRef> {
    if field.name() == "id" {
        let scattered = (0..rows as i64).map(|row| row * 48_271 % 4_000_037);
        return Ok(Arc::new(Int64Array::from_iter_values(scattered)));
    }
    let distinct = match rows {
        0..100_000 => pick(random, &[1, 3, 12, 12, 100, 3000, rows.max(1)]),
        _ => pick(random, &[12, rows, rows]),
    };
    let pool = pool(field, distinct, random)?;
    let nulls = pick(random, &[0.0, 0.0, 0.05, 0.05, 0.3, 0.9, 1.0]);
    let nulls = if field.is_nullable() { nulls } else { 0.0 };
    let skew = random.random_range(0..5);
    let indices = (0..rows).map(|row| {
        let index = match skew {
            0 => row % distinct,
            1 => row * distinct / rows,
            2 => (distinct as f64).powf(random.random()) as usize - 1,
            3 if random.random_bool(0.4) => 0,
            _ => random.random_range(0..distinct),
        };
        (!random.random_bool(nulls)).then_some(index as u32)
    });
    Ok(take(&pool, &indices.collect::<UInt32Array>(), None)?)
}

/// `count` values for a column, not yet coded if it is a dictionary. Early ones are often edges.
fn pool(field: &Field, count: usize, random: &mut StdRng) -> Result<ArrayRef> {
    use DataType::*;
    let data_type = match field.data_type() {
        Dictionary(_, values) => values,
        plain => plain,
    };
    let mut integers = |low: i128, high: i128, scale: i8| -> Result<ArrayRef> {
        let edges = [low, high, low + 1, 0, 1, (-1).max(low), high / 2 + 1];
        let values = draw(count, &edges, random, |random| {
            random.random_range(low..=high)
        });
        Ok(Arc::new(
            Decimal128Array::from(values).with_precision_and_scale(38, scale)?,
        ))
    };
    let bits = 8 * data_type.primitive_width().unwrap_or(1);
    let values = match data_type {
        _ if field.name() == "small" => integers(-1000, 1000, 0)?,
        _ if field.name() == "eighths" => {
            let eighths = (0..count).map(|_| f64::from(random.random_range(-8000..8000)) / 8.0);
            Arc::new(Float64Array::from_iter_values(eighths))
        }
        Boolean => cast(&integers(0, 1, 0)?, &Int8)?,
        Int8 | Int16 | Int32 | Int64 => integers(-1 << (bits - 1), (1 << (bits - 1)) - 1, 0)?,
        UInt8 | UInt16 | UInt32 | UInt64 => integers(0, (1 << bits) - 1, 0)?,
        Decimal32(digits, scale) | Decimal64(digits, scale) | Decimal128(digits, scale) => {
            let largest = 10i128.pow((*digits).into()) - 1;
            integers(-largest, largest, *scale)?
        }
        Date32 => cast(&integers(-100_000, 100_000, 0)?, &Int32)?,
        Date64 => cast(&cast(&integers(-100_000, 100_000, 0)?, &Int32)?, &Date32)?,
        Time32(_) => cast(&integers(0, 86_399, 0)?, &Int32)?,
        Time64(_) => cast(&integers(0, 86_399_999_999_999, 0)?, &Int64)?,
        Duration(_) => cast(&integers(-1 << 50, 1 << 50, 0)?, &Int64)?,
        Timestamp(unit, _) => {
            // From 1906 to 2033.
            let range = 2_000_000_000 * 1000i128.pow(*unit as u32);
            cast(&integers(-range, range, 0)?, &Int64)?
        }
        Float32 | Float64 => {
            let (nan, infinity) = (f64::NAN, f64::INFINITY);
            let edges = [
                0.0,
                -0.0,
                nan,
                -nan,
                infinity,
                -infinity,
                5e-324,
                1e-40,
                f64::MAX,
                0.5,
            ];
            let any =
                |r: &mut StdRng| r.random_range(-1.0..1.0) * 10f64.powi(r.random_range(-3..20));
            Arc::new(Float64Array::from(draw(count, &edges, random, any)))
        }
        _ => {
            let edges = [
                "",
                "a",
                "a\0",
                "\0",
                "é",
                "twelve bytes",
                "twelve bytes!",
                "%",
            ];
            Arc::new(StringArray::from(draw(
                count,
                &edges.map(String::from),
                random,
                text,
            )))
        }
    };
    Ok(cast(&values, data_type)?)
}

fn draw<T: Clone>(
    count: usize,
    edges: &[T],
    random: &mut StdRng,
    any: impl Fn(&mut StdRng) -> T,
) -> Vec<T> {
    let value = |index| match index < 20 && random.random_bool(0.6) {
        true => pick(random, edges),
        false => any(random),
    };
    (0..count).map(value).collect()
}

fn text(random: &mut StdRng) -> String {
    let prefix = pick(
        random,
        &[
            "",
            "",
            "a",
            "ab",
            "żółw ",
            "a prefix that many values share/",
        ],
    );
    let digits = random.random_range(1..10);
    format!("{prefix}{}", random.random_range(0..10u64.pow(digits)))
}
