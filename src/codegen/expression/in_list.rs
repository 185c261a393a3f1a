//! `IN` lists: a few comparisons, or a search of a sorted table.

use datafusion::arrow::array::make_view;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::InListExpr;

use super::compare::{expect_comparable, identical};
use super::{binary, literal_of, lower, null, refuse, tuple};
use crate::codegen::builder::Builder;
use crate::codegen::program::integer_of;
use crate::codegen::value::Value;
use crate::codegen::{Expr, Lowered};
use crate::column::Kind;
use crate::ir::call;

/// A list with more literals than this has them in a table.
const MOST_COMPARED: usize = 8;

pub(super) fn in_list(builder: &mut Builder, list: &InListExpr) -> Lowered<Value> {
    if let Some(found) = tuple::is_among(builder, list.expr(), list.list())? {
        return binary::not_if(found, list.negated());
    }
    let value = lower(builder, list.expr())?;
    let (mut literals, mut compared, mut has_null) = (Vec::new(), Vec::new(), false);
    for item in list.list() {
        match literal_of(item) {
            Some(literal) if literal.is_null() => has_null = true,
            Some(_) => literals.push(item),
            None => compared.push(item),
        }
    }
    let mut found = None;
    if literals.len() > MOST_COMPARED && value.kind != Kind::Bool {
        found = Some(search(builder, &value, &literals)?);
    } else {
        compared.extend(literals);
    }
    let items = compared.into_iter().map(Some);
    for item in items.chain(has_null.then_some(None)) {
        let test = |builder: &mut Builder| match item {
            Some(item) => {
                let item = lower(builder, item)?;
                identical(&value, &item)
            }
            None => null(&DataType::Boolean),
        };
        found = Some(match found {
            Some(found) => binary::logic(builder, &found, Operator::Or, test)?,
            None => test(builder)?,
        });
    }
    match found {
        Some(found) => binary::not_if(found, list.negated()),
        None => refuse("empty IN lists"),
    }
}

fn search(builder: &mut Builder, value: &Value, literals: &[&Expr]) -> Lowered<Value> {
    let mut items = Vec::new();
    for literal in literals.iter().copied().filter_map(literal_of) {
        expect_comparable(&value.data_type, &literal.data_type())?;
        items.push(match literal {
            ScalarValue::Dictionary(_, item) => item,
            item => item,
        });
    }
    let table = match value.kind {
        Kind::Text => text_table(&items),
        kind => number_table(&items, kind.held()),
    };
    let (Some(table), Ok(count)) = (table, u32::try_from(items.len())) else {
        return refuse(format!("this IN list of {}", value.data_type));
    };
    let sought = match value.kind {
        Kind::F32 => value.term.word(0).to(Kind::I32),
        Kind::F64 => value.term.word(0).to(Kind::I64),
        _ => value.term.clone(),
    };
    let found = call!(
        IsListed,
        sought,
        builder.constant(table),
        builder.word(count.into())
    );
    Value::of(&DataType::Boolean, found, [value])
}

/// Integers, or the bits of floats as signed integers, in ascending order.
fn number_table(items: &[&ScalarValue], kind: Kind) -> Option<Vec<u8>> {
    let number = |item: &&ScalarValue| match item {
        ScalarValue::Float32(x) => x.map(|x| x.to_bits().cast_signed().into()),
        ScalarValue::Float64(x) => x.map(|x| x.to_bits().cast_signed().into()),
        other => integer_of(other),
    };
    let mut numbers: Vec<i128> = items.iter().map(number).collect::<Option<_>>()?;
    numbers.sort_unstable();
    let bytes = |number: i128| number.to_le_bytes().into_iter().take(kind.bytes());
    Some(numbers.into_iter().flat_map(bytes).collect())
}

/// Views in ascending order, and then the bytes that they point to.
fn text_table(items: &[&ScalarValue]) -> Option<Vec<u8>> {
    let texts = items.iter().map(|item| match item {
        ScalarValue::Binary(bytes)
        | ScalarValue::LargeBinary(bytes)
        | ScalarValue::BinaryView(bytes)
        | ScalarValue::FixedSizeBinary(_, bytes) => bytes.as_deref(),
        other => other.try_as_str()?.map(str::as_bytes),
    });
    let mut texts: Vec<&[u8]> = texts.collect::<Option<_>>()?;
    texts.sort_unstable();
    let mut table = Vec::new();
    let mut distance = size_of::<u128>() * texts.len();
    for text in &texts {
        // The index of a view's buffer is the low half of its second word.
        table.extend(make_view(text, distance.try_into().ok()?, 0).to_le_bytes());
        distance += text.len();
    }
    table.extend(texts.concat());
    table.resize(table.len().next_multiple_of(size_of::<u64>()), 0);
    Some(table)
}
