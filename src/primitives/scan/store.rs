//! Launches the kernels whose row programs store their own output.

use std::sync::Arc;

use super::interpret::{store_densely, store_in_place};
use super::{ROW_THREADS, Tiles, row_kernel};
use crate::device::{Block, Module, Result, Stream};
use crate::primitives::{RowCode, Rows};

pub(crate) fn for_each_source(code: &RowCode) -> String {
    row_kernel(code, code.rows_in_flight(), "for_each.cuh")
}

pub(crate) fn compact_source(code: &RowCode) -> String {
    row_kernel(code, code.rows_in_flight(), "compact.cuh")
}

/// The kernel of `source`, unless `code` is to be interpreted.
fn compiled(
    stream: &Stream,
    code: &RowCode,
    source: &str,
    rows: usize,
) -> Result<Option<Arc<Module>>> {
    match code.is_interpretable() {
        true => Ok(stream
            .specialised(&[source], rows)?
            .and_then(|mut modules| modules.pop())),
        false => stream.module(source).map(Some),
    }
}

/// Stores each row that passes at its own number.
pub(crate) fn for_each(stream: &Stream, code: &RowCode, rows: &Rows) -> Result<()> {
    let (count, per_thread) = (rows.count(), code.rows_in_flight());
    if count == 0 {
        return Ok(());
    }
    let Some(module) = compiled(stream, code, &for_each_source(code), count)? else {
        return store_in_place(stream, code, rows);
    };
    let kernel = module.kernel(c"for_each", Block::of(ROW_THREADS))?;
    let blocks = kernel.blocks_for(count, per_thread);
    // SAFETY: the kernel touches memory only through the rows.
    unsafe { stream.launch(&kernel, blocks, &[rows.arguments(), &count]) }
}

/// Stores the rows that pass, densely and in order, and returns their number.
pub(crate) fn compact(stream: &Stream, code: &RowCode, rows: &Rows) -> Result<usize> {
    let (count, in_flight) = (rows.count(), code.rows_in_flight());
    if count == 0 {
        return Ok(0);
    }
    let Some(module) = compiled(stream, code, &compact_source(code), count)? else {
        return store_densely(stream, code, &rows.arguments().0, 0..count);
    };
    let kernel = module.kernel(c"compact", Block::of(ROW_THREADS))?;
    // Tiles grow once they fill the device, up to the 32 rows that a thread's mask can hold.
    let rounds = count / (kernel.resident_blocks() * ROW_THREADS * in_flight);
    let per_thread = rounds.clamp(1, u32::BITS as usize / in_flight) * in_flight;
    let blocks = count.div_ceil(ROW_THREADS * per_thread);
    let tiles = Tiles::new(stream, Tiles::bytes(blocks, 0))?;
    // SAFETY: there is a state for each block, and a count packs into the least of them.
    unsafe {
        stream.launch(
            &kernel,
            blocks,
            &[
                rows.arguments(),
                &count,
                &(per_thread as u32),
                &tiles.states(),
                &tiles.total(),
            ],
        )?;
    }
    tiles.read_total(stream)
}
