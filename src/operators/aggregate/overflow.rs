//! An aggregate whose groups the device cannot hold.
//!
//! Each slice of rows is aggregated alone, and its groups are spilled. Where that hardly makes them fewer, the
//! next slices are spilled ungrouped. At the end the collectors come back part by part and add to the groups,
//! and then the groups come back and are merged.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use datafusion::common::Result;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use futures::{StreamExt, TryStreamExt, stream};

use super::BoundAggregate;
use super::accumulation::{Accumulation, fold_collector};
use super::table::{GroupTable, Heaps};
use crate::codegen::{Bindings, Collector, Entries, Input, Materialize, Step, TableCode};
use crate::column::DeviceBatch;
use crate::device::{Buffer, Stream};
use crate::operators::spill::{Host, Leaving, Part, Queue, Shape, Store};
use crate::pipeline::{Attempt, BoundOperator, Query, Rows, SLACK, attempt, in_parallel};
use crate::primitives::list_entries;

/// A slice reserves one part in so many of the device's room, and at most for so many bytes.
const ROOM_SHARE: usize = 8;
const MOST_SLICE_BYTES: usize = 256 << 20;
/// After a slice that has over so many groups for each 100 rows, so many slices stay ungrouped.
const MOST_GROUPS_PERCENT: usize = 80;
const UNGROUPED_SLICES: usize = 64;
/// A part's groups stay on the device if a filter leaves at most one in so many.
const FEW_GROUPS_ONE_IN: usize = 8;

pub(super) struct Overflow {
    operator: Arc<BoundAggregate>,
    query: Query,
    host: Arc<Host>,
    groups: Arc<Store>,
    collectors: Vec<Arc<Store>>,
    leaving: Leaving,
    /// What the input's dictionaries point into.
    heaps: Vec<Arc<Buffer>>,
    ungrouped_slices: AtomicUsize,
}

/// A store for the entries of `table`, split by a key of `keys`.
fn store(
    host: &Arc<Host>,
    table: &TableCode,
    keys: &TableCode,
    collector: Option<&Collector>,
) -> Arc<Store> {
    let shape = Shape {
        layout: table.layout(),
        group: keys.group.clone(),
        shares: collector.and_then(|collector| collector.shares.clone()),
    };
    Arc::new(Store::new(host, Arc::new(shape), 0))
}

/// Runs `work`, and keeps from it the memory that spilling its result needs.
fn leaving_slack<T>(stream: &Stream, work: impl FnOnce() -> Result<T>) -> Result<Attempt<T>> {
    let withheld = stream.allocate(SLACK / 4).map_err(Into::into);
    attempt(withheld.and_then(|_withheld| work()))
}

/// One entry for each key of `part`.
fn merged(stream: &Stream, code: &TableCode, part: &Part) -> Result<(Entries, Heaps)> {
    let mut table = GroupTable::new(code);
    for slice in part.load_slices(stream) {
        let (entries, heaps) = slice?;
        table.merge(stream, &entries, heaps)?;
        drop(entries);
        table.drop_spare_text(stream)?;
    }
    table.finish(stream)
}

impl Overflow {
    pub fn new(
        operator: &Arc<BoundAggregate>,
        query: &Query,
        heaps: Vec<Arc<Buffer>>,
    ) -> Arc<Self> {
        let (host, code) = (Host::new(query, "CudaAggregateExec"), &operator.code);
        let collectors = code
            .collectors
            .iter()
            .map(|collector| match collector.is_distinct {
                true => store(&host, &collector.pairs, &collector.pairs, None),
                false => store(&host, &collector.pairs, &code.table, Some(collector)),
            });
        Arc::new(Self {
            groups: store(&host, &code.table, &code.table, None),
            collectors: collectors.collect(),
            leaving: Leaving::default(),
            operator: Arc::clone(operator),
            // A parent has more use for the memory than for small parts on the device.
            query: Query {
                feeds_device: false,
                ..query.clone()
            },
            host,
            heaps,
            ungrouped_slices: AtomicUsize::new(0),
        })
    }

    /// The most device memory that one slice should have, out of `room`.
    pub fn slice_bytes(room: usize) -> usize {
        (room / ROOM_SHARE).min(MOST_SLICE_BYTES)
    }

    /// The device memory that a row of the next slice needs.
    fn row_bytes(&self) -> usize {
        let code = &self.operator.code;
        match self.ungrouped_slices.load(Relaxed) {
            0 => self.operator.row_bytes(),
            _ => 2 * 8 * code.table.entry_words() * code.grouping_ids.len(),
        }
    }

