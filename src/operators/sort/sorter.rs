//! Gathers all of an input on the device, for a sort or a window, for as long as that has room.

use std::sync::Arc;

use datafusion::common::{Result, resources_err};
use futures::StreamExt;

use super::external::Runs;
use crate::codegen::{Input, InputLayout, SortSpec, Sorting};
use crate::column::DeviceBatch;
use crate::device::Stream;
use crate::pipeline::{Batch, Kept, Morsel, Query, Rows, SLACK, collect, if_room, stream_of};
use crate::primitives::RadixSort;
use crate::source::run_steps;

/// A pass of the radix sort reads a word and a row's number, and has room for two more of each.
const SORTING_BYTES: usize = 3 * 12;

#[derive(Debug)]
pub(in crate::operators) struct Sorter {
    pub spec: SortSpec,
    pub code: Sorting,
    pub input: Input,
    pub columns: Arc<[usize]>,
}

pub(in crate::operators) enum Sorted {
    /// What the work on all the rows gave.
    OnDevice(Rows),
    /// They were too many for that.
    InRuns(Arc<Runs>),
}

/// The outcome of gathering an input.
pub(in crate::operators) enum Collected {
    /// What the work on all the rows gave.
    Whole(Rows),
    TooMany(Vec<Kept>),
}

impl Sorter {
    pub fn new(spec: SortSpec, code: Sorting, input: &Input) -> Arc<Self> {
        Arc::new(Self {
            columns: code.columns(),
            input: input.clone(),
            spec,
            code,
        })
    }

    /// The rows after the input's steps, when they come back from the host.
    pub fn plain_input(&self) -> Input {
        Input {
            hoisted: self.input.hoisted.clone(),
            ..Input::on_host(self.input.output_schema(), Vec::new())
        }
    }

    pub(super) fn over_plain_rows(&self) -> Result<Arc<Self>> {
        let input = self.plain_input();
        Ok(Self::new(
            self.spec.clone(),
            Sorting::new(&self.spec, &[], &input)?,
            &input,
        ))
    }

    /// The number of the columns that the stock input has.
    fn width(&self) -> usize {
        self.input.output_schema().fields().len() - self.input.hoisted.len()
    }

    /// How those lie.
    pub fn output_layout(&self) -> InputLayout {
        let mut layout = self.code.rows.layout.clone();
        layout.layouts.truncate(self.width());
        layout
    }

    /// Those of some collected `rows`.
    pub fn output(&self, mut rows: DeviceBatch) -> DeviceBatch {
        rows.columns.truncate(self.width());
        rows
    }

    /// Those of some collected `rows`, in order.
    pub fn sorted(&self, stream: &Stream, rows: DeviceBatch) -> Result<DeviceBatch> {
        let (order, _) = self.code.words(stream, &rows)?.order(stream, None)?;
        Ok(self.output(rows).in_order(stream, order.as_ref())?)
    }

    /// The device memory that a collected row takes.
    fn stored_bytes(&self) -> usize {
        let layouts = self.code.rows.layout.layouts.iter().flatten();
        layouts
            .map(|layout| layout.stored().bytes() + 1)
            .sum::<usize>()
            .max(1)
    }

    /// The same, while it is sorted.
    pub(super) fn row_bytes(&self) -> usize {
        2 * self.stored_bytes() + 8 * self.code.bits.words.len() + SORTING_BYTES
    }

    pub(super) fn collect(&self, stream: &Stream, morsel: &Morsel) -> Result<DeviceBatch> {
        let batch = morsel.on_device(stream, &self.input.schema, &self.columns)?;
        self.code.collect(stream, &batch)
    }

    /// A query whose rows are those after the input's steps.
    fn rows_query(&self, query: &Query) -> Query {
        Query {
            schema: self.input.output_schema(),
            is_eager: false,
            ..query.clone()
        }
    }

