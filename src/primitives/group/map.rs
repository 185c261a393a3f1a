//! The hash map.

use std::marker::PhantomData;

use super::aggregator::Aggregator;
use super::elements::{map_group, retrieve};
use super::table::Table;
use crate::device::{Block, Error, Result, Stream};
use crate::primitives::operator::Operator;
use crate::primitives::rows::{RowCode, Rows};
use crate::primitives::vec::{DeviceVec, Element};

/// A hash map in device memory that combines the values of equal keys with the operator `O`.
///
/// Keys are equal by their bits, and none is reserved. Values are combined in no fixed order, so
/// the operator must be commutative. The map grows as needed.
///
/// ```no_run
/// use datafusion_cuda::primitives::{Device, DeviceVec, HashMap, Sum};
///
/// let stream = Device::open(0)?.stream()?;
/// let keys = DeviceVec::from_slice(&stream, &[7_u32, 9, 7])?;
/// let values = DeviceVec::from_slice(&stream, &[1_i64, 2, 3])?;
/// let mut map = HashMap::new(Sum);
/// map.insert_or_apply(&stream, &keys, &values)?;
/// let (sums, _found) = map.find(&stream, &keys)?;
/// assert_eq!(sums.to_vec(&stream)?, [4, 2, 4]);
/// # Ok::<(), datafusion_cuda::primitives::Error>(())
/// ```
#[derive(Debug)]
pub struct HashMap<K, V, O> {
    aggregator: Aggregator,
    types: PhantomData<(K, V, O)>,
}

impl<K: Element, V: Element, O: Operator<V>> HashMap<K, V, O> {
    /// An empty map. It takes no device memory yet.
    pub fn new(_operator: O) -> Self {
        Self {
            aggregator: Aggregator::new(&map_group::<K, V, O>()),
            types: PhantomData,
        }
    }

    /// Tries shared memory on inputs of at least `rows` rows, to measure where that should be.
    #[doc(hidden)]
    pub fn with_shared_memory_from(mut self, rows: usize) -> Self {
        self.aggregator.shared_from_rows = rows;
        self
    }

    /// The number of keys.
    pub fn len(&self) -> usize {
        self.aggregator.table.as_ref().map_or(0, |table| table.len)
    }

    /// Whether there are no keys.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Inserts each key with its value, or combines the value with the one that the key has.
    ///
    /// It waits for the work, as the map may have to grow on the way. If memory runs out, some of
    /// the pairs have been applied, and some keys may be present with the operator's identity.
    pub fn insert_or_apply(
        &mut self,
        stream: &Stream,
        keys: &DeviceVec<K>,
        values: &DeviceVec<V>,
    ) -> Result<()> {
        if keys.len() != values.len() {
            return Err(Error::InvalidInput(format!(
                "each key needs one value, and there are {} keys and {} values",
                keys.len(),
                values.len()
            )));
        }
        let code = RowCode::new(
            "typedef PairRows<Group, Key, Value> Rows;",
            size_of::<K>() + size_of::<V>(),
        );
        let arrays = vec![keys.buffer.read_on(stream)?, values.buffer.read_on(stream)?];
        // SAFETY: `PairRows` is the addresses of two arrays, and both have this length.
        let rows = unsafe { Rows::new(arrays, keys.len()) };
        self.aggregator.add(stream, &code, &rows)
    }

    /// Each key's value, and 1 if the key is present. An absent key gets the identity, and 0.
    pub fn find(
        &self,
        stream: &Stream,
        keys: &DeviceVec<K>,
    ) -> Result<(DeviceVec<V>, DeviceVec<u8>)> {
        self.with_table(stream, |table| self.find_in(table, stream, keys))
    }

    /// All keys, in no fixed order, and their values.
    pub fn retrieve_all(&self, stream: &Stream) -> Result<(DeviceVec<K>, DeviceVec<V>)> {
        self.with_table(stream, |table| {
            retrieve(stream, &self.aggregator.group, table)
        })
    }

    fn with_table<T>(&self, stream: &Stream, read: impl FnOnce(&Table) -> Result<T>) -> Result<T> {
        match &self.aggregator.table {
            Some(table) => read(table),
            None => read(&Table::new(stream, &self.aggregator.group, 0)?),
        }
    }

    fn find_in(
        &self,
        table: &Table,
        stream: &Stream,
        keys: &DeviceVec<K>,
    ) -> Result<(DeviceVec<V>, DeviceVec<u8>)> {
        let (group, count) = (&self.aggregator.group, keys.len());
        let (view, keys) = (table.view(stream, group)?, keys.buffer.read_on(stream)?);
        let values = stream.allocate(count * size_of::<V>())?;
        let found = stream.allocate(count)?;
        let module = group.module(stream, "", "hash_find.cuh")?;
        let kernel = module.kernel(c"find_keys", Block::of(256))?;
        // SAFETY: each of the three arrays has `count` elements.
        unsafe {
            stream.launch(
                &kernel,
                kernel.blocks_for(count, 1),
                &[&view, &keys, &count, &values.address(), &found.address()],
            )?;
        }
        Ok((
            DeviceVec::from_buffer(values, count),
            DeviceVec::from_buffer(found, count),
        ))
    }
}
