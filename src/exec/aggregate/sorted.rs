//! Aggregates rows that come sorted by their keys, and gives each group as soon as it is whole.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_plan::ExecutionPlanProperties;
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};

use super::Aggregate;
use super::table::{Heaps, concatenate};
use crate::codegen::{Aggregation, Entries, Given, Program};
use crate::column::DeviceBatch;
use crate::device::Stream;
use crate::exec::task::Task;
use crate::exec::worker::SLACK;
use crate::exec::{Batches, Chunks};
use crate::primitives::{RowCode, reduce_by_key};

/// The groups of the task's one partition.
pub(super) fn groups(operator: Arc<Aggregate>, task: Task) -> Batches {
    let start = async move {
        let (worker, outlet) = (task.measuring_worker().await?, task.outlet.clone());
        let partitions = task.input.output_partitioning().partition_count();
        let input = (task.host_stream(&operator.columns), partitions);
        let chunks = Chunks::new(input, &operator.columns, &worker, &outlet.context)
            .working_with(2 * operator.row_bytes())
            .starting_small()
            .without_other_columns(&operator.input_schema)
            .eager(task.may_stop || task.input.boundedness().is_unbounded());
        let state = Some((chunks, Runs::new(&operator.code)));
        let next = move |state: Option<(Chunks, Runs)>| {
            let (operator, worker, outlet) =
                (Arc::clone(&operator), worker.clone(), outlet.clone());
            async move {
                let Some((mut chunks, mut runs)) = state else {
                    return Result::<_>::Ok(None);
                };
                let Some(chunk) = chunks.next(0).await? else {
                    let last =
                        move |stream: &Stream| outlet.download(stream, &runs.finish(stream)?, None);
                    return Ok(Some(((worker.run(SLACK, last).await?, None), None)));
                };
                let (wish, mut groups) = (chunk.wish, Vec::new());
                let add = move |stream: &Stream| {
                    let outcome = chunk.by_halves(
                        &mut runs,
                        |runs, batches| {
                            let (ended, next) =
                                runs.after(stream, &operator.upload(stream, batches)?)?;
                            Ok((outlet.download(stream, &ended, None)?, next))
                        },
                        |runs, (ended, next)| {
                            groups.extend(ended);
                            *runs = next;
                            Ok(())
                        },
                    );
                    Ok((groups, outcome.err(), runs))
                };
                let (groups, error, runs) = worker.run(wish, add).await?;
                let state = error.is_none().then_some((chunks, runs));
                Ok(Some(((groups, error), state)))
            }
        };
        // A limit may be content with the groups that came before an error.
        let in_order = |(groups, error): (Vec<_>, Option<_>)| {
            stream::iter(groups.into_iter().map(Ok).chain(error.map(Err)))
        };
        Result::<_>::Ok(
            stream::try_unfold(state, next)
                .map_ok(in_order)
                .try_flatten(),
        )
    };
    start.try_flatten_stream().boxed()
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
    fn finish(self, stream: &Stream) -> Result<DeviceBatch> {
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
