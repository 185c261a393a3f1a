//! The types of terms, and of the elements of arrays.

/// The type that a value has inside a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Bool,
    I8,
    I16,
    I32,
    I64,
    I128,
    I256,
    U8,
    U16,
    U32,
    U64,
    F32,
    F64,
    Text,
    /// Text that is being built. No array holds it.
    Writer,
}

impl Kind {
    /// The type's name in CUDA C++.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::I8 => "i8",
            Self::I16 => "i16",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::I128 => "i128",
            Self::I256 => "sql::i256",
            Self::U8 => "u8",
            Self::U16 => "u16",
            Self::U32 => "u32",
            Self::U64 => "u64",
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::Text => "sql::Text",
            Self::Writer => "sql::Writer",
        }
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::Bool | Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
            Self::I128 | Self::Text => 16,
            Self::I256 => 32,
            Self::Writer => 40,
        }
    }

    pub fn words(self) -> usize {
        self.bytes().div_ceil(8)
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64)
    }

    /// Whether it is a boolean, or an integer of up to 128 bits.
    pub fn is_whole(self) -> bool {
        self.is_signed() || self.is_unsigned()
    }

    pub fn is_signed(self) -> bool {
        matches!(
            self,
            Self::I8 | Self::I16 | Self::I32 | Self::I64 | Self::I128
        )
    }

    pub fn is_unsigned(self) -> bool {
        matches!(
            self,
            Self::Bool | Self::U8 | Self::U16 | Self::U32 | Self::U64
        )
    }

    /// The kind of the terms that hold its values. No arithmetic is done in 8 or 16 bits: see `sql::wrapped`.
    pub fn held(self) -> Self {
        match self {
            Self::I8 | Self::I16 | Self::U8 | Self::U16 => Self::I32,
            other => other,
        }
    }

    /// The kind in which C++ would compute with operands of both kinds.
    pub(super) fn common(self, other: Self) -> Self {
        let rank = |kind: &Self| (kind.is_float(), kind.bytes(), kind.is_unsigned());
        std::cmp::max_by_key(self, other, rank)
    }
}
