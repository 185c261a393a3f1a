use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayRef, BooleanArray, Decimal32Array, Decimal64Array, Decimal128Array, Float32Array,
    Float64Array, NullArray,
};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::oracle::Table;
use super::{fill, list};
use crate::column::Kind;

const INTEGERS: [&str; 8] = [
    "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
];
const FLOATS: [&str; 2] = ["f32", "f64"];
const DECIMALS: [&str; 5] = ["d32", "d64", "money", "whole", "fine"];

/// 24 integers of `kind`: its ends, small ones, ties of rounding, and random ones of any size.
fn edges(kind: Kind, random: &mut StdRng) -> Vec<i128> {
    let all = kind.range().unwrap();
    let (least, greatest) = (all.least, all.greatest);
    let mut edges = vec![least, least + 1, greatest, greatest / 2 + 1];
    edges.extend([
        0,
        1,
        -1,
        2,
        7,
        -50,
        50,
        149,
        -250,
        99_999,
        1 << 63,
        -(1 << 64),
    ]);
    edges.retain(|edge| (least..=greatest).contains(edge));
    edges.resize_with(24, || {
        random.random_range(least..=greatest) >> random.random_range(0..8 * kind.bytes())
    });
    edges
}

pub fn table() -> Table {
    use DataType::*;
    let random = &mut StdRng::seed_from_u64(1);
    let mut columns: Vec<(String, ArrayRef)> = Vec::new();
    let types = [Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64];
    for (name, data_type) in INTEGERS.iter().zip(types) {
        let edges = Decimal128Array::from(edges(Kind::of(&data_type).unwrap(), random));
        let edges = edges.with_data_type(Decimal128(38, 0));
        columns.push((name.to_string(), cast(&edges, &data_type).unwrap()));
    }
    for (name, precision, scale) in [("money", 15, 2), ("whole", 38, 0), ("fine", 38, 24)] {
        let edges = Decimal128Array::from(edges(Kind::I128, random));
        let edges = edges.with_data_type(Decimal128(precision, scale));
        columns.push((name.into(), Arc::new(edges)));
    }
    let d32 = Decimal32Array::from_iter_values(edges(Kind::I32, random).iter().map(|n| *n as i32));
    let d64 = Decimal64Array::from_iter_values(edges(Kind::I64, random).iter().map(|n| *n as i64));
    let mut floats = vec![
        0.,
        0.5,
        1.,
        2.5,
        128.,
        2f64.powi(63),
        1e30,
        f64::MAX,
        5e-324,
    ];
    floats.extend([f64::INFINITY, f64::NAN]);
    floats.extend(floats.clone().iter().map(|x| -x));
    floats.extend([0.49999999999999994, 255.999]);
    let singles = Float32Array::from_iter_values(floats.iter().map(|x| *x as f32));
    columns.push(("d32".into(), Arc::new(d32.with_data_type(Decimal32(7, 2)))));
    columns.push(("d64".into(), Arc::new(d64.with_data_type(Decimal64(12, 3)))));
    columns.push(("f32".into(), Arc::new(singles)));
    columns.push(("f64".into(), Arc::new(Float64Array::from(floats))));
    columns.push(("nothing".into(), Arc::new(NullArray::new(1))));
    let coded = Dictionary(Box::new(Int32), Box::new(Float64));
    let coded = cast(&Float64Array::from(vec![0., -0., 1.5]), &coded).unwrap();
    columns.push(("coded".into(), coded));
    columns.push(("p".into(), Arc::new(BooleanArray::from(vec![false, true]))));
    Table::new(25 * 25, columns)
}

#[test]
fn integer_operators() {
    let templates = list(
        "@ + @_2; @ - @_2; @ * @_2; @ / @_2; @ % @_2; @ & @_2; @ | @_2; @ ^ @_2; @ << @_2;
         @ >> @_2; @ < @_2; @ / 7; @ % 64; @ % -1; @ & 12; abs(@); round(@, -2);
         round(@, -19)",
    );
    let mut all = fill(&templates, "@", &INTEGERS);
    all.extend(fill(&["-@", "round(@, 1)"], "@", &INTEGERS[..4]));
    let divisors = [-3, 0, 2, 3, 1 << 32, (1 << 62) + 1, i64::MAX];
    all.extend(fill(
        &["int64 / @", "int64 % @", "int32 % @"],
        "@",
        &divisors,
    ));
    table().check(&all);
}

