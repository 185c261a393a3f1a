//! The sink that brings rows to the host.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::{Result, internal_err, resources_err};
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};

use super::driver::push_all;
use super::{Batch, BatchStream, Demand, Driver, HostStream, Morsel, Query, Rows, Sink, stream_of};
use crate::codegen::{Decode, Input};
use crate::column::{
    DeviceBatch, Dictionaries, Kind, copied_text_bytes, copies_text, download_with,
};
use crate::device::Stream;

/// A result of so many rows or fewer goes to the first partition alone.
pub(crate) const DOWNLOAD_ROWS: usize = 1 << 17;
/// One turn downloads so many. With fewer, the partitions queue for the driver's allocator.
const TURN_ROWS: usize = 1 << 20;
/// The one stream of an ordered result has so many parts on their way at once, each of at least so many rows.
const PARTS_AHEAD: usize = 8;
const LEAST_PART_ROWS: usize = 1 << 15;
/// A turn copies no more text than this, unless one batch has.
const TURN_TEXT_BYTES: usize = 64 << 20;
/// The device memory that a download reserves for each row, if it must decode or gather text.
const ROW_BYTES: usize = 256;

struct Download {
    schema: SchemaRef,
    batch_rows: usize,
    /// The most rows of the next turn.
    turn_rows: usize,
    dictionaries: Arc<Dictionaries>,
    /// Whether each morsel's rows are read before the next is downloaded.
    is_streamed: bool,
    decode: Option<Decode>,
    has_text: bool,
    ready: Vec<Batch>,
}

impl Download {
    fn new(query: &Query, schema: &SchemaRef, batch: &DeviceBatch) -> Result<Self> {
        let input = Input::of_layouts(Arc::clone(schema), batch.layouts());
        Ok(Self {
            decode: Decode::if_needed(&input)?,
            schema: input.schema,
            batch_rows: query.batch_rows(),
            turn_rows: if query.is_limited {
                query.batch_rows().min(TURN_ROWS)
            } else {
                TURN_ROWS
            },
            dictionaries: Arc::clone(&query.dictionaries),
            is_streamed: false,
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
            most_device_rows: Some(self.turn_rows),
            ..Demand::default()
        }
    }

    fn reservation(&self, rows: usize, room: usize) -> usize {
        (rows * ROW_BYTES).min(room / 8) * usize::from(self.has_text || self.decode.is_some())
    }

    fn prepare(&self, stream: &Stream, morsel: &Morsel) -> Result<Vec<RecordBatch>> {
        let plain = match (morsel, &self.decode) {
            (Morsel::Host(batches), _) => return Ok(batches.clone()),
            (Morsel::Device(batch), Some(decode)) => &decode.run(stream, batch)?,
            (Morsel::Device(batch), None) => batch,
        };
        if self.is_streamed
            && plain.rows() > self.batch_rows
            && copied_text_bytes(stream, plain, &self.schema)? > TURN_TEXT_BYTES
        {
            return resources_err!("a download has over {TURN_TEXT_BYTES} bytes of text");
        }
        download_with(
            stream,
            plain,
            &self.schema,
            self.batch_rows,
            &self.dictionaries,
        )
    }

    fn commit(&mut self, _: &Stream, batches: Vec<RecordBatch>) -> Result<()> {
        self.turn_rows = TURN_ROWS.min(8 * self.turn_rows);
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
        push_all(&mut sink, stream, Morsel::Device(batch))?;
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

    /// Whether a download of `batch` might copy far more text than the device holds, and so should go in parts.
    fn may_copy_much_text(&self, batch: &DeviceBatch) -> bool {
        let mut types = self.schema.fields().iter().map(|field| field.data_type());
        batch.rows() > self.batch_rows() && !batch.heaps.is_empty() && types.any(copies_text)
    }

    /// Leaves the node's rows on the device if they are many, or the parent takes them there, and if
    /// they may stay. Otherwise they come to the host at once, as do rows with a dictionary, which only then is the same for all.
    pub fn deliver(&self, stream: &Stream, batch: DeviceBatch) -> Result<Rows> {
        let mut types = self.schema.fields().iter().map(|field| field.data_type());
        let is_large = (batch.rows() > DOWNLOAD_ROWS || self.may_copy_much_text(&batch))
            && !types.any(|of| matches!(of, DataType::Dictionary(..)));
        match (self.feeds_device || is_large) && stream.account().try_keep() {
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
        let is_large = parts.iter().any(|part| self.may_copy_much_text(part));
        let stays = (self.feeds_device || is_large) && stream.account().try_keep();
        for part in parts.into_iter().filter(|part| part.rows() > 0) {
            match stays {
                true => ready.push(Batch::Device(part)),
                false => ready.extend(self.download(stream, part)?),
            }
        }
        Ok(())
    }

    /// As [`Self::to_host`], for the only stream of the node's rows. One core cannot take them as fast as they come.
    pub fn all_to_host(&self, input: BatchStream) -> HostStream {
        let query = self.clone();
        let in_parts = move |batch| {
            let all = match batch {
                Batch::Device(all) if all.rows() > DOWNLOAD_ROWS => all,
                small => return query.to_host(0, &query.schema, stream_of(vec![small])),
            };
            let rows = (all.rows() / PARTS_AHEAD).clamp(LEAST_PART_ROWS, DOWNLOAD_ROWS);
            let (query, rows) = (query.clone(), rows.next_multiple_of(query.batch_rows()));
            let firsts = 0..all.rows();
            let begin = move |first| {
                let part = stream_of(vec![Batch::Device(all.slice(first, rows))]);
                query.to_host(0, &query.schema, part).into_future()
            };
            let begun = stream::iter(firsts.step_by(rows))
                .map(begin)
                .buffered(PARTS_AHEAD);
            begun
                .flat_map(|(first, rest)| stream::iter(first).chain(rest))
                .boxed()
        };
        input.map_ok(in_parts).try_flatten().boxed()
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
                let sink = Download {
                    is_streamed: true,
                    ..Download::new(&query, &schema, &batch)?
                };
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
