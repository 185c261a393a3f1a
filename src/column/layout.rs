//! How values lie in device memory. Kernels are generated for a layout.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, IntervalUnit, Schema};

use super::nested;
use crate::device::Buffer;
pub(crate) use crate::ir::Kind;

impl Kind {
    /// The kind of an Arrow type's values, if the device can hold them.
    pub fn of(data_type: &DataType) -> Option<Self> {
        use DataType::*;
        Some(match data_type {
            Boolean | Null => Self::Bool,
            Int8 => Self::I8,
            Int16 => Self::I16,
            Int32 | Date32 | Time32(_) | Decimal32(..) | Interval(IntervalUnit::YearMonth) => {
                Self::I32
            }
            Int64 | Date64 | Time64(_) | Decimal64(..) | Timestamp(..) | Duration(_) => Self::I64,
            Decimal128(..) => Self::I128,
            Decimal256(..) => Self::I256,
            UInt8 => Self::U8,
            UInt16 => Self::U16,
            UInt32 => Self::U32,
            UInt64 => Self::U64,
            Float32 => Self::F32,
            Float64 => Self::F64,
            Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView
            | FixedSizeBinary(_) => Self::Text,
            List(_) | LargeList(_) | FixedSizeList(..) | Map(..) | Struct(_) => {
                return nested::is_held(data_type, nested::MOST_DEPTH).then_some(Self::Text);
            }
            Dictionary(_, values)
                if !matches!(**values, Dictionary(..) | Null) && !values.is_nested() =>
            {
                Self::of(values)?
            }
            _ => return None,
        })
    }

    /// All the values of a boolean, or of an integer of up to 128 bits.
    pub fn range(self) -> Option<Range> {
        let unused = 128 - 8 * self.bytes().min(16);
        match self {
            Self::Bool => Some(Range::new(0, 1)),
            Self::I8 | Self::I16 | Self::I32 | Self::I64 | Self::I128 => {
                Some(Range::new(i128::MIN >> unused, i128::MAX >> unused))
            }
            Self::U8 | Self::U16 | Self::U32 | Self::U64 => {
                Some(Range::new(0, (u128::MAX >> unused) as i128))
            }
            Self::I256 | Self::F32 | Self::F64 | Self::Text | Self::Writer => None,
        }
    }

    /// The narrowest unsigned integer of at least `bits` bits, or of 64.
    pub fn unsigned(bits: u32) -> Self {
        match bits {
            0..=8 => Self::U8,
            9..=16 => Self::U16,
            17..=32 => Self::U32,
            _ => Self::U64,
        }
    }
}

/// The integers from `least` to `greatest`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Range {
    pub least: i128,
    pub greatest: i128,
}

impl Range {
    pub fn new(least: i128, greatest: i128) -> Self {
        Self { least, greatest }
    }

    /// The bits that a value's distance from the least one can take.
    pub fn bits(self) -> u32 {
        128 - self.greatest.abs_diff(self.least).leading_zeros()
    }

    pub fn union(self, other: Self) -> Self {
        Self::new(
            self.least.min(other.least),
            self.greatest.max(other.greatest),
        )
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.least <= other.greatest && other.least <= self.greatest
    }

    pub fn is_within(self, other: Self) -> bool {
        other.least <= self.least && self.greatest <= other.greatest
    }
}

/// The distinct values of a text column, in ascending order, so that codes order as their text.
#[derive(Debug)]
pub(crate) struct Dictionary {
    pub views: Arc<Buffer>,
    pub len: usize,
}

/// Codes mean the same only in one dictionary.
impl PartialEq for Dictionary {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.views, &other.views)
    }
}

impl Dictionary {
    pub fn codes(&self) -> Range {
        Range::new(0, self.len as i128 - 1)
    }
}

/// What a column stores for each value.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Encoding {
    /// The value itself.
    Plain,
    /// Its distance from the least value of a range of up to 64 bits.
    Narrow(Range),
    /// Its place in a dictionary that is not empty.
    Dictionary(Arc<Dictionary>),
}

/// All that a kernel must know of a column.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Layout {
    pub data_type: DataType,
    pub kind: Kind,
    pub nullable: bool,
    pub encoding: Encoding,
    /// Whether each distance or code takes only its bits, and its validity one. Only the parts of a scan that is
    /// too large for the card are so. Row programs read them, and [`super::DeviceColumn::recode`].
    pub is_packed: bool,
}

impl Layout {
    /// A plain one.
    pub fn of(data_type: &DataType, kind: Kind, nullable: bool) -> Self {
        Self {
            data_type: data_type.clone(),
            kind,
            nullable,
            encoding: Encoding::Plain,
            is_packed: false,
        }
    }

    /// The layout that a field has when it is uploaded, if the device can hold its type.
    pub fn plain(field: &Field) -> Option<Self> {
        let data_type = field.data_type().clone();
        Some(Self {
            kind: Kind::of(&data_type)?,
            // These two hold nulls that their field does not know of.
            nullable: field.is_nullable()
                || matches!(data_type, DataType::Null | DataType::Dictionary(..)),
            data_type,
            encoding: Encoding::Plain,
            is_packed: false,
        })
    }

    pub fn of_schema(schema: &Schema) -> Vec<Option<Self>> {
        schema
            .fields()
            .iter()
            .map(|field| Self::plain(field))
            .collect()
    }

    /// The bits that a distance or a code needs.
    fn encoded_bits(&self) -> Option<u32> {
        match &self.encoding {
            Encoding::Plain => None,
            Encoding::Narrow(range) => Some(range.bits()),
            Encoding::Dictionary(dictionary) => Some(dictionary.codes().bits()),
        }
    }

    /// The type of the array in memory, unless it is packed.
    pub fn stored(&self) -> Kind {
        self.encoded_bits().map_or(self.kind, Kind::unsigned)
    }

    /// The bits that a value takes in memory.
    pub fn bits(&self) -> u32 {
        let packed = self.encoded_bits().filter(|_| self.is_packed);
        packed.map_or(8 * self.stored().bytes() as u32, |bits| bits.max(1))
    }

    pub fn validity_bits(&self) -> u32 {
        if self.is_packed { 1 } else { 8 }
    }
}
