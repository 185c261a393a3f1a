//! Drives the side that probes through the table, and gives the join's rows in bounded batches.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use datafusion::common::{DataFusionError, Result};
use futures::{StreamExt, stream};

use super::BoundJoin;
use super::build::{Built, ROOM_SHARE};
use super::pairs::Cursor;
use crate::column::DeviceBatch;
use crate::device::Stream;
use crate::pipeline::{
    Batch, BatchStream, Demand, Morsel, Query, Rows, SLACK, Sink, if_room, output_of,
};
use crate::source::Prefilter;

/// The pairs of one turn, unless its morsel has more rows than that.
const MOST_PAIRS: usize = 1 << 22;
/// A resident result has no more pairs than so many times the larger of that and its rows.
const MOST_GROWTH: usize = 4;
/// A probe row takes its match's number and a flag.
const MATCH_BYTES: usize = 9;

/// One stream's probes or, if `is_tail`, the rows of the table that are given after all of those.
struct Probe {
    built: Arc<Built>,
    query: Query,
    is_tail: bool,
    /// Where the next turn goes on with the last morsel, if that has more pairs.
    cursor: Option<Cursor>,
    ready: Vec<Batch>,
}

impl BoundJoin {
    pub(super) fn probe_row_bytes(&self, side: usize) -> usize {
        self.sides[side].row_bytes() + MATCH_BYTES
    }
}

impl Built {
    fn probe_row_bytes(&self) -> usize {
        self.join.probe_row_bytes(1 - self.side)
    }

    /// Whether no row of the other side can count.
    pub(super) fn ignores_probes(&self) -> bool {
        self.rows.rows() == 0 && !self.join.spec.needs_unmatched(1 - self.side)
    }

    /// About the most device memory that a pair takes: its numbers twice, and its columns for the condition, for the output, and plain.
    fn pair_bytes(&self) -> usize {
        let plain: usize = self
            .join
            .layouts
            .iter()
            .map(|layout| layout.kind.bytes() + 1)
            .sum();
        32 + self
            .join
            .sides
            .iter()
            .map(|side| side.row_bytes())
            .sum::<usize>()
            + 2 * plain
    }

    pub(super) async fn probe(
        self: Arc<Self>,
        query: Query,
        input: Rows,
        prefilter: Option<Prefilter>,
    ) -> Result<Rows> {
        let input = if self.ignores_probes() {
            Rows::Streams(Vec::new())
        } else {
            input
        };
        if let Rows::Resident(all) = &input
            && !query.is_eager
        {
            let (this, own_query, all) = (Arc::clone(&self), query.clone(), all.clone());
            let bytes = SLACK + all.rows() * self.probe_row_bytes();
            let work = move |stream: &Stream| this.at_once(stream, &own_query, all);
            if let Some(rows) = if_room(query.worker(0).await?.run(bytes, work).await)?.flatten() {
                return Ok(rows);
            }
        }
        let input = match prefilter {
            Some(mut prefilter) => input.filtered_on_host(move |rows| prefilter.apply(rows)),
            None => input,
        };
        let mut inputs = input.into_streams(query.parallelism(), MOST_PAIRS);
        inputs.resize_with(inputs.len().max(1), || stream::empty().boxed());
        let running = Arc::new(AtomicUsize::new(inputs.len()));
        let streams = inputs.into_iter().enumerate().map(|(index, input)| {
            let (this, query, running) = (Arc::clone(&self), query.clone(), Arc::clone(&running));
            let probes = Arc::clone(&self).drive(query.clone(), index, input, false);
            // The stream that ends last gives the tail.
            let tail = stream::once(async move {
                let is_last = running.fetch_sub(1, Ordering::AcqRel) == 1 && this.flags.is_some();
                stream::iter(is_last.then(|| this.drive_tail(query, index))).flatten()
            });
            let mut has_failed = false;
            let until_error = move |batch: &Result<Batch>| {
                std::future::ready(!std::mem::replace(&mut has_failed, batch.is_err()))
            };
            probes.chain(tail.flatten()).take_while(until_error).boxed()
        });
        Ok(Rows::Streams(streams.collect()))
    }

    /// The join's rows for those of the table, once all probes are done.
    fn drive_tail(self: Arc<Self>, query: Query, index: usize) -> BatchStream {
        let all = Rows::Resident(self.flagged_rows()).into_stream();
        self.drive(query, index, all, true)
    }

