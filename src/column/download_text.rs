//! Brings the bytes of a text column to the host.

use datafusion::arrow::array::{ArrayData, ArrayRef, BinaryViewArray, make_array};
use datafusion::arrow::buffer::{Buffer, MutableBuffer, NullBuffer};
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::{HashMap, Result, internal_datafusion_err};

use super::batch::DeviceBatch;
use super::download::Parts;
use super::layout::Kind;
use super::text::{Strings, Views, heap_bytes};
use crate::device::{self, Stream};

/// The most text that an Arrow array with 32-bit offsets holds, with room for the inline strings.
const MAX_HEAP_BYTES: usize = 1 << 30;
/// From so many rows on, the device turns views into offsets, which costs a wait.
const FLAT_FROM_ROWS: usize = 1 << 14;
/// With more text than this for each row, it costs little to look for rows that share a string.
const SHARING_FROM_BYTES: usize = 64;
/// Strings of this size are each worth a copy of their own, which needs no memory on the device.
const DIRECT_FROM_BYTES: usize = 64 << 10;

fn measure<'a>(
    stream: &'a Stream,
    batch: &'a DeviceBatch,
    index: usize,
    strings: Strings,
) -> device::Result<Views<'a>> {
    assert_eq!(batch.column(index)?.layout.stored(), Kind::Text);
    batch.read_heaps_on(stream)?;
    // SAFETY: the column is text, and it and the batch's heaps were given out for this stream.
    unsafe {
        Views::measure(
            stream,
            (batch.values(stream, index)?, 2),
            batch.rows(),
            strings,
        )
    }
}

/// Whether each row of `data_type` has a copy of its text, even where rows share one on the device.
pub(crate) fn copies_text(data_type: &DataType) -> bool {
    use DataType::*;
    data_type.is_nested()
        || matches!(
            data_type,
            Utf8 | LargeUtf8 | Binary | LargeBinary | FixedSizeBinary(_)
        )
}

/// The bytes of long text that such columns of the plain `batch` will take on the host.
pub(crate) fn copied_text_bytes(
    stream: &Stream,
    batch: &DeviceBatch,
    schema: &Schema,
) -> Result<usize> {
    let fields = schema.fields().iter().enumerate();
    let copied =
        fields.filter(|(_, field)| copies_text(field.data_type()) && !batch.heaps.is_empty());
    copied
        .map(|(index, _)| Ok(measure(stream, batch, index, Strings::Long)?.heap_bytes))
        .sum()
}

/// The offsets and the bytes of a column, as the device has laid them out.
pub(super) struct Flat([device::Buffer; 2]);

impl Flat {
    /// There is none unless the device should lay the column out, and has the room.
    pub fn of(
        stream: &Stream,
        batch: &DeviceBatch,
        index: usize,
        data_type: &DataType,
    ) -> Result<Option<Self>> {
        if !matches!(data_type, DataType::Utf8 | DataType::Binary) || batch.rows() < FLAT_FROM_ROWS
        {
            return Ok(None);
        }
        let flat = measure(stream, batch, index, Strings::All).and_then(|views| {
            let fits = views.heap_bytes <= MAX_HEAP_BYTES;
            fits.then(|| views.flatten().map(Self)).transpose()
        });
        match flat {
            Err(device::Error::OutOfMemory(_)) => Ok(None),
            flat => Ok(flat?),
        }
    }

    /// An array for each batch. They have these `sizes` and `nulls`.
    pub fn download(
        &self,
        stream: &Stream,
        data_type: &DataType,
        sizes: &[usize],
        nulls: Vec<Option<NullBuffer>>,
    ) -> Result<Vec<ArrayRef>> {
        let all = stream.download::<i32>(&self.0[0], 0, sizes.iter().sum::<usize>() + 1)?;
        let offsets = sizes.iter().scan(0, |first, rows| {
            let own = &all[*first..=*first + rows];
            *first += rows;
            Some(Vec::from_iter(own.iter().map(|offset| offset - own[0])))
        });
        let offsets = Vec::from_iter(offsets);
        let mut text = Parts::new(offsets.iter().map(|own| own[own.len() - 1] as usize));
        stream.download_all(
            &[(&self.0[1], 0..all[all.len() - 1] as usize)],
            |_, bytes| text.extend(bytes),
        )?;
        let arrays =
            offsets
                .into_iter()
                .zip(text.buffers)
                .zip(nulls)
                .map(|((offsets, text), nulls)| {
                    let data = ArrayData::builder(data_type.clone())
                        .len(offsets.len() - 1)
                        .nulls(nulls);
                    let data = data.buffers(vec![Buffer::from_vec(offsets), text.into()]);
                    // SAFETY: the offsets ascend from 0 to the end of the bytes, and a string on the device is an uploaded
                    // one, or whole characters of one.
                    make_array(unsafe { data.build_unchecked() })
                });
        Ok(arrays.collect())
    }
}

