use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;

use super::derived::Derived;
use super::{Lowered, Unsupported};
use crate::column::{Dictionary, Kind, Range};

/// An SQL value inside a row program.
#[derive(Clone, Debug)]
pub(crate) struct Value {
    pub data_type: DataType,
    pub kind: Kind,
    /// A C++ variable of the kind's type, or an `i32` if that [`is_small`]. On a null or excluded
    /// row it holds anything, except that text is always safe to read.
    pub code: String,
    /// A C++ `bool` that is false where the value is null, unless it never is.
    pub valid: Option<String>,
    /// What is known of an integer, beyond its kind, on the rows where it is valid and not excluded.
    pub range: Option<Range>,
    /// The variable that holds the value's place in a dictionary, if it was read from one.
    pub coded: Option<(String, Codes)>,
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
    pub fn new(data_type: &DataType, code: String, valid: Option<String>) -> Lowered<Self> {
        Ok(Self {
            kind: kind_of(data_type)?,
            data_type: data_type.clone(),
            code,
            valid,
            range: None,
            coded: None,
        })
    }

    /// C++ that is true where the value is not null.
    pub fn is_valid(&self) -> &str {
        self.valid.as_deref().unwrap_or("true")
    }

    /// C++ that is true where a boolean is true, and so not null.
    pub fn is_true(&self) -> String {
        match &self.valid {
            Some(valid) => format!("({valid} & {})", self.code),
            None => self.code.clone(),
        }
    }

    /// The values that an integer can have.
    pub fn bounds(&self) -> Option<Range> {
        self.range.or(self.kind.range())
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

/// Whether `kind` is an integer that no arithmetic may be done in: see `sql::wrapped`.
pub(super) fn is_small(kind: Kind) -> bool {
    matches!(kind, Kind::I8 | Kind::I16 | Kind::U8 | Kind::U16)
}

/// C++ that wraps the integer `code` to `kind`.
pub(super) fn converted(kind: Kind, code: &str) -> String {
    match is_small(kind) {
        true => format!("sql::wrapped<{}>({code})", kind.name()),
        false => format!("({})({code})", kind.name()),
    }
}
