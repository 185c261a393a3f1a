//! Launches `kernels/group/list_entries.cuh`.

use super::code::{GroupCode, Shape};
use crate::device::{Block, Buffer, Counter, Result, Stream};
use crate::primitives::back_end::{all_entries, specialised};
use crate::primitives::rows::{RowCode, Rows};

const SHAPE: Shape = Shape {
    threads: 256,
    items: 1,
};

/// An entry of `group` for each of `rows` that passes, and their number.
pub(crate) fn list_entries(
    stream: &Stream,
    group: &GroupCode,
    (code, rows): (&RowCode, &Rows),
) -> Result<(Buffer, usize)> {
    stream.note(Counter::Ungrouped);
    let count = rows.count();
    let source = group.program(&SHAPE.after(code.source()), "list_entries.cuh");
    let Some(modules) = specialised(stream, (code, &group.description), &[&source], count)? else {
        return all_entries(stream, (code, rows), group.words());
    };
    let kernel = modules[0].kernel(c"list_entries", Block::of(SHAPE.threads))?;
    let (entries, total) = (
        stream.allocate(count * group.entry_bytes())?,
        stream.zeroed(size_of::<u64>())?,
    );
    // SAFETY: the rows vouch for themselves, and there is room for an entry of each.
    unsafe {
        stream.launch(
            &kernel,
            kernel.blocks_for(count, 1),
            &[
                rows.arguments(),
                &count,
                &entries.address(),
                &total.address(),
            ],
        )?;
    }
    Ok((entries, stream.read(&total)?))
}