/// An array of each batch's `views` of a column, unless their text is too much for one download. A string that rows
/// share comes once, and lies in a buffer of the first batch that has it.
pub(super) fn with_text(
    stream: &Stream,
    (batch, index): (&DeviceBatch, usize),
    mut views: Vec<MutableBuffer>,
    nulls: Vec<Option<NullBuffer>>,
) -> Result<Option<Vec<BinaryViewArray>>> {
    let all = views.iter().flat_map(|views| views.typed_data::<u128>());
    let bytes: usize = all.copied().map(heap_bytes).sum();
    let held: usize = batch.heaps.iter().map(|heap| heap.len()).sum();
    let may_share = bytes > held.min(SHARING_FROM_BYTES * batch.rows());
    // The strings that come, if rows may share them. For each batch: the bytes of its buffer, and the buffers that it uses.
    let (mut places, mut distinct) = (HashMap::new(), Vec::new());
    let (mut sizes, mut used) = (vec![0; views.len()], vec![Vec::new(); views.len()]);
    for (part, views) in views.iter_mut().enumerate() {
        for view in views
            .typed_data_mut::<u128>()
            .iter_mut()
            .filter(|view| heap_bytes(**view) > 0)
        {
            let own = (part, sizes[part]);
            let place = if may_share {
                *places.entry(*view).or_insert(own)
            } else {
                own
            };
            if place == own {
                sizes[part] += heap_bytes(*view);
                distinct.extend(may_share.then_some(*view));
            }
            let buffer = used[part].iter().rposition(|other| *other == place.0);
            let buffer = buffer.unwrap_or_else(|| {
                used[part].push(place.0);
                used[part].len() - 1
            });
            *view = u128::from(*view as u64) | (buffer as u128) << 64 | (place.1 as u128) << 96;
        }
    }
    let bytes: usize = sizes.iter().sum();
    if bytes > MAX_HEAP_BYTES && batch.rows() > 1 {
        return Ok(None);
    }
    let mut text = Parts::new(sizes);
    if bytes > 0 {
        let lost = || internal_datafusion_err!("text on the device has lost its heap");
        let copy;
        let ranges = if may_share && bytes / distinct.len() >= DIRECT_FROM_BYTES {
            let ranges = distinct.iter().map(|view| {
                batch.heaps.iter().find_map(|heap| {
                    let first = ((view >> 64) as u64).checked_sub(heap.address())? as usize;
                    (first < heap.len()).then(|| (&**heap, first..first + heap_bytes(*view)))
                })
            });
            ranges.collect::<Option<_>>().ok_or_else(lost)?
        } else {
            batch.heaps.first().ok_or_else(lost)?;
            batch.read_heaps_on(stream)?;
            let shared = may_share.then(|| stream.upload(&distinct)).transpose()?;
            let views = match &shared {
                // SAFETY: these are views of the column, whose heaps were given out for this stream.
                Some(views) => unsafe {
                    Views::measure(stream, (views.address(), 2), distinct.len(), Strings::Long)?
                },
                None => measure(stream, batch, index, Strings::Long)?,
            };
            copy = views.copy_to_heap(false)?;
            vec![(&copy, 0..bytes)]
        };
        stream.download_all(&ranges, |_, bytes| text.extend(bytes))?;
    }
    let buffers = Vec::from_iter(text.buffers.into_iter().map(Buffer::from));
    let arrays = views
        .into_iter()
        .zip(used)
        .zip(nulls)
        .map(|((views, used), nulls)| {
            let used = Vec::from_iter(used.into_iter().map(|part| buffers[part].clone()));
            // SAFETY: a device's view is Arrow's but for the address, which is now the string's buffer and its offset there.
            unsafe { BinaryViewArray::new_unchecked(views.into(), used, nulls) }
        });
    Ok(Some(arrays.collect()))
}
