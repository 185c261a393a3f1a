//! Arithmetic on whole numbers that follows the range of every result.
//!
//! The range picks the narrowest type to compute in, and drops the checks that cannot fail.

use datafusion::arrow::datatypes::DataType;

use super::refuse;
use crate::codegen::Lowered;
use crate::codegen::builder::Builder;
use crate::codegen::value::{Value, converted, kind_of};
use crate::column::{Kind, Range};

pub(super) const I32: Range = between(i32::MIN as i128, i32::MAX as i128);
pub(super) const I64: Range = between(i64::MIN as i128, i64::MAX as i128);
const I128: Range = between(i128::MIN, i128::MAX);

pub(super) const fn between(least: i128, greatest: i128) -> Range {
    Range { least, greatest }
}

pub(super) fn hull(a: Range, b: Range) -> Range {
    between(a.least.min(b.least), a.greatest.max(b.greatest))
}

/// The values of a type that is held as an integer.
pub(super) fn range_of(data_type: &DataType) -> Lowered<Range> {
    let range = kind_of(data_type)?.range();
    range.map_or_else(|| refuse(format!("arithmetic on {data_type}")), Ok)
}

fn holds(range: Range, number: i128) -> bool {
    between(number, number).is_within(range)
}

fn narrowest(range: Range) -> Kind {
    if range.is_within(I32) {
        Kind::I32
    } else if range.is_within(I64) {
        Kind::I64
    } else {
        Kind::I128
    }
}

/// The unsigned type in which arithmetic on `kind` wraps. C++ would make a narrower one signed.
pub(super) fn unsigned(kind: Kind) -> String {
    format!("u{}", 8 * kind.bytes().max(4))
}

/// What a row gets if a check fails.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum OnError {
    Fail,
    Null,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Op {
    Add,
    Subtract,
    Multiply,
}

impl Op {
    /// The range of the results, if they all fit in 128 bits.
    fn range(self, a: Range, b: Range) -> Option<Range> {
        let apply = match self {
            Self::Add => i128::checked_add,
            Self::Subtract => i128::checked_sub,
            Self::Multiply => i128::checked_mul,
        };
        corners(a, b, apply)
    }

    fn wrapped(self, a: &Int, b: &Int, kind: Kind) -> String {
        let symbol = match self {
            Self::Add => '+',
            Self::Subtract => '-',
            Self::Multiply => '*',
        };
        let unsigned = unsigned(kind);
        converted(kind, &format!("({unsigned}){a} {symbol} ({unsigned}){b}"))
    }
}

/// The range of a function that is monotonic in each of its operands.
fn corners(a: Range, b: Range, apply: fn(i128, i128) -> Option<i128>) -> Option<Range> {
    let edge = |x| {
        let (first, second) = (apply(x, b.least)?, apply(x, b.greatest)?);
        Some(between(first.min(second), first.max(second)))
    };
    Some(hull(edge(a.least)?, edge(a.greatest)?))
}

/// A number in the narrowest of `i32`, `i64` and `i128` that holds its range. It displays as C++.
///
/// On a row that is null, is excluded or has failed a check, it holds anything.
#[derive(Clone)]
pub(super) struct Int {
    code: String,
    pub range: Range,
    is_constant: bool,
}

impl std::fmt::Display for Int {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.code)
    }
}

/// A number in the source. It is a unit, a scale or a limit, and never a literal's own value.
pub(super) fn constant(number: i128) -> Int {
    let range = between(number, number);
    let (low, high) = (number as u64, (number >> 64) as u64);
    let code = match narrowest(range) {
        Kind::I32 => format!("(i32){number}"),
        Kind::I64 => format!("(i64){low}ull"),
        _ => format!("sql::from_words({low}ull, {high}ull)"),
    };
    Int {
        code,
        range,
        is_constant: true,
    }
}

/// A computation of one value. It gathers the validity of its operands and the checks on the way.
pub(super) struct Exact<'a> {
    pub builder: &'a mut Builder,
    valid: Vec<Option<String>>,
    failures: Vec<String>,
}

impl<'a> Exact<'a> {
    pub fn new(builder: &'a mut Builder) -> Self {
        Self {
            builder,
            valid: Vec::new(),
            failures: Vec::new(),
        }
    }

    /// The integer that holds `value`. The result is null where it is.
    pub fn operand(&mut self, value: &Value) -> Lowered<Int> {
        let all = range_of(&value.data_type)?;
        self.null_with(value);
        Ok(self.number(&value.code, value.range.unwrap_or(all)))
    }

    /// Makes the result null where `value` is.
    pub fn null_with(&mut self, value: &Value) {
        self.valid.push(value.valid.clone());
    }

