//! An aggregate whose groups the device cannot hold.
//!
//! Each slice of rows is aggregated alone, and its groups are spilled. At the end the sides come
//! back part by part and add to the groups, and then the groups come back and are merged.

use std::sync::Arc;

use datafusion::common::Result;
use futures::{StreamExt, TryStreamExt, stream};

use super::Aggregate;
use super::accumulation::{Accumulation, fold_side};
use super::table::{Heaps, Table};
use crate::codegen::{Entries, Side, TableCode};
use crate::column::DeviceBatch;
use crate::device::{Buffer, Stream};
use crate::exec::output::Outlet;
use crate::exec::spill::{Host, Part, Queue, Shape, Store};
use crate::exec::worker::{Attempt, SLACK, unless_full};
use crate::exec::{Batches, in_parallel};

/// A slice wishes for one part in so many of the device's room, and at most for so many bytes.
const ROOM_SHARE: usize = 8;
const MOST_SLICE_BYTES: usize = 256 << 20;

pub(super) struct Overflow {
    operator: Arc<Aggregate>,
    outlet: Outlet,
    host: Arc<Host>,
    groups: Arc<Store>,
    sides: Vec<Arc<Store>>,
    /// What the input's dictionaries point into.
    heaps: Vec<Arc<Buffer>>,
}

/// A store for the entries of `table`, split by a key of `keys`.
fn store(host: &Arc<Host>, table: &TableCode, keys: &TableCode, side: Option<&Side>) -> Arc<Store> {
    let shape = Shape {
        layout: table.layout(),
        group: keys.group.clone(),
        shares: side.map(|side| side.shares.clone()),
    };
    Arc::new(Store::new(host, Arc::new(shape), 0))
}

/// Runs `work`, and keeps from it the memory that spilling its result needs.
fn leaving_slack<T>(stream: &Stream, work: impl FnOnce() -> Result<T>) -> Attempt<T> {
    let withheld = stream.allocate(SLACK / 4).map_err(Into::into);
    unless_full(withheld.and_then(|_withheld| work()))
}

/// One entry for each key of `part`.
fn merged(stream: &Stream, code: &TableCode, part: &Part) -> Result<(Entries, Heaps)> {
    let mut table = Table::new(code);
    for slice in part.load_slices(stream) {
        let (entries, heaps) = slice?;
        table.merge(stream, &entries, heaps)?;
        drop(entries);
        table.drop_spare_text(stream)?;
    }
    table.finish(stream)
}

impl Overflow {
    pub fn new(operator: &Arc<Aggregate>, outlet: &Outlet, heaps: Vec<Arc<Buffer>>) -> Arc<Self> {
        let (host, code) = (Host::new(outlet), &operator.code);
        let sides = code.sides.iter().map(|side| match side.is_distinct {
            true => store(&host, &side.pairs, &side.pairs, None),
            false => store(&host, &side.pairs, &code.table, Some(side)),
        });
        Arc::new(Self {
            groups: store(&host, &code.table, &code.table, None),
            sides: sides.collect(),
            operator: Arc::clone(operator),
            outlet: outlet.clone(),
            host,
            heaps,
        })
    }

    /// The device memory that adding `rows` rows should have, out of `room`.
    pub fn wish(&self, rows: usize, room: usize) -> usize {
        let most = (room / ROOM_SHARE).min(MOST_SLICE_BYTES);
        rows.saturating_mul(self.operator.row_bytes()).min(most)
    }

    pub fn add_groups(&self, stream: &Stream, entries: &Entries, heaps: &Heaps) -> Result<()> {
        self.groups.add(stream, entries, &heaps.0)
    }

    pub fn spill(&self, stream: &Stream, accumulation: Accumulation) -> Result<()> {
        accumulation.take_apart(stream, |side, entries, heaps| {
            let store = side.map_or(&self.groups, |side| &self.sides[side]);
            store.add(stream, entries, &heaps.0)
        })
    }

    /// Adds a batch whose first row has the number `first_row`.
    pub fn add(&self, stream: &Stream, batch: &DeviceBatch, first_row: u64) -> Result<()> {
        let mut most = stream.account().available() / self.operator.row_bytes();
        let mut first = 0;
        while first < batch.rows() {
            let slice = batch.slice(first, most.max(1));
            let aggregate = || {
                let mut accumulation = Accumulation::new(&self.operator.code);
                accumulation.add(stream, &slice, first_row + first as u64)?;
                Ok(accumulation)
            };
            match leaving_slack(stream, aggregate)? {
                Ok(accumulation) => {
                    self.spill(stream, accumulation)?;
                    first += slice.rows();
                }
                Err(full) if slice.rows() == 1 => return Err(full),
                Err(_) => most = slice.rows() / 2,
            }
        }
        Ok(())
    }