#[test]
fn float_operators_keep_the_bits_of_nans() {
    // Which of two NaNs a sum or product keeps is up to the host's compiler.
    let templates = list(
        "@ + int8; @ * int8; @ - @_2; @ / @_2; @ % int8; -@; abs(@); floor(@); ceil(@); round(@);
         round(@, 2); round(@, -1); round(@, 400); @ = @_2; @ <> @_2; @ < @_2; @ >= @_2;
         @ IS DISTINCT FROM @_2; nullif(@, @_2); CASE @ WHEN @_2 THEN 1 WHEN 0.0 THEN 2 END;
         @ IN (0.0, 1.0, 2.5, -128.0); @ IN (-0.0, 1, 2, 3, 4, 5, 6, -2.5, -1, 'NaN'::double)",
    );
    table().check(&fill(&templates, "@", &FLOATS));
}

#[test]
fn decimal_operators() {
    let templates = list(
        "@ + @_2; @ - @_2; @ / @_2; @ % @_2; @ * money; @ + money; @ % money; @ <= @_2; -@; abs(@);
         floor(@); ceil(@); round(@); round(@, 1); round(@, 30); (1 - @) * 2; @ / 3;
         round(@, -1); round(@, -9); round(@, -14); round(@, -38)",
    );
    let mut all = fill(&templates, "@", &DECIMALS);
    all.extend(list("d32 * d32_2; d64 * d64_2; whole * whole_2"));
    table().check(&all);
}

#[test]
fn casts_among_numbers() {
    let templates = list("arrow_cast(@, '#'); arrow_try_cast(@, '#')");
    let sources = list("int8; int64; uint64; f32; f64; d32; d64; money; fine");
    let targets = list(
        "Int8; UInt32; Int64; UInt64; Float32; Float64; Decimal128(38, 30); Decimal128(20, 1);
         Decimal128(5, 2); Decimal32(4, 2); Decimal64(18, 10)",
    );
    let mut all = fill(&fill(&templates, "@", &sources), "#", &targets);
    let narrowed = ["arrow_cast(int16::decimal(7, 2) / 7, 'Decimal64(@)')"];
    all.extend(fill(&narrowed, "@", &["18, 8", "9, 1"]));
    all.extend(fill(&["@::boolean"], "@", &["int16", "uint64", "f64"]));
    all.extend(list(
        "p::int; p::double; whole::double; uint32::decimal(10, 0)",
    ));
    table().check(&all);
}

#[test]
fn logic_lists_and_cases() {
    let long: Vec<_> = (-300..300).map(|n| (n * 7).to_string()).collect();
    let templates = list("@ IN (#); @ NOT IN (#, NULL); @ NOT IN (#, @_2)");
    let lists = ["1, 2, 50, 7".into(), long.join(", ")];
    let mut all = fill(
        &fill(&templates, "#", &lists),
        "@",
        &["int16", "int64", "uint64", "money"],
    );
    let searched = ["@ IN (0, 1, 2, 3, 5, 7, 11, 50, 127)"];
    all.extend(fill(&searched, "@", &INTEGERS));
    all.extend(list(
        "p AND p_2; p OR p_2; NOT p; p < p_2; p IS NULL; int8 IS NOT NULL; p IS NOT FALSE;
         (p AND int8 > 0) OR NOT (p_2 OR int8_2 < 0); int8 IS NOT DISTINCT FROM int8_2;
         int8_2 <> 0 AND int8 / int8_2 > 1; int8_2 = 0 OR int8 / int8_2 > 1; p AND 1 / int8 = 0;
         CASE WHEN int8 = 0 THEN -1 WHEN 9 / int8 > 1 THEN 9 / int8_2 ELSE int64 END;
         CASE int8 WHEN 1 THEN 10 WHEN 1 / int8_2 THEN NULL ELSE 100 / int16_2 END;
         CASE int32 WHEN 1 THEN 'one' WHEN 2 THEN 'a text that is not inline' END;
         CASE WHEN p THEN NULL WHEN p_2 THEN int8 % 3 END; CASE WHEN p THEN money ELSE 1 END;
         coalesce(int8, int8_2, 5); nullif(int32, 7); int8 BETWEEN -1 AND int8_2",
    ));
    table().check(&all);
}

