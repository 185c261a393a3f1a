//! The aggregations that need no hash table: of runs of equal keys, of a few keys in private values, and in an array.

use super::FIXED_KEYS;
use super::code::{GroupCode, Shape};
use super::table::Table;
use crate::device::{Block, Buffer, Counter, Result, Stream};
use crate::primitives::back_end::specialised;
use crate::primitives::tuning::tuned;
use crate::primitives::{ROW_THREADS, RowCode, Rows};

pub(super) const FEW_KEYS: usize = tuned("FEW_KEYS");
/// Runs are proved distinct if they ascend in up to so many stretches, as those of files in another order do.
const MOST_STRETCHES: usize = 4096;

/// Whether no two of so many `entries` have the same key, by the order of their first words.
pub(super) fn are_distinct(
    stream: &Stream,
    group: &GroupCode,
    (entries, count): (&Buffer, usize),
) -> Result<bool> {
    let report = stream.zeroed(8 * (1 + 3 * MOST_STRETCHES))?;
    let kernel = stream
        .module(FIXED_KEYS)?
        .kernel(c"find_descents", Block::of(ROW_THREADS))?;
    let (entries, blocks) = (entries.read_on(stream)?, kernel.blocks_for(count, 1));
    // SAFETY: the report has room for its total, and for so many descents.
    unsafe {
        stream.launch(
            &kernel,
            blocks,
            &[
                &entries,
                &count,
                &group.words(),
                &MOST_STRETCHES,
                &report.address(),
            ],
        )?
    };
    let found = stream.read::<usize>(&report)?;
    if !(2..=MOST_STRETCHES).contains(&found) {
        return Ok(found < 2);
    }
    let mut descents = stream.download::<[u64; 3]>(&report, size_of::<u64>(), found)?;
    descents.sort_unstable();
    let ends = descents.iter().cycle().skip(1);
    let mut stretches = Vec::from_iter(
        descents
            .iter()
            .zip(ends)
            .map(|(start, end)| (start[2], end[1])),
    );
    stretches.sort_unstable();
    Ok(stretches.windows(2).all(|pair| pair[0].1 < pair[1].0))
}

/// The groups of `rows`, nearly all of which should have one of `keys`. There are none if many have not, or while
/// the kernel is not compiled.
pub(super) fn in_private_values(
    stream: &Stream,
    group: &GroupCode,
    (code, rows): (&RowCode, &Rows),
    keys: impl IntoIterator<Item = u64>,
) -> Result<Option<Table>> {
    let shape = Shape {
        threads: const { tuned("FEW_KEYS_THREADS") },
        items: code
            .rows_in_flight()
            .clamp(2, const { tuned("FEW_KEYS_ITEMS") }),
    };
    let source = group.program(&shape.after(code.source()), "group_few.cuh");
    let Some(modules) = specialised(stream, (code, &group.description), &[&source], rows.count())?
    else {
        return Ok(None);
    };
    let mut few = [u32::MAX; FEW_KEYS];
    few.iter_mut()
        .zip(keys)
        .for_each(|(place, key)| *place = key as u32);
    let (table, failed) = (Table::array(stream, group)?, stream.zeroed(4)?);
    let (kernel, view) = (
        modules[0].kernel(c"group_few", Block::of(shape.threads))?,
        table.view(stream, group)?,
    );
    let blocks = kernel.blocks_for(rows.count(), shape.items);
    // SAFETY: the rows vouch for themselves, and the table has a place for every key.
    unsafe {
        stream.launch(
            &kernel,
            blocks,
            &[
                rows.arguments(),
                &rows.count(),
                &few,
                &view,
                &failed.address(),
            ],
        )?
    };
    let table = listed(stream, group, table, rows.count())?;
    let is_whole = stream.read::<u32>(&failed)? == 0;
    stream.add(Counter::Private, is_whole.into());
    Ok(is_whole.then_some(table))
}

/// The groups that so many `rows` have left in an `array`, as a table of the usual kind.
pub(super) fn listed(
    stream: &Stream,
    group: &GroupCode,
    array: Table,
    rows: usize,
) -> Result<Table> {
    let (mut table, total) = (
        Table::new(stream, group, array.capacity.min(rows))?,
        stream.zeroed(8)?,
    );
    let kernel = stream
        .module(FIXED_KEYS)?
        .kernel(c"list_array", Block::of(ROW_THREADS))?;
    let (from, blocks) = (
        array.entries.read_on(stream)?,
        kernel.blocks_for(array.capacity, 1),
    );
    // SAFETY: there are no more groups than places, or than rows.
    unsafe {
        stream.launch(
            &kernel,
            blocks,
            &[
                &from,
                &array.capacity,
                &group.words(),
                &table.entries.address(),
                &total.address(),
            ],
        )?
    };
    table.len = stream.read(&total)?;
    Ok(table)
}
