//! Lists, maps and structs. The device holds each value as one string of bytes, so all that carries text carries them.
//!
//! A *slot* is a value of a fixed width, or for text and nested values, 4 bytes with the place where its bytes end.
//! All numbers are little-endian, and need not be aligned.
//!
//! | Value | Its bytes |
//! |---|---|
//! | A list | 4 bytes with twice its count, plus 1 if it has nulls; a slot for each element; their bytes; and if it has nulls, a byte of validity for each |
//! | A struct | A bit of validity for each field; a slot for each; their bytes |
//! | A map | A list of structs |
//!
//! Stock DataFusion reads a struct's fields whether it is null or not, so a null struct keeps its bytes. With none, its fields are null.

mod assemble;
mod host;

use datafusion::arrow::datatypes::{DataType, FieldRef, Fields};

use super::Kind;

pub(super) use assemble::ASSEMBLE;
pub(crate) use assemble::{Runs, number_elements, structs};
pub(crate) use host::encode;
pub(super) use host::{decode, encoded_bytes};

/// Deeper values stay on the CPU.
pub(crate) const MOST_DEPTH: usize = 32;
/// Those of a list's count, and of the slot of a string.
pub(crate) const WORD_BYTES: usize = 4;

/// The elements of a list or a map.
pub(crate) fn element_of(data_type: &DataType) -> Option<&FieldRef> {
    use DataType::*;
    match data_type {
        List(element) | LargeList(element) | FixedSizeList(element, _) | Map(element, _) => {
            Some(element)
        }
        _ => None,
    }
}

/// The bytes of each value of a type that the device holds, or 0 if they vary.
pub(crate) fn width_of(data_type: &DataType) -> usize {
    match data_type.is_nested() {
        true => 0,
        false => Kind::of(data_type)
            .filter(|kind| *kind != Kind::Text)
            .map_or(0, Kind::bytes),
    }
}

/// Whether the device holds the nested `data_type`, if it may have so many more `levels`.
pub(crate) fn is_held(data_type: &DataType, levels: usize) -> bool {
    let holds = |field: &FieldRef| match field.data_type() {
        // The values of many batches might not fit in one dictionary.
        DataType::Dictionary(keys, _) if keys.primitive_width() < Some(4) => false,
        DataType::Dictionary(_, values) if values.is_nested() => false,
        inner if inner.is_nested() => is_held(inner, levels - 1),
        flat => Kind::of(flat).is_some(),
    };
    levels > 0
        && match data_type {
            DataType::Struct(fields) => !fields.is_empty() && fields.iter().all(holds),
            other => element_of(other).is_some_and(holds),
        }
}

/// Where a struct has one of its fields.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub start: usize,
    /// See [`width_of`].
    pub width: usize,
    /// The slot of the last field before it whose width is 0. Its bytes follow that one's, or else the slots.
    pub previous: Option<usize>,
}

/// The slot of each of `fields`, and where the slots end.
pub(crate) fn slots_of(fields: &Fields) -> (Vec<Slot>, usize) {
    let (mut end, mut previous) = (fields.len().div_ceil(8), None);
    let slots = fields.iter().map(|field| {
        let slot = Slot {
            start: end,
            width: width_of(field.data_type()),
            previous,
        };
        if slot.width == 0 {
            (end, previous) = (end + WORD_BYTES, Some(end));
        }
        end += slot.width;
        slot
    });
    (slots.collect(), end)
}
