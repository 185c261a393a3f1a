//! Aggregates rows that come in any order.

use std::sync::Arc;

use datafusion::common::Result;

use super::table::{GroupTable, Heaps, concatenate};
use crate::codegen::{Aggregation, Bindings, Collector, Entries};
use crate::column::DeviceBatch;
use crate::device::Stream;
use crate::primitives::{compact, sort};

/// The groups of all the batches so far. All its work must be on one stream, which then outlasts
/// every use of the heaps that it holds.
pub(crate) struct Accumulation {
    code: Arc<Aggregation>,
    table: GroupTable,
    collectors: Vec<Pairs>,
}

/// What a [`Collector`] has collected.
enum Pairs {
    Distinct(Box<GroupTable>),
    All(Vec<Entries>, Heaps),
}

impl Accumulation {
    pub fn new(code: &Arc<Aggregation>) -> Self {
        let collectors = code
            .collectors
            .iter()
            .map(|collector| match collector.is_distinct {
                true => Pairs::Distinct(Box::new(GroupTable::new(&collector.pairs))),
                false => Pairs::All(Vec::new(), Heaps::default()),
            });
        Self {
            code: Arc::clone(code),
            table: GroupTable::new(&code.table),
            collectors: collectors.collect(),
        }
    }

    /// One that takes all its rows in one batch.
    pub(super) fn of_one_batch(code: &Arc<Aggregation>) -> Self {
        let (mut all, has_one_pass) = (Self::new(code), code.grouping_ids.len() == 1);
        all.table.takes_whole = has_one_pass;
        for pairs in &mut all.collectors {
            if let Pairs::Distinct(table) = pairs {
                table.takes_whole = has_one_pass;
            }
        }
        all
    }

    /// Adds a batch whose first row has the number `first_row`.
    pub fn add(&mut self, stream: &Stream, batch: &DeviceBatch, first_row: u64) -> Result<()> {
        for &grouping_id in &self.code.grouping_ids {
            let bindings = Bindings {
                grouping_id,
                first_row,
                ..Bindings::default()
            };
            self.table.add(stream, &self.code.rows, batch, bindings)?;
            for (collector, pairs) in self.code.collectors.iter().zip(&mut self.collectors) {
                pairs.add(stream, collector, batch, bindings)?;
            }
        }
        Ok(())
    }

    /// See [`GroupTable::drop_spare_text`].
    pub(super) fn drop_spare_text(&mut self, stream: &Stream) -> Result<()> {
        for (collector, pairs) in self.code.collectors.iter().zip(&mut self.collectors) {
            match pairs {
                Pairs::Distinct(table) => table.drop_spare_text(stream)?,
                Pairs::All(_, heaps) if collector.pairs.text_words.is_empty() => heaps.0.clear(),
                Pairs::All(..) => {}
            }
        }
        self.table.drop_spare_text(stream)
    }

    pub fn groups(&self) -> usize {
        self.table.groups()
    }

    /// With so much device memory, beside a few small buffers, adding `rows` rows cannot run out.
    pub(super) fn most_bytes(&self, rows: usize) -> usize {
        let rows = rows * self.code.grouping_ids.len();
        let collectors = self.code.collectors.iter().zip(&self.collectors);
        let collectors = collectors.map(|(collector, pairs)| match pairs {
            Pairs::Distinct(table) => table.most_bytes(rows),
            Pairs::All(..) => 2 * rows * 8 * collector.pairs.entry_words(),
        });
        self.table.most_bytes(rows) + collectors.sum::<usize>()
    }

    /// Less memory that is enough too, at a cost in speed.
    pub(super) fn tight_bytes(&self, rows: usize) -> usize {
        match self.collectors.is_empty() {
            true => self.table.tight_bytes(rows * self.code.grouping_ids.len()),
            false => self.most_bytes(rows),
        }
    }

    /// As [`Self::most_bytes`], for [`Self::fold`]. Collectors bring no new groups.
    pub(super) fn folding_bytes(&self) -> usize {
        /// Sorting holds its input, the candidates, and as many again.
        const SORT_COPIES: usize = 4;
        let empty_groups = self
            .code
            .empty_groups
            .as_ref()
            .map_or(0, |empty| empty.1.len());
        if self.collectors.is_empty() && empty_groups == 0 {
            return 0;
        }
        let collectors = self.code.collectors.iter().zip(&self.collectors);
        let sorts = collectors
            .filter(|collector| collector.0.sort.is_some())
            .map(|(collector, pairs)| {
                let count = match pairs {
                    Pairs::Distinct(table) => table.groups(),
                    Pairs::All(parts, _) => parts.iter().map(|part| part.count).sum(),
                };
                SORT_COPIES * count * 8 * collector.pairs.entry_words()
            });
        self.table.most_bytes(empty_groups) + sorts.max().unwrap_or(0)
    }