    /// The device memory that a turn on so many `rows` should have, out of `room`.
    pub fn reservation(&self, rows: usize, room: usize) -> usize {
        rows.saturating_mul(self.row_bytes())
            .min(Self::slice_bytes(room))
    }

    pub fn add_groups(&self, stream: &Stream, entries: &Entries, heaps: &Heaps) -> Result<()> {
        self.groups.add(stream, entries, &heaps.0)
    }

    fn store_of(&self, collector: Option<usize>) -> &Arc<Store> {
        collector.map_or(&self.groups, |collector| &self.collectors[collector])
    }

    pub fn spill(&self, stream: &Stream, accumulation: Accumulation) -> Result<()> {
        accumulation.take_apart(stream, |collector, entries, heaps| {
            self.store_of(collector).add(stream, &entries, &heaps.0)
        })
    }

    /// Leaves that to all the streams that [add](Self::add) next. The caller must be one of them, in this turn.
    pub fn spill_together(&self, stream: &Stream, accumulation: Accumulation) -> Result<()> {
        accumulation.take_apart(stream, |collector, entries, heaps| {
            self.leaving
                .push(self.store_of(collector), entries, &heaps.0);
            Ok(())
        })
    }

    /// Adds a batch whose first row has the number `first_row`.
    pub fn add(&self, stream: &Stream, batch: &DeviceBatch, first_row: u64) -> Result<()> {
        self.leaving.spill(stream)?;
        // A turn that began before the groups overflowed has reserved next to nothing.
        let account = stream.account();
        account.secure(self.reservation(batch.rows(), account.room()));
        let mut most = account.available() / self.row_bytes();
        let mut first = 0;
        while first < batch.rows() {
            let (slice, first_row) = (batch.slice(first, most.max(1)), first_row + first as u64);
            let take_one = |left: usize| left.checked_sub(1);
            let added = match self
                .ungrouped_slices
                .fetch_update(Relaxed, Relaxed, take_one)
            {
                Ok(_) => self.add_ungrouped(stream, &slice, first_row)?,
                Err(_) => self.add_grouped(stream, &slice, first_row)?,
            };
            match added {
                Attempt::Done(()) => first += slice.rows(),
                Attempt::Full(full) if slice.rows() == 1 => return Err(full),
                Attempt::Full(_) => most = slice.rows() / 2,
            }
        }
        Ok(())
    }

    fn add_grouped(
        &self,
        stream: &Stream,
        slice: &DeviceBatch,
        first_row: u64,
    ) -> Result<Attempt<()>> {
        let code = &self.operator.code;
        let aggregate = || {
            let mut accumulation = Accumulation::new(code);
            accumulation.add(stream, slice, first_row)?;
            Ok(accumulation)
        };
        leaving_slack(stream, aggregate)?.and_then(|accumulation| {
            let rows = slice.rows() * code.grouping_ids.len();
            if code.collectors.is_empty()
                && code.table.group.key_words > 0
                && 100 * accumulation.groups() > MOST_GROUPS_PERCENT * rows
            {
                self.ungrouped_slices.store(UNGROUPED_SLICES, Relaxed);
            }
            self.spill(stream, accumulation)
        })
    }

    fn add_ungrouped(
        &self,
        stream: &Stream,
        slice: &DeviceBatch,
        first_row: u64,
    ) -> Result<Attempt<()>> {
        let code = &self.operator.code;
        let list = |&grouping_id| {
            let bindings = Bindings {
                grouping_id,
                first_row,
                ..Bindings::default()
            };
            code.rows.run(stream, slice, bindings, |program, rows| {
                list_entries(stream, &code.table.group, (program, rows))
            })
        };
        let lists = leaving_slack(stream, || code.grouping_ids.iter().map(list).collect())?;
        lists.and_then(|lists: Vec<_>| {
            lists
                .into_iter()
                .try_for_each(|(entries, heaps)| self.groups.add(stream, &entries.into(), &heaps))
        })
    }

    /// The program that drops the groups which the parent will, so that they need not visit the host.
    fn parents_filter(&self) -> Option<Materialize> {
        let step = self.query.next_step.clone();
        let step = step.filter(|step| matches!(step, Step::Filter(test) if !is_volatile(test)))?;
        let groups = Input {
            steps: vec![step],
            ..Input::of_layouts(
                Arc::clone(&self.query.schema),
                self.operator.output_layout()?.layouts,
            )
        };
        Materialize::columns(&groups, 0..groups.schema.fields().len()).ok()
    }

