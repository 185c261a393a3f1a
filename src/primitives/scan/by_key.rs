//! Launches `kernels/scan/reduce_by_key.cuh`.

use super::{ROW_THREADS, Tiles, allocate_items, row_kernel, rows_held};
use crate::device::{Block, Buffer, Counter, Result, Stream};
use crate::primitives::{GroupCode, RowCode, Rows};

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
    let module = stream.module(&row_kernel(code, per_thread, "reduce_by_key.cuh"))?;
    let kernel = module.kernel(c"reduce_by_key", Block::of(ROW_THREADS))?;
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
