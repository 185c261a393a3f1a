//! Launches `kernels/group/split.cuh`.

use std::ops::Range;

use super::FIXED_KEYS;
use super::code::GroupCode;
use crate::device::{Block, Buffer, Result, Stream, Words};
use crate::primitives::tuning::tuned;

pub(crate) const SPLIT_PARTS: usize = tuned("SPLIT_PARTS");

/// Orders a `range` of `entries`, fewer than 2³², by hash part. They have `words` words, and start
/// with a key of `group`. Each `level` has a hash of its own. The size of each part comes too.
pub(crate) fn split(
    stream: &Stream,
    (group, words): (&GroupCode, usize),
    (entries, range): (&Buffer, Range<usize>),
    level: u64,
) -> Result<(Buffer, Vec<u32>)> {
    let (count, bytes) = (range.len(), 8 * words);
    let mut ordered = stream.allocate(count * bytes)?;
    if group.key_words == 0 {
        stream.copy(
            (entries, range.start * bytes),
            (&mut ordered, 0),
            count * bytes,
        )?;
        return Ok((ordered, vec![count as u32]));
    }
    let module = stream.module(FIXED_KEYS)?;
    let counts = stream.zeroed(2 * 4 * SPLIT_PARTS)?;
    let split = Words(vec![
        entries.read_on(stream)? + (range.start * bytes) as u64,
        count as u64,
        words as u64,
        level,
        counts.address(),
        counts.address() + 4 * SPLIT_PARTS as u64,
        ordered.address(),
    ]);
    for name in [c"count_parts", c"fill_parts"] {
        let kernel = module.kernel(name, Block::of(256))?;
        let blocks = kernel.blocks_for(count, 4);
        // SAFETY: these are the fields of `Split`, and the parts' sizes add up to `count`.
        unsafe { stream.launch(&kernel, blocks, &[&split, &group.description])? };
    }
    Ok((ordered, stream.download(&counts, 0, SPLIT_PARTS)?))
}