    /// The aggregate's rows, in streams that share the work.
    pub async fn finish(self: Arc<Self>) -> Result<Rows> {
        for index in 0..self.collectors.len() {
            self.finish_collector(index).await?;
        }
        let (this, worker) = (Arc::clone(&self), self.query.worker(0).await?);
        let add_empty_groups = move |stream: &Stream| {
            let (entries, heaps) = Accumulation::new(&this.operator.code).fold(stream)?;
            this.add_groups(stream, &entries, &heaps)
        };
        worker.run(2 * SLACK, add_empty_groups).await?;

        let (this, queue) = (Arc::clone(&self), Queue::of(&self.groups, &worker).await?);
        let filter = self.parents_filter();
        let work = Arc::new(move |stream: &Stream, part: &Part| {
            let columns = || {
                let (entries, mut heaps) = merged(stream, &this.operator.code.table, part)?;
                heaps.0.extend_from_slice(&this.heaps);
                this.operator.columns_of(stream, &entries, &heaps)
            };
            let deliver = |batch: DeviceBatch| {
                // The parent meets any error again.
                let left = filter
                    .as_ref()
                    .and_then(|filter| filter.run(stream, &batch, None).ok());
                match left.filter(|left| left.rows() <= batch.rows() / FEW_GROUPS_ONE_IN) {
                    Some(left) => {
                        drop(batch);
                        let layouts = Vec::from_iter(left.layouts().into_iter().flatten());
                        let few = DeviceBatch::concatenate(stream, &layouts, &[left])?;
                        Query {
                            feeds_device: true,
                            ..this.query.clone()
                        }
                        .deliver(stream, few)
                    }
                    None => this.query.deliver(stream, batch),
                }
            };
            attempt(columns().and_then(deliver))
        });
        let mut streams = Vec::new();
        for partition in 0..self.query.parallelism() {
            let state = (
                self.query.worker(partition).await?,
                Arc::clone(&queue),
                Arc::clone(&work),
            );
            let outputs = stream::try_unfold(state, async |state| {
                let output = state.1.next(&state.0, &state.2).await;
                output.map(|output| output.zip(Some(state)))
            });
            streams.push(outputs.map_ok(Rows::into_stream).try_flatten().boxed());
        }
        Ok(Rows::Streams(streams))
    }

    async fn finish_collector(self: &Arc<Self>, index: usize) -> Result<()> {
        let (code, mut pairs) = (&self.operator.code, Arc::clone(&self.collectors[index]));
        let collector = &code.collectors[index];
        if collector.is_distinct && collector.sort.is_some() {
            let by_key = store(&self.host, &collector.pairs, &code.table, Some(collector));
            let (distinct, table) = (
                std::mem::replace(&mut pairs, Arc::clone(&by_key)),
                collector.pairs.clone(),
            );
            let work = move |stream: &Stream, part: &Part| {
                leaving_slack(stream, || merged(stream, &table, part))?
                    .and_then(|(entries, heaps)| by_key.add(stream, &entries, &heaps.0))
            };
            self.for_each_part(&distinct, work).await?;
        }
        let this = Arc::clone(self);
        let work = move |stream: &Stream, part: &Part| {
            let (code, collector) = (&this.operator.code, &this.operator.code.collectors[index]);
            let fold = || {
                let mut pairs = match collector.sort {
                    Some(_) => part
                        .load(stream)
                        .map(|(pairs, heaps)| (pairs, Heaps(heaps)))?,
                    None => merged(stream, &collector.pairs, part)?,
                };
                pairs.1.0.extend_from_slice(&this.heaps);
                let mut table = GroupTable::new(&code.table);
                fold_collector(stream, &mut table, collector, pairs, part.group_rows)?;
                table.finish(stream)
            };
            leaving_slack(stream, fold)?
                .and_then(|(entries, heaps)| this.add_groups(stream, &entries, &heaps))
        };
        self.for_each_part(&pairs, work).await
    }

    async fn for_each_part(
        &self,
        store: &Arc<Store>,
        work: impl Fn(&Stream, &Part) -> Result<Attempt<()>> + Send + Sync + 'static,
    ) -> Result<()> {
        let queue = Queue::of(store, &self.query.worker(0).await?).await?;
        let work = Arc::new(work);
        let share = |partition| {
            let (query, queue, work) = (self.query.clone(), Arc::clone(&queue), Arc::clone(&work));
            async move {
                let worker = query.worker(partition).await?;
                while queue.next(&worker, &work).await?.is_some() {}
                Ok(())
            }
        };
        in_parallel((0..self.query.parallelism()).map(share))
            .await
            .map(drop)
    }
}