    /// A number that came from a literal.
    pub fn argument(&mut self, number: i128) -> Int {
        let range = between(number, number);
        let mut code = self.builder.word(number as u64);
        if !range.is_within(I64) {
            let high = self.builder.word((number >> 64) as u64);
            code = format!("sql::from_words({code}, {high})");
        }
        self.number(code, range)
    }

    /// The number that `code` computes, which the caller knows to lie in `range`.
    pub fn number(&mut self, code: impl AsRef<str>, range: Range) -> Int {
        Int {
            code: self.builder.variable(narrowest(range), code),
            range,
            is_constant: false,
        }
    }

    /// Adds a check, which fails where `condition` holds.
    pub fn fail_if(&mut self, condition: String) {
        self.failures.push(format!("({condition})"));
    }

    /// Checks that `a` lies in `limit`.
    pub fn within(&mut self, a: &Int, limit: Range) -> Int {
        if a.range.is_within(limit) {
            return a.clone();
        }
        if a.range.least < limit.least {
            self.fail_if(format!("{a} < {}", constant(limit.least)));
        }
        if a.range.greatest > limit.greatest {
            self.fail_if(format!("{a} > {}", constant(limit.greatest)));
        }
        let clamp = |end: i128| end.clamp(limit.least, limit.greatest);
        let range = between(clamp(a.range.least), clamp(a.range.greatest));
        self.number(&a.code, range)
    }

    /// `a` as Rust's `as` makes it an integer of `kind`.
    pub fn wrap(&mut self, a: &Int, kind: Kind) -> Int {
        match kind.range().filter(|all| !a.range.is_within(*all)) {
            Some(all) => self.number(converted(kind, &a.to_string()), all),
            None => a.clone(),
        }
    }

    /// Applies `op`, and checks that the result fits in 128 bits.
    pub fn apply(&mut self, op: Op, a: &Int, b: &Int) -> Int {
        if let Some(range) = op.range(a.range, b.range) {
            return self.number(op.wrapped(a, b, narrowest(range)), range);
        }
        let result = self.number(op.wrapped(a, b, Kind::I128), I128);
        let name = match op {
            Op::Add => "sum",
            Op::Subtract => "difference",
            Op::Multiply => "product",
        };
        self.builder.include("integers.cuh");
        self.fail_if(format!("sql::{name}_overflows({a}, {b}, {result})"));
        result
    }

    /// Applies `op`, and wraps the result to `kind`.
    pub fn wrapping(&mut self, op: Op, a: &Int, b: &Int, kind: Kind) -> Int {
        let all = kind.range().unwrap_or(I128);
        match op.range(a.range, b.range) {
            Some(range) if range.is_within(all) => self.apply(op, a, b),
            _ => self.number(op.wrapped(a, b, kind), all),
        }
    }

    pub fn add(&mut self, a: &Int, b: &Int) -> Int {
        self.apply(Op::Add, a, b)
    }

    pub fn subtract(&mut self, a: &Int, b: &Int) -> Int {
        self.apply(Op::Subtract, a, b)
    }

    /// `a` times a positive constant.
    pub fn times(&mut self, a: &Int, factor: i128) -> Int {
        self.times_within(a, factor, I128)
    }

    /// The same, with a check that the product lies in `limit`, which holds 0.
    pub fn times_within(&mut self, a: &Int, factor: i128, limit: Range) -> Int {
        let a = self.within(a, between(limit.least / factor, limit.greatest / factor));
        match factor {
            1 => a,
            _ => self.apply(Op::Multiply, &a, &constant(factor)),
        }
    }

    /// Checks that `a / b` does not overflow a type whose values are `limit`.
    pub fn check_quotient(&mut self, a: &Int, b: &Int, limit: Range) {
        if holds(a.range, limit.least) && holds(b.range, -1) {
            self.fail_if(format!("({a} == {}) & ({b} == -1)", constant(limit.least)));
        }
    }

    /// `a / b` toward zero, wrapped to `limit`, which holds both. It checks that `b` is not 0.
    pub fn quotient(&mut self, a: &Int, b: &Int, limit: Range) -> Int {
        if holds(b.range, 0) {
            self.fail_if(format!("{b} == 0"));
        }
        let range = if b.range.least >= 0 {
            let divisors = between(b.range.least.max(1), b.range.greatest.max(1));
            corners(a.range, divisors, i128::checked_div)
        } else {
            corners(a.range, between(-1, 1), i128::checked_div)
        };
        let range = range.filter(|range| range.is_within(limit));
        let range = range.unwrap_or(limit);
        let kind = narrowest(hull(range, hull(a.range, b.range)));
        let divisor = Some(b.range.least).filter(|least| *least == b.range.greatest);
        let code = match divisor {
            Some(1) => return a.clone(),
            Some(2..) if kind != Kind::I128 && b.is_constant => format!("{a} / {b}"),
            Some(divisor @ 2..) if kind != Kind::I128 => {
                // A multiplication costs a tenth of a division.
                let shift = (divisor - 1).ilog2();
                let multiplier = (1u128 << (64 + shift)).div_ceil(divisor as u128);
                let multiplier = self.builder.word(multiplier as u64);
                let shift = self.builder.word(shift.into());
                self.builder.include("integers.cuh");
                format!("sql::quotient_by({a}, {multiplier}, {shift})")
            }
            _ => {
                self.builder.include("integers.cuh");
                format!("sql::quotient(({0}){a}, ({0}){b})", kind.name())
            }
        };
        self.number(code, range)
    }

