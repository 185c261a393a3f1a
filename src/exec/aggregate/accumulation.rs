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
        for pairs in &mut self.sides {
            if let Pairs::Distinct(table) = pairs {
                table.drop_spare_text(stream)?;
            }
        }
        self.table.drop_spare_text(stream)
    }

    pub fn finish(mut self, stream: &Stream) -> Result<DeviceBatch> {
        for (side, pairs) in self.code.sides.iter().zip(self.sides) {
            let (entries, heaps) = pairs.finish(stream, side)?;
            let given = Given {
                entries: Some(&entries),
                ..Given::default()
            };
            self.table.add(stream, &side.fold, &heaps, given)?;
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
        let (entries, heaps) = self.table.finish(stream)?;
        self.code
            .finish
            .run(stream, &DeviceBatch::of_heaps(heaps.0), Some(&entries))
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

    fn finish(self, stream: &Stream, side: &Side) -> Result<(Entries, DeviceBatch)> {
        let (mut entries, heaps) = match self {
            Self::Distinct(table) => table.finish(stream)?,
            Self::All(parts, heaps) => {
                (concatenate(stream, parts, side.pairs.entry_words())?, heaps)
            }
        };
        let heaps = DeviceBatch::of_heaps(heaps.0);
        if let Some((order, pairs)) = &side.sort {
            let given = Given {
                entries: Some(&entries),
                ..Given::default()
            };
            entries = pairs
                .run(stream, &heaps, given, |code, rows| {
                    sort(stream, order, code, rows)
                })?
                .0
                .into();
        }
        Ok((entries, heaps))
    }
}
