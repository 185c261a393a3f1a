//! Comparisons.

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::Operator;

use super::exact::I64;
use super::function::Arguments;
use super::{choose, plain, refuse};
use crate::codegen::Lowered;
use crate::codegen::builder::Builder;
use crate::codegen::value::Value;
use crate::column::Kind;

/// An SQL comparison operator, under which -0.0 equals 0.0.
pub(super) fn compare(builder: &mut Builder, a: &Value, op: Operator, b: &Value) -> Lowered<Value> {
    let symbol = match op {
        Operator::NotEq => "!=",
        Operator::Lt => "<",
        Operator::LtEq => "<=",
        Operator::Gt => ">",
        Operator::GtEq => ">=",
        _ => "==",
    };
    let holds = relation(builder, a, symbol, b, true)?;
    let sign = match op {
        Operator::IsDistinctFrom => "!",
        Operator::IsNotDistinctFrom => "",
        _ => return Ok(holds),
    };
    let both_null = format!("!({} | {})", a.is_valid(), b.is_valid());
    let code = format!("{sign}({} | {both_null})", holds.is_true());
    builder.value(&DataType::Boolean, code, None)
}

/// The equality of `IN`, `CASE` and `nullif`, under which floats are equal if their bits are.
pub(super) fn identical(builder: &mut Builder, a: &Value, b: &Value) -> Lowered<Value> {
    relation(builder, a, "==", b, false)
}

/// Checks that values of two types are held alike.
pub(super) fn expect_comparable(a: &DataType, b: &DataType) -> Lowered<()> {
    let (a, b) = (plain(a), plain(b));
    if (a == b || a.is_string() && b.is_string()) && Kind::of(a) != Some(Kind::I256) {
        return Ok(());
    }
    refuse(format!("comparisons of {a} with {b}"))
}

fn relation(
    builder: &mut Builder,
    a: &Value,
    symbol: &str,
    b: &Value,
    zeros_are_equal: bool,
) -> Lowered<Value> {
    expect_comparable(&a.data_type, &b.data_type)?;
    let (x, y) = (&a.code, &b.code);
    let fits_a_word = |value: &Value| value.range.is_some_and(|range| range.is_within(I64));
    let code = match (a.kind, symbol) {
        (Kind::Text, "==") => format!("sql::equal({x}, {y})"),
        (Kind::Text, "!=") => format!("!sql::equal({x}, {y})"),
        (Kind::Text, _) => format!("sql::compare({x}, {y}) {symbol} 0"),
        (Kind::F32 | Kind::F64, _) => {
            builder.include("floats.cuh");
            // Stock does not look for zeros inside a dictionary.
            let place = |value: &Value| match zeros_are_equal && value.data_type.is_floating() {
                true => format!("sql::place_in_comparison({})", value.code),
                false => format!("sql::place_in_order({})", value.code),
            };
            format!("{} {symbol} {}", place(a), place(b))
        }
        (Kind::I128, _) if fits_a_word(a) && fits_a_word(b) => {
            format!("(i64){x} {symbol} (i64){y}")
        }
        _ => format!("{x} {symbol} {y}"),
    };
    let valid = builder.all([&a.valid, &b.valid]);
    builder.value(&DataType::Boolean, code, valid)
}

pub(super) fn null_if(builder: &mut Builder, value: Value, other: &Value) -> Lowered<Value> {
    let is_equal = identical(builder, &value, other)?.is_true();
    let valid = builder.variable(Kind::Bool, format!("{} & !{is_equal}", value.is_valid()));
    Ok(Value {
        valid: Some(valid),
        ..value
    })
}

/// `greatest` or `least`, which skip nulls. A value takes the lead if it stands in the relation `symbol` to it.
pub(super) fn extreme(arguments: &mut Arguments, symbol: &str) -> Lowered<Value> {
    let (mut values, builder) = (arguments.all()?, &mut *arguments.builder);
    let first = values.remove(0);
    values.iter().try_fold(first, |lead, value| {
        let beats = relation(builder, value, symbol, &lead, false)?.code;
        let beats = format!("({} & (!{} | {beats}))", value.is_valid(), lead.is_valid());
        let is_nullable = lead.valid.is_some() && value.valid.is_some();
        let chosen = choose(builder, &beats, value, &lead)?;
        Ok(Value {
            valid: chosen.valid.filter(|_| is_nullable),
            ..chosen
        })
    })
}
