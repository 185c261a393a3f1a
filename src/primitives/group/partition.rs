//! The partitioned aggregation: splits entries by hash until a part's keys fit in shared memory,
//! then gives each part to one block.
//!
//! The groups so far go in with each slice of rows, and the result replaces them only if nothing
//! overflowed. So a wrong estimate loses time alone, and the global table takes over.
//!
//! The keys of one part of the first pass are counted, which is a fair sample whatever the rows' order or skew, and
//! says how many more passes are needed. Parts need scratch memory, so a large input goes in slices.

use std::sync::Arc;

use super::code::{GroupCode, Shape};
use super::run::Run;
use super::table::Table;
use crate::device::{Block, Buffer, Counter, Device, Error, Kernel, Module, Result, Stream, Words};
use crate::primitives::back_end::specialised;
use crate::primitives::rows::RowCode;
use crate::primitives::tuning::tuned;

/// Moving wider entries costs more than updating them in the global table.
const MOST_WORDS: usize = 13;
/// From this width on, two blocks may share a part.
const SHARED_PART_WORDS: usize = 4;
/// The words of entries, or of rows, that a thread has the registers for.
const WORDS_PER_THREAD: usize = 20;
/// Shorter runs would waste the memory's bandwidth.
const SHORTEST_RUN: usize = 7;
/// A slice takes at most this share of the free memory: two passes' regions and the result can
/// come to about seven times its size.
const MEMORY_SHARE: usize = 10;
/// A part's count has 32 bits.
const MOST_ENTRIES: usize = 1 << 31;

/// The shape of the passes for one kind of entry and row.
pub(super) struct Partitioner {
    shape: Shape,
    block: Block,
    /// The parts that the first pass makes, and the most that a later pass makes of one.
    ways: usize,
}

/// The kernels that split rows and entries, and the program that aggregates parts.
pub(super) struct Kernels {
    for_rows: Kernel,
    for_entries: Kernel,
    last_step: Arc<Module>,
}

/// Entries split by hash. `kernels/group/parts.cuh` is the device's side.
struct Parts {
    entries: Buffer,
    /// A 32-bit count for each part, and one more for the keys of part 0.
    counts: Buffer,
    parts: usize,
    capacity: usize,
}

impl Parts {
    fn new(stream: &Stream, group: &GroupCode, parts: usize, capacity: usize) -> Result<Self> {
        Ok(Self {
            entries: stream.allocate(parts * capacity * group.entry_bytes())?,
            counts: stream.zeroed((parts + 1) * 4)?,
            parts,
            capacity,
        })
    }

    fn view(&self) -> Words {
        let (entries, counts) = (self.entries.address(), self.counts.address());
        Words(vec![
            entries,
            counts,
            self.parts as u64,
            self.capacity as u64,
        ])
    }

    /// Waits for the counts: the fullest part's, unless it overflowed, and the extra one.
    fn sizes(&self, stream: &Stream) -> Result<Option<(usize, usize)>> {
        let counts: Vec<u32> = stream.download(&self.counts, 0, self.parts + 1)?;
        let fullest = counts[..self.parts].iter().fold(0, |a, b| a.max(*b)) as usize;
        Ok((fullest <= self.capacity).then_some((fullest, counts[self.parts] as usize)))
    }
}

/// A number that a count of independent chances with this mean all but never exceeds.
fn at_most(mean: f64) -> f64 {
    mean + 5.5 * mean.sqrt() + 2.0
}

impl Partitioner {
    /// `None` if the entries are too wide for a block with so many `shared_bytes`.
    pub fn new(
        shared_bytes: usize,
        (group, code): (&GroupCode, &RowCode),
        most_ways: usize,
    ) -> Option<Self> {
        const WAYS: usize = tuned("PARTITION_WAYS");
        const ITEMS: usize = tuned("PARTITION_ITEMS");
        if group.words() > MOST_WORDS {
            return None;
        }
        let threads = group.threads(code);
        // The size of `Tile`.
        let bytes = |items| threads * items * (group.entry_bytes() + 4) + WAYS * 12 + 16;
        let words = group.words().max(code.row_bytes().div_ceil(8));
        let most_items = (WORDS_PER_THREAD / words).clamp(1, ITEMS);
        let items = (1..=most_items).rfind(|items| bytes(*items) <= shared_bytes)?;
        Some(Self {
            shape: Shape { threads, items },
            block: Block {
                threads,
                shared_bytes: bytes(items),
            },
            ways: most_ways.min(threads).min(threads * items / SHORTEST_RUN),
        })
    }

    pub fn pays(device: Device, groups: usize, rows: usize) -> bool {
        const FROM_ROWS: usize = tuned("PARTITION_FROM_ROWS");
        rows >= (FROM_ROWS * device.multiprocessors()).max(groups / 2)
    }

