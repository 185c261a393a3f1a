//! Aggregates rows that come sorted by their keys, and gives each group as soon as it is whole.

use std::sync::Arc;

use datafusion::common::Result;

use super::table::{Heaps, concatenate};
use crate::codegen::{Aggregation, Entries, Given, Program};
use crate::column::DeviceBatch;
use crate::device::Stream;
use crate::primitives::{RowCode, reduce_by_key};

pub(super) struct Runs {
    code: Arc<Aggregation>,
    /// The last group so far, which the next batch may go on with.
    open: Option<Entries>,
    heaps: Heaps,
    rows: u64,
}

impl Runs {
    pub fn new(code: &Arc<Aggregation>) -> Self {
        Self {
            code: Arc::clone(code),
            open: None,
            heaps: Heaps::default(),
            rows: 0,
        }
    }

    /// Adds a batch, and gives the groups that it ends.
    pub fn add(&mut self, stream: &Stream, batch: &DeviceBatch) -> Result<DeviceBatch> {
        let code = Arc::clone(&self.code);
        let words = code.table.entry_words();
        let mut groups = self.fold(
            stream,
            &code.rows,
            batch,
            Given {
                first_row: self.rows,
                ..Given::default()
            },
        )?;
        self.rows += batch.rows() as u64;
        if let Some(open) = self.open.take() {
            let both = concatenate(stream, vec![open, groups], words)?;
            let heaps = DeviceBatch::of_heaps(self.heaps.0.clone());
            groups = self.fold(
                stream,
                &code.table.merge()?,
                &heaps,
                Given {
                    entries: Some(&both),
                    ..Given::default()
                },
            )?;
        }
        let heaps = DeviceBatch::of_heaps(self.heaps.0.clone());
        let whole = groups.count.saturating_sub(1);
        let mut open = groups.copy(stream, whole..groups.count, words)?;
        self.heaps.shrink_to(stream, &mut open, &code.table)?;
        (self.open, groups.count) = (Some(open), whole);
        code.finish.run(stream, &heaps, Some(&groups))
    }

    /// Gives the last group.
    pub fn finish(self, stream: &Stream) -> Result<DeviceBatch> {
        match &self.open {
            Some(open) => {
                self.code
                    .finish
                    .run(stream, &DeviceBatch::of_heaps(self.heaps.0), Some(open))
            }
            None => Ok(DeviceBatch::default()),
        }
    }

    fn fold(
        &mut self,
        stream: &Stream,
        program: &Program,
        batch: &DeviceBatch,
        given: Given,
    ) -> Result<Entries> {
        let table = &self.code.table;
        let (groups, heaps) = program.run(stream, batch, given, |code, rows| {
            let code = RowCode {
                source: table.group.source.clone() + &code.source,
                row_bytes: code.row_bytes,
            };
            reduce_by_key(stream, &code, table.entry_words(), rows)
        })?;
        self.heaps.extend(heaps);
        Ok(groups.into())
    }
}
