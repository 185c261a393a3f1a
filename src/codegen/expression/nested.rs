//! Reads lists, maps and structs, which [are strings of bytes](crate::column::nested).

use std::hint::black_box;

use datafusion::arrow::datatypes::{DataType, Fields};
use datafusion::common::ScalarValue;
use datafusion::physical_expr::expressions::CastExpr;

use super::exact::between;
use super::function::Arguments;
use super::{literal_of, lower_any, plain, refuse, retyped};
use crate::codegen::builder::Builder;
use crate::codegen::derived::built_text;
use crate::codegen::value::{Value, kind_of};
use crate::codegen::{Expr, Lowered};
use crate::column::Kind;
use crate::column::nested::{WORD_BYTES, element_of, slots_of, width_of};
use crate::ir::{Term, call};

fn word_at(bytes: &Term, at: impl Into<Term>) -> Term {
    call!(WordAt, bytes, at.into())
}

/// The value of `data_type` in the slot at `slot` of `bytes`. If it is a string, that starts at `start`.
fn in_slot(bytes: &Term, slot: Term, start: Term, data_type: &DataType) -> Lowered<Term> {
    let kind = kind_of(data_type)?;
    if kind == Kind::Text {
        return Ok(call!(Slice, bytes, start, word_at(bytes, slot)));
    }
    let words = Vec::from_iter((0..kind.words()).map(|word| word_at(bytes, &slot + 8 * word)));
    Ok(match kind {
        Kind::Bool => (&words[0] & 0xff).is_not(0),
        _ => Term::of_words(kind, &words),
    })
}

/// The field at `index` of the struct with these `bytes`.
pub(in crate::codegen) fn field(bytes: &Term, fields: &Fields, index: usize) -> Lowered<Value> {
    let ((slots, head_bytes), data_type) = (slots_of(fields), fields[index].data_type());
    let start = slots[index]
        .previous
        .map_or_else(|| head_bytes.into(), |slot| word_at(bytes, slot));
    let valid = (word_at(bytes, index / 8) & (1_u64 << (index % 8))).is_not(0);
    Value::new(
        data_type,
        in_slot(bytes, slots[index].start.into(), start, data_type)?,
        Some(valid),
    )
}

/// A list or a map.
pub(in crate::codegen) struct List<'a> {
    value: &'a Value,
    element: &'a DataType,
    pub count: Term,
    has_nulls: Term,
}

impl<'a> List<'a> {
    pub fn of(value: &'a Value) -> Lowered<Self> {
        let Some(element) = element_of(&value.data_type) else {
            return refuse(format!("the elements of {}", value.data_type));
        };
        let head = value
            .is_valid()
            .or_zero(&word_at(&value.term, 0).to(Kind::U32));
        Ok(Self {
            value,
            element: element.data_type(),
            count: (&head >> 1).to(Kind::U64),
            has_nulls: (head & 1).is_not(0),
        })
    }

    fn width(&self) -> usize {
        width_of(self.element)
    }

    /// The element at the place `at`, which is null if there is none.
    pub fn element(&self, at: &Term) -> Lowered<Value> {
        let (at, count) = (at.to(Kind::U64), &self.count);
        let bytes = &at.is_below(count).or_zero(&self.value.term);
        let slot =
            &at * if self.width() == 0 {
                WORD_BYTES
            } else {
                self.width()
            } + WORD_BYTES;
        let start = at.is(0).choose(
            count * WORD_BYTES + WORD_BYTES,
            word_at(bytes, &at * WORD_BYTES),
        );
        let flag = word_at(bytes, bytes.word(0).to(Kind::U32) - count + &at) & 0xff;
        let valid = at.is_below(count) & (!&self.has_nulls | flag.is_not(0));
        Value::new(
            self.element,
            in_slot(bytes, slot, start, self.element)?,
            Some(valid),
        )
    }
}

/// Whether values of the type `from` have the bytes that they would have as `to`.
fn is_same_form(from: &DataType, to: &DataType) -> bool {
    use DataType::{FixedSizeList, LargeList, List};
    match (from, to) {
        (List(from) | LargeList(from) | FixedSizeList(from, _), List(to) | LargeList(to)) => {
            (to.is_nullable() || !from.is_nullable())
                && is_same_form(from.data_type(), to.data_type())
        }
        _ => from == to || (plain(from).is_string() && to.is_string()),
    }
}

pub(super) fn cast(value: Value, to: &DataType) -> Lowered<Value> {
    match is_same_form(&value.data_type, to) {
        true => Ok(retyped(value, to)),
        false => refuse(format!("casts of {} to {to}", value.data_type)),
    }
}

