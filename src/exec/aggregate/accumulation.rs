//! Aggregates rows that come in any order.

use std::sync::Arc;

use datafusion::common::Result;

use super::table::{Heaps, Table, concatenate};
use crate::codegen::{Aggregation, Entries, Given, Program, Side, TableCode};
use crate::column::DeviceBatch;
use crate::device::{Device, Stream};
use crate::primitives::{Aggregator, compact, compact_source, order_sources, sort};

/// The groups of all the batches so far. All its work must be on one stream, which then outlasts
/// every use of the heaps that it holds.
pub(crate) struct Accumulation {
    code: Arc<Aggregation>,
    table: Table,
    sides: Vec<Pairs>,
}

/// What a [`Side`] has collected.
enum Pairs {
    Distinct(Box<Table>),
    All(Vec<Entries>, Heaps),
}

impl Accumulation {
    pub fn new(code: &Arc<Aggregation>) -> Self {
        let sides = code.sides.iter().map(|side| match side.is_distinct {
            true => Pairs::Distinct(Box::new(Table::new(&side.pairs))),
            false => Pairs::All(Vec::new(), Heaps::default()),
        });
        Self {
            code: Arc::clone(code),
            table: Table::new(&code.table),
            sides: sides.collect(),
        }
    }

    /// The programs that an accumulation of `code` may need.
    pub(super) fn sources(code: &Aggregation, device: Device) -> Vec<String> {
        let adding = |table: &TableCode, program: &Program| {
            Aggregator::new(&table.group).sources(device, program.code())
        };
        let mut sources = adding(&code.table, &code.rows);
        for side in &code.sides {
            match side.is_distinct {
                true => sources.extend(adding(&side.pairs, &side.collect)),
                false => sources.push(compact_source(side.collect.code())),
            }
            if let Some((order, pairs)) = &side.sort {
                sources.extend(order_sources(order, pairs.code(), None));
            }
            sources.extend(adding(&code.table, &side.fold));
        }
        sources.push(code.finish.source());
        sources
    }

    /// Adds a batch whose first row has the number `first_row`.
    pub fn add(&mut self, stream: &Stream, batch: &DeviceBatch, first_row: u64) -> Result<()> {
        for &grouping_id in &self.code.grouping_ids {
            let given = Given {
                grouping_id,
                first_row,
                ..Given::default()
            };
            self.table.add(stream, &self.code.rows, batch, given)?;
            for (side, pairs) in self.code.sides.iter().zip(&mut self.sides) {
                pairs.add(stream, side, batch, given)?;
            }
        }
        Ok(())
    }

    /// See [`Table::drop_spare_text`].
    pub(super) fn drop_spare_text(&mut self, stream: &Stream) -> Result<()> {
        for (side, pairs) in self.code.sides.iter().zip(&mut self.sides) {
            match pairs {
                Pairs::Distinct(table) => table.drop_spare_text(stream)?,
                Pairs::All(_, heaps) if side.pairs.text_words.is_empty() => heaps.0.clear(),
                Pairs::All(..) => {}
            }
        }
        self.table.drop_spare_text(stream)
    }

    pub(super) fn groups(&self) -> usize {
        self.table.groups()
    }

    /// With so much device memory, beside a few small buffers, adding `rows` rows cannot run out.
    pub(super) fn most_bytes(&self, rows: usize) -> usize {
        let rows = rows * self.code.grouping_ids.len();
        let sides = self.code.sides.iter().zip(&self.sides);
        let sides = sides.map(|(side, pairs)| match pairs {
            Pairs::Distinct(table) => table.most_bytes(rows),
            Pairs::All(..) => 2 * rows * 8 * side.pairs.entry_words(),
        });
        self.table.most_bytes(rows) + sides.sum::<usize>()
    }

    /// Less memory that is enough too, at a cost in speed.
    pub(super) fn tight_bytes(&self, rows: usize) -> usize {
        match self.sides.is_empty() {
            true => self.table.tight_bytes(rows * self.code.grouping_ids.len()),
            false => self.most_bytes(rows),
        }
    }

