//! Aggregates rows that come in any order. All streams gather and copy at once, and take turns at one
//! table, for as long as the device can hold it.

use std::sync::{Arc, OnceLock};

use datafusion::common::{Result, resources_err};
use parking_lot::Mutex;

use super::BoundAggregate;
use super::accumulation::Accumulation;
use super::overflow::Overflow;
use super::table::Heaps;
use crate::column::DeviceBatch;
use crate::device::Stream;
use crate::operators::spill::Leaving;
use crate::pipeline::{Demand, Morsel, Query, Rows, SLACK, Sink, Worker, drain_all, if_room};

/// Rows are numbered by partition, then by their place in it, which takes this many bits.
const PARTITION_ROW_BITS: u32 = 44;
/// A table that has no room for so many rows is spilled.
const LEAST_SLICE_ROWS: usize = 1024;
/// A turn brings the memory for so many rows, so that a table of few groups is never spilled. A
/// larger table must find the rest free.
const FEW_GROUPS_ROWS: usize = 4 * LEAST_SLICE_ROWS;

struct Groups {
    operator: Arc<BoundAggregate>,
    query: Query,
    /// The table's own stream, which waits behind no copy.
    worker: Worker,
    /// The groups so far, until they overflow.
    table: Mutex<Option<Accumulation>>,
    overflow: OnceLock<Arc<Overflow>>,
}

/// One stream's way into the groups.
struct Feed {
    groups: Arc<Groups>,
    next_row: u64,
}

pub(super) async fn aggregate(
    operator: Arc<BoundAggregate>,
    query: Query,
    input: Rows,
) -> Result<Rows> {
    let (mut table, overflow) = (Some(Accumulation::new(&operator.code)), OnceLock::new());
    if let Rows::Resident(batch) = &input {
        if let Some(rows) = at_once(&operator, &query, batch.clone()).await? {
            return Ok(rows);
        }
        table = None;
        overflow.get_or_init(|| Overflow::new(&operator, &query, batch.heaps.clone()));
    }
    let (worker, table) = (query.measuring_worker().await?, Mutex::new(table));
    let groups = Arc::new(Groups {
        operator,
        query,
        worker,
        table,
        overflow,
    });
    let feed = |index| Feed {
        groups: Arc::clone(&groups),
        next_row: ((groups.query.partition.unwrap_or(0) + index) as u64) << PARTITION_ROW_BITS,
    };
    let inputs = input.into_streams(groups.query.parallelism(), 0);
    drain_all(&groups.query, inputs, feed).await?;

    let table = groups.table.lock().take();
    if let Some(table) = table {
        let bytes = SLACK + table.folding_bytes() + table.groups() * groups.operator.row_bytes();
        let this = Arc::clone(&groups);
        if let Some(rows) = groups
            .worker
            .run(bytes, move |stream| this.finish(stream, table))
            .await?
        {
            return Ok(rows);
        }
    }
    Arc::clone(groups.overflow()).finish().await
}

/// The groups of all the input in one turn, unless they do not fit.
pub(super) async fn at_once(
    operator: &Arc<BoundAggregate>,
    query: &Query,
    all: DeviceBatch,
) -> Result<Option<Rows>> {
    let (worker, bytes) = (query.worker(0).await?, operator.reservation(all.rows()));
    let (operator, query) = (Arc::clone(operator), query.clone());
    let work = move |stream: &Stream| {
        let mut accumulation = Accumulation::of_one_batch(&operator.code);
        let late = Some(&all)
            .filter(|_| operator.reads_keys_late)
            .cloned()
            .unwrap_or_default();
        accumulation.add(stream, &operator.code.derive(stream, all)?, 0)?;
        let (groups, Heaps(heaps)) = accumulation.fold(stream)?;
        let batch = operator.finish(stream, &groups, &DeviceBatch { heaps, ..late })?;
        drop(groups);
        stream
            .account()
            .try_keep()
            .then(|| query.deliver(stream, batch))
            .transpose()
    };
    Ok(if_room(worker.run(bytes, work).await)?.flatten())
}

impl Sink for Feed {
    type Prepared = DeviceBatch;

