//! Arithmetic on whole numbers that follows the range of every result.
//!
//! The range picks the narrowest type to compute in, and drops the checks that cannot fail.

use datafusion::arrow::datatypes::DataType;

use super::refuse;
use crate::codegen::Lowered;
use crate::codegen::builder::Builder;
use crate::codegen::value::{Value, kind_of, or_true};
use crate::column::{Kind, Range};
use crate::ir::{Term, call};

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

    fn wrapped(self, a: &Int, b: &Int, kind: Kind) -> Term {
        let (a, b) = (a.to(kind.held()), b.to(kind.held()));
        let result = match self {
            Self::Add => a + b,
            Self::Subtract => a - b,
            Self::Multiply => a * b,
        };
        result.to(kind)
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

/// A number in the narrowest of `i32`, `i64` and `i128` that holds its range.
///
/// On a row that is null, is excluded or has failed a check, it holds anything.
#[derive(Clone)]
pub(super) struct Int {
    pub term: Term,
    pub range: Range,
}

impl std::ops::Deref for Int {
    type Target = Term;

    fn deref(&self) -> &Term {
        &self.term
    }
}

impl From<&Int> for Term {
    fn from(number: &Int) -> Self {
        number.term.clone()
    }
}

/// The number that `term` computes, which the caller knows to lie in `range`.
pub(super) fn number(term: impl Into<Term>, range: Range) -> Int {
    let term = term.into().to(narrowest(range));
    Int { term, range }
}

/// A number in the program. It is a unit, a scale or a limit, and never a literal's own value.
pub(super) fn constant(value: i128) -> Int {
    number(Term::number(Kind::I128, value), between(value, value))
}

/// A computation of one value. It gathers the validity of its operands and the checks on the way.
pub(super) struct Exact<'a> {
    pub builder: &'a mut Builder,
    valid: Vec<Option<Term>>,
    failures: Vec<Term>,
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
        Ok(number(value, value.range.unwrap_or(all)))
    }

    /// Makes the result null where `value` is.
    pub fn null_with(&mut self, value: &Value) {
        self.valid.push(value.valid.clone());
    }

    /// A number that came from a literal.
    pub fn argument(&mut self, value: i128) -> Int {
        let range = between(value, value);
        let mut term = self.builder.word(value as u64);
        if !range.is_within(I64) {
            term = call!(I128OfWords, term, self.builder.word((value >> 64) as u64));
        }
        number(term, range)
    }

    /// Adds a check, which fails where `condition` holds.
    pub fn fail_if(&mut self, condition: Term) {
        self.failures.push(condition);
    }

    /// Checks that `a` lies in `limit`.
    pub fn within(&mut self, a: &Int, limit: Range) -> Int {
        if a.range.is_within(limit) {
            return a.clone();
        }
        if a.range.least < limit.least {
            self.fail_if(a.is_below(&constant(limit.least)));
        }
        if a.range.greatest > limit.greatest {
            self.fail_if(a.is_above(&constant(limit.greatest)));
        }
        let clamp = |end: i128| end.clamp(limit.least, limit.greatest);
        let range = between(clamp(a.range.least), clamp(a.range.greatest));
        number(a, range)
    }

    /// `a` as Rust's `as` makes it an integer of `kind`.
    pub fn wrap(&mut self, a: &Int, kind: Kind) -> Int {
        match kind.range().filter(|all| !a.range.is_within(*all)) {
            Some(all) => number(a.to(kind), all),
            None => a.clone(),
        }
    }

    /// Applies `op`, and checks that the result fits in 128 bits.
    pub fn apply(&mut self, op: Op, a: &Int, b: &Int) -> Int {
        if let Some(range) = op.range(a.range, b.range) {
            return number(op.wrapped(a, b, narrowest(range)), range);
        }
        let result = number(op.wrapped(a, b, Kind::I128), I128);
        self.fail_if(match op {
            Op::Add => call!(SumOverflows, a, b, &result),
            Op::Subtract => call!(SumOverflows, b, &result, a),
            Op::Multiply => call!(ProductOverflows, a, b, &result),
        });
        result
    }

    /// Applies `op`, and wraps the result to `kind`.
    pub fn wrapping(&mut self, op: Op, a: &Int, b: &Int, kind: Kind) -> Int {
        let all = kind.range().unwrap_or(I128);
        match op.range(a.range, b.range) {
            Some(range) if range.is_within(all) => self.apply(op, a, b),
            _ => number(op.wrapped(a, b, kind), all),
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
            self.fail_if(a.is(&constant(limit.least)) & b.is(-1));
        }
    }

    /// `a / b` toward zero, wrapped to `limit`, which holds both. It checks that `b` is not 0.
    pub fn quotient(&mut self, a: &Int, b: &Int, limit: Range) -> Int {
        if holds(b.range, 0) {
            self.fail_if(b.is(0));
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
        let term = match divisor {
            Some(1) => return a.clone(),
            Some(2..) if kind != Kind::I128 && b.constant().is_some() => a.to(kind) / b.to(kind),
            Some(divisor @ 2..) if kind != Kind::I128 => {
                // A multiplication costs a tenth of a division.
                let shift = (divisor - 1).ilog2();
                let multiplier = (1u128 << (64 + shift)).div_ceil(divisor as u128);
                call!(
                    QuotientBy,
                    a,
                    self.builder.word(multiplier as u64),
                    self.builder.word(shift.into())
                )
            }
            _ => call!(Quotient, a.to(kind), b.to(kind)),
        };
        number(term, range)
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
        let kind = narrowest(range);
        number(a.to(kind) - quotient.to(kind) * b.to(kind), range)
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
        let step =
            rest.is_at_least(&constant(divisor / 2)) - rest.is_at_most(&constant(-divisor / 2));
        let step = number(step, between(-1, 1));
        self.add(&quotient, &step)
    }

    /// `a` over `divisor`, which is one positive number, rounded down.
    pub fn floor_quotient(&mut self, a: &Int, divisor: &Int) -> Int {
        let (least, greatest, by) = (a.range.least, a.range.greatest, divisor.range.least);
        if least >= 0 || by == 1 {
            return self.quotient(a, divisor, I128);
        }
        // The complement of a negative number's quotient is the quotient of its complement.
        let sign = &a.term >> (8 * a.kind().bytes() - 1);
        let size = number(&sign ^ a, between(0, greatest.max(!least)));
        let quotient = self.quotient(&size, divisor, I128);
        let range = between(least.div_euclid(by), greatest.div_euclid(by));
        number(sign ^ &quotient, range)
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
        let mut valid = Term::all(&self.valid);
        if let Some(failed) = Term::any(self.failures) {
            valid = on_failure(self.builder, valid, &failed, on_error);
        }
        Ok(Value {
            range: Some(result.range).filter(|range| *range != all),
            ..Value::new(data_type, result.term, valid)?
        })
    }
}

/// The validity of a result whose operands are `valid`, and whose check fails where `failed` is true.
pub(super) fn on_failure(
    builder: &mut Builder,
    valid: Option<Term>,
    failed: &Term,
    on_error: OnError,
) -> Option<Term> {
    if on_error == OnError::Null {
        return Some(or_true(&valid) & !failed);
    }
    builder.fail_if(&(or_true(&valid) & failed));
    valid
}
