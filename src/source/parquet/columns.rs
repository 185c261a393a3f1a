//! Makes a morsel's columns of its chunks: each of one leaf, or of several if it is nested.

use std::sync::Arc;

use datafusion::arrow::datatypes::FieldRef;
use datafusion::common::Result;

use super::decode::{Chunk, decode, decoding_bytes};
use super::file::Reading;
use super::nested::{Decoded, Node};
use super::pages::Pages;
use crate::column::{Kind, StoredColumn};
use crate::device::Stream;

/// About the device memory that a value of a nested column takes while that is put together.
pub(super) const NESTING_BYTES: usize = 64;

pub(super) struct Column {
    field: FieldRef,
    node: Option<Arc<Node>>,
    /// Each has a chunk for each of the morsel's row groups.
    pub leaves: Vec<(FieldRef, Vec<Chunk>)>,
}

impl Column {
    /// One with no chunks yet.
    pub fn new(field: &FieldRef, reading: &Reading) -> Self {
        let (node, fields) = match reading {
            Reading::Nested(node, leaves) => (
                Some(Arc::clone(node)),
                leaves.iter().map(|leaf| &leaf.field).collect(),
            ),
            _ => (None, vec![field]),
        };
        Self {
            field: Arc::clone(field),
            leaves: fields
                .into_iter()
                .map(|field| (Arc::clone(field), Vec::new()))
                .collect(),
            node,
        }
    }

    pub fn pages(&mut self) -> impl Iterator<Item = &mut Pages> {
        self.leaves
            .iter_mut()
            .flat_map(|leaf| &mut leaf.1)
            .filter_map(Chunk::pages)
    }

    /// The device memory that making it takes.
    pub fn device_bytes(&self) -> usize {
        let each = self.leaves.iter().map(|(field, chunks)| {
            let width = Kind::of(field.data_type()).map_or(0, Kind::bytes);
            decoding_bytes(
                chunks,
                width,
                self.node.as_ref().map_or(0, |_| NESTING_BYTES),
            )
        });
        each.sum()
    }
}

/// Each of `columns`, plain, for row groups of which so many rows are read, unless a page is not as it should be.
pub(super) fn decode_all(
    stream: &Stream,
    columns: &[Column],
    sizes: &[usize],
) -> Result<Option<Vec<StoredColumn>>> {
    let leaves = Vec::from_iter(columns.iter().flat_map(|column| &column.leaves));
    let Some(mut decoded) = decode(stream, &leaves, sizes)?.map(Vec::into_iter) else {
        return Ok(None);
    };
    let made = columns.iter().map(|Column { field, node, .. }| match node {
        None => Ok(decoded.next().map(|(values, _)| values)),
        Some(node) => {
            let mut leaves = decoded.by_ref().map_while(|(values, levels)| {
                levels.map(|(levels, count)| Decoded {
                    values,
                    levels,
                    count,
                })
            });
            node.column(stream, (field, sizes.iter().sum()), &mut leaves)
        }
    });
    made.collect()
}
