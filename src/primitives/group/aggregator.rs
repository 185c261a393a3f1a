//! Chooses how to aggregate each input, from its size and from what the kernels report.

use super::code::{GroupCode, Shape};
use super::partition::Partitioner;
use super::progress::{Progress, Report};
use super::reduce::{reduce_rows, reduce_source};
use super::table::{Table, index_source, most_bytes_per_entry};
use crate::device::{Block, Buffer, Counter, Device, Kernel, Result, Stream};
use crate::primitives::rows::{RowCode, Rows};
use crate::primitives::tuning::tuned;

const SHARED: &str = "group_shared.cuh";
const GLOBAL: &str = "group_global.cuh";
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

/// The aggregation of one input.
pub(super) struct Run<'a> {
    pub stream: &'a Stream,
    pub group: &'a GroupCode,
    pub code: &'a RowCode,
    pub rows: &'a Rows,
    pub table: &'a mut Table,
    pub progress: Progress,
    pub shared_bytes: usize,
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

    fn shared_bytes_on(&self, device: Device) -> usize {
        // The rest is for the kernels' own few variables.
        self.shared_bytes.min(device.shared_bytes() - 1024)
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
        let (group, count) = (&self.group, rows.count());
        if count == 0 {
            return Ok(());
        }
        let device = stream.device();
        let shared_bytes = self.shared_bytes_on(device);
        let table = match &mut self.table {
            Some(table) => table,
            none => none.insert(first_table(stream, group, count, shared_bytes)?),
        };
        if group.key_words == 0 {
            return reduce_rows(stream, group, (code, rows), &mut table.entries);
        }
        let shape = shape(group, code);
        let shared =
            count >= self.shared_from_rows && group.shared_keys(shared_bytes) >= FEWEST_SHARED_KEYS;
        let per_block = shape.threads * if shared { shape.items } else { 1 };
        let blocks = count.div_ceil(per_block).min(device.multiprocessors());
        let mut run = Run {
            stream,
            group,
            code,
            rows,
            table,
            progress: Progress::new(stream, count, blocks * shape.threads)?,
            shared_bytes,
        };
        if shared {
            let partitioner = Partitioner::new(device, (group, code), self.most_ways)
                .filter(|_| Partitioner::pays(&run, count));
            // Groups that came from partitioning have no index, which a flush would need.
            let many_keys = run.table.len > 0 && !run.table.is_indexed();
            if !(many_keys && partitioner.is_some()) {
                run.in_shared_tables(shape)?;
            }
            if let Some(partitioner) = partitioner {
                partitioner.aggregate(&mut run)?;
            }
        }
        run.in_global_table(shape)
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

fn source(group: &GroupCode, code: &RowCode, header: &str) -> String {
    group.program(&shape(group, code).after(&code.source), header)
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

impl Run<'_> {
    /// Goes on until the rows end, or shared memory proves too small for their keys.
    fn in_shared_tables(&mut self, shape: Shape) -> Result<()> {
        let (stream, group) = (self.stream, self.group);
        let module = stream.module(&source(group, self.code, SHARED))?;
        let block = Block {
            threads: shape.threads,
            shared_bytes: self.shared_bytes,
        };
        let kernel = module.kernel(c"group_shared", block)?;
        let size = [self.shared_bytes, group.shared_keys(self.shared_bytes)].map(|n| n as u32);
        stream.note(Counter::SharedTable);
        loop {
            let report = self.launch(&kernel, shape, Some(size))?;
            if report.refused == 0 || report.crowded != 0 {
                return Ok(());
            }
            let more = report.refused.min(self.progress.rows_left);
            self.table.grow(stream, group, more)?;
        }
    }

    /// Does all the rows that are left.
    fn in_global_table(&mut self, shape: Shape) -> Result<()> {
        if self.progress.rows_left == 0 {
            return Ok(());
        }
        let (stream, group) = (self.stream, self.group);
        let module = stream.module(&source(group, self.code, GLOBAL))?;
        let kernel = module.kernel(c"group_global", Block::of(shape.threads))?;
        stream.note(Counter::GlobalTable);
        loop {
            self.launch(&kernel, shape, None)?;
            if self.progress.rows_left == 0 {
                return Ok(());
            }
            let more = self.progress.rows_left.min(3 * self.table.len);
            self.table.grow(stream, group, more)?;
        }
    }

    fn launch(
        &mut self,
        kernel: &Kernel,
        shape: Shape,
        shared: Option<[u32; 2]>,
    ) -> Result<Report> {
        let stream = self.stream;
        let progress = self.progress.view(stream)?;
        let added = self.progress.added();
        let table = self.table.view_mut(stream, self.group, added)?;
        let (blocks, rows) = (self.progress.threads / shape.threads, self.rows.arguments());
        // SAFETY: the rows vouch for themselves, the progress has a word for each warp of this
        // grid, and the kernels stop at the table's capacity.
        unsafe {
            match &shared {
                Some(size) => stream.launch(kernel, blocks, &[rows, &progress, &table, size])?,
                None => stream.launch(kernel, blocks, &[rows, &progress, &table])?,
            }
        }
        let report = self.progress.report(stream)?;
        self.table.len = (self.table.len + report.added).min(self.table.capacity);
        Ok(report)
    }
}
