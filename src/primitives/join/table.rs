//! The join table of plain arrays.

use std::marker::PhantomData;

use super::{BuildRows, JoinIndex};
use crate::device::{Error, Result, Stream};
use crate::primitives::group::reduce_program;
use crate::primitives::{DeviceVec, Element, Operator, RowCode, Rows};

/// A table in device memory that finds all the values of a key. It is built once, and then only read.
///
/// Keys and values have at most 8 bytes. Keys are equal by their bits, may repeat, and none is
/// reserved. Keys that lie close together get an array, and others a hash table.
///
/// ```no_run
/// use datafusion_cuda::primitives::{Device, DeviceVec, JoinTable, Sum};
///
/// let stream = Device::open(0)?.stream()?;
/// let keys = DeviceVec::from_slice(&stream, &[7_u32, 9, 7])?;
/// let values = DeviceVec::from_slice(&stream, &[1_i64, 2, 3])?;
/// let table = JoinTable::new(&stream, &keys, &values)?;
/// let probes = DeviceVec::from_slice(&stream, &[8_u32, 7])?;
/// assert_eq!(table.matches(&stream, &probes)?.0.to_vec(&stream)?, [1, 1]);
/// assert_eq!(table.reduce(&stream, &probes, Sum)?.to_vec(&stream)?, [4]);
/// # Ok::<(), datafusion_cuda::primitives::Error>(())
/// ```
#[derive(Debug)]
pub struct JoinTable<K, V> {
    index: JoinIndex,
    types: PhantomData<(K, V)>,
}

impl<K: Element, V: Element> JoinTable<K, V> {
    /// A table of each key with its value, for up to `u32::MAX` of them. It waits to learn the keys'
    /// range, and whether any repeats.
    pub fn new(stream: &Stream, keys: &DeviceVec<K>, values: &DeviceVec<V>) -> Result<Self> {
        let count = keys.len();
        if count != values.len() {
            return Err(Error::InvalidInput(format!(
                "each key needs one value, and there are {count} keys and {} values",
                values.len()
            )));
        }
        let (keys, values) = (keys.buffer.read_on(stream)?, values.buffer.read_on(stream)?);
        // SAFETY: both arrays have this length, and these types.
        let index = unsafe {
            JoinIndex::new::<K, V>(
                stream,
                BuildRows {
                    keys,
                    values,
                    valid: 0,
                    count,
                },
            )?
        };
        Ok(Self {
            index,
            types: PhantomData,
        })
    }

    /// Each match of `keys`: the key's place among them, in ascending order, and the table's value.
    /// It waits for their number.
    pub fn matches(
        &self,
        stream: &Stream,
        keys: &DeviceVec<K>,
    ) -> Result<(DeviceVec<u64>, DeviceVec<V>)> {
        // SAFETY: the array has this length and type, and its words outlive the matches.
        let (_words, matches) = unsafe {
            let words = self
                .index
                .find(stream, keys.buffer.read_on(stream)?, keys.len())?;
            let matches = self
                .index
                .matches(stream, words.address(), keys.len(), false)?;
            (words, matches)
        };
        let [places, values] = self.index.pairs(stream, &matches, 0..matches.count)?;
        Ok((
            DeviceVec::from_buffer(places, matches.count),
            DeviceVec::from_buffer(values, matches.count),
        ))
    }

    /// Combines the values of all the matches of `keys`, as [`reduce`](crate::primitives::reduce)
    /// does, and writes none of them.
    pub fn reduce<O: Operator<V>>(
        &self,
        stream: &Stream,
        keys: &DeviceVec<K>,
        _operator: O,
    ) -> Result<DeviceVec<V>> {
        let view = self.index.view(stream)?;
        let definition = if K::DEFINITION == V::DEFINITION {
            ""
        } else {
            K::DEFINITION
        };
        let code = RowCode::new(
            format!(
                "#include \"join_table.cuh\"\n{definition}\ntypedef MatchRows<Group, {}, Value, {}> Rows;",
                K::NAME,
                view[0]
            ),
            size_of::<K>(),
        );
        let arguments = [&view[..], &[keys.buffer.read_on(stream)?]].concat();
        // SAFETY: these are the fields of `MatchRows`, and the array has this length.
        reduce_program::<V, O>(stream, &code, &unsafe { Rows::new(arguments, keys.len()) })
    }
}
