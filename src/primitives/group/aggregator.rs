//! Chooses how to aggregate each input, from its size and from what the kernels report.

use super::code::{GroupCode, Shape};
use super::partition::Partitioner;
use super::progress::Progress;
use super::reduce::reduce_rows;
use super::run::Run;
use super::table::{Table, most_bytes_per_entry};
use super::{FIXED_GLOBAL, FIXED_SHARED};
use crate::device::{Buffer, Counter, Device, Parameter, Result, Stream};
use crate::primitives::back_end::{Chunks, specialised};
use crate::primitives::description::Description;
use crate::primitives::rows::{RowCode, Rows};
use crate::primitives::tuning::tuned;

const FIXED_SHAPE: Shape = Shape {
    threads: tuned("FIXED_GROUP_THREADS"),
    items: tuned("FIXED_GROUP_ITEMS"),
};
/// A shared table that holds fewer keys is not worth trying.
const FEWEST_SHARED_KEYS: usize = 16;
/// The first global table has a slot for every so many rows of a large input.
const ROWS_PER_FIRST_SLOT: usize = 256;

/// Aggregates any number of inputs into one entry a group.
#[derive(Debug)]
pub(crate) struct Aggregator {
    pub(super) group: GroupCode,
    /// The groups so far. The scalar reduction's one entry is here too.
    pub(super) table: Option<Table>,
    /// An input of fewer rows goes straight to the global table.
    pub(super) shared_from_rows: usize,
    /// The most shared memory that a table takes.
    pub(super) shared_bytes: usize,
    /// The most parts that a pass makes of one.
    pub(super) most_ways: usize,
}

impl Aggregator {
    pub fn new(group: &GroupCode) -> Self {
        Self {
            group: group.clone(),
            table: None,
            shared_from_rows: const { tuned("SHARED_FROM_ROWS") },
            shared_bytes: const { tuned("SHARED_TABLE_BYTES") },
            most_ways: const { tuned("PARTITION_WAYS") },
        }
    }

    /// The bytes of a shared table, in a kernel that keeps `more` beside its own few variables.
    fn shared_bytes_on(&self, device: Device, more: usize) -> usize {
        self.shared_bytes.min(device.shared_bytes() - 1024 - more)
    }

    fn tries_shared(&self, rows: usize, shared_bytes: usize) -> bool {
        rows >= self.shared_from_rows && self.group.shared_keys(shared_bytes) >= FEWEST_SHARED_KEYS
    }

    /// Groups that came from partitioning have no index, which a flush would need.
    fn has_many_keys(&self) -> bool {
        let table = self.table.as_ref();
        table.is_some_and(|table| table.len > 0 && !table.is_indexed())
    }

    fn partitioner(&self, device: Device, code: &RowCode, rows: usize) -> Option<Partitioner> {
        let pays = Partitioner::pays(device, self.groups(), rows);
        Partitioner::new(device, (&self.group, code), self.most_ways).filter(|_| pays)
    }

    /// The groups so far.
    pub fn groups(&self) -> usize {
        self.table.as_ref().map_or(0, |table| table.len)
    }

    /// With so much memory available, beside a few small buffers, adding `rows` rows cannot run
    /// out. A table at most doubles, and the one that it replaces is there meanwhile.
    pub fn most_bytes(&self, rows: usize) -> usize {
        let groups = match self.group.key_words {
            0 => 1,
            _ => self.groups().saturating_add(rows),
        };
        groups.saturating_mul(3 * most_bytes_per_entry(&self.group))
    }

    /// The same if no other table shares that memory. The table then grows by eighths, more slowly.
    pub fn tight_bytes(&self, rows: usize) -> usize {
        let Some(table) = self.table.as_ref().filter(|_| self.group.key_words > 0) else {
            return self.most_bytes(rows);
        };
        let groups = table.len + rows;
        let entries = (2 * groups + groups.div_ceil(8)).max(table.capacity);
        (entries * most_bytes_per_entry(&self.group)).saturating_sub(table.bytes())
    }