    fn drive(
        self: Arc<Self>,
        query: Query,
        index: usize,
        input: BatchStream,
        is_tail: bool,
    ) -> BatchStream {
        let sink = Probe::new(self, &query, is_tail);
        output_of(query, index, input, sink)
    }

    /// The join's rows in one turn and one batch, unless they are too many.
    pub(super) fn at_once(
        &self,
        stream: &Stream,
        query: &Query,
        all: DeviceBatch,
    ) -> Result<Option<Rows>> {
        let most_pairs = MOST_GROWTH * MOST_PAIRS.max(all.rows()).max(self.rows.rows());
        let probed = self.look_up(stream, &Morsel::Device(all))?;
        if probed.pairs() > most_pairs {
            return Ok(None);
        }
        let (mut parts, _) = self.rows_of(stream, &probed, Cursor::default(), most_pairs)?;
        drop(probed);
        if self.flags.is_some() {
            parts.push(self.tail(stream, &self.flagged_rows())?);
        }
        parts.retain(|part| part.rows() > 0);
        let all =
            DeviceBatch::concatenate(stream, &self.join.layouts, &std::mem::take(&mut parts))?;
        stream
            .account()
            .try_keep()
            .then(|| query.deliver(stream, all))
            .transpose()
    }
}

impl Probe {
    fn new(built: Arc<Built>, query: &Query, is_tail: bool) -> Self {
        Self {
            built,
            query: query.clone(),
            is_tail,
            cursor: None,
            ready: Vec::new(),
        }
    }

    fn plain(&self, stream: &Stream, parts: Vec<DeviceBatch>) -> Result<Vec<DeviceBatch>> {
        let join = &self.built.join;
        let parts = parts.into_iter().filter(|part| part.rows() > 0);
        let plain = parts.map(|part| match &join.decode {
            Some(decode) => decode.run(stream, &part),
            None => Ok(DeviceBatch::concatenate(stream, &join.layouts, &[part])?),
        });
        plain.collect()
    }
}

impl Sink for Probe {
    type Prepared = (Vec<DeviceBatch>, Option<Cursor>);

    fn demand(&self, room: usize) -> Demand {
        let row_bytes = self.built.probe_row_bytes() + self.built.pair_bytes();
        let most_rows = (room / ROOM_SHARE / row_bytes).min(if self.query.is_eager {
            1 << 16
        } else {
            MOST_PAIRS
        });
        Demand {
            columns: Arc::clone(&self.built.join.sides[1 - self.built.side].columns),
            row_bytes,
            most_device_rows: Some(most_rows),
            starts_small: self.query.is_eager,
            ..Demand::default()
        }
    }

    fn reservation(&self, _: usize, room: usize) -> usize {
        (MOST_PAIRS * self.built.pair_bytes()).min(room / ROOM_SHARE)
            * usize::from(self.built.index.has_repeats())
    }

    fn prepare(&self, stream: &Stream, morsel: &Morsel) -> Result<Self::Prepared> {
        if let (true, Morsel::Device(rows)) = (self.is_tail, morsel) {
            return Ok((
                self.plain(stream, vec![self.built.tail(stream, rows)?])?,
                None,
            ));
        }
        let probed = self.built.look_up(stream, morsel)?;
        let mut most_pairs =
            (stream.account().available() / self.built.pair_bytes()).clamp(1, MOST_PAIRS);
        loop {
            let rows =
                self.built
                    .rows_of(stream, &probed, self.cursor.unwrap_or_default(), most_pairs);
            let rows = rows.and_then(|(parts, cursor)| Ok((self.plain(stream, parts)?, cursor)));
            // A morsel that has been begun cannot be halved.
            if self.cursor.is_none() || most_pairs == 1 {
                return rows;
            }
            match rows {
                Err(error) if !matches!(error, DataFusionError::External(_)) => most_pairs /= 2,
                rows => return rows,
            }
        }
    }

    fn commit(&mut self, stream: &Stream, (parts, cursor): Self::Prepared) -> Result<()> {
        self.cursor = cursor;
        self.query.pass_on(stream, parts, &mut self.ready)
    }

    fn is_amid_morsel(&self) -> bool {
        self.cursor.is_some()
    }

    fn output(&mut self) -> Option<&mut Vec<Batch>> {
        Some(&mut self.ready)
    }

    fn hand_over(&mut self, rest: BatchStream) -> Option<Result<BatchStream>> {
        let (built, query) = (Arc::clone(&self.built), self.query.clone());
        (!self.is_tail).then(|| built.probe_on_host(query, rest))
    }
}
