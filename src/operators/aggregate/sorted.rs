//! Aggregates rows that come sorted by their keys, and gives each group as soon as it is whole.

use std::sync::Arc;

use datafusion::common::Result;

use super::BoundAggregate;
use super::table::{Heaps, concatenate};
use crate::codegen::{Aggregation, Bindings, Entries, Program};
use crate::column::DeviceBatch;
use crate::device::Stream;
use crate::pipeline::{Batch, Demand, Driver, Morsel, Query, Rows, Sink};
use crate::primitives::{RowCode, reduce_by_key};

struct Sorted {
    operator: Arc<BoundAggregate>,
    query: Query,
    runs: Runs,
    ready: Vec<Batch>,
}

/// The groups of the query's one partition.
pub(super) async fn aggregate(
    operator: Arc<BoundAggregate>,
    query: Query,
    input: Rows,
) -> Result<Rows> {
    query.gpu.open().await?.measure_memory()?;
    let sink = Sorted {
        runs: Runs::new(&operator.code),
        operator,
        query: query.clone(),
        ready: Vec::new(),
    };
    let driver = Driver::new(&query, 0, input.into_stream(), sink).await?;
    Ok(Rows::Streams(vec![driver.into_output()]))
}

impl Sink for Sorted {
    type Prepared = (Vec<Batch>, Runs);
    const FLUSHES: bool = true;

    fn demand(&self, _: usize) -> Demand {
        Demand {
            columns: Arc::clone(&self.operator.columns),
            row_bytes: 2 * self.operator.row_bytes(),
            starts_small: true,
            ..Demand::default()
        }
    }

    fn prepare(&self, stream: &Stream, morsel: &Morsel) -> Result<Self::Prepared> {
        let (ended, next) = self
            .runs
            .after(stream, &self.operator.on_device(stream, morsel)?)?;
        Ok((self.query.download(stream, ended)?, next))
    }

    fn commit(&mut self, _: &Stream, (ended, next): Self::Prepared) -> Result<()> {
        self.ready.extend(ended);
        self.runs = next;
        Ok(())
    }

    fn flush(&mut self, stream: &Stream) -> Result<()> {
        if let Some(open) = self.runs.open.take() {
            let heaps = DeviceBatch::of_heaps(std::mem::take(&mut self.runs.heaps.0));
            let last = self.runs.code.finish.run(stream, &heaps, Some(&open))?;
            self.ready.extend(self.query.download(stream, last)?);
        }
        Ok(())
    }

    fn output(&mut self) -> Option<&mut Vec<Batch>> {
        Some(&mut self.ready)
    }
}

struct Runs {
    code: Arc<Aggregation>,
    /// The last group so far, which the next batch may go on with.
    open: Option<Entries>,
    heaps: Heaps,
    rows: u64,
}

impl Runs {
    fn new(code: &Arc<Aggregation>) -> Self {
        Self {
            code: Arc::clone(code),
            open: None,
            heaps: Heaps::default(),
            rows: 0,
        }
    }

    /// The groups that `batch` ends, and the runs after it.
    fn after(&self, stream: &Stream, batch: &DeviceBatch) -> Result<(DeviceBatch, Self)> {
        let copy = |open: &Entries| open.copy(stream, 0..open.count, self.code.table.entry_words());
        let mut next = Self {
            code: Arc::clone(&self.code),
            open: self.open.as_ref().map(copy).transpose()?,
            heaps: self.heaps.clone(),
            rows: self.rows,
        };
        Ok((next.add(stream, batch)?, next))
    }

    fn add(&mut self, stream: &Stream, batch: &DeviceBatch) -> Result<DeviceBatch> {
        let code = Arc::clone(&self.code);
        let words = code.table.entry_words();
        let mut groups = self.fold(
            stream,
            &code.rows,
            batch,
            Bindings {
                first_row: self.rows,
                ..Bindings::default()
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
                Bindings {
                    entries: Some(&both),
                    ..Bindings::default()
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

    fn fold(
        &mut self,
        stream: &Stream,
        program: &Program,
        batch: &DeviceBatch,
        bindings: Bindings,
    ) -> Result<Entries> {
        let table = &self.code.table;
        let (groups, heaps) = program.run(stream, batch, bindings, |code, rows| {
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
