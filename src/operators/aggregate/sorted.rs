//! Aggregates rows that come sorted by their keys, and gives each group as soon as it is whole.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::limit::GlobalLimitExec;
use futures::StreamExt;

use super::BoundAggregate;
use super::table::{Heaps, concatenate};
use crate::codegen::{Aggregation, Bindings, Entries, Program};
use crate::column::{DeviceBatch, upload_bytes};
use crate::device::Stream;
use crate::pipeline::{
    Batch, BatchStream, Demand, Driver, HostStream, Morsel, Plan, Query, Rows, Sink, stream_of,
};
use crate::primitives::reduce_by_key;
use crate::source::{execute, plan_of_sorted, run_steps, with_schema};

struct Sorted {
    operator: Arc<BoundAggregate>,
    query: Query,
    runs: Runs,
    ready: Vec<Batch>,
    /// The input from the morsel in which the open group began, unless that has become too much to keep.
    replay: Option<Replay>,
}

/// Rows from which DataFusion's own aggregate can go on.
#[derive(Default)]
struct Replay {
    rows: Vec<RecordBatch>,
    bytes: usize,
    /// The groups among them that have been given.
    given: usize,
}

/// The most input that is kept of an open group, beside the morsel in which it began.
const MOST_REPLAY_BYTES: usize = 64 << 20;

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
        replay: Some(Replay::default()),
    };
    let driver = Driver::new(&query, 0, input.into_stream(), sink).await?;
    Ok(Rows::Streams(vec![driver.into_output()]))
}

impl Sink for Sorted {
    type Prepared = (Vec<Batch>, Runs, Morsel);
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
        Ok((self.query.download(stream, ended)?, next, morsel.clone()))
    }

    fn commit(&mut self, _: &Stream, (ended, next, morsel): Self::Prepared) -> Result<()> {
        if !ended.is_empty() {
            self.replay = Some(Replay {
                given: next.last_groups - 1,
                ..Replay::default()
            });
        }
        self.replay
            .take_if(|replay| replay.bytes > MOST_REPLAY_BYTES);
        match (&mut self.replay, morsel) {
            (Some(replay), Morsel::Host(rows)) => {
                let bytes = rows.iter().flat_map(RecordBatch::columns).map(upload_bytes);
                replay.bytes += bytes.sum::<usize>() * usize::from(!replay.rows.is_empty());
                replay.rows.extend(rows);
            }
            (replay, _) => *replay = None,
        }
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

    fn hand_over(&mut self, rest: BatchStream) -> Option<Result<BatchStream>> {
        let Replay { rows, given, .. } = self.replay.take()?;
        let rest = self.query.to_host(0, &self.operator.input.schema, rest);
        Some(
            self.operator
                .sorted_on_host(&self.query, stream_of(rows).chain(rest).boxed(), given),
        )
    }
}

impl BoundAggregate {
    /// The groups of the sorted `rows` by DataFusion's own aggregate, but for the first that have been `given`.
    fn sorted_on_host(&self, query: &Query, rows: HostStream, given: usize) -> Result<BatchStream> {
        query.count("strategy_host_aggregate", 1);
        let (spec, schema) = (&self.spec, self.input.output_schema());
        let mode = match (spec.reads_state, spec.writes_state) {
            (false, false) => AggregateMode::Single,
            (false, true) => AggregateMode::Partial,
            (true, true) => AggregateMode::PartialReduce,
            (true, false) => AggregateMode::Final,
        };
        // The aggregate only needs to know that the rows of a group lie together, and not in which direction.
        let keys = spec
            .group_by
            .input_exprs()
            .into_iter()
            .map(PhysicalSortExpr::new_default);
        let rows = plan_of_sorted(
            &schema,
            run_steps(rows, &self.input.steps),
            LexOrdering::new(keys),
        )?;
        let groups = AggregateExec::try_new(
            mode,
            spec.group_by.clone(),
            spec.calls.clone(),
            spec.filters.clone(),
            rows,
            schema,
        )?;
        let rest: Plan = Arc::new(GlobalLimitExec::new(Arc::new(groups), given, None));
        Ok(
            Rows::on_host([with_schema(execute(&rest, 0, &query.context), &spec.schema)])
                .into_stream(),
        )
    }
}

struct Runs {
    code: Arc<Aggregation>,
    /// The last group so far, which the next batch may go on with.
    open: Option<Entries>,
    heaps: Heaps,
    rows: u64,
    /// The groups that have a row in the last batch.
    last_groups: usize,
}

impl Runs {
    fn new(code: &Arc<Aggregation>) -> Self {
        Self {
            code: Arc::clone(code),
            open: None,
            heaps: Heaps::default(),
            rows: 0,
            last_groups: 0,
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
            last_groups: 0,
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
        self.last_groups = groups.count;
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
            reduce_by_key(stream, &table.group, code, rows)
        })?;
        self.heaps.extend(heaps);
        Ok(groups.into())
    }
}