/// `value` as the bytes that an equal element of `data_type` has.
fn as_element(value: &Value, data_type: &DataType) -> Lowered<Term> {
    let (from, to) = (plain(&value.data_type), plain(data_type));
    if !(from == to || (from.is_string() && to.is_string()))
        || to.is_null()
        || to.is_nested()
        || value.kind.is_float()
    {
        return refuse(format!("a search for {from} among {to}"));
    }
    match width_of(to) {
        0 => Ok(value.term.clone()),
        width @ ..=8 => {
            let word = value.term.word(0) & (u64::MAX >> (64 - 8 * width));
            Ok(call!(TextOfWords, (&word << 32) | width, word >> 32))
        }
        _ => refuse(format!("a search among {to}")),
    }
}

/// `get_field`: a struct's field, or a map's value, and so on for each key.
pub(super) fn get_field(arguments: &mut Arguments, _: &DataType) -> Lowered<Value> {
    let mut value = arguments.nested(0)?;
    for index in 1..arguments.exprs.len() {
        let Some(key) = literal_of(&arguments.exprs[index]).filter(|key| !key.is_null()) else {
            return arguments.refuse_form("a key that is not a literal");
        };
        let entries = element_of(&value.data_type).map(|entry| entry.data_type());
        value = match (&value.data_type, entries) {
            (DataType::Struct(fields), _) => match key
                .try_as_str()
                .flatten()
                .and_then(|name| fields.find(name))
            {
                Some((index, _)) => field(&value.term, fields, index)?,
                None => return arguments.refuse_form("that key"),
            },
            // Stock fails on a key of any other type.
            (DataType::Map(..), Some(DataType::Struct(fields)))
                if *fields[0].data_type() == key.data_type() =>
            {
                let wanted = as_element(&arguments.value(index)?, fields[0].data_type())?;
                let (slots, head_bytes) = slots_of(fields);
                let start = if slots[0].width == 0 {
                    head_bytes
                } else {
                    slots[0].start
                };
                let map = value.is_valid().or_zero(&value.term);
                field(
                    &call!(FindEntry, map, slots[0].width, start, wanted),
                    fields,
                    1,
                )?
            }
            _ => return arguments.refuse(&value),
        };
    }
    Ok(value)
}

/// `array_element`. Places count from 1, and from the end if they are negative.
pub(super) fn array_element(arguments: &mut Arguments, _: &DataType) -> Lowered<Value> {
    let (value, index) = (arguments.list(0)?, arguments.value(1)?);
    let (list, place) = (List::of(&value)?, index.term.to(Kind::I64));
    let is_narrow = index
        .bounds()
        .is_some_and(|range| range.is_within(super::exact::I32));
    if index.data_type != DataType::Int64 || matches!(value.data_type, DataType::FixedSizeList(..))
    {
        return arguments.refuse(&value);
    } else if matches!(value.data_type, DataType::List(_)) && !is_narrow {
        let is_wide = place.to(Kind::I32).to(Kind::I64).is_not(&place);
        arguments
            .builder
            .fail_if(&(value.is_valid() & index.is_valid() & is_wide));
    }
    let at = place.is_below(0).choose(&place + &list.count, &place - 1);
    list.element(&index.is_valid().choose(at, u64::MAX))
}

/// `array_length`, or `cardinality` if it `counts_all` the levels.
pub(super) fn length(arguments: &mut Arguments, counts_all: bool, to: &DataType) -> Lowered<Value> {
    let value = arguments.nested(0)?;
    let (list, is_map) = (
        List::of(&value)?,
        matches!(value.data_type, DataType::Map(..)),
    );
    let is_first = |level: &Expr| literal_of(level) == Some(&ScalarValue::Int64(Some(1)));
    let is_taken = match counts_all {
        true => {
            !matches!(value.data_type, DataType::FixedSizeList(..))
                && (is_map || !list.element.is_list())
        }
        false => !is_map && arguments.exprs[1..].iter().all(is_first),
    };
    if !is_taken {
        return arguments.refuse(&value);
    }
    Ok(Value {
        range: Some(between(0, i32::MAX.into())),
        ..Value::of(to, list.count, [&value])?
    })
}

pub(super) fn is_empty(arguments: &mut Arguments, to: &DataType) -> Lowered<Value> {
    let value = arguments.list(0)?;
    Value::of(to, List::of(&value)?.count.is(0), [&value])
}

pub(super) fn has(arguments: &mut Arguments, to: &DataType) -> Lowered<Value> {
    let (value, wanted) = (arguments.list(0)?, arguments.value(1)?);
    let list = List::of(&value)?;
    let place = call!(
        FindElement,
        &value,
        list.width(),
        as_element(&wanted, list.element)?
    );
    Value::of(to, place.is_at_least(0), [&value, &wanted])
}

