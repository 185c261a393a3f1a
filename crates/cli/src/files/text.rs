//! Fetches, decompresses and decodes the bytes of a text file.

use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, Result};
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use datafusion::object_store::{GetResultPayload, ObjectMeta, ObjectStore, ObjectStoreExt};
use datafusion_datasource::boundary_stream::AlignedBoundaryStream;
use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tokio_util::io::{StreamReader, SyncIoBridge};

const CHUNK_BYTES: usize = 64 << 10;

/// A file's head is a chunk, and at most so much more of its last line.
const LINE_BYTES: u64 = 16 << 20;

pub type Text = BoxStream<'static, Result<Bytes>>;
/// UTF-8, which may be read only under `spawn_blocking`.
pub type Decoded = Box<dyn Read + Send>;

#[derive(Clone)]
pub struct TextFile {
    store: Arc<dyn ObjectStore>,
    pub meta: ObjectMeta,
    compression: FileCompressionType,
}

/// A file whose first lines have been read.
pub struct Start {
    pub head: Vec<u8>,
    rest: BufReader<Decoded>,
    /// Whether its bytes are those of its text, so that a range of them can be read.
    pub is_plain: bool,
}

/// The lines that start in a range of a file, and those around them.
pub struct Part {
    pub text: Decoded,
    pub before: Decoded,
    pub after: Decoded,
    pub is_first: bool,
}

/// The compression that the last extension of `name` stands for, and the name without that.
pub fn compression_of(name: &str) -> (FileCompressionType, &str) {
    let named = name.rsplit_once('.').and_then(|(stem, extension)| {
        let compression: FileCompressionType = extension.parse().ok()?;
        compression.is_compressed().then_some((compression, stem))
    });
    named.unwrap_or((FileCompressionType::UNCOMPRESSED, name))
}

fn decoded(bytes: impl Read + Send + 'static) -> Decoded {
    Box::new(
        DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(bytes),
    )
}

impl Start {
    /// Doubles the head, and says whether the file had more. It blocks.
    pub fn read_more(&mut self) -> Result<bool> {
        let (before, Self { head, rest, .. }) = (self.head.len(), self);
        rest.take(before.max(CHUNK_BYTES) as u64)
            .read_to_end(head)?;
        rest.take(LINE_BYTES).read_until(b'\n', head)?;
        Ok(head.len() > before)
    }
}

impl TextFile {
    /// A file of a table whose files have a `stated` compression, or else that of their names.
    pub fn new(
        store: &Arc<dyn ObjectStore>,
        meta: ObjectMeta,
        stated: FileCompressionType,
    ) -> Self {
        Self {
            store: Arc::clone(store),
            compression: match stated.is_compressed() {
                true => stated,
                false => compression_of(meta.location.as_ref()).0,
            },
            meta,
        }
    }

    pub async fn start(&self) -> Result<Start> {
        let (mut bytes, is_compressed) = (
            blocking_reader(self.whole().await?),
            self.compression.is_compressed(),
        );
        spawn_blocking(move || {
            let mut mark = Vec::new();
            bytes.by_ref().take(3).read_to_end(&mut mark)?;
            let is_utf8 = Encoding::for_bom(&mark).is_none_or(|(encoding, _)| encoding == UTF_8);
            let mut start = Start {
                head: Vec::new(),
                rest: BufReader::new(decoded(Cursor::new(mark).chain(bytes))),
                is_plain: is_utf8 && !is_compressed,
            };
            start.read_more().map(|_| start)
        })
        .await
    }

    /// The lines of `range`, or all. A file that cannot be split has them all in its first range.
    pub fn part(
        &self,
        start: Start,
        range: Option<Range<u64>>,
        can_split: bool,
        terminator: u8,
    ) -> Part {
        let (is_first, nothing) = (range.as_ref().is_none_or(|range| range.start == 0), || {
            Box::new(io::empty()) as Decoded
        });
        let [before, text, after] = match range.filter(|_| can_split && start.is_plain) {
            Some(Range { start, end }) => [0..start, start..end, end..self.meta.size]
                .map(|range| self.lines(range, terminator)),
            None if is_first => [
                nothing(),
                Box::new(Cursor::new(start.head).chain(start.rest)),
                nothing(),
            ],
            None => [nothing(), nothing(), nothing()],
        };
        Part {
            text,
            before,
            after,
            is_first,
        }
    }

    /// It asks for no byte range, which not every web server offers.
    async fn whole(&self) -> Result<Text> {
        let text = match self.store.get(&self.meta.location).await?.payload {
            GetResultPayload::File(file, _) => {
                let mut reader = self.compression.convert_read(file)?;
                let chunks = std::iter::from_fn(move || read_chunk(&mut reader).transpose());
                stream::iter(chunks).boxed()
            }
            GetResultPayload::Stream(bytes) => {
                self.compression.convert_stream(bytes.err_into().boxed())?
            }
        };
        Ok(text.fuse().boxed())
    }

    /// The lines that start in `range` of a file that is plain. Nothing is fetched until they are read.
    pub fn lines(&self, Range { start, end }: Range<u64>, terminator: u8) -> Decoded {
        let (store, path) = (Arc::clone(&self.store), self.meta.location.clone());
        let lines = AlignedBoundaryStream::new(store, path, start, end, self.meta.size, terminator);
        let lines = stream::once(lines)
            .take(usize::from(start < end))
            .try_flatten();
        decoded(blocking_reader(lines.err_into().fuse().boxed()))
    }
}

pub fn read_chunk(reader: &mut impl Read) -> Result<Option<Bytes>> {
    let mut chunk = Vec::with_capacity(CHUNK_BYTES);
    reader.take(CHUNK_BYTES as u64).read_to_end(&mut chunk)?;
    Ok((!chunk.is_empty()).then(|| chunk.into()))
}

/// A reader that waits for `text`, and so may be used only under `spawn_blocking`.
fn blocking_reader(text: Text) -> impl Read + Send + use<> {
    SyncIoBridge::new(StreamReader::new(text))
}

pub async fn spawn_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let outcome = SpawnedTask::spawn_blocking(work).join_unwind().await;
    outcome.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?
}