#[test]
fn nulls_and_dictionaries() {
    table().check(&list(
        "nothing IS NULL; nothing::int; nothing = nothing_2; int8 + nothing; p OR nothing;
         nothing IS DISTINCT FROM nothing_2; CASE WHEN p THEN nothing ELSE int8 END;
         CASE WHEN nothing THEN 1 ELSE 2 END; coded = 0.0; coded < coded_2; coded + f64; coded::int;
         coded IN (0.0, 1, 2, 3); coded IS NULL; arrow_cast(int8, 'Dictionary(Int32, UInt8)')",
    ));
}

fn random_expression(random: &mut StdRng, depth: u32) -> String {
    const LEAVES: &str = "int8; uint8_2; int16_2; int32; uint32_2; int64 % 1000; 3; -100; 70000;
                          int8_2::decimal(5, 2); int32_2::decimal(14, 3); uint16::decimal(9, 4)";
    const FORMS: &str = "@ + #; @ - #; @ * #; @ * #; @ / #; @ % #; abs(@); -(@ * 2); @ / 10; @ % 7;
                         TRY_CAST(@ AS smallint); @::decimal(18, 1);
                         CASE WHEN @ < # THEN @ ELSE 1 END";
    if depth == 0 {
        return format!("({})", list(LEAVES).choose(random).unwrap());
    }
    let form = format!("({})", list(FORMS).choose(random).unwrap());
    let form = form.replace('@', &random_expression(random, depth - 1));
    form.replace('#', &random_expression(random, depth - 1))
}

#[test]
fn ranges_hold_through_random_arithmetic() {
    let random = &mut StdRng::seed_from_u64(2);
    let all: Vec<_> = (0..120)
        .map(|i| random_expression(random, 1 + i % 3))
        .collect();
    table().check(&all);
}

#[test]
fn extremes_and_exact_functions() {
    let mut all = fill(
        &list("greatest(@, @_2); least(@, @_2); isnan(@)"),
        "@",
        &[&INTEGERS[..], &FLOATS, &DECIMALS].concat(),
    );
    let texts = list("@::varchar; concat(@, 'x'); TRY_CAST(@::varchar AS int)");
    all.extend(fill(&texts, "@", &[&INTEGERS[..], &DECIMALS[..4]].concat()));
    let of_floats = list(
        "sqrt(@); signum(@); nanvl(@, @_2); trunc(@); trunc(@, 2); trunc(@, -1); degrees(@); radians(@);
         isnan(ln(@)); ln(-abs(@)); log2(-abs(@)); log10(-abs(@)); asin(2 + abs(@)); acos(2 + abs(@));
         power(-2, least(@, 0.5)) > 0; power(@, 2) >= 0; power(0, @); sin(@ / 0); cos(@ / 0); tan(@ / 0)",
    );
    all.extend(fill(&of_floats, "@", &FLOATS));
    all.extend(fill(
        &list("trunc(@); trunc(@, 1); trunc(@, -3); trunc(@, -40)"),
        "@",
        &DECIMALS,
    ));
    all.extend(list(
        "make_date(int16, int8, uint8); make_date(int32, 2, 29); make_date(2023, 1 + uint8 % 12, 31);
         to_unixtime(f64); to_unixtime(uint64); (int8, money) = (int8_2, money_2);
         (int8, int16) IN ((1, 1), (2, NULL), (NULL, NULL), (7, 7))",
    ));
    table().check(&all);
    table().by_stock().check(&list(
        "gcd(int8, int64); factorial(int8); cot(f64); fine::varchar",
    ));
}
