//! Passes a small table's keys down to the scans of a join's other side, if one of those is large beside the card.
//! The joins and aggregates between then hold only the rows that can match.

use std::sync::Arc;

use datafusion::common::Result;
use futures::FutureExt;
use futures::channel::oneshot::{self, Sender};

use super::build::{ROOM_SHARE, without_word};
use super::{BoundJoin, LEFT, RIGHT};
use crate::codegen::{Bindings, Input, InputLayout, JoinKeys, Keep, Materialize, Step, join_input};
use crate::column::DeviceBatch;
use crate::device::Stream;
use crate::pipeline::{
    Batch, BatchStream, Demand, Morsel, Opened, Query, Rows, SLACK, Sink, WantedKeys, if_room,
    output_of,
};
use crate::primitives::JoinIndex;

/// So many resident rows are tried first.
const TRIED_ROWS: usize = 1 << 16;
/// The keys are dropped if over one in so many rows has one.
const ONE_IN: usize = 2;

/// All the rows of a join's left input, and the join as it is bound to them.
pub(super) type Left = (Arc<BoundJoin>, Vec<DeviceBatch>);

impl BoundJoin {
    /// The keys that rows of the right input must have, if there is a way to tell, and what takes the rows that give them.
    pub(super) fn wanted_keys(&self, query: &Query) -> Option<(WantedKeys, Sender<Left>)> {
        let (spec, side) = (&self.spec, &self.sides[RIGHT]);
        let column = |key: &usize| {
            let column = Step::source_of(&spec.projections[RIGHT..=RIGHT], *key);
            column.filter(|_| !side.layouts[*key].kind.is_float())
        };
        let columns = spec.keys[RIGHT]
            .iter()
            .map(column)
            .collect::<Option<Vec<_>>>()?;
        if columns.is_empty() || !spec.drops_unmatched(RIGHT) {
            return None;
        }
        let ((sender, left), query) = (oneshot::channel(), query.clone());
        // The join itself meets any error again.
        let index = async move { index_of(left.await.ok()?, &query).await.ok()? };
        let keys = WantedKeys {
            columns,
            index: index.boxed().shared(),
            is_held: false,
        };
        Some((keys, sender))
    }
}

async fn index_of((join, batches): Left, query: &Query) -> Result<Option<Arc<JoinIndex>>> {
    let (worker, side) = (query.worker(0).await?, &join.sides[LEFT]);
    let (most_bytes, row_bytes) = (worker.account().room() / ROOM_SHARE, side.row_bytes());
    let rows = batches
        .iter()
        .map(DeviceBatch::rows)
        .sum::<usize>()
        .clamp(1, (most_bytes / row_bytes).max(1));
    let work = move |stream: &Stream| {
        let (side, mut words, mut count) = (&join.sides[LEFT], Vec::new(), 0);
        let layouts = &side.layouts[side.word()..];
        let slices = batches.iter().flat_map(|all| {
            (0..all.rows())
                .step_by(rows)
                .map(|first| all.slice(first, rows))
        });
        for slice in slices {
            let mut keys = join.read(stream, LEFT, &Morsel::Device(slice), None, Keep::WithKey)?;
            count += keys.rows();
            if count * JoinIndex::ROW_BYTES > 2 * most_bytes {
                return Ok(None);
            }
            keys.columns.drain(..side.word());
            words.push(DeviceBatch::concatenate(stream, layouts, &[keys])?);
        }
        let words = DeviceBatch::concatenate(stream, layouts, &std::mem::take(&mut words))?;
        let index = super::build::index_of(stream, &words, 0)?;
        drop(words);
        Ok(stream.account().try_keep().then(|| Arc::new(index)))
    };
    worker.run(SLACK + rows * row_bytes, work).await
}

#[derive(Clone)]
struct Sieve {
    program: Arc<Materialize>,
    index: Arc<JoinIndex>,
    /// That of the scan.
    query: Query,
}

