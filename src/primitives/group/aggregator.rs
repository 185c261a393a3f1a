//! Chooses how to aggregate each input, from its size and from what the kernels report.

use std::ops::RangeInclusive;

use super::code::{GroupCode, Shape};
use super::partition::Partitioner;
use super::progress::Progress;
use super::reduce::reduce_rows;
use super::run::Run;
use super::sample::KeySample;
use super::table::{Table, most_bytes_per_entry};
use super::unhashed::{FEW_KEYS, are_distinct, in_private_values, listed};
use super::{FIXED_GLOBAL, FIXED_SHARED};
use crate::device::{Buffer, Counter, Device, Parameter, Result, Stream};
use crate::primitives::back_end::{Chunks, specialised};
use crate::primitives::description::Description;
use crate::primitives::reduce_by_key;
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
/// Fewer rows take about as long as a sample of them.
pub(crate) const SAMPLED_FROM_ROWS: usize = 1 << 20;
/// Keys of so few bits may be few enough for private values. That pays for values of so many words, as a shared table
/// adds fewer at the speed of memory.
const FEW_KEYS_BITS: u32 = 8;
const FEW_KEYS_WORDS: RangeInclusive<usize> = 3..=8;
/// Keys of fewer bits fit in shared tables, in any order. An array for more would be too long to clear and to search.
const ARRAY_BITS: RangeInclusive<u32> = 13..=26;
/// An array has at most so many places for each row.
const PLACES_PER_ROW: usize = 2;