    /// As [`Self::most_bytes`], for [`Self::fold`]. Sides bring no new groups.
    pub(super) fn folding_bytes(&self) -> usize {
        /// Sorting holds its input, the candidates, and as many again.
        const SORT_COPIES: usize = 4;
        let empty_groups = self
            .code
            .empty_groups
            .as_ref()
            .map_or(0, |empty| empty.1.len());
        if self.sides.is_empty() && empty_groups == 0 {
            return 0;
        }
        let sides = self.code.sides.iter().zip(&self.sides);
        let sorts = sides
            .filter(|side| side.0.sort.is_some())
            .map(|(side, pairs)| {
                let count = match pairs {
                    Pairs::Distinct(table) => table.groups(),
                    Pairs::All(parts, _) => parts.iter().map(|part| part.count).sum(),
                };
                SORT_COPIES * count * 8 * side.pairs.entry_words()
            });
        self.table.most_bytes(empty_groups) + sorts.max().unwrap_or(0)
    }

    /// Gives `take` the groups, and then the pairs of each side with that side's number.
    pub(super) fn take_apart(
        self,
        stream: &Stream,
        mut take: impl FnMut(Option<usize>, &Entries, &Heaps) -> Result<()>,
    ) -> Result<()> {
        // Finishing a table frees its index, so all are finished first.
        let (groups, heaps) = self.table.finish(stream)?;
        let mut all = vec![(None, vec![groups], heaps)];
        for (index, pairs) in self.sides.into_iter().enumerate() {
            let (parts, heaps) = pairs.finish(stream)?;
            all.push((Some(index), parts, heaps));
        }
        for (side, parts, heaps) in all {
            parts
                .into_iter()
                .try_for_each(|part| take(side, &part, &heaps))?;
        }
        Ok(())
    }

    pub fn finish(self, stream: &Stream) -> Result<DeviceBatch> {
        let code = Arc::clone(&self.code);
        let (entries, heaps) = self.fold(stream)?;
        code.finish
            .run(stream, &DeviceBatch::of_heaps(heaps.0), Some(&entries))
    }

    /// One entry for each group, with all that the sides give it.
    pub(super) fn fold(mut self, stream: &Stream) -> Result<(Entries, Heaps)> {
        for (side, pairs) in self.code.sides.iter().zip(self.sides) {
            let (parts, heaps) = pairs.finish(stream)?;
            let pairs = concatenate(stream, parts, side.pairs.entry_words())?;
            fold_side(stream, &mut self.table, side, (pairs, heaps), 0)?;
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
                    Given {
                        grouping_id,
                        ..Given::default()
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
        side: &Side,
        batch: &DeviceBatch,
        given: Given,
    ) -> Result<()> {
        match self {
            Self::Distinct(table) => table.add(stream, &side.collect, batch, given),
            Self::All(parts, heaps) => {
                let buffer = stream.allocate(batch.rows() * 8 * side.pairs.entry_words())?;
                let given = Given {
                    target: Some(&buffer),
                    ..given
                };
                let (count, used) = side.collect.run(stream, batch, given, |code, rows| {
                    compact(stream, code, rows)
                })?;
                let mut part = Entries { buffer, count };
                if count < batch.rows() / 2 {
                    part = part.copy(stream, 0..count, side.pairs.entry_words())?;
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

/// Adds to `table` what `side` makes of `pairs`, which are all those of their keys if it sorts
/// them. [`Given`] explains `group_rows`.
pub(super) fn fold_side(
    stream: &Stream,
    table: &mut Table,
    side: &Side,
    (mut pairs, heaps): (Entries, Heaps),
    group_rows: u64,
) -> Result<()> {
    let heaps = DeviceBatch::of_heaps(heaps.0);
    if let Some((order, program)) = side.sort.as_ref().filter(|_| group_rows == 0) {
        let given = Given {
            entries: Some(&pairs),
            ..Given::default()
        };
        let (sorted, _) = program.run(stream, &heaps, given, |code, rows| {
            sort(stream, order, code, rows)
        })?;
        pairs = sorted.into();
    }
    let given = Given {
        entries: Some(&pairs),
        group_rows,
        ..Given::default()
    };
    table.add(stream, &side.fold, &heaps, given)
}