    /// Gives `take` the groups, and then the pairs of each collector with that collector's number.
    pub(super) fn take_apart(
        self,
        stream: &Stream,
        mut take: impl FnMut(Option<usize>, Entries, &Heaps) -> Result<()>,
    ) -> Result<()> {
        // Finishing a table frees its index, so all are finished first.
        let (groups, heaps) = self.table.finish(stream)?;
        let mut all = vec![(None, vec![groups], heaps)];
        for (index, pairs) in self.collectors.into_iter().enumerate() {
            let (parts, heaps) = pairs.finish(stream)?;
            all.push((Some(index), parts, heaps));
        }
        for (collector, parts, heaps) in all {
            parts
                .into_iter()
                .try_for_each(|part| take(collector, part, &heaps))?;
        }
        Ok(())
    }

    pub fn finish(self, stream: &Stream) -> Result<DeviceBatch> {
        let code = Arc::clone(&self.code);
        let (entries, heaps) = self.fold(stream)?;
        code.finish
            .run(stream, &DeviceBatch::of_heaps(heaps.0), Some(&entries))
    }

    /// One entry for each group, with all that the collectors give it.
    pub(super) fn fold(mut self, stream: &Stream) -> Result<(Entries, Heaps)> {
        for (collector, pairs) in self.code.collectors.iter().zip(self.collectors) {
            let (parts, heaps) = pairs.finish(stream)?;
            let pairs = concatenate(stream, parts, collector.pairs.entry_words())?;
            fold_collector(stream, &mut self.table, collector, (pairs, heaps), 0)?;
        }
        if let Some((program, ids)) = &self.code.empty_groups {
            let one_row = DeviceBatch {
                range: 0..1,
                ..DeviceBatch::default()
            };
            for &grouping_id in ids {
                self.table.add(
                    stream,
                    program,
                    &one_row,
                    Bindings {
                        grouping_id,
                        ..Bindings::default()
                    },
                )?;
            }
        }
        self.table.finish(stream)
    }
}

impl Pairs {
    fn add(
        &mut self,
        stream: &Stream,
        collector: &Collector,
        batch: &DeviceBatch,
        bindings: Bindings,
    ) -> Result<()> {
        match self {
            Self::Distinct(table) => table.add(stream, &collector.collect, batch, bindings),
            Self::All(parts, heaps) => {
                let buffer = stream.allocate(batch.rows() * 8 * collector.pairs.entry_words())?;
                let bindings = Bindings {
                    target: Some(&buffer),
                    ..bindings
                };
                let (count, used) =
                    collector
                        .collect
                        .run(stream, batch, bindings, |code, rows| {
                            compact(stream, code, rows)
                        })?;
                let mut part = Entries { buffer, count };
                if count < batch.rows() / 2 {
                    part = part.copy(stream, 0..count, collector.pairs.entry_words())?;
                }
                parts.push(part);
                heaps.extend(used);
                Ok(())
            }
        }
    }

    fn finish(self, stream: &Stream) -> Result<(Vec<Entries>, Heaps)> {
        match self {
            Self::Distinct(table) => table
                .finish(stream)
                .map(|(pairs, heaps)| (vec![pairs], heaps)),
            Self::All(parts, heaps) => Ok((parts, heaps)),
        }
    }
}

/// Adds to `table` what `collector` makes of `pairs`, which are all those of their keys if it sorts
/// them. [`Bindings`] explains `group_rows`.
pub(super) fn fold_collector(
    stream: &Stream,
    table: &mut GroupTable,
    collector: &Collector,
    (mut pairs, heaps): (Entries, Heaps),
    group_rows: u64,
) -> Result<()> {
    let heaps = DeviceBatch::of_heaps(heaps.0);
    if let Some((order, program)) = collector.sort.as_ref().filter(|_| group_rows == 0) {
        let bindings = Bindings {
            entries: Some(&pairs),
            ..Bindings::default()
        };
        let (sorted, _) = program.run(stream, &heaps, bindings, |code, rows| {
            sort(stream, order, code, rows)
        })?;
        pairs = sorted.into();
    }
    let bindings = Bindings {
        entries: Some(&pairs),
        group_rows,
        ..Bindings::default()
    };
    table.add(stream, &collector.fold, &heaps, bindings)
}