    /// Does the rows left, slice by slice, for as long as that pays and succeeds. It does none
    /// while its kernels are not compiled.
    pub fn aggregate(&self, run: &mut Run, code: &RowCode) -> Result<()> {
        let (mut loaded, mut counted) = (None, false);
        loop {
            let room = run.stream.account().available() / MEMORY_SHARE / run.group.entry_bytes();
            let room = room.min(MOST_ENTRIES).saturating_sub(run.table.len);
            let left = run.progress.rows_left;
            // Even slices leave no short one at the end.
            let rows = left.div_ceil(left.div_ceil(room.max(1)).max(1));
            if !Self::pays(run.stream.device(), run.table.len, rows) {
                return Ok(());
            }
            if loaded.is_none() {
                loaded = self.kernels(run.stream, (run.group, code), left)?;
            }
            let Some(kernels) = &loaded else {
                return Ok(());
            };
            let tiles = rows.div_ceil(run.progress.threads * self.shape.items);
            match self.slice(run, kernels, tiles) {
                Ok(Some(table)) => *run.table = table,
                Ok(None) | Err(Error::OutOfMemory(_)) => return Ok(()),
                Err(error) => return Err(error),
            }
            run.progress.advance(tiles * self.shape.items);
            if !std::mem::replace(&mut counted, true) {
                run.stream.note(Counter::Partitioned);
            }
        }
    }

    /// The groups of the table and of each block's next `tiles` tiles, unless something overflowed.
    fn slice(&self, run: &mut Run, kernels: &Kernels, tiles: usize) -> Result<Option<Table>> {
        let (stream, group) = (run.stream, run.group);
        let mut parts = self.first_pass(run, kernels, tiles)?;
        let bits = count_keys(stream, &kernels.last_step, &parts)?;
        let Some((mut fullest, set)) = parts.sizes(stream)? else {
            return Ok(None);
        };
        // Some keys share a bit, and part 0 may have had fewer keys than the others by chance.
        let sampled = -(bits as f64) * (-(set as f64) / bits as f64).ln_1p();
        let keys = at_most(sampled + 30.0).min(fullest as f64) * parts.parts as f64;
        let keys_in = |parts: usize| at_most(keys / parts as f64) as usize;

        let tables = PartTables::new(run);
        // Reading a part of wide entries twice, for half its keys each time, beats another pass.
        let most_shares = 1 + usize::from(group.words() >= SHARED_PART_WORDS);
        // A part has no more keys than entries.
        while keys_in(parts.parts * most_shares).min(fullest) > tables.most_keys() {
            let ways = (2..self.ways)
                .find(|ways| keys_in(parts.parts * ways) <= tables.best_keys())
                .unwrap_or(self.ways);
            let capacity = fullest.div_ceil(self.tile()) * self.longest_run(ways);
            let into = Parts::new(stream, group, parts.parts * ways, capacity)?;
            let split = self.split(&into, ways);
            self.split_entries(stream, kernels, (&parts.view(), fullest), &split)?;
            parts = into;
            fullest = capacity;
            if keys_in(parts.parts * most_shares) > tables.most_keys() {
                let Some((size, _)) = parts.sizes(stream)? else {
                    return Ok(None);
                };
                fullest = size;
            }
        }
        let table = Table::new(stream, group, (keys as usize).max(32))?;
        let keys_at = |shares| keys_in(parts.parts * shares).min(fullest);
        let shares = most_shares.min(1 + usize::from(keys_at(1) > tables.most_keys()));
        tables.aggregate(&kernels.last_step, (&parts, shares), keys_at(shares), table)
    }

    /// Asks for the kernels that `rows` rows need.
    pub fn kernels(
        &self,
        stream: &Stream,
        (group, code): (&GroupCode, &RowCode),
        rows: usize,
    ) -> Result<Option<Kernels>> {
        let items = format!("constexpr int ITEMS = {};", (8 / group.words()).clamp(1, 4));
        let sources = [
            group.program(&self.shape.after(code.source()), "partition_rows.cuh"),
            group.program(&self.shape.after(""), "partition_entries.cuh"),
            group.program(&items, "group_parts.cuh"),
        ];
        let sources = sources.each_ref().map(String::as_str);
        let Some(modules) = specialised(stream, (code, &group.description), &sources, rows)? else {
            return Ok(None);
        };
        Ok(Some(Kernels {
            for_rows: modules[0].kernel(c"partition_rows", self.block)?,
            for_entries: modules[1].kernel(c"partition_entries", self.block)?,
            last_step: Arc::clone(&modules[2]),
        }))
    }

