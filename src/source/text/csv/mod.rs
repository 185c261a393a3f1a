//! Parses a segment of CSV on the device, a piece at a time.
//!
//! The bytes cross the link as they are, in pieces. Kernels read these plain forms, bit for bit as the CPU does:
//!
//! | Column | Its plain forms |
//! |---|---|
//! | Text | UTF-8, with quoted newlines and doubled quotes |
//! | Integers, and decimals of a scale up to 18 | A minus, and up to 19 digits |
//! | Floats | The same, with an exponent or without, if the last digit's place is from 10⁻²⁷ to 10²⁷ |
//! | Dates, and timestamps in no zone or UTC | ISO 8601, with all of their seconds' digits within the column's unit |
//! | Booleans | `true` and `false`, in any case |
//!
//! The CPU's reader takes the rest of a segment from the first piece that has anything else.

mod decode;
mod layout;

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::Result;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::object_store::ObjectStore;

pub(crate) use self::decode::FIELDS;
pub(super) use self::decode::is_parsed;
use self::decode::{Decoder, MOST_ROW_BYTES, Origin};
pub use self::layout::{CsvFiles, CsvLayout};
use super::Texts;
use crate::column::StoredColumn;
use crate::device::Stream;
use crate::pipeline::{SLACK, Worker, if_room};
use crate::source::scan::Request;

/// The host's allocator reuses blocks of this size, and maps larger ones anew.
const MOST_PIECE_BYTES: usize = 16 << 20;
const LEAST_PIECE_BYTES: usize = 16 << 10;
/// Decoding a piece takes at most one part in so many of the device's room.
const ROOM_SHARE: usize = 24;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// What is left of a segment.
pub(super) struct Pieces {
    files: Arc<dyn CsvFiles>,
    store: Arc<dyn ObjectStore>,
    file: PartitionedFile,
    decoder: Arc<Decoder>,
    left: Range<u64>,
    is_first: bool,
}

impl Pieces {
    /// Those of the range of `file`, unless the device cannot read its `columns`.
    pub async fn open(
        table: &Texts,
        store: Arc<dyn ObjectStore>,
        file: &PartitionedFile,
        columns: &[usize],
    ) -> Result<Option<Self>> {
        let Some(files) = table.csv.clone() else {
            return Ok(None);
        };
        let layout = files.layout(&store, &file.object_meta).await?;
        let Some(layout) = layout.filter(CsvLayout::has_plain_marks) else {
            return Ok(None);
        };
        let columns = columns.iter().map(|column| {
            let root = table.projection.leaves[*column].root;
            let origin = match root.checked_sub(layout.positions.len()) {
                Some(index) => Origin::Constant(file.partition_values.get(index)?.clone()),
                None => Origin::Field(layout.positions[root]?),
            };
            Some((
                Arc::clone(&table.projection.schema.fields()[*column]),
                origin,
            ))
        });
        let (Some(columns), (start, end)) = (columns.collect(), file.range()) else {
            return Ok(None);
        };
        let (size, can_split) = (file.object_meta.size, layout.can_split);
        let mut pieces = Self {
            files,
            store,
            file: file.clone(),
            decoder: Arc::new(Decoder { layout, columns }),
            left: 0..if start == 0 { size } else { 0 },
            is_first: true,
        };
        if can_split {
            let (Some(start), Some(end)) =
                (pieces.line_from(start).await?, pieces.line_from(end).await?)
            else {
                return Ok(None);
            };
            pieces.left = start..end;
        }
        Ok(Some(pieces))
    }

    async fn fetch(&self, range: Range<u64>) -> Result<Bytes> {
        let mut all = self.store.get_ranges(self.file.path(), &[range]).await?;
        Ok(all.pop().unwrap_or_default())
    }

    /// Where the first line from the byte `at` on starts, unless that is too far.
    async fn line_from(&self, at: u64) -> Result<Option<u64>> {
        let size = self.file.object_meta.size;
        if at == 0 || at >= size {
            return Ok(Some(at.min(size)));
        }
        for reach in [LEAST_PIECE_BYTES, MOST_ROW_BYTES] {
            let end = size.min(at + reach as u64);
            let bytes = self.fetch(at - 1..end).await?;
            match bytes.iter().position(|byte| *byte == b'\n') {
                Some(found) => return Ok(Some(at + found as u64)),
                None if end == size => return Ok(Some(size)),
                None => {}
            }
        }
        Ok(None)
    }

    pub fn is_over(&self) -> bool {
        self.left.is_empty()
    }

    /// The rows of the next piece and their columns, unless they cannot be read or held.
    pub async fn next(
        &mut self,
        worker: &Worker,
        request: &Request,
    ) -> Result<Option<(usize, Vec<StoredColumn>)>> {
        let (decoder, Range { start, end }) = (Arc::clone(&self.decoder), self.left.clone());
        let most = (worker.account().room() / ROOM_SHARE / decoder.expansion())
            .clamp(LEAST_PIECE_BYTES, MOST_PIECE_BYTES);
        // The last piece is not to be a small one.
        let size = (end - start).div_ceil((end - start).div_ceil(most as u64));
        let size = (size + size / 64).min(end - start);
        let (query, finish) = (request.query.clone(), request.finish);
        let memory = MemoryConsumer::new("CudaTextExec").register(query.context.memory_pool());
        if memory.try_grow(size as usize).is_err() {
            return Ok(None);
        }
        let bytes = self.fetch(start..start + size).await?;
        let is_first = std::mem::take(&mut self.is_first);
        let mark =
            BYTE_ORDER_MARK.len() * usize::from(is_first && bytes.starts_with(BYTE_ORDER_MARK));
        if bytes.len() as u64 != size || bytes.len() == mark {
            return Ok(None);
        }
        let (text, is_cut) = (bytes.slice(mark..), start + size < end);
        let (has_header, files) = (
            start == 0 && decoder.layout.has_header,
            Arc::clone(&self.files),
        );
        let room = text.len() * decoder.expansion() + 8 * SLACK;
        let work = move |stream: &Stream| {
            let Some(decoded) = decoder.decode(stream, &text, [has_header, is_cut])? else {
                return Ok(None);
            };
            if !files.may_end_with(&decoder.layout, &text[decoded.last_read..]) {
                return Ok(None);
            }
            let columns = match decoded.rows {
                0 => Vec::new(),
                rows => finish(stream, decoded.columns, rows)?,
            };
            query.keep_loaded(stream)?;
            Ok(Some((decoded.rows, columns, decoded.last_row)))
        };
        let Some((rows, columns, last_row)) = if_room(worker.run(room, work).await)?.flatten()
        else {
            return Ok(None);
        };
        self.left.start = if is_cut {
            start + (mark + last_row) as u64
        } else {
            end
        };
        Ok(Some((rows, columns)))
    }
}
