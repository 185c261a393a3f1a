//! Launches `fold_runs` of `kernels/group/fixed_runs.cuh`.

use super::code::GroupCode;
use crate::device::{Block, Result, Stream};
use crate::primitives::back_end::Chunk;
use crate::primitives::tuning::tuned;

pub(in crate::primitives) const FIXED_RUNS: &str = "#include \"fixed_runs.cuh\"\n";

const BLOCK: Block = Block {
    threads: tuned("FIXED_RUN_THREADS"),
    shared_bytes: tuned("FIXED_RUN_BYTES"),
};
/// With fewer rows for each thread, a block would spend its time on its table.
const LEAST_ROWS: usize = 16;

/// Applies each entry of `chunk` to the one at `output` that its number in `runs` names. If that
/// address is 0, all go to the first.
///
/// # Safety
/// For `stream`, `runs` must hold an ascending `u32` for each entry, and `output` those entries.
pub(in crate::primitives) unsafe fn fold_runs(
    stream: &Stream,
    group: &GroupCode,
    chunk: &Chunk,
    runs: u64,
    output: u64,
) -> Result<()> {
    if group.value_words == 0 {
        return Ok(());
    }
    let kernel = stream.module(FIXED_RUNS)?.kernel(c"fold_runs", BLOCK)?;
    let share = chunk
        .count
        .div_ceil(kernel.blocks_for(chunk.count, LEAST_ROWS))
        .next_multiple_of(32);
    // SAFETY: the caller vouches for both addresses, and each block has a row.
    unsafe {
        stream.launch(
            &kernel,
            chunk.count.div_ceil(share),
            &[
                &chunk.view(),
                &(chunk.count as u32),
                &(share as u32),
                &runs,
                &output,
                &group.shared_size(BLOCK.shared_bytes),
                &group.description,
            ],
        )
    }
}
