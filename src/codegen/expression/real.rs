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
use crate::codegen::value::Value;
use crate::column::Kind;

/// A function of DataFusion's, and its twin in CUDA or in `kernels/sql/reals.cuh`.
pub(super) struct Real {
    stock: fn() -> Arc<ScalarUDF>,
    twin: &'static str,
    /// The NaN that the host gives outside its domain.
    nan: fn() -> f64,
    /// C++ for the operands `a` and `b` on which stock fails.
    fails: Option<fn(&str, &str) -> String>,
}

const fn real(stock: fn() -> Arc<ScalarUDF>, twin: &'static str, nan: fn() -> f64) -> Real {
    Real {
        stock,
        twin,
        nan,
        fails: None,
    }
}

const REALS: [Real; 14] = [
    Real {
        fails: Some(|a, _| format!("{a} < 0")),
        ..real(math::sqrt, "sqrt", || f64::NAN)
    },
    Real {
        fails: Some(|a, b| format!("({a} == 0) & ({b} < 0)")),
        ..real(math::power, "sql::exact_pow", || {
            black_box(-1f64).powf(black_box(0.3))
        })
    },
    real(math::cbrt, "sql::exact_cbrt", || f64::NAN),
    real(math::exp, "exp", || f64::NAN),
    real(math::ln, "log", || black_box(-1f64).ln()),
    real(math::log2, "sql::exact_log2", || black_box(-1f64).log2()),
    real(math::log10, "sql::exact_log10", || black_box(-1f64).log10()),
    real(math::sin, "sin", || black_box(f64::INFINITY).sin()),
    real(math::cos, "cos", || black_box(f64::INFINITY).cos()),
    real(math::tan, "tan", || black_box(f64::INFINITY).tan()),
    real(math::asin, "asin", || black_box(2f64).asin()),
    real(math::acos, "acos", || black_box(2f64).acos()),
    real(math::atan, "atan", || f64::NAN),
    real(math::atan2, "atan2", || f64::NAN),
];

impl Real {
    pub fn of(function: &ScalarUDF) -> Option<&'static Self> {
        REALS.iter().find(|real| *(real.stock)() == *function)
    }

    pub fn call(&self, arguments: &mut Arguments) -> Lowered<Value> {
        let values = floats(arguments)?;
        let (builder, first) = (&mut *arguments.builder, &values[0]);
        let (a, b) = (&first.code, &values[values.len() - 1].code);
        let valid = builder.all(values.iter().map(|value| &value.valid));
        if let Some(fails) = self.fails {
            builder.fail_if(&format!(
                "{} & ({})",
                valid.as_deref().unwrap_or("true"),
                fails(a, b)
            ));
        }
        builder.include("reals.cuh");
        let operands = Vec::from_iter(values.iter().map(|value| format!("(f64){}", value.code)));
        let result = format!(
            "({}){}({})",
            first.kind.name(),
            self.twin,
            operands.join(", ")
        );
        let negative = (self.nan)().is_sign_negative();
        let code = format!("sql::with_host_nan<{negative}>({result}, {a}, {b})");
        builder.value(&first.data_type, code, valid)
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
    float::arithmetic(arguments.builder, &value, Operator::Multiply, &factor)
}

pub(super) fn signum(arguments: &mut Arguments) -> Lowered<Value> {
    let Value {
        code: x,
        kind,
        data_type,
        valid,
        ..
    } = floats(arguments)?.remove(0);
    arguments.builder.include("floats.cuh");
    let (name, sign) = (kind.name(), format!("({x} > 0) - ({x} < 0)"));
    let code =
        format!("{x} == {x} ? ({name})({sign}) : bit_cast<{name}>(sql::Format<{name}>::QUIET_NAN)");
    arguments.builder.value(&data_type, code, valid)
}

pub(super) fn is_nan(arguments: &mut Arguments) -> Lowered<Value> {
    let [value] = arguments.values()?;
    if !value.data_type.is_numeric() || value.kind == Kind::I256 {
        return arguments.refuse(&value);
    }
    arguments.builder.value(
        &DataType::Boolean,
        format!("{0} != {0}", value.code),
        value.valid,
    )
}

pub(super) fn nanvl(arguments: &mut Arguments) -> Lowered<Value> {
    let [value, other] = &floats(arguments)?[..] else {
        return arguments.refuse_form("that number of arguments");
    };
    let is_nan = format!("({} & ({1} != {1}))", value.is_valid(), value.code);
    case::choose(arguments.builder, &is_nan, other, value)
}
