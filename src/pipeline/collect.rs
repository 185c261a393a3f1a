//! Keeps what a program makes of each morsel on the device, for as long as that has room.

use std::sync::Arc;

use datafusion::common::Result;
use futures::StreamExt;

use super::{Batch, BatchStream, Demand, Morsel, Query, Sink, drain_all, stream_of};
use crate::column::DeviceBatch;
use crate::device::Stream;

/// A morsel of rows on the device takes one part in so many of the device's room.
const ROOM_SHARE: usize = 16;

type Program = dyn Fn(&Stream, &Morsel) -> Result<DeviceBatch> + Send + Sync;

/// What became of one stream.
pub(crate) struct Kept {
    pub rows: Vec<DeviceBatch>,
    /// The rest of the input, if there was no room for it.
    pub unread: Option<BatchStream>,
}

struct Collect {
    program: Arc<Program>,
    columns: Arc<[usize]>,
    row_bytes: usize,
    kept: Vec<DeviceBatch>,
    /// The morsels that it had no room for.
    refused: Vec<Batch>,
}

/// Runs `program` over `streams`. It reads these `columns`, and writes rows of so many `row_bytes`.
pub(crate) async fn collect(
    query: &Query,
    streams: Vec<BatchStream>,
    (columns, row_bytes): (&Arc<[usize]>, usize),
    program: impl Fn(&Stream, &Morsel) -> Result<DeviceBatch> + Send + Sync + 'static,
) -> Result<Vec<Kept>> {
    let program: Arc<Program> = Arc::new(program);
    let sink = |_| Collect {
        program: Arc::clone(&program),
        columns: Arc::clone(columns),
        row_bytes,
        kept: Vec::new(),
        refused: Vec::new(),
    };
    let query = Query {
        is_eager: false,
        ..query.clone()
    };
    let drivers = drain_all(&query, streams, sink).await?.into_iter();
    let all = drivers.map(|driver| {
        let rows = std::mem::take(&mut driver.sink().kept);
        let refused = std::mem::take(&mut driver.sink().refused);
        let unread = (!refused.is_empty()).then(|| stream_of(refused).chain(driver.into_rest()));
        Kept {
            rows,
            unread: unread.map(StreamExt::boxed),
        }
    });
    Ok(all.collect())
}

impl Sink for Collect {
    type Prepared = (DeviceBatch, Morsel);

    fn demand(&self, room: usize) -> Demand {
        Demand {
            columns: Arc::clone(&self.columns),
            row_bytes: 2 * self.row_bytes,
            most_device_rows: Some(room / ROOM_SHARE / self.row_bytes),
            is_met: !self.refused.is_empty(),
            ..Demand::default()
        }
    }

    fn prepare(&self, stream: &Stream, morsel: &Morsel) -> Result<Self::Prepared> {
        Ok(((self.program)(stream, morsel)?, morsel.clone()))
    }

    fn commit(&mut self, stream: &Stream, (rows, morsel): Self::Prepared) -> Result<()> {
        match rows.rows() {
            0 => {}
            _ if self.refused.is_empty() && stream.account().try_keep() => self.kept.push(rows),
            _ => self.refused.extend(morsel.into_batches()),
        }
        Ok(())
    }
}
