//! Functions of real numbers. Those of a Float32 are computed as doubles, and rounded.

use std::hint::black_box;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::functions::math;
use datafusion::logical_expr::{Operator, ScalarUDF};

use super::function::Arguments;
use super::{case, float};
use crate::codegen::Lowered;
use crate::codegen::value::{Value, or_true};
use crate::column::Kind;
use crate::ir::{Op, Term, call};

/// A function of DataFusion's, and its twin on the device.
pub(super) struct Real {
    stock: fn() -> Arc<ScalarUDF>,
    twin: Op,
    /// The NaN that the host gives outside its domain.
    nan: fn() -> f64,
    /// Whether stock fails on a first and a last operand.
    fails: Option<fn(&Term, &Term) -> Term>,
}

const fn real(stock: fn() -> Arc<ScalarUDF>, twin: Op, nan: fn() -> f64) -> Real {
    Real {
        stock,
        twin,
        nan,
        fails: None,
    }
}

const REALS: [Real; 14] = [
    Real {
        fails: Some(|a, _| a.is_below(0)),
        ..real(math::sqrt, Op::Sqrt, || f64::NAN)
    },
    Real {
        fails: Some(|a, b| a.is(0) & b.is_below(0)),
        ..real(math::power, Op::Power, || {
            black_box(-1f64).powf(black_box(0.3))
        })
    },
    real(math::cbrt, Op::Cbrt, || f64::NAN),
    real(math::exp, Op::Exp, || f64::NAN),
    real(math::ln, Op::Ln, || black_box(-1f64).ln()),
    real(math::log2, Op::Log2, || black_box(-1f64).log2()),
    real(math::log10, Op::Log10, || black_box(-1f64).log10()),
    real(math::sin, Op::Sin, || black_box(f64::INFINITY).sin()),
    real(math::cos, Op::Cos, || black_box(f64::INFINITY).cos()),
    real(math::tan, Op::Tan, || black_box(f64::INFINITY).tan()),
    real(math::asin, Op::Asin, || black_box(2f64).asin()),
    real(math::acos, Op::Acos, || black_box(2f64).acos()),
    real(math::atan, Op::Atan, || f64::NAN),
    real(math::atan2, Op::Atan2, || f64::NAN),
];

impl Real {
    pub fn of(function: &ScalarUDF) -> Option<&'static Self> {
        REALS.iter().find(|real| *(real.stock)() == *function)
    }

    pub fn call(&self, arguments: &mut Arguments) -> Lowered<Value> {
        let values = floats(arguments)?;
        let (first, last, valid) = (
            &values[0],
            &values[values.len() - 1],
            Value::all_valid(&values),
        );
        if let Some(fails) = self.fails {
            arguments
                .builder
                .fail_if(&(or_true(&valid) & fails(&first.term, &last.term)));
        }
        let result = Term::apply(self.twin, values.iter().map(Term::from).collect()).to(first.kind);
        let term = call!(
            WithHostNan,
            result,
            first,
            last,
            (self.nan)().is_sign_negative()
        );
        Value::new(&first.data_type, term, valid)
    }
}

/// All the arguments, which must be floats of one type.
fn floats(arguments: &mut Arguments) -> Lowered<Vec<Value>> {
    let values = arguments.all()?;
    let is_other = |value: &&Value| !value.kind.is_float() || value.kind != values[0].kind;
    match values.iter().find(is_other) {
        Some(other) => arguments.refuse(other),
        None => Ok(values),
    }
}

/// `degrees` or `radians`, which multiply by one of these `factors`.
pub(super) fn scaled(arguments: &mut Arguments, factors: (f32, f64)) -> Lowered<Value> {
    let value = floats(arguments)?.remove(0);
    let factor = match value.kind {
        Kind::F32 => ScalarValue::from(factors.0),
        _ => ScalarValue::from(factors.1),
    };
    let factor = arguments.builder.literal(&factor)?;
    float::arithmetic(&value, Operator::Multiply, &factor)
}

pub(super) fn signum(arguments: &mut Arguments) -> Lowered<Value> {
    let value = floats(arguments)?.remove(0);
    let nan = match value.kind {
        Kind::F32 => call!(F32OfBits, f32::NAN.to_bits()),
        _ => f64::NAN.into(),
    };
    let x = &value.term;
    Value::of(
        &value.data_type,
        x.is(x).choose(x.is_above(0) - x.is_below(0), nan),
        [&value],
    )
}

pub(super) fn is_nan(arguments: &mut Arguments) -> Lowered<Value> {
    let [value] = arguments.values()?;
    if !value.data_type.is_numeric() || value.kind == Kind::I256 {
        return arguments.refuse(&value);
    }
    Value::of(&DataType::Boolean, value.term.is_not(&value), [&value])
}

pub(super) fn nanvl(arguments: &mut Arguments) -> Lowered<Value> {
    let [value, other] = &floats(arguments)?[..] else {
        return arguments.refuse_form("that number of arguments");
    };
    let is_nan = value.is_valid() & value.term.is_not(value);
    case::choose(&is_nan, other, value)
}
