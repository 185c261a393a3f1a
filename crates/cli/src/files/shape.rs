//! The narrowest type that holds all the values seen so far.

use datafusion::arrow::datatypes::{DataType, Field, Fields};
use indexmap::IndexMap;

use super::csv::Cells;

/// The type of integers that overflow 64 bits.
pub const BIG_INTEGER: DataType = DataType::Decimal128(38, 0);
/// A nested object that is used as a map may have new keys in each record, and each costs an array
/// in every batch. The scan reports the keys beyond these.
const MOST_NESTED_KEYS: usize = 10_000;

/// No type holds both an object and a list, or either and a scalar. The first to be seen stays, and
/// the scan reports the other, so that queries of other columns still run.
pub enum Shape {
    Scalar(DataType),
    /// A column of CSV.
    Cells(Cells),
    List(Box<Shape>),
    /// The keys are in the order in which they were first seen.
    Object(IndexMap<String, Shape>),
}

impl Default for Shape {
    fn default() -> Self {
        Self::Scalar(DataType::Null)
    }
}

impl Shape {
    pub fn add_scalar(&mut self, new: DataType) {
        if let Self::Scalar(known) = self
            && *known != new
        {
            *known = wider(known.clone(), new);
        }
    }

    /// Notes a list, and gives the shape of its items.
    pub fn add_list(&mut self) -> Option<&mut Self> {
        if let Self::Scalar(DataType::Null) = self {
            *self = Self::List(Box::default());
        }
        match self {
            Self::List(items) => Some(items),
            _ => None,
        }
    }

    /// Notes an object, and gives the shapes of its keys.
    pub fn add_object(&mut self) -> Option<&mut IndexMap<String, Self>> {
        if let Self::Scalar(DataType::Null) = self {
            *self = Self::Object(IndexMap::new());
        }
        match self {
            Self::Object(keys) => Some(keys),
            _ => None,
        }
    }

    pub fn merge(&mut self, other: Self) {
        match other {
            Self::Scalar(new) => self.add_scalar(new),
            Self::Cells(new) => match self {
                Self::Cells(known) => known.merge(new),
                _ => *self = Self::Cells(new),
            },
            Self::List(new) => {
                if let Some(items) = self.add_list() {
                    items.merge(*new);
                }
            }
            Self::Object(new) => {
                if let Some(keys) = self.add_object() {
                    for (key, shape) in new {
                        keys.entry(key).or_default().merge(shape);
                    }
                }
            }
        }
    }

    /// An object's keys. Any other shape has none.
    pub fn keys(&self) -> Vec<&str> {
        match self {
            Self::Object(keys) => keys.keys().map(String::as_str).collect(),
            _ => Vec::new(),
        }
    }

    /// An object's fields. One that has only been null gets the type `unknown`.
    pub fn fields(&self, unknown: &DataType) -> Fields {
        let Self::Object(keys) = self else {
            return Fields::empty();
        };
        let field = |(key, shape): (_, &Self)| Field::new(key, shape.data_type(unknown), true);
        keys.iter().map(field).collect()
    }

    fn data_type(&self, unknown: &DataType) -> DataType {
        match self {
            Self::Scalar(DataType::Null) => unknown.clone(),
            Self::Scalar(known) => known.clone(),
            Self::Cells(cells) => cells.data_type().unwrap_or_else(|| unknown.clone()),
            Self::List(items) => DataType::new_list(items.data_type(unknown), true),
            Self::Object(_) => {
                let fields = self.fields(unknown);
                DataType::Struct(fields.iter().take(MOST_NESTED_KEYS).cloned().collect())
            }
        }
    }
}

fn wider(a: DataType, b: DataType) -> DataType {
    use DataType::*;
    match (a, b) {
        (Null, other) | (other, Null) => other,
        (Int64, BIG_INTEGER) | (BIG_INTEGER, Int64) => BIG_INTEGER,
        (Int64 | BIG_INTEGER, Float64) | (Float64, Int64 | BIG_INTEGER) => Float64,
        _ => Utf8,
    }
}
