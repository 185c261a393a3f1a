//! What the compiler refuses, and what it keeps out of the source.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::{Operator, Volatility, create_udf};
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, DynamicFilterPhysicalExpr, NotExpr, lit};

use super::numbers::table;
use crate::codegen::Expr;

fn refusal(expr: &Expr) -> String {
    let mut builder = table().builder();
    builder.may_visit_host = false;
    builder.evaluate(expr, None).unwrap_err().0
}

fn source(sql: &str) -> String {
    let table = table();
    let mut builder = table.builder();
    let word = builder
        .evaluate(&table.plan(sql).unwrap(), None)
        .unwrap()
        .term
        .word(0);
    builder
        .finish_words(vec![word])
        .unwrap()
        .code
        .source()
        .into()
}

#[test]
fn refusals_name_what_is_missing() {
    let table = table();
    let (integer, one) = (table.plan("int64").unwrap(), lit(1i64));
    let identity = Arc::new(|arguments: &[_]| Ok(Clone::clone(&arguments[0])));
    let types = vec![DataType::Int64];
    let own = create_udf(
        "abs",
        types,
        DataType::Int64,
        Volatility::Immutable,
        identity,
    );
    let schema = Arc::clone(table.builder().schema());
    let own =
        ScalarFunctionExpr::try_new(own.into(), vec![integer.clone()], &schema, Arc::default());
    let checked = BinaryExpr::new(integer, Operator::Plus, one).with_fail_on_overflow(true);
    let dynamic = DynamicFilterPhysicalExpr::new(Vec::new(), lit(true));
    let nested = (0..200).fold(lit(true), |inner, _| Arc::new(NotExpr::new(inner)) as Expr);
    let cases: [(Expr, &str); 6] = [
        (Arc::new(own.unwrap()), "the function abs"),
        (Arc::new(checked), "arithmetic that fails on overflow"),
        (
            Arc::new(dynamic),
            "expressions of the kind DynamicFilterPhysicalExpr",
        ),
        (nested, "expressions nested over 100 deep"),
        (table.plan("uuid()").unwrap(), "the function uuid"),
        (
            table.plan("(f64 > 0)::varchar").unwrap(),
            "casts from Boolean to Utf8View",
        ),
    ];
    for (expr, what) in cases {
        assert_eq!(refusal(&expr), format!("the device lacks {what}"));
    }
    let failing = refusal(&table.plan("abs(coded)").unwrap());
    assert!(failing.contains("Unsupported data type"), "{failing}");
}

#[test]
fn long_chains_and_cases_compile() {
    let terms: Vec<_> = (0..200)
        .map(|n| format!("int64 % 1000 > int16 + {n}"))
        .collect();
    let branches: String = (0..300)
        .map(|n| format!(" WHEN int64 < {n} THEN 'text {n}'"))
        .collect();
    table().check(&[terms.join(" AND ")]);
    table().check(&[format!("CASE{branches} END")]);
}

#[test]
fn literals_do_not_change_the_source() {
    let pairs = [
        ("int64 * 3 > 5", "int64 * 400 > -7000000000"),
        ("int64 % 10 = 3", "int64 % 1000 = 4"),
        (
            "int64 IN (1, 2, 3, 4, 5, 6, 7, 8, 9)",
            "int64 IN (9, 8, 7, 6, 5, 4, 3, 2, 1, 0, -1)",
        ),
        (
            "CASE WHEN p THEN 'a' END LIKE '%b%'",
            "CASE WHEN p THEN '\"; }' END LIKE '%*/\n%'",
        ),
    ];
    for (a, b) in pairs {
        assert_eq!(source(a), source(b));
    }
}

#[test]
fn ranges_drop_wide_arithmetic_and_its_checks() {
    let charge = source(&"int16@ * (1 - uint8@) * (1 + int8@)".replace('@', "::decimal(15, 2)"));
    assert!(
        !charge.contains("(u128)") && !charge.contains("sql::fail"),
        "{charge}"
    );
    assert!(source("money * money_2").contains("sql::product_overflows"));
}
