//! Gathers text arrays into one column of views, and a heap for the long strings.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, BinaryViewArray, ByteView, MAX_INLINE_VIEW_LEN,
    OffsetSizeTrait,
};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, exec_err};

use super::layout::Kind;
use super::pack::{Packer, vectorised};
use super::text::{heap_bytes, views_of_ends};
use crate::device::{Buffer, Stream, Uploader};

/// Queues the copy of `arrays`, which have `rows` rows, and adds what they point into to `heaps`.
pub(super) fn upload_text(
    stream: &Stream,
    arrays: &[ArrayRef],
    rows: usize,
    heaps: &mut Vec<Arc<Buffer>>,
) -> Result<Buffer> {
    let all = |types: [DataType; 2]| arrays.iter().all(|array| types.contains(array.data_type()));
    let (views, heap) = if all([DataType::Utf8, DataType::Binary]) {
        upload_with_offsets::<i32>(stream, arrays, rows)?
    } else if all([DataType::LargeUtf8, DataType::LargeBinary]) {
        upload_with_offsets::<i64>(stream, arrays, rows)?
    } else {
        upload_views(stream, arrays, rows)?
    };
    heaps.extend(heap.map(Arc::new));
    Ok(views)
}

/// The bytes go as they are, with the end of each string, and the device makes the views. An end
/// goes as its distance from where strings of the mean length would end, which packs well.
fn upload_with_offsets<O: OffsetSizeTrait>(
    stream: &Stream,
    arrays: &[ArrayRef],
    rows: usize,
) -> Result<(Buffer, Option<Buffer>)> {
    let arrays: Vec<ArrayData> = arrays.iter().map(|array| array.to_data()).collect();
    let arrays = arrays.iter().filter(|array| !array.is_empty());
    let arrays = Vec::from_iter(arrays.map(|array| {
        let offsets = &array.buffer::<O>(0)[..=array.len()];
        let text = offsets[0].as_usize()..offsets[array.len()].as_usize();
        (offsets, &array.buffers()[1][text])
    }));
    let bytes: usize = arrays.iter().map(|(_, text)| text.len()).sum();
    let mean_length = ((bytes + rows / 2) / rows.max(1)) as u64;
    let mut packer = Packer::new(stream, rows, arrays.len(), size_of::<u64>())?;
    let (mut ends, mut longest) = (Vec::new(), O::default());
    for (offsets, _) in &arrays {
        let before = ends.last().copied().unwrap_or(0);
        ends.resize(offsets.len() - 1, 0);
        let own = vectorised(
            #[inline(always)]
            || fill_ends(&mut ends, offsets, before, mean_length),
        );
        longest = longest.max(own);
        packer.write(bytemuck::cast_slice(&ends))?;
    }
    if longest.as_usize() > i32::MAX as usize {
        return exec_err!(
            "a string is longer than the 2 GiB that the GPU holds. Run `SET cuda.mode = 'off'`"
        );
    }
    let ends = packer.finish()?;
    let mut heap = Uploader::new(stream, bytes)?;
    arrays.iter().try_for_each(|(_, text)| heap.write(text))?;
    let heap = heap.finish()?;
    // SAFETY: each row has an end in the heap.
    let views = unsafe { views_of_ends(stream, (ends.address(), mean_length), &heap, rows)? };
    let has_long = longest.as_usize() > MAX_INLINE_VIEW_LEN as usize;
    Ok((views, has_long.then_some(heap)))
}

/// Writes the `ends` of strings that follow one with the end `before`, and gives their greatest
/// length.
#[inline(always)]
fn fill_ends<O: OffsetSizeTrait>(ends: &mut [u64], offsets: &[O], before: u64, mean: u64) -> O {
    let mut origin = (offsets[0].as_usize() as u64).wrapping_sub(before);
    for (end, offset) in ends.iter_mut().zip(&offsets[1..]) {
        origin = origin.wrapping_add(mean);
        *end = (offset.as_usize() as u64).wrapping_sub(origin);
    }
    let spans = offsets[1..].iter().zip(offsets);
    spans.fold(O::default(), |most, (end, start)| most.max(*end - *start))
}

pub(super) fn as_views(array: &ArrayRef) -> Result<BinaryViewArray> {
    Ok(match array.data_type() {
        DataType::BinaryView => array.as_binary_view().clone(),
        DataType::Utf8View => array.as_string_view().clone().to_binary_view(),
        DataType::Binary | DataType::LargeBinary => as_views(&cast(array, &DataType::BinaryView)?)?,
        _ => as_views(&cast(array, &DataType::LargeBinary)?)?,
    })
}

/// Only the strings that the views use are copied, since a slice keeps all of its source's buffers.
fn upload_views(
    stream: &Stream,
    arrays: &[ArrayRef],
    rows: usize,
) -> Result<(Buffer, Option<Buffer>)> {
    let arrays = arrays.iter().map(as_views).collect::<Result<Vec<_>>>()?;
    let with_heaps = arrays
        .iter()
        .filter(|array| !array.data_buffers().is_empty());
    let bytes = with_heaps
        .clone()
        .map(BinaryViewArray::total_buffer_bytes_used)
        .sum();
    let mut heap = None;
    if bytes > 0 {
        let mut uploader = Uploader::new(stream, bytes)?;
        for array in with_heaps {
            for view in array.views().iter().filter(|view| heap_bytes(**view) > 0) {
                let view = ByteView::from(*view);
                let buffer = &array.data_buffers()[view.buffer_index as usize];
                uploader.write(&buffer[view.offset as usize..][..view.length as usize])?;
            }
        }
        heap = Some(uploader.finish()?);
    }
    let mut packer = Packer::new(stream, rows, arrays.len(), Kind::Text.bytes())?;
    let (mut next, mut views) = (heap.as_ref().map(Buffer::address), Vec::new());
    for array in &arrays {
        let Some(address) = &mut next else {
            packer.write(array.views().inner())?;
            continue;
        };
        views.clear();
        views.extend(
            array
                .views()
                .iter()
                .map(|&view| match heap_bytes(view) as u64 {
                    0 => [view as u64, (view >> 64) as u64],
                    length => [view as u64, std::mem::replace(address, *address + length)],
                }),
        );
        packer.write(bytemuck::cast_slice(&views))?;
    }
    Ok((packer.finish()?, heap))
}
