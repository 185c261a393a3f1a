//! Rust's operators, for terms. Operands are converted as in C++, and integers wrap.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Not, Shl, Shr, Sub};

use super::{Kind, Term, call};

macro_rules! operators {
    ($($op:ident $method:ident),*) => {$(
        impl<Other: Into<Term>> $op<Other> for &Term {
            type Output = Term;
            fn $method(self, other: Other) -> Term {
                call!($op, self, other.into())
            }
        }

        impl<Other: Into<Term>> $op<Other> for Term {
            type Output = Term;
            fn $method(self, other: Other) -> Term {
                call!($op, self, other.into())
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div, BitAnd bitand, BitOr bitor, BitXor bitxor, Shl shl, Shr shr);

impl Not for &Term {
    type Output = Term;
    fn not(self) -> Term {
        match self.kind() {
            Kind::Bool => call!(Not, self),
            kind => self ^ Term::number(kind, -1),
        }
    }
}

impl Not for Term {
    type Output = Term;
    fn not(self) -> Term {
        !&self
    }
}

impl Term {
    pub fn is(&self, other: impl Into<Term>) -> Term {
        match (self.kind(), other.into()) {
            (Kind::Bool, other) if other.constant() == Some(1) => self.clone(),
            (_, other) => call!(Is, self, other),
        }
    }

    pub fn is_not(&self, other: impl Into<Term>) -> Term {
        call!(IsNot, self, other.into())
    }

    pub fn is_below(&self, other: impl Into<Term>) -> Term {
        call!(IsBelow, self, other.into())
    }

    pub fn is_at_most(&self, other: impl Into<Term>) -> Term {
        call!(IsAtMost, self, other.into())
    }

    pub fn is_above(&self, other: impl Into<Term>) -> Term {
        other.into().is_below(self)
    }

    pub fn is_at_least(&self, other: impl Into<Term>) -> Term {
        other.into().is_at_most(self)
    }

    /// `a` where `self` is true, and else `b`. Both are computed.
    pub fn choose(&self, a: impl Into<Term>, b: impl Into<Term>) -> Term {
        call!(Choose, self, a.into(), b.into())
    }

    /// `value` where `self` is true, and else zeros.
    pub fn or_zero(&self, value: &Term) -> Term {
        self.choose(value, Term::zero(value.kind()))
    }

    pub fn lesser(&self, other: impl Into<Term>) -> Term {
        let other = other.into();
        other.is_below(self).choose(other, self)
    }

    pub fn greater(&self, other: impl Into<Term>) -> Term {
        let other = other.into();
        self.is_below(&other).choose(other, self)
    }

    /// What is true where all of `conditions` are, unless there are none.
    pub fn all<'a>(conditions: impl IntoIterator<Item = &'a Option<Term>>) -> Option<Term> {
        let conditions = conditions.into_iter().flatten().cloned();
        conditions.reduce(|a, b| if a == b { a } else { a & b })
    }

    /// What is true where any of `conditions` is, unless there are none.
    pub fn any(conditions: impl IntoIterator<Item = Term>) -> Option<Term> {
        conditions.into_iter().reduce(|a, b| a | b)
    }
}
