use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;

use super::derived::Derived;
use super::{Lowered, Unsupported, refuse};
use crate::column::{Dictionary, Kind, Range};
use crate::ir::Term;

/// An SQL value inside a row program.
#[derive(Clone, Debug)]
pub(crate) struct Value {
    pub data_type: DataType,
    pub kind: Kind,
    /// On a null or excluded row it holds anything, except that text is always safe to read.
    pub term: Term,
    /// False where the value is null, unless it never is.
    pub valid: Option<Term>,
    /// What is known of an integer, beyond its kind, on the rows where it is valid and not excluded.
    pub range: Option<Range>,
    /// The value's place in a dictionary, if it was read from one.
    pub coded: Option<(Term, Codes)>,
}

/// What the codes of some text stand for. They order as it does.
#[derive(Clone, Debug)]
pub(crate) enum Codes {
    Stored(Arc<Dictionary>),
    /// The results of an expression, of which there are at most so many.
    Derived(Arc<Derived>, usize),
}

impl Codes {
    pub fn len(&self) -> usize {
        match self {
            Self::Stored(dictionary) => dictionary.len,
            Self::Derived(_, most) => *most,
        }
    }
}

impl Value {
    /// `term`, converted to the kind of `data_type`.
    pub fn new(data_type: &DataType, term: impl Into<Term>, valid: Option<Term>) -> Lowered<Self> {
        let kind = kind_of(data_type)?;
        Ok(Self {
            kind,
            data_type: data_type.clone(),
            term: term.into().to(kind),
            valid,
            range: None,
            coded: None,
        })
    }

    /// The value whose bytes are the first ones of `words`.
    pub fn of_words(data_type: &DataType, words: &[Term], valid: Option<Term>) -> Lowered<Self> {
        Self::new(data_type, Term::of_words(kind_of(data_type)?, words), valid)
    }

    /// The result of a function of `operands`, which is null where any of them is.
    pub fn of<'a>(
        data_type: &DataType,
        term: Term,
        operands: impl IntoIterator<Item = &'a Value>,
    ) -> Lowered<Self> {
        Self::new(data_type, term, Self::all_valid(operands))
    }

    /// What is true where none of `values` is null, unless none ever is.
    pub fn all_valid<'a>(values: impl IntoIterator<Item = &'a Value>) -> Option<Term> {
        Term::all(values.into_iter().map(|value| &value.valid))
    }

    /// Refuses a nested value, whose bytes do not compare as it does.
    pub fn flat(self) -> Lowered<Self> {
        check_flat(&self.data_type).map(|()| self)
    }

    pub fn is_valid(&self) -> Term {
        or_true(&self.valid)
    }

    /// Whether a boolean is true, and so not null.
    pub fn is_true(&self) -> Term {
        self.is_valid() & &self.term
    }

    /// The values that an integer can have.
    pub fn bounds(&self) -> Option<Range> {
        self.range.or(self.kind.range())
    }
}

pub(super) fn check_flat(data_type: &DataType) -> Lowered<()> {
    match data_type.is_nested() {
        true => refuse(format!("comparisons of the type {data_type}")),
        false => Ok(()),
    }
}

/// What a column stores of a `value` of `data_type`: zeros where it is not `valid`, but for a struct.
pub(super) fn stored(data_type: &DataType, valid: &Term, value: &Term) -> Term {
    match data_type {
        DataType::Struct(_) => value.clone(),
        _ => valid.or_zero(value),
    }
}

pub(super) fn kind_of(data_type: &DataType) -> Lowered<Kind> {
    Kind::of(data_type).ok_or_else(|| Unsupported::of_type(data_type))
}

/// The type of a dictionary's values, or any other type itself.
pub(super) fn plain(data_type: &DataType) -> &DataType {
    match data_type {
        DataType::Dictionary(_, values) => values,
        other => other,
    }
}

pub(super) fn or_true(condition: &Option<Term>) -> Term {
    condition.clone().unwrap_or_else(|| true.into())
}

impl From<&Value> for Term {
    fn from(value: &Value) -> Self {
        value.term.clone()
    }
}
