//! Parses a page's header, which the `parquet` crate keeps private. It is a struct in Thrift's compact protocol.
//!
//! The parser takes only the fields that writers are known to give. Any other page is DataFusion's to judge.

/// Parquet's numbers for encodings.
pub(super) const PLAIN: u32 = 0;
pub(super) const PLAIN_DICTIONARY: u32 = 2;
pub(super) const RLE: u32 = 3;
const BIT_PACKED: u32 = 4;
pub(super) const DELTA: u32 = 5;
pub(super) const DELTA_LENGTH: u32 = 6;
pub(super) const DELTA_PREFIX: u32 = 7;
pub(super) const DICTIONARY: u32 = 8;
pub(super) const SPLIT: u32 = 9;

#[derive(Clone, Copy)]
enum Type {
    Bool,
    I32,
    I64,
    Binary,
    Struct(&'static [Type]),
}

use Type::{Binary, Bool, I32, I64, Struct};

/// Each struct is the types of its fields, from number 1 on.
const STATISTICS: Type = Struct(&[Binary, Binary, I64, I64, Binary, Binary, Bool, Bool, I64]);
const V1: Type = Struct(&[I32, I32, I32, I32, STATISTICS]);
const V2: Type = Struct(&[I32, I32, I32, I32, I32, I32, Bool, STATISTICS]);
const HEADER: &[Type] = &[
    I32,
    I32,
    I32,
    I32,
    V1,
    Struct(&[]),
    Struct(&[I32, I32, Bool]),
    V2,
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum PageKind {
    Dictionary,
    V1 {
        /// For those of definition, and of repetition.
        has_rle_levels: [bool; 2],
    },
    /// Its levels come first, and are never compressed.
    V2 {
        rows: u32,
        nulls: u32,
        repetition_bytes: usize,
        definition_bytes: usize,
        is_compressed: bool,
    },
}

#[derive(Debug, PartialEq)]
pub(super) struct Header {
    pub kind: PageKind,
    pub stored_bytes: usize,
    pub inflated_bytes: usize,
    pub values: u32,
    pub encoding: u32,
}

/// The numbers and booleans of a struct. A struct among its fields counts as 0.
type Fields = [Option<i64>; 9];

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 127) << shift;
        if byte < 128 {
            return Some(value);
        }
    }
    None
}

fn zigzag(bytes: &mut &[u8]) -> Option<i64> {
    varint(bytes).map(|value| (value >> 1) as i64 ^ -((value & 1) as i64))
}

/// The fields of a struct of these `types`, and those of the last struct among them.
fn fields(bytes: &mut &[u8], types: &[Type]) -> Option<(Fields, Fields)> {
    let (mut own, mut inner, mut number) = (Fields::default(), Fields::default(), 0);
    while let byte @ 1.. = *bytes.split_off_first()? {
        number = if byte < 16 {
            usize::try_from(zigzag(bytes)?).ok()?
        } else {
            number + usize::from(byte >> 4)
        };
        let value = match (types.get(number.checked_sub(1)?)?, byte & 15) {
            (Bool, code @ (1 | 2)) => i64::from(code == 1),
            (I32, 5) => i32::try_from(zigzag(bytes)?).ok()?.into(),
            (I64, 6) => zigzag(bytes)?,
            (Binary, 8) => {
                let length = usize::try_from(varint(bytes)?).ok()?;
                bytes.split_off(..length).map(|_| 0)?
            }
            (Struct(types), 12) => {
                inner = fields(bytes, types)?.0;
                0
            }
            _ => return None,
        };
        own[number - 1].replace(value).is_none().then_some(())?;
    }
    Some((own, inner))
}

impl Header {
    /// Takes a header from the front of `bytes`.
    pub fn parse(bytes: &mut &[u8]) -> Option<Self> {
        let (outer, inner) = fields(bytes, HEADER)?;
        let count = |field: Option<i64>| u32::try_from(field?).ok();
        let size = |field| count(field).map(|bytes| bytes as usize);
        let (kind, encoding) = match (outer[0]?, &outer[4..8]) {
            (0, [Some(_), None, None, None]) => {
                let levels = [count(inner[2])?, count(inner[3])?];
                levels
                    .iter()
                    .all(|levels| [PLAIN, RLE, BIT_PACKED].contains(levels))
                    .then_some(())?;
                (
                    PageKind::V1 {
                        has_rle_levels: levels.map(|levels| levels == RLE),
                    },
                    inner[1],
                )
            }
            (2, [None, None, Some(_), None]) => (PageKind::Dictionary, inner[1]),
            (3, [None, None, None, Some(_)]) => {
                let kind = PageKind::V2 {
                    rows: count(inner[2])?,
                    nulls: count(inner[1])?,
                    definition_bytes: size(inner[4])?,
                    repetition_bytes: size(inner[5])?,
                    is_compressed: inner[6] != Some(0),
                };
                (kind, inner[3])
            }
            _ => return None,
        };
        Some(Self {
            kind,
            inflated_bytes: size(outer[1])?,
            stored_bytes: size(outer[2])?,
            values: count(inner[0])?,
            encoding: count(encoding)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// A V2 page of 300 values, 5 of them null, with statistics.
    const EXAMPLE: &[u8] = &[
        0x15, 6, 0x15, 200, 1, 0x15, 100, 0x5c, 0x15, 216, 4, 0x15, 10, 0x15, 216, 4, 0x15, 16,
        0x15, 14, 0x15, 0, 0x12, 0x1c, 0x18, 2, 7, 7, 0x26, 10, 0, 0, 0,
    ];

    #[test]
    fn a_header_is_read_to_its_end_and_no_part_of_one_is_taken() {
        let mut bytes = &[EXAMPLE, &[9]].concat()[..];
        let kind = PageKind::V2 {
            rows: 300,
            nulls: 5,
            repetition_bytes: 0,
            definition_bytes: 7,
            is_compressed: false,
        };
        let header = Header {
            kind,
            stored_bytes: 50,
            inflated_bytes: 100,
            values: 300,
            encoding: DICTIONARY,
        };
        assert_eq!((Header::parse(&mut bytes), bytes), (Some(header), &[9][..]));
        assert!((0..EXAMPLE.len()).all(|end| Header::parse(&mut &EXAMPLE[..end]).is_none()));
    }

    #[test]
    fn damaged_headers_are_refused_or_have_sizes_that_parquet_allows() {
        let (mut random, mut taken) = (StdRng::seed_from_u64(1), 0);
        for _ in 0..200_000 {
            let mut bytes = EXAMPLE.to_vec();
            for _ in 0..random.random_range(1..4) {
                let (at, byte) = (
                    random.random_range(0..bytes.len()),
                    [random.random(), 0xff][random.random_range(0..2)],
                );
                bytes.splice(at..=at, vec![byte; random.random_range(1..3_usize).pow(3)]);
            }
            if let Some(header) = Header::parse(&mut &bytes[..]) {
                assert!(header.stored_bytes.max(header.inflated_bytes) <= i32::MAX as usize);
                taken += 1;
            }
        }
        assert!((1000..100_000).contains(&taken), "{taken}");
    }
}