    /// `a % b`, with the sign of `a`. It checks that `b` is not 0.
    pub fn remainder(&mut self, a: &Int, b: &Int, limit: Range) -> Int {
        let quotient = self.quotient(a, b, limit);
        let largest = b.range.greatest.max(b.range.least.saturating_neg());
        let largest = (largest - i128::from(b.range.least > i128::MIN)).max(0);
        let (least, greatest) = (a.range.least, a.range.greatest);
        let range = between(least.clamp(-largest, 0), greatest.clamp(0, largest));
        self.left_over(a, b, &quotient, range)
    }

    fn left_over(&mut self, a: &Int, b: &Int, quotient: &Int, range: Range) -> Int {
        let unsigned = unsigned(narrowest(range));
        let code = format!("({unsigned}){a} - ({unsigned}){quotient} * ({unsigned}){b}");
        self.number(code, range)
    }

    /// `a` over a positive constant, toward zero.
    pub fn over(&mut self, a: &Int, divisor: i128) -> Int {
        self.quotient(a, &constant(divisor), I128)
    }

    /// `a` over a positive constant, to the nearest, and halves away from zero.
    pub fn rounded_over(&mut self, a: &Int, divisor: i128) -> Int {
        if divisor == 1 {
            return a.clone();
        }
        let quotient = self.over(a, divisor);
        let range = between(1 - divisor, divisor - 1);
        let rest = self.left_over(a, &constant(divisor), &quotient, range);
        let half = constant(divisor / 2);
        let step = format!("({rest} >= {half}) - ({rest} <= -{half})");
        let step = self.number(step, between(-1, 1));
        self.add(&quotient, &step)
    }

    /// `a` over `divisor`, which is one positive number, rounded down.
    pub fn floor_quotient(&mut self, a: &Int, divisor: &Int) -> Int {
        let (least, greatest, by) = (a.range.least, a.range.greatest, divisor.range.least);
        if least >= 0 || by == 1 {
            return self.quotient(a, divisor, I128);
        }
        // The complement of a negative number's quotient is the quotient of its complement.
        let sign = self.number(format!("-({a} < 0)"), between(-1, 0));
        let size = self.number(format!("{a} ^ {sign}"), between(0, greatest.max(!least)));
        let quotient = self.quotient(&size, divisor, I128);
        let range = between(least.div_euclid(by), greatest.div_euclid(by));
        self.number(format!("{quotient} ^ {sign}"), range)
    }

    /// `a` over a positive constant, rounded down.
    pub fn floor_over(&mut self, a: &Int, divisor: i128) -> Int {
        self.floor_quotient(a, &constant(divisor))
    }

    /// What [`Self::floor_over`] leaves, which is never negative.
    pub fn modulo(&mut self, a: &Int, divisor: i128) -> Int {
        let quotient = self.floor_over(a, divisor);
        self.left_over(a, &constant(divisor), &quotient, between(0, divisor - 1))
    }

    /// Checks that `result` fits in `data_type`, and makes it a value of that type.
    pub fn finish(
        mut self,
        result: &Int,
        data_type: &DataType,
        on_error: OnError,
    ) -> Lowered<Value> {
        let all = range_of(data_type)?;
        let result = self.within(result, all);
        let mut valid = self.builder.all(&self.valid);
        if !self.failures.is_empty() {
            let failed = self.builder.variable(Kind::Bool, self.failures.join(" | "));
            valid = on_failure(self.builder, valid, &failed, on_error);
        }
        Ok(Value {
            range: Some(result.range).filter(|range| *range != all),
            ..self.builder.value(data_type, result.code, valid)?
        })
    }
}

/// The validity of a result whose operands are `valid`, and whose check fails where the variable
/// `failed` is true.
pub(super) fn on_failure(
    builder: &mut Builder,
    valid: Option<String>,
    failed: &str,
    on_error: OnError,
) -> Option<String> {
    let is_valid = valid.as_deref().unwrap_or("true");
    if on_error == OnError::Null {
        return Some(builder.variable(Kind::Bool, format!("{is_valid} & !{failed}")));
    }
    builder.fail_if(&format!("{is_valid} & {failed}"));
    valid
}
