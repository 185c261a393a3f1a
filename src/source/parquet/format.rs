//! How a file stores a column, in the terms of `kernels/parquet/decode.cuh`.

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::parquet::basic::Type;
use datafusion::parquet::schema::types::ColumnDescriptor;

use super::header::{DELTA, DELTA_LENGTH, DELTA_PREFIX, DICTIONARY, PLAIN, RLE, SPLIT};
use crate::column::Kind;

const DAY_SECONDS: i64 = 86_400;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Storage {
    Boolean,
    Number,
    Int96,
    BigEndianDecimal,
    Binary,
    Utf8,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Format {
    pub physical: Type,
    pub storage: Storage,
    /// Those of a value, or 0 if they vary.
    pub stored_bytes: u32,
    /// What a number, or the day of an INT96, is multiplied by.
    pub factor: i64,
    /// The definition level of a row that is not null. With 0, no levels are stored.
    pub valid_level: u32,
    /// The lists that it lies in.
    pub repetitions: u32,
    /// Whether its levels are wanted, as it is a leaf of a nested column.
    pub keeps_levels: bool,
}

impl Format {
    /// That of a `column` which Arrow's reader gives as `data_type`, if the device decodes it to the same values.
    pub fn of(column: &ColumnDescriptor, data_type: &DataType) -> Option<Self> {
        use DataType::*;
        let physical = column.physical_type();
        let data_type = match data_type {
            Dictionary(_, values)
                if matches!(physical, Type::BYTE_ARRAY | Type::INT32 | Type::INT64) =>
            {
                values
            }
            plain => plain,
        };
        let (length, bytes) = (
            u32::try_from(column.type_length()).unwrap_or(0),
            Kind::of(data_type)?.bytes() as u32,
        );
        let (storage, stored_bytes, factor) = match (physical, data_type) {
            (Type::BOOLEAN, Boolean) => (Storage::Boolean, 0, 1),
            (Type::INT32, Date64) => (Storage::Number, 4, 1000 * DAY_SECONDS),
            (
                Type::INT32,
                Int8 | Int16 | Int32 | UInt8 | UInt16 | UInt32 | Date32 | Time32(_) | Timestamp(..)
                | Decimal32(..),
            )
            | (Type::INT32, Decimal64(..) | Decimal128(..) | Decimal256(..))
            | (Type::FLOAT, Float32) => (Storage::Number, 4, 1),
            (Type::INT64, Int64 | UInt64 | Date64 | Time64(_) | Duration(_) | Timestamp(..))
            | (Type::INT64, Decimal64(..) | Decimal128(..) | Decimal256(..))
            | (Type::DOUBLE, Float64) => (Storage::Number, 8, 1),
            (Type::INT96, Timestamp(unit, _)) => {
                let ticks = match unit {
                    TimeUnit::Second => 1,
                    TimeUnit::Millisecond => 1000,
                    TimeUnit::Microsecond => 1_000_000,
                    TimeUnit::Nanosecond => 1_000_000_000,
                };
                (Storage::Int96, 12, ticks * DAY_SECONDS)
            }
            (Type::BYTE_ARRAY, Utf8 | LargeUtf8 | Utf8View) => (Storage::Utf8, 0, 1),
            (Type::BYTE_ARRAY, Binary | LargeBinary | BinaryView) => (Storage::Binary, 0, 1),
            (Type::BYTE_ARRAY, Decimal128(..) | Decimal256(..)) => {
                (Storage::BigEndianDecimal, 0, 1)
            }
            (Type::FIXED_LEN_BYTE_ARRAY, FixedSizeBinary(_)) if length > 0 => {
                (Storage::Binary, length, 1)
            }
            (
                Type::FIXED_LEN_BYTE_ARRAY,
                Decimal32(..) | Decimal64(..) | Decimal128(..) | Decimal256(..),
            ) if (1..=bytes).contains(&length) => (Storage::BigEndianDecimal, length, 1),
            _ => return None,
        };
        Some(Self {
            physical,
            storage,
            stored_bytes,
            factor,
            valid_level: column.max_def_level().try_into().ok()?,
            repetitions: column.max_rep_level().try_into().ok()?,
            keeps_levels: false,
        })
    }

    pub fn has_levels(&self) -> bool {
        self.valid_level > 0
    }

    pub fn allows(&self, encoding: u32) -> bool {
        use Type::*;
        match encoding {
            PLAIN => true,
            DICTIONARY => self.physical != BOOLEAN,
            RLE => self.physical == BOOLEAN,
            DELTA => matches!(self.physical, INT32 | INT64),
            DELTA_LENGTH => self.physical == BYTE_ARRAY,
            DELTA_PREFIX => matches!(self.physical, BYTE_ARRAY | FIXED_LEN_BYTE_ARRAY),
            SPLIT => matches!(
                self.physical,
                INT32 | INT64 | FLOAT | DOUBLE | FIXED_LEN_BYTE_ARRAY
            ),
            _ => false,
        }
    }
}