/// Aggregates any number of inputs into one entry a group.
#[derive(Debug)]
pub(crate) struct Aggregator {
    pub(super) group: GroupCode,
    /// The groups so far. The scalar reduction's one entry is here too.
    pub(super) table: Option<Table>,
    /// An input of fewer rows goes straight to the global table.
    pub(super) shared_from_rows: usize,
    /// The most shared memory that a table takes, and that the card is taken to have.
    pub(super) shared_bytes: usize,
    pub(super) card_bytes: usize,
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
            card_bytes: usize::MAX,
            most_ways: const { tuned("PARTITION_WAYS") },
        }
    }

    /// The bytes of a shared table, in a kernel that keeps `more` beside its own few variables.
    fn shared_bytes_on(&self, device: Device, more: usize) -> usize {
        self.shared_bytes
            .min(device.shared_bytes().min(self.card_bytes) - 1024 - more)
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
        let shared_bytes = device.shared_bytes().min(self.card_bytes);
        Partitioner::new(shared_bytes, (&self.group, code), self.most_ways).filter(|_| pays)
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

    /// As [`Self::add`], for the first input, if it is nearly all, and may take what memory there is. That leaves a
    /// choice by what its keys are like. It may give back entries that are yet to be added.
    pub fn add_whole(
        &mut self,
        stream: &Stream,
        code: &RowCode,
        rows: &Rows,
    ) -> Result<Option<(Buffer, usize)>> {
        let (group, count) = (&self.group, rows.count());
        let bits = group.key_bits.unwrap_or(u64::BITS);
        let may_be_few = bits <= FEW_KEYS_BITS && FEW_KEYS_WORDS.contains(&group.value_words);
        let may_be_runs = bits >= *ARRAY_BITS.start()
            && count.saturating_mul(group.entry_bytes()) <= stream.account().available() / 2;
        let is_first = self.table.is_none() && group.key_words > 0 && code.is_interpretable();
        if is_first && count >= SAMPLED_FROM_ROWS && (may_be_few || may_be_runs) {
            let sample = KeySample::of(stream, group, (code, rows))?;
            if let Some(keys) = sample.few(FEW_KEYS).filter(|_| may_be_few) {
                self.table = in_private_values(stream, group, (code, rows), keys)?;
            } else if may_be_runs && sample.is_clustered() {
                let (runs, len) = reduce_by_key(stream, group, code, rows)?;
                if !are_distinct(stream, group, (&runs, len))? {
                    return Ok(Some((runs, len)));
                }
                self.table = Some(Table::of_entries(group, runs, len));
            }
            if self.table.is_some() {
                return Ok(None);
            }
        }
        let places = (is_first && ARRAY_BITS.contains(&bits)).then(|| 1_usize << bits);
        let fits = |places| {
            places <= PLACES_PER_ROW * count
                && places * group.entry_bytes() <= stream.account().available() / 4
        };
        self.add_in(stream, (code, rows), places.is_some_and(fits))?;
        if let Some(array) = self.table.take_if(|table| table.is_array) {
            self.table = Some(listed(stream, &self.group, array, count)?);
        }
        Ok(None)
    }

    /// Aggregates `rows`, whose program's output is an `Entry<Group>`. Their memory may be freed,
    /// in stream order, once this returns. After an error, some of them may have been applied.
    pub fn add(&mut self, stream: &Stream, code: &RowCode, rows: &Rows) -> Result<()> {
        self.add_in(stream, (code, rows), false)
    }

    /// An array takes the place of the global table, if there `may_be` one, but not that of partitioning.
    fn add_in(
        &mut self,
        stream: &Stream,
        (code, rows): (&RowCode, &Rows),
        may_be_array: bool,
    ) -> Result<()> {
        let (device, count) = (stream.device(), rows.count());
        if count == 0 {
            return Ok(());
        }
        let (group, shared_bytes) = (&self.group, self.shared_bytes_on(device, 0));
        if group.key_words == 0 {
            let table = match &mut self.table {
                Some(table) => table,
                none => none.insert(Table::of_identity(stream, group)?),
            };
            return reduce_rows(stream, group, (code, rows), &mut table.entries);
        }
        // Where one kernel stops, only another of the same form can go on.
        let (shape, shared) = (shape(group, code), self.tries_shared(count, shared_bytes));
        let source = |header| group.program(&shape.after(code.source()), header);
        let mut sources = vec![source("group_global.cuh")];
        sources.extend(shared.then(|| source("group_shared.cuh")));
        let sources = Vec::from_iter(sources.iter().map(String::as_str));
        let modules = specialised(stream, (code, &group.description), &sources, count)?;
        let partitioner = self.partitioner(device, code, count).filter(|_| shared);
        let is_array = may_be_array && (modules.is_none() || partitioner.is_none());
        let partitioner = partitioner.filter(|_| !is_array);
        if self.table.is_none() {
            self.table = Some(match is_array {
                true => Table::array(stream, group)?,
                false => first_table(stream, group, count, shared_bytes)?,
            });
        }
        let Some(modules) = modules else {
            return self.add_interpreted(stream, code, rows);
        };

        let global = self.global_strategy();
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
            stream.note(global);
            run.in_global_table(&modules[0])?;
        }
        Ok(())
    }

    fn global_strategy(&self) -> Counter {
        match self.table.as_ref().is_some_and(|table| table.is_array) {
            true => Counter::Array,
            false => Counter::GlobalTable,
        }
    }

    /// Once shared memory is too small for one chunk's keys, the global table takes all the rest.
    fn add_interpreted(&mut self, stream: &Stream, code: &RowCode, rows: &Rows) -> Result<()> {
        let (device, count) = (stream.device(), rows.count());
        let shared_bytes = self.shared_bytes_on(device, Description::BYTES);
        let shared = self.tries_shared(count, shared_bytes);
        let partitioner = self.partitioner(device, code, count).filter(|_| shared);
        let global = self.global_strategy();
        let mut strategy = match shared && !(self.has_many_keys() && partitioner.is_some()) {
            true => Counter::SharedTable,
            false => global,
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
                strategy = global;
                stream.note(strategy);
            }
            run.in_global_table(&stream.module(FIXED_GLOBAL)?)?;
        }
        if let Some(partitioner) = partitioner.filter(|_| strategy == global) {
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