/// The rows of a scan, perhaps without those that lack the `keys`.
pub(crate) async fn sieved(mut opened: Opened, keys: &WantedKeys, query: &Query) -> Result<Opened> {
    let input = Input {
        layout: opened.layout.clone(),
        ..Input::on_host(Arc::clone(&query.schema), Vec::new())
    };
    let columns = JoinKeys {
        columns: &keys.columns,
        nulls_are_equal: false,
    };
    let (Ok(program), Some(index)) = (join_input(&input, &columns), keys.index.clone().await)
    else {
        return Ok(opened);
    };
    let sieve = Sieve {
        program: Arc::new(program),
        index,
        query: Query {
            feeds_device: true,
            ..query.clone()
        },
    };
    match &mut opened.rows {
        Rows::Resident(all) => {
            if let Some(left) = if_room(sieve.resident(all.clone()).await)?.flatten() {
                opened.layout = InputLayout {
                    layouts: left.layouts(),
                    ..opened.layout
                };
                *all = left;
            }
        }
        Rows::Streams(streams) => {
            let sieved = streams
                .drain(..)
                .enumerate()
                .map(|(index, input)| sieve.clone().stream(index, input));
            *streams = sieved.collect();
        }
    }
    Ok(opened)
}

impl Sieve {
    fn row_bytes(&self) -> usize {
        let layouts = self.program.layouts().into_iter().flatten();
        layouts
            .map(|layout| 2 * (layout.stored().bytes() + 1))
            .sum()
    }

    /// The rows of all `batches` that have one of the keys.
    fn run(
        &self,
        stream: &Stream,
        batches: impl Iterator<Item = DeviceBatch>,
    ) -> Result<DeviceBatch> {
        let mut layouts = Vec::from_iter(self.program.layouts().into_iter().flatten());
        layouts.pop();
        let bindings = Bindings {
            join_view: self.index.view(stream)?,
            keep: Keep::Matched,
            ..Bindings::default()
        };
        let run = |batch| {
            let rows = without_word(self.program.run_with(stream, &batch, bindings)?);
            Ok(DeviceBatch::concatenate(stream, &layouts, &[rows])?)
        };
        let parts = batches.map(run).collect::<Result<Vec<_>>>()?;
        Ok(DeviceBatch::concatenate(stream, &layouts, &parts)?)
    }

    async fn resident(self, all: DeviceBatch) -> Result<Option<DeviceBatch>> {
        let worker = self.query.worker(0).await?;
        let rows =
            (worker.account().room() / ROOM_SHARE / self.row_bytes()).clamp(1, all.rows().max(1));
        let bytes = SLACK + rows * self.row_bytes();
        let work = move |stream: &Stream| {
            let tried = all.slice(
                all.rows().saturating_sub(TRIED_ROWS) / 2,
                TRIED_ROWS.min(rows),
            );
            if self.run(stream, [tried.clone()].into_iter())?.rows() > tried.rows() / ONE_IN {
                return Ok(None);
            }
            let left = self.run(
                stream,
                (0..all.rows())
                    .step_by(rows)
                    .map(|first| all.slice(first, rows)),
            )?;
            self.query
                .count("rows_without_join_key", all.rows() - left.rows());
            Ok(stream.account().try_keep().then_some(left))
        };
        worker.run(bytes, work).await
    }

    fn stream(self, index: usize, input: BatchStream) -> BatchStream {
        let query = self.query.clone();
        let sink = Sift {
            sieve: Some(self),
            ready: Vec::new(),
        };
        output_of(query, index, input, sink)
    }
}

/// Sifts one stream's rows on the device, for as long as that drops most.
struct Sift {
    sieve: Option<Sieve>,
    ready: Vec<Batch>,
}

impl Sink for Sift {
    type Prepared = (Morsel, Option<DeviceBatch>);

    fn demand(&self, _: usize) -> Demand {
        Demand {
            row_bytes: self.sieve.as_ref().map_or(0, Sieve::row_bytes),
            most_device_rows: Some(usize::MAX),
            ..Demand::default()
        }
    }

    fn prepare(&self, stream: &Stream, morsel: &Morsel) -> Result<Self::Prepared> {
        let left = match (morsel, &self.sieve) {
            (Morsel::Device(rows), Some(sieve)) => {
                if_room(sieve.run(stream, [rows.clone()].into_iter()))?
            }
            _ => None,
        };
        Ok((morsel.clone(), left))
    }

    fn commit(&mut self, stream: &Stream, (morsel, left): Self::Prepared) -> Result<()> {
        let (Some(left), Some(sieve)) = (left, &self.sieve) else {
            self.ready.extend(morsel.into_batches());
            return Ok(());
        };
        let (rows, is_idle) = (left.rows(), left.rows() > morsel.rows() / ONE_IN);
        sieve
            .query
            .count("rows_without_join_key", morsel.rows() - rows);
        sieve.query.pass_on(stream, vec![left], &mut self.ready)?;
        self.sieve.take_if(|_| is_idle);
        Ok(())
    }

    fn output(&mut self) -> Option<&mut Vec<Batch>> {
        Some(&mut self.ready)
    }
}