    /// As [`Self::gather`], but rows that are too many are sorted in runs.
    pub async fn run(
        self: Arc<Self>,
        query: &Query,
        input: Rows,
        more_bytes: usize,
        work: impl FnOnce(&Stream, DeviceBatch) -> Result<Rows> + Send + 'static,
    ) -> Result<Sorted> {
        Ok(match self.gather(query, input, more_bytes, work).await? {
            Collected::Whole(rows) => Sorted::OnDevice(rows),
            Collected::TooMany(rows) => Sorted::InRuns(Arc::new(
                Runs::new(&self, self.rows_query(query), rows, more_bytes).await?,
            )),
        })
    }

    /// Gives all the collected rows of `input` to `work`, which takes `more_bytes` a row beside the sort's.
    pub async fn gather(
        self: &Arc<Self>,
        query: &Query,
        input: Rows,
        more_bytes: usize,
        work: impl FnOnce(&Stream, DeviceBatch) -> Result<Rows> + Send + 'static,
    ) -> Result<Collected> {
        let (worker, mut rests, resident) = match input {
            Rows::Resident(all) => (query.worker(0).await?, Vec::new(), Some(all)),
            Rows::Streams(streams) => {
                let (worker, this) = (query.measuring_worker().await?, Arc::clone(self));
                let read = move |stream: &Stream, morsel: &Morsel| {
                    let rows = [this.collect(stream, morsel)?];
                    Ok(DeviceBatch::concatenate(
                        stream,
                        &this.code.layouts(),
                        &rows,
                    )?)
                };
                let demand = (&self.columns, self.stored_bytes());
                (
                    worker,
                    collect(&self.rows_query(query), streams, demand, read).await?,
                    None,
                )
            }
        };
        if rests.iter().all(|rest| rest.unread.is_none()) {
            let mut parts = Vec::from_iter(rests.iter().flat_map(|rest| rest.rows.clone()));
            let (this, resident) = (Arc::clone(self), resident.clone());
            let rows: usize = parts.iter().chain(&resident).map(DeviceBatch::rows).sum();
            let job = move |stream: &Stream| {
                parts.extend(
                    resident
                        .map(|all| this.code.collect(stream, &all))
                        .transpose()?,
                );
                let all = DeviceBatch::concatenate(stream, &this.code.layouts(), &parts)?;
                drop(parts);
                match all.rows() <= RadixSort::MOST_KEYS {
                    true => work(stream, all),
                    false => resources_err!("one sort takes {} rows", RadixSort::MOST_KEYS),
                }
            };
            let bytes = rows.saturating_mul(self.row_bytes() + more_bytes) + 8 * SLACK;
            if let Some(rows) = if_room(worker.run(bytes, job).await)? {
                return Ok(Collected::Whole(rows));
            }
        }
        let streams = resident.map(|all| Rows::Resident(all).into_streams(query.parallelism(), 0));
        rests.extend(streams.into_iter().flatten().map(|unread| Kept {
            rows: Vec::new(),
            unread: Some(unread),
        }));
        Ok(Collected::TooMany(rests))
    }

    /// The rows of `rests` after the input's steps, on the host.
    pub fn on_host(&self, query: &Query, rests: Vec<Kept>) -> Rows {
        let schema = self.input.output_schema();
        Rows::on_host(
            rests
                .into_iter()
                .enumerate()
                .map(|(index, Kept { rows, unread })| {
                    let unread = unread.unwrap_or_else(|| stream_of(Vec::new()));
                    let kept = rows
                        .into_iter()
                        .map(|rows| Batch::Device(self.after_steps(rows)));
                    let rest = run_steps(
                        query.to_host(index, &self.input.schema, unread),
                        &self.input.steps,
                    );
                    query
                        .to_host(index, &schema, stream_of(kept.collect()))
                        .chain(rest)
                        .boxed()
                }),
        )
    }

    /// Collected `rows` without the values that were computed for the sort.
    pub(super) fn after_steps(&self, mut rows: DeviceBatch) -> DeviceBatch {
        rows.columns
            .truncate(self.input.output_schema().fields().len());
        rows
    }
}
