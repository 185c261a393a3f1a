//! The sink that brings rows to the host.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, internal_err};
use futures::{StreamExt, TryFutureExt, TryStreamExt};

use super::driver::push;
use super::{Batch, BatchStream, Demand, Driver, HostStream, Morsel, Query, Rows, Sink, stream_of};
use crate::codegen::{Input, Materialize};
use crate::column::{DeviceBatch, Encoding, Kind, download};
use crate::device::Stream;

/// A result of so many rows or fewer goes to the first partition alone.
pub(crate) const DOWNLOAD_ROWS: usize = 1 << 17;
/// One turn downloads so many. With fewer, the partitions queue for the driver's allocator.
const TURN_ROWS: usize = 1 << 20;
/// The device memory that a download reserves for each row, if it must decode or gather text.
const ROW_BYTES: usize = 256;

struct Download {
    schema: SchemaRef,
    batch_rows: usize,
    decode: Option<Materialize>,
    has_text: bool,
    ready: Vec<Batch>,
}

impl Download {
    fn new(query: &Query, schema: &SchemaRef, batch: &DeviceBatch) -> Result<Self> {
        let input = Input::of_layouts(Arc::clone(schema), batch.layouts());
        let is_encoded = input
            .supply
            .layouts
            .iter()
            .flatten()
            .any(|layout| layout.encoding != Encoding::Plain);
        let decode = is_encoded.then(|| Materialize::columns(&input, 0..schema.fields().len()));
        Ok(Self {
            schema: input.schema,
            batch_rows: query.batch_rows(),
            decode: decode.transpose()?,
            has_text: batch
                .layouts()
                .iter()
                .flatten()
                .any(|layout| layout.kind == Kind::Text),
            ready: Vec::new(),
        })
    }
}

impl Sink for Download {
    type Prepared = Vec<RecordBatch>;

    fn demand(&self, _: usize) -> Demand {
        Demand {
            most_device_rows: Some(TURN_ROWS),
            ..Demand::default()
        }
    }

    fn reservation(&self, rows: usize, room: usize) -> usize {
        (rows * ROW_BYTES).min(room / 8) * usize::from(self.has_text || self.decode.is_some())
    }

    fn prepare(&self, stream: &Stream, morsel: &Morsel) -> Result<Vec<RecordBatch>> {
        let plain = match (morsel, &self.decode) {
            (Morsel::Host(batches), _) => return Ok(batches.clone()),
            (Morsel::Device(batch), Some(decode)) => &decode.run(stream, batch, None)?,
            (Morsel::Device(batch), None) => batch,
        };
        download(stream, plain, &self.schema, self.batch_rows)
    }

    fn commit(&mut self, _: &Stream, batches: Vec<RecordBatch>) -> Result<()> {
        self.ready.extend(batches.into_iter().map(Batch::Host));
        Ok(())
    }

    fn output(&mut self) -> Option<&mut Vec<Batch>> {
        Some(&mut self.ready)
    }
}

impl Batch {
    fn on_host(self) -> Result<RecordBatch> {
        match self {
            Self::Host(batch) => Ok(batch),
            Self::Device(_) => internal_err!("a download left rows on the device"),
        }
    }
}

impl Query {
    /// Brings some of the node's rows to the host, in the turn that made them.
    pub fn download(&self, stream: &Stream, batch: DeviceBatch) -> Result<Vec<Batch>> {
        let mut sink = Download::new(self, &self.schema, &batch)?;
        let mut left = vec![Morsel::Device(batch)];
        while !left.is_empty() {
            push(&mut sink, stream, &mut left)?;
        }
        Ok(sink.ready)
    }

    /// The same, as Arrow's batches.
    pub fn download_batches(
        &self,
        stream: &Stream,
        batch: DeviceBatch,
    ) -> Result<Vec<RecordBatch>> {
        self.download(stream, batch)?
            .into_iter()
            .map(Batch::on_host)
            .collect()
    }

    /// Leaves the node's rows on the device if they are many, or the parent takes them there, and if
    /// they may stay. Otherwise they come to the host at once.
    pub fn deliver(&self, stream: &Stream, batch: DeviceBatch) -> Result<Rows> {
        match (self.feeds_device || batch.rows() > DOWNLOAD_ROWS) && stream.account().try_keep() {
            true => Ok(Rows::Resident(batch)),
            false => Ok(Rows::Streams(vec![stream_of(
                self.download(stream, batch)?,
            )])),
        }
    }

    /// Adds plain `parts` of a stream of the node's rows to those that are `ready`: on the device if the parent
    /// takes them there and they may stay, and else on the host.
    pub fn pass_on(
        &self,
        stream: &Stream,
        parts: Vec<DeviceBatch>,
        ready: &mut Vec<Batch>,
    ) -> Result<()> {
        let stays = self.feeds_device && stream.account().try_keep();
        for part in parts.into_iter().filter(|part| part.rows() > 0) {
            match stays {
                true => ready.push(Batch::Device(part)),
                false => ready.extend(self.download(stream, part)?),
            }
        }
        Ok(())
    }

    /// The rows of `input`, which have `schema`, as the query's stream number `index` on the host.
    pub fn to_host(&self, index: usize, schema: &SchemaRef, input: BatchStream) -> HostStream {
        let (query, schema) = (self.clone(), Arc::clone(schema));
        let on_host = move |batch| {
            let batch = match batch {
                Batch::Host(batch) => return stream_of(vec![Batch::Host(batch)]),
                Batch::Device(batch) => batch,
            };
            let (query, schema) = (query.clone(), Arc::clone(&schema));
            let driver = async move {
                let sink = Download::new(&query, &schema, &batch)?;
                Driver::new(&query, index, stream_of(vec![Batch::Device(batch)]), sink).await
            };
            driver
                .map_ok(Driver::into_output)
                .try_flatten_stream()
                .boxed()
        };
        let batches = input
            .map_ok(on_host)
            .try_flatten()
            .map(|batch| batch?.on_host());
        batches.boxed()
    }
}
