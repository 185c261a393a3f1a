//! Encoded columns in host memory. They hold no device address, so any of their rows can go back to the card.

use std::ops;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, BinaryArray};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::common::{Result, resources_err};

use super::text::{Strings, Views};
use super::upload_text::upload_text;
use super::{DeviceColumn, Dictionary, Encoding, Kind, Layout, Range, StoredColumn};
use crate::device::{Buffer, Stream};

#[derive(Debug)]
pub(crate) struct HostColumn {
    /// Its encoding is always plain: `values` has the real one.
    pub layout: Layout,
    values: Values,
    validity: Option<Vec<u8>>,
}

#[derive(Debug)]
enum Values {
    /// Of so many bytes each, and narrow if there is a range.
    Fixed(Vec<u8>, usize, Option<Range>),
    /// Of so many bytes each, and their dictionary.
    Codes(Vec<u8>, usize, ArrayRef),
    Text(ArrayRef),
}

/// The strings of the first `count` of `views`, which point into `heaps`.
fn strings(
    stream: &Stream,
    views: &Buffer,
    count: usize,
    heaps: &[Arc<Buffer>],
) -> Result<ArrayRef> {
    heaps
        .iter()
        .try_for_each(|heap| heap.read_on(stream).map(drop))?;
    // SAFETY: the views and their heaps were given out for this stream, and are borrowed.
    let views =
        unsafe { Views::measure(stream, (views.read_on(stream)?, 2), count, Strings::All)? };
    if views.heap_bytes > i32::MAX as usize {
        return resources_err!("a column has over 2 GiB of text");
    }
    let [offsets, heap] = views.flatten()?;
    let offsets = OffsetBuffer::new(stream.download::<i32>(&offsets, 0, count + 1)?.into());
    let bytes = stream.download::<u8>(&heap, 0, views.heap_bytes)?;
    Ok(Arc::new(BinaryArray::try_new(offsets, bytes.into(), None)?))
}

impl HostColumn {
    /// A copy of `stored`, which has so many `rows`.
    pub fn download(stream: &Stream, stored: &StoredColumn, rows: usize) -> Result<Self> {
        let DeviceColumn {
            layout,
            values,
            validity,
        } = &*stored.column;
        let width = layout.stored().bytes();
        let bytes = || stream.download(values, 0, rows * width);
        let values = match &layout.encoding {
            Encoding::Dictionary(entries) => Values::Codes(
                bytes()?,
                width,
                strings(stream, &entries.views, entries.len, &stored.heaps)?,
            ),
            Encoding::Narrow(range) => Values::Fixed(bytes()?, width, Some(*range)),
            Encoding::Plain if layout.kind == Kind::Text => {
                Values::Text(strings(stream, values, rows, &stored.heaps)?)
            }
            Encoding::Plain => Values::Fixed(bytes()?, width, None),
        };
        Ok(Self {
            layout: Layout::of(&layout.data_type, layout.kind, layout.nullable),
            values,
            validity: validity
                .as_ref()
                .map(|valid| stream.download(valid, 0, rows))
                .transpose()?,
        })
    }

    pub fn has_dictionary(&self) -> bool {
        matches!(self.values, Values::Codes(..))
    }

    pub fn bytes(&self) -> usize {
        let values = match &self.values {
            Values::Fixed(values, ..) => values.len(),
            Values::Codes(codes, _, entries) => codes.len() + entries.get_buffer_memory_size(),
            Values::Text(text) => text.get_buffer_memory_size(),
        };
        values + self.validity.as_ref().map_or(0, Vec::len)
    }

    /// About the device memory that the upload of so many `rows` takes.
    pub fn uploading_bytes(&self, rows: usize) -> usize {
        // Text has an end, packed and not, and a view.
        let text = |text: &ArrayRef, count| {
            (text.get_buffer_memory_size() / text.len().max(1) + 33) * count
        };
        rows + match &self.values {
            Values::Fixed(_, width, _) => rows * width,
            Values::Codes(_, width, entries) => rows * width + text(entries, entries.len()),
            Values::Text(all) => text(all, rows),
        }
    }

    pub fn upload(&self, stream: &Stream, rows: ops::Range<usize>) -> Result<StoredColumn> {
        let mut heaps = Vec::new();
        let part =
            |all: &[u8], width: usize| stream.upload(&all[rows.start * width..rows.end * width]);
        let mut views = |text: ArrayRef| {
            upload_text(stream, std::slice::from_ref(&text), text.len(), &mut heaps)
        };
        let (values, encoding) = match &self.values {
            Values::Fixed(values, width, range) => (
                part(values, *width)?,
                range.map_or(Encoding::Plain, Encoding::Narrow),
            ),
            Values::Codes(codes, width, entries) => {
                let dictionary = Dictionary {
                    views: Arc::new(views(Arc::clone(entries))?),
                    len: entries.len(),
                };
                (
                    part(codes, *width)?,
                    Encoding::Dictionary(Arc::new(dictionary)),
                )
            }
            Values::Text(text) => (views(text.slice(rows.start, rows.len()))?, Encoding::Plain),
        };
        let column = Arc::new(DeviceColumn {
            layout: Layout {
                encoding,
                ..self.layout.clone()
            },
            values,
            validity: self
                .validity
                .as_ref()
                .map(|valid| part(valid, 1))
                .transpose()?,
        });
        Ok(StoredColumn { column, heaps })
    }
}
