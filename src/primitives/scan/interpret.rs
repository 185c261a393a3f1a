//! Launches `kernels/scan/interpret.cuh`.

use std::ops::Range;

use super::{allocate_items, exclusive_sum, exclusive_sum_source};
use crate::device::{Block, Result, Stream, Words};
use crate::ir::{Bytecode, Pass, interpreter_source};
use crate::primitives::tuning::tuned;
use crate::primitives::{RowCode, Rows};

const THREADS: usize = tuned("INTERPRETER_THREADS");
const WARPS: usize = THREADS / 32;
/// The rows that a warp takes at once.
const TILE_ROWS: usize = 128;

fn tile_masks() -> RowCode {
    RowCode::new("#include \"tile_masks.cuh\"\ntypedef TileMasks Rows;\n", 16)
}

pub(in crate::primitives) fn fixed_sources() -> Vec<String> {
    vec![
        interpreter_source().into(),
        exclusive_sum_source(&tile_masks()),
    ]
}

/// Stores the entries of the rows of `range` that pass, densely and in order, and gives their number. Word `w` of
/// entry `n` lies `n * row_stride + w * word_stride` words after the address `target`.
///
/// # Safety
/// The target must have room for an entry of each row.
pub(in crate::primitives) unsafe fn write_entries(
    stream: &Stream,
    code: &RowCode,
    rows: &Rows,
    range: Range<usize>,
    target: u64,
    [row_stride, word_stride]: [usize; 2],
) -> Result<usize> {
    let mut arguments = rows.arguments().0.clone();
    arguments.push(row_stride as u64);
    let words = 0..code.program().entry_words();
    arguments.extend(words.map(|word| target + (8 * word * word_stride) as u64));
    store_densely(stream, code, &arguments, range)
}

/// Stores the output of each row that passes at the row's own number.
pub(super) fn store_in_place(stream: &Stream, code: &RowCode, rows: &Rows) -> Result<()> {
    let (code, arguments) = (code.bytecode(Pass::Whole), &rows.arguments().0);
    launch(stream, code, arguments, 0..rows.count(), [0, 0])
}

/// Stores the output of the rows that pass, densely and in order, and gives their number.
pub(super) fn store_densely(
    stream: &Stream,
    code: &RowCode,
    arguments: &[u64],
    range: Range<usize>,
) -> Result<usize> {
    let run = |pass, tiles| launch(stream, code.bytecode(pass), arguments, range.clone(), tiles);
    if code.program().statements.is_empty() {
        return run(Pass::Output, [0, 0]).map(|()| range.len());
    }
    let tiles = range.len().div_ceil(TILE_ROWS);
    let masks = allocate_items(stream, tiles, TILE_ROWS / 8)?;
    run(Pass::Tests, [masks.address(), 0])?;
    // SAFETY: this is the field of `TileMasks`, with a mask for each tile.
    let counts = unsafe { Rows::new(vec![masks.address()], tiles) };
    let (places, passed) = exclusive_sum(stream, &tile_masks(), &counts)?;
    if passed > 0 {
        run(Pass::Output, [masks.address(), places.address()])?;
    }
    Ok(passed as usize)
}

fn launch(
    stream: &Stream,
    code: &Bytecode,
    arguments: &[u64],
    range: Range<usize>,
    [masks, places]: [u64; 2],
) -> Result<()> {
    if range.is_empty() {
        return Ok(());
    }
    // Registers lie in shared memory if a multiprocessor then has room for two blocks.
    let block_bytes = WARPS * code.register_bytes();
    let is_shared = 2 * block_bytes <= stream.device().shared_bytes();
    let block = Block {
        threads: THREADS,
        shared_bytes: if is_shared { block_bytes } else { 0 },
    };
    let kernel = stream
        .module(interpreter_source())?
        .kernel(c"interpret", block)?;
    let (mut blocks, mut registers) = (kernel.blocks_for(range.len(), TILE_ROWS / 32), None);
    if !is_shared {
        blocks = blocks
            .min(stream.account().available() / 4 / block_bytes)
            .max(1);
        registers = Some(stream.zeroed(blocks * block_bytes)?);
    }
    let (image, instructions) = code.image(arguments);
    let image = stream.upload_code(&image)?;
    let job = Words(vec![
        image.address(),
        image.address() + instructions as u64,
        registers
            .as_ref()
            .map_or(0, |registers| registers.address()),
        code.register_bytes() as u64,
        range.start as u64,
        range.len() as u64,
        masks,
        places,
    ]);
    // SAFETY: these are the fields of `Interpretation`, each warp has its registers, and the rows vouch for themselves.
    unsafe { stream.launch(&kernel, blocks, &[&job]) }
}