    fn first_pass(&self, run: &mut Run, kernels: &Kernels, tiles: usize) -> Result<Parts> {
        let (stream, len) = (run.stream, run.table.len);
        let blocks = run.progress.threads / self.shape.threads;
        let capacity = (blocks * tiles + len.div_ceil(self.tile())) * self.longest_run(self.ways);
        let parts = Parts::new(stream, run.group, self.ways, capacity)?;
        let split = self.split(&parts, self.ways);
        let kernel = &kernels.for_rows;
        let (rows, progress) = (run.rows, run.progress.view(stream)?);
        // SAFETY: the rows vouch for themselves, the progress has a word for each warp of this
        // grid, and the kernel stops at a part's capacity.
        unsafe { stream.launch(kernel, blocks, &[rows, &progress, &(tiles as u32), &split])? };
        if len > 0 {
            let count = stream.upload(&[len as u32])?;
            let entries = run.table.entries.read_on(stream)?;
            let whole = Words(vec![entries, count.address(), 1, len as u64]);
            self.split_entries(stream, kernels, (&whole, len), &split)?;
        }
        Ok(parts)
    }

    /// Splits the parts `from`, the fullest of which has `fullest` entries.
    fn split_entries(
        &self,
        stream: &Stream,
        kernels: &Kernels,
        (from, fullest): (&Words, usize),
        split: &Words,
    ) -> Result<()> {
        let kernel = &kernels.for_entries;
        let tiles = fullest.div_ceil(self.tile()) as u32;
        // SAFETY: the kernel reads each part up to its count, and writes each up to its capacity.
        unsafe { stream.launch(kernel, kernel.resident_blocks(), &[from, &tiles, split]) }
    }

    fn tile(&self) -> usize {
        self.shape.threads * self.shape.items
    }

    /// The most entries that a tile gives one part before its equal keys are combined.
    fn longest_run(&self, ways: usize) -> usize {
        at_most(self.tile() as f64 / ways as f64) as usize
    }

    fn split(&self, into: &Parts, ways: usize) -> Words {
        let mut split = into.view();
        split.0.extend([ways as u64, self.longest_run(ways) as u64]);
        split
    }
}

/// Queues a count of the bits that the keys of part 0 set in a map, and returns the map's size.
fn count_keys(stream: &Stream, module: &Arc<Module>, parts: &Parts) -> Result<usize> {
    let bits = (2 * parts.capacity).next_multiple_of(32);
    let map = stream.zeroed(bits / 8)?;
    let count = parts.counts.address() + 4 * parts.parts as u64;
    let kernel = module.kernel(c"count_keys", Block::of(256))?;
    let (view, blocks) = (parts.view(), kernel.blocks_for(parts.capacity, 2));
    // SAFETY: the map has `bits` bits, and the counts have one to spare.
    unsafe {
        stream.launch(
            &kernel,
            blocks,
            &[&view, &map.address(), &(bits as u32), &count],
        )?
    };
    Ok(bits)
}

/// The shared tables of the last step. Small ones are faster: while one block clears or writes
/// its table, another on the same multiprocessor reads.
struct PartTables<'a> {
    stream: &'a Stream,
    group: &'a GroupCode,
    small: Block,
    large: Block,
}

impl<'a> PartTables<'a> {
    fn new(run: &Run<'a>) -> Self {
        const AT_ONCE: usize = tuned("PARTS_AT_ONCE");
        let block = |share| Block {
            threads: 1024 / share,
            shared_bytes: ((run.shared_bytes + 1024) / share - 1024) / 16 * 16,
        };
        Self {
            stream: run.stream,
            group: run.group,
            small: block(AT_ONCE),
            large: block(1),
        }
    }

    fn best_keys(&self) -> usize {
        const PERCENT: usize = tuned("PART_LOAD_PERCENT");
        self.group.shared_keys_at(self.small.shared_bytes, PERCENT)
    }

    fn most_keys(&self) -> usize {
        self.group.shared_keys(self.large.shared_bytes)
    }

    /// Fills `table` with the groups of `parts`. Each has `shares` blocks, which expect at most
    /// `keys` keys.
    fn aggregate(
        &self,
        module: &Arc<Module>,
        (parts, shares): (&Parts, usize),
        keys: usize,
        mut table: Table,
    ) -> Result<Option<Table>> {
        let stream = self.stream;
        let block = match keys <= self.best_keys() {
            true => self.small,
            false => self.large,
        };
        let kernel = module.kernel(c"group_parts", block)?;
        let size = stream.zeroed(8)?;
        let output = [
            table.entries.address(),
            table.capacity as u64,
            size.address(),
        ];
        let shared = [block.shared_bytes as u32, keys.max(1) as u32];
        // SAFETY: each part has `shares` blocks, and none writes past the table's capacity.
        unsafe {
            stream.launch(
                &kernel,
                parts.parts * shares,
                &[&parts.view(), &output, &shared],
            )?
        };
        table.len = stream.read(&size)?;
        Ok((table.len <= table.capacity).then_some(table))
    }
}