    fn demand(&self, room: usize) -> Demand {
        let operator = &self.groups.operator;
        Demand {
            columns: Arc::clone(&operator.columns),
            most_device_rows: Some(Overflow::slice_bytes(room) / operator.row_bytes()),
            ..Demand::default()
        }
    }

    fn reservation(&self, rows: usize, room: usize) -> usize {
        match self.groups.overflow.get() {
            Some(overflow) => overflow.reservation(rows, room),
            None => FEW_GROUPS_ROWS * self.groups.operator.row_bytes(),
        }
    }

    fn prepare(&self, stream: &Stream, morsel: &Morsel) -> Result<DeviceBatch> {
        let batch = self.groups.operator.on_device(stream, morsel)?;
        // Derived text can fill the turn, and a commit that cannot spill one row fails the query.
        // A turn may get no more than half of a small room.
        let account = stream.account();
        if batch.rows() > 1 && !account.secure(SLACK.min(account.room() * 2 / 5)) {
            return resources_err!("a morsel leaves its groups no GPU memory");
        }
        Ok(batch)
    }

    fn commit(&mut self, stream: &Stream, batch: DeviceBatch) -> Result<()> {
        let first_row = self.next_row;
        self.next_row += batch.rows() as u64;
        self.groups.add(stream, batch, first_row)
    }
}

impl Groups {
    fn overflow(&self) -> &Arc<Overflow> {
        self.overflow
            .get_or_init(|| Overflow::new(&self.operator, &self.query, Vec::new()))
    }

    fn add(&self, stream: &Stream, mut batch: DeviceBatch, mut first_row: u64) -> Result<()> {
        stream.synchronize()?;
        let mut table = self.table.lock();
        if let Some(groups) = &mut *table {
            let own_bytes = stream.account().available();
            while let Some(rows) = sure_rows(stream, groups, batch.rows()) {
                let slice = batch.slice(0, rows);
                self.worker
                    .run_beside(stream, |stream| groups.add(stream, &slice, first_row))?;
                (batch, first_row) = (batch.slice(rows, usize::MAX), first_row + rows as u64);
            }
            if batch.rows() == 0 {
                batch = DeviceBatch::default();
                self.worker
                    .run_beside(stream, |stream| groups.drop_spare_text(stream))?;
                if stream.account().try_keep() {
                    // The next partition needs the room for growth before this turn has ended.
                    stream.account().release_above(own_bytes);
                    return Ok(());
                }
            }
        }
        // The table's stream serves one turn at a time.
        if let Some(full) = table.take() {
            let own_bytes = stream.account().available();
            self.worker.run_beside(stream, |stream| {
                self.overflow().spill_together(stream, full)
            })?;
            // The other streams need the room that the table's index has left.
            stream
                .account()
                .release_above(own_bytes + Leaving::WORKING_BYTES);
        }
        drop(table);
        self.overflow().add(stream, &batch, first_row)
    }

    /// The aggregate's rows, unless they had to be spilled.
    fn finish(&self, stream: &Stream, table: Accumulation) -> Result<Option<Rows>> {
        if !stream.account().secure(table.folding_bytes() + SLACK) {
            return self.overflow().spill(stream, table).map(|()| None);
        }
        let (entries, heaps) = table.fold(stream)?;
        let batch = if_room(self.operator.columns_of(stream, &entries, &heaps))?;
        match batch.filter(|_| stream.account().try_keep()) {
            Some(batch) => {
                drop((entries, heaps));
                self.query.deliver(stream, batch).map(Some)
            }
            None => self
                .overflow()
                .add_groups(stream, &entries, &heaps)
                .map(|()| None),
        }
    }
}

/// How many of `rows` rows `groups` is sure to have the memory for. An add cannot be taken back.
fn sure_rows(stream: &Stream, groups: &Accumulation, mut rows: usize) -> Option<usize> {
    let secure = |bytes| stream.account().secure(bytes + SLACK);
    while rows > 0 && !secure(groups.most_bytes(rows)) && !secure(groups.tight_bytes(rows)) {
        rows = if rows > groups.groups().max(LEAST_SLICE_ROWS) {
            rows / 2
        } else {
            0
        };
    }
    (rows > 0).then_some(rows)
}