/// `array_has_all`, or `array_has_any`.
pub(super) fn has_some(
    arguments: &mut Arguments,
    needs_all: bool,
    to: &DataType,
) -> Lowered<Value> {
    let values = [arguments.list(0)?, arguments.list(1)?];
    let lists = [List::of(&values[0])?, List::of(&values[1])?];
    // With such a literal, stock gives a null list an answer too.
    let has_none = |expr: &Expr| {
        let list = literal_of(expr).and_then(|list| list.to_array().ok());
        list.is_some_and(|list| {
            list.to_data()
                .child_data()
                .iter()
                .all(|values| values.is_empty())
                || list.is_null(0)
        })
    };
    let element = plain(lists[0].element);
    if element != plain(lists[1].element)
        || element.is_nested()
        || element.is_floating()
        || arguments.exprs.iter().any(has_none)
    {
        return arguments.refuse(&values[0]);
    }
    Value::of(
        to,
        call!(
            HasElements,
            &values[0],
            &values[1],
            lists[0].width(),
            needs_all
        ),
        &values,
    )
}

/// `string_to_array`.
pub(super) fn split(arguments: &mut Arguments, to: &DataType) -> Lowered<Value> {
    let (text, delimiter) = (arguments.string(0)?, arguments.string(1)?);
    if arguments.exprs.len() > 2 || delimiter.valid.is_some() {
        return arguments.refuse_form("a delimiter that may be null, or a text for nulls");
    }
    built_text(arguments.builder, to, text.valid.clone(), |out| {
        call!(WriteSplit, out, &text, &delimiter)
    })
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Distance {
    Euclidean,
    Cosine,
    InnerProduct,
}

/// The list of floats that `expr` is, or casts to doubles.
fn vector(builder: &mut Builder, expr: &Expr) -> Lowered<Value> {
    let floats =
        |of: &DataType| element_of(of).is_some_and(|element| element.data_type().is_floating());
    let schema = builder.schema();
    let source = expr.downcast_ref().map(CastExpr::expr);
    let source = source.filter(|source| source.data_type(schema).is_ok_and(|of| floats(&of)));
    let value = lower_any(builder, source.unwrap_or(expr))?;
    let is_wide = element_of(&expr.data_type(builder.schema())?)
        .is_some_and(|it| *it.data_type() == DataType::Float64);
    match floats(&value.data_type) && is_wide {
        true => Ok(value),
        false => refuse(format!("distances of {}", value.data_type)),
    }
}

pub(super) fn distance(arguments: &mut Arguments, kind: Distance, to: &DataType) -> Lowered<Value> {
    let [first, second] = arguments.exprs else {
        return arguments.refuse_form("that number of arguments");
    };
    let types = [first, second].map(|expr| expr.data_type(arguments.builder.schema()).ok());
    if !matches!(
        types,
        [Some(DataType::List(_)), Some(DataType::List(_))]
            | [Some(DataType::LargeList(_)), Some(DataType::LargeList(_))]
    ) {
        return arguments.refuse_form("two kinds of lists");
    }
    let values = [
        vector(arguments.builder, first)?,
        vector(arguments.builder, second)?,
    ];
    let (a, b) = (&List::of(&values[0])?, &List::of(&values[1])?);
    let are_lists = values[0].is_valid() & values[1].is_valid();
    let mut valid = &are_lists & !(&a.has_nulls | &b.has_nulls);
    let checked = if kind == Distance::Euclidean {
        &valid
    } else {
        &are_lists
    };
    arguments
        .builder
        .fail_if(&(checked & a.count.is_not(&b.count)));
    let is_negative = (black_box(f64::INFINITY) * black_box(0.)).is_sign_negative();
    let is_product = kind != Distance::Euclidean;
    let sum = |a: &List, b: &List| {
        call!(
            VectorSum,
            a.value,
            a.width(),
            b.value,
            b.width(),
            is_product,
            is_negative
        )
    };
    let like_host =
        |result: Term, a: &Term, b: &Term| call!(WithHostNan, result, a, b, is_negative);
    let root = |square: &Term| like_host(call!(Sqrt, square), square, square);
    let term = match kind {
        Distance::Euclidean => root(&sum(a, b)),
        Distance::InnerProduct => sum(a, b),
        Distance::Cosine => {
            let (product, squares) = (sum(a, b), [sum(a, a), sum(b, b)]);
            valid = valid & squares[0].is_not(0) & squares[1].is_not(0);
            let [a, b] = squares.each_ref().map(root);
            let lengths = like_host(&a * &b, &a, &b);
            let cosine = like_host(&product / &lengths, &product, &lengths);
            like_host(Term::from(1) - &cosine, &cosine, &cosine)
        }
    };
    Value::new(to, term, Some(valid))
}
