//! Launches `kernels/scan/reduce_by_key.cuh`, or its fixed form.

use super::{ROW_THREADS, Tiles, allocate_items, row_kernel, rows_held};
use crate::device::{Block, Buffer, Counter, Result, Stream};
use crate::primitives::back_end::{Chunks, specialised};
use crate::primitives::group::{FIXED_RUNS, fold_runs};
use crate::primitives::{GroupCode, RowCode, Rows, tuned};

/// Folds each run of equal keys into one entry, in order, skipping the rows that do not pass.
/// Returns the entries, in a buffer with room for one a row, and their number.
pub(crate) fn reduce_by_key(
    stream: &Stream,
    group: &GroupCode,
    code: &RowCode,
    rows: &Rows,
) -> Result<(Buffer, usize)> {
    stream.note(Counter::ReduceByKey);
    let (count, entry_bytes) = (rows.count(), group.entry_bytes().max(8));
    let entries = allocate_items(stream, count, entry_bytes)?;
    if count == 0 {
        return Ok((entries, 0));
    }
    let per_thread = rows_held(code, entry_bytes);
    let kernel = row_kernel(code, per_thread, "reduce_by_key.cuh");
    let source = format!("{}\n{kernel}", group.source);
    let Some(modules) = specialised(stream, (code, &group.description), &[&source], count)? else {
        let runs = interpreted(stream, group, (code, rows), &entries)?;
        return Ok((entries, runs));
    };
    let kernel = modules[0].kernel(c"reduce_by_key", Block::of(ROW_THREADS))?;
    let blocks = count.div_ceil(ROW_THREADS * per_thread);
    let row_bytes = Tiles::bytes(blocks, 0);
    let tiles = Tiles::new(stream, row_bytes + Tiles::bytes(blocks, entry_bytes + 8))?;
    // SAFETY: each block has a state for a row's number, and one for a count and an entry's value.
    // There are no more runs than rows.
    unsafe {
        stream.launch(
            &kernel,
            blocks,
            &[
                rows.arguments(),
                &count,
                &tiles.states(),
                &(tiles.states() + row_bytes as u64),
                &entries.address(),
                &tiles.total(),
            ],
        )?;
    }
    Ok((entries, tiles.read_total(stream)?))
}

/// Fills `entries`, which has room for one a row, and returns their number.
fn interpreted(
    stream: &Stream,
    group: &GroupCode,
    input: (&RowCode, &Rows),
    entries: &Buffer,
) -> Result<usize> {
    const ITEMS: usize = tuned("FIXED_RUN_ITEMS");
    let module = stream.module(FIXED_RUNS)?;
    let kernel = module.kernel(c"number_runs", Block::of(ROW_THREADS))?;
    let (mut chunks, mut len) = (Chunks::new(stream, input, group.words()), 0);
    let bytes = group.entry_bytes() as u64;
    // A row has its run's number, and under a byte of the tiles' states.
    while let Some(chunk) = chunks.next(|rows| rows * (size_of::<u32>() + 1))? {
        let runs = allocate_items(stream, chunk.count, size_of::<u32>())?;
        let blocks = chunk.count.div_ceil(ROW_THREADS * ITEMS);
        let tiles = Tiles::new(stream, Tiles::bytes(blocks, 0))?;
        let last = entries.address() + len as u64 * bytes - bytes;
        // SAFETY: each block has a state, and each row a number. Run 0 is touched only if there is
        // a last entry, and there are no more runs than rows.
        unsafe {
            stream.launch(
                &kernel,
                blocks,
                &[
                    &chunk.view(),
                    &(chunk.count as u32),
                    &u32::from(len > 0),
                    &tiles.states(),
                    &runs.address(),
                    &last,
                    &tiles.total(),
                    &group.description,
                ],
            )?;
            fold_runs(stream, group, &chunk, runs.address(), last)?;
        }
        len += tiles.read_total(stream)?;
    }
    Ok(len)
}
