//! Plain keys and values as entries, and back. `kernels/group/element_group.cuh` is the device's side.

use super::code::GroupCode;
use super::table::Table;
use crate::device::{Block, Result, Stream};
use crate::primitives::operator::Operator;
use crate::primitives::vec::{DeviceVec, Element};

/// Values of type `V` under `O`, by a key of `key_bytes` bytes with this name and definition.
fn group<V: Element, O: Operator<V>>(key_bytes: usize, (name, key): (&str, &str)) -> GroupCode {
    const { assert!(size_of::<V>() > 0, "a value must have a size") };
    let (key_words, data_words) = (key_bytes.div_ceil(8), size_of::<V>().div_ceil(8));
    let mut definitions = vec![key, V::DEFINITION, O::DEFINITION];
    definitions.dedup();
    let source = format!(
        "#include \"element_group.cuh\"\n{}\ntypedef {name} Key;\ntypedef {} Value;\n\
         typedef ElementGroup<{key_words}, Value, {}> Group;",
        definitions.join("\n"),
        V::NAME,
        O::NAME
    );
    let key_bits = (key_bytes < 8).then_some(key_bytes as u32 * 8);
    // A value of several words has a lock.
    let value_words = data_words + usize::from(data_words > 1);
    GroupCode::written(source, (key_words, key_bits), value_words)
}

pub(super) fn reduction_group<V: Element, O: Operator<V>>() -> GroupCode {
    group::<V, O>(0, ("u8", ""))
}

pub(super) fn map_group<K: Element, V: Element, O: Operator<V>>() -> GroupCode {
    const { assert!(size_of::<K>() > 0, "a key must have a size") };
    group::<V, O>(size_of::<K>(), (K::NAME, K::DEFINITION))
}

/// The keys and values of `table`, whose `group` was made for these types. A reduction's keys
/// are `u8`, and are left unwritten.
pub(super) fn retrieve<K: Element, V: Element>(
    stream: &Stream,
    group: &GroupCode,
    table: &Table,
) -> Result<(DeviceVec<K>, DeviceVec<V>)> {
    let (entries, count) = (table.entries.read_on(stream)?, table.len);
    let keys = stream.allocate(count * size_of::<K>())?;
    let values = stream.allocate(count * size_of::<V>())?;
    let module = group.module(stream, "", "retrieve.cuh")?;
    let kernel = module.kernel(c"retrieve", Block::of(256))?;
    // SAFETY: the table and both arrays have `count` elements.
    unsafe {
        stream.launch(
            &kernel,
            kernel.blocks_for(count, 1),
            &[&entries, &count, &keys.address(), &values.address()],
        )?;
    }
    Ok((
        DeviceVec::from_buffer(keys, count),
        DeviceVec::from_buffer(values, count),
    ))
}