    /// Aggregates `rows`, whose program's output is an `Entry<Group>`. Their memory may be freed,
    /// in stream order, once this returns. After an error, some of them may have been applied.
    pub fn add(&mut self, stream: &Stream, code: &RowCode, rows: &Rows) -> Result<()> {
        let (device, count) = (stream.device(), rows.count());
        if count == 0 {
            return Ok(());
        }
        let (group, shared_bytes) = (&self.group, self.shared_bytes_on(device, 0));
        let table = match &mut self.table {
            Some(table) => table,
            none => none.insert(first_table(stream, group, count, shared_bytes)?),
        };
        if group.key_words == 0 {
            return reduce_rows(stream, group, (code, rows), &mut table.entries);
        }
        // Where one kernel stops, only another of the same form can go on.
        let (shape, shared) = (shape(group, code), self.tries_shared(count, shared_bytes));
        let source = |header| group.program(&shape.after(code.source()), header);
        let mut sources = vec![source("group_global.cuh")];
        sources.extend(shared.then(|| source("group_shared.cuh")));
        let sources = Vec::from_iter(sources.iter().map(String::as_str));
        let Some(modules) = specialised(stream, (code, &group.description), &sources, count)?
        else {
            return self.add_interpreted(stream, code, rows);
        };

        let partitioner = self.partitioner(device, code, count).filter(|_| shared);
        let skips_shared = self.has_many_keys() && partitioner.is_some();
        let input = (rows.arguments() as _, count);
        let mut run = self.run(stream, input, shape, shared.then_some(shared_bytes))?;
        if shared && !skips_shared {
            stream.note(Counter::SharedTable);
            run.in_shared_tables(&modules[1])?;
        }
        if let Some(partitioner) = partitioner {
            partitioner.aggregate(&mut run, code)?;
        }
        if run.progress.rows_left > 0 {
            stream.note(Counter::GlobalTable);
            run.in_global_table(&modules[0])?;
        }
        Ok(())
    }

    /// Once shared memory is too small for one chunk's keys, the global table takes all the rest.
    fn add_interpreted(&mut self, stream: &Stream, code: &RowCode, rows: &Rows) -> Result<()> {
        let (device, count) = (stream.device(), rows.count());
        let shared_bytes = self.shared_bytes_on(device, Description::BYTES);
        let shared = self.tries_shared(count, shared_bytes);
        let partitioner = self.partitioner(device, code, count).filter(|_| shared);
        let mut strategy = match shared && !(self.has_many_keys() && partitioner.is_some()) {
            true => Counter::SharedTable,
            false => Counter::GlobalTable,
        };
        stream.note(strategy);
        let mut chunks = Chunks::new(stream, (code, rows), self.group.words());
        while let Some(chunk) = chunks.next(|rows| self.tight_bytes(rows))? {
            let (view, shared) = (chunk.view(), strategy == Counter::SharedTable);
            let input = (&view as _, chunk.count);
            let mut run = self.run(stream, input, FIXED_SHAPE, shared.then_some(shared_bytes))?;
            run.later_rows = Some(chunks.rows_left());
            if shared {
                run.in_shared_tables(&stream.module(FIXED_SHARED)?)?;
                if run.progress.rows_left == 0 {
                    continue;
                }
                strategy = Counter::GlobalTable;
                stream.note(strategy);
            }
            run.in_global_table(&stream.module(FIXED_GLOBAL)?)?;
        }
        if let Some(partitioner) = partitioner.filter(|_| strategy == Counter::GlobalTable) {
            // The generated kernels will want these too.
            partitioner.kernels(stream, (&self.group, code), count)?;
        }
        Ok(())
    }

    /// The start of the work on `count` rows, for shared tables of so many bytes or for none.
    fn run<'a>(
        &'a mut self,
        stream: &'a Stream,
        (rows, count): (&'a dyn Parameter, usize),
        shape: Shape,
        shared_bytes: Option<usize>,
    ) -> Result<Run<'a>> {
        let items = shared_bytes.map_or(1, |_| shape.items);
        Ok(Run {
            stream,
            group: &self.group,
            rows,
            shape,
            table: self.table.as_mut().expect("`add` has made a table"),
            progress: Progress::new(stream, count, Shape { items, ..shape })?,
            shared_bytes: shared_bytes.unwrap_or(0),
            later_rows: None,
        })
    }

    /// One entry a group, dense and in any order, and their number. With no key there is exactly
    /// one entry, all zeros if no row came.
    pub fn finish(self, stream: &Stream) -> Result<(Buffer, usize)> {
        let mut table = match self.table {
            Some(table) => table,
            None => first_table(stream, &self.group, 0, 0)?,
        };
        table.entries.write_on(stream)?;
        Ok((table.entries, table.len))
    }
}

fn shape(group: &GroupCode, code: &RowCode) -> Shape {
    const MOST_ITEMS: usize = tuned("SHARED_ITEMS");
    // Each row in flight is another copy of the code, slow to compile for wide entries.
    let items = MOST_ITEMS.min(64_usize.div_ceil(group.words()));
    Shape {
        threads: group.threads(code),
        items: items.min(code.rows_in_flight()),
    }
}

/// A table that takes a flush of few keys without growing, and is quick to clear.
fn first_table(
    stream: &Stream,
    group: &GroupCode,
    rows: usize,
    shared_bytes: usize,
) -> Result<Table> {
    if group.key_words == 0 {
        return Table::of_identity(stream, group);
    }
    // Two thirds of a power of two make the most of an index.
    let for_rows = (rows / ROWS_PER_FIRST_SLOT).next_power_of_two() * 2 / 3;
    let reservation = (shared_bytes / group.entry_bytes()).max(for_rows);
    Table::with_about(stream, group, reservation.min(rows))
}