    /// The aggregate's rows, in streams that share the work.
    pub async fn finish(self: Arc<Self>) -> Result<Vec<Batches>> {
        for index in 0..self.sides.len() {
            self.finish_side(index).await?;
        }
        let (this, worker) = (Arc::clone(&self), self.outlet.worker(0).await?);
        let add_empty_groups = move |stream: &Stream| {
            let (entries, heaps) = Accumulation::new(&this.operator.code).fold(stream)?;
            this.add_groups(stream, &entries, &heaps)
        };
        worker.run(2 * SLACK, add_empty_groups).await?;

        let (this, queue) = (Arc::clone(&self), Queue::of(&self.groups, &worker).await?);
        let work = Arc::new(move |stream: &Stream, part: &Part| {
            let columns = || {
                let (entries, mut heaps) = merged(stream, &this.operator.code.table, part)?;
                heaps.0.extend_from_slice(&this.heaps);
                this.operator.columns_of(stream, &entries, &heaps)
            };
            unless_full(columns().and_then(|batch| this.outlet.deliver(stream, batch)))
        });
        let mut streams = Vec::new();
        for partition in 0..self.outlet.parallelism() {
            let state = (
                self.outlet.worker(partition).await?,
                Arc::clone(&queue),
                Arc::clone(&work),
            );
            let outputs = stream::try_unfold(state, async |state| {
                let output = state.1.next(&state.0, &state.2).await;
                output.map(|output| output.zip(Some(state)))
            });
            let outlet = self.outlet.clone();
            let batches = outputs.map_ok(move |output| outlet.part(&output, 0, 1));
            streams.push(batches.try_flatten().boxed());
        }
        Ok(streams)
    }

    async fn finish_side(self: &Arc<Self>, index: usize) -> Result<()> {
        let (code, mut pairs) = (&self.operator.code, Arc::clone(&self.sides[index]));
        let side = &code.sides[index];
        if side.is_distinct && side.sort.is_some() {
            let by_key = store(&self.host, &side.pairs, &code.table, Some(side));
            let (distinct, table) = (
                std::mem::replace(&mut pairs, Arc::clone(&by_key)),
                side.pairs.clone(),
            );
            let work = move |stream: &Stream, part: &Part| match leaving_slack(stream, || {
                merged(stream, &table, part)
            })? {
                Ok((entries, heaps)) => by_key.add(stream, &entries, &heaps.0).map(Ok),
                Err(full) => Ok(Err(full)),
            };
            self.for_each_part(&distinct, work).await?;
        }
        let this = Arc::clone(self);
        let work = move |stream: &Stream, part: &Part| {
            let (code, side) = (&this.operator.code, &this.operator.code.sides[index]);
            let fold = || {
                let pairs = match side.sort {
                    Some(_) => part
                        .load(stream)
                        .map(|(pairs, heaps)| (pairs, Heaps(heaps)))?,
                    None => merged(stream, &side.pairs, part)?,
                };
                let mut table = Table::new(&code.table);
                fold_side(stream, &mut table, side, pairs, part.group_rows)?;
                table.finish(stream)
            };
            match leaving_slack(stream, fold)? {
                Ok((entries, heaps)) => this.add_groups(stream, &entries, &heaps).map(Ok),
                Err(full) => Ok(Err(full)),
            }
        };
        self.for_each_part(&pairs, work).await
    }

    async fn for_each_part(
        &self,
        store: &Arc<Store>,
        work: impl Fn(&Stream, &Part) -> Attempt<()> + Send + Sync + 'static,
    ) -> Result<()> {
        let queue = Queue::of(store, &self.outlet.worker(0).await?).await?;
        let work = Arc::new(work);
        let share = |partition| {
            let (outlet, queue, work) =
                (self.outlet.clone(), Arc::clone(&queue), Arc::clone(&work));
            async move {
                let worker = outlet.worker(partition).await?;
                while queue.next(&worker, &work).await?.is_some() {}
                Ok(())
            }
        };
        in_parallel((0..self.outlet.parallelism()).map(share))
            .await
            .map(drop)
    }
}

/// Aggregates a `batch` on the device whose groups did not fit there.
pub(super) async fn by_slices(
    operator: Arc<Aggregate>,
    outlet: Outlet,
    batch: DeviceBatch,
) -> Result<Vec<Batches>> {
    let overflow = Overflow::new(&operator, &outlet, batch.heaps.clone());
    let share_rows = batch.rows().div_ceil(outlet.parallelism());
    let share = |partition| {
        let (overflow, first_row) = (Arc::clone(&overflow), partition * share_rows);
        let share = batch.slice(first_row, share_rows);
        async move {
            let worker = overflow.outlet.worker(partition).await?;
            let wish = overflow.wish(share.rows(), worker.account().room());
            let rows = (wish / overflow.operator.row_bytes()).max(1);
            for first in (0..share.rows()).step_by(rows) {
                let (overflow, slice) = (Arc::clone(&overflow), share.slice(first, rows));
                let add =
                    move |stream: &Stream| overflow.add(stream, &slice, (first_row + first) as u64);
                worker.run(wish + SLACK, add).await?;
            }
            Ok(())
        }
    };
    in_parallel((0..outlet.parallelism()).map(share)).await?;
    drop(batch);
    overflow.finish().await
}
