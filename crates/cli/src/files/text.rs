//! Fetches and decompresses the bytes of a text file.

use std::io::{BufReader, Read};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, Result};
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use datafusion::object_store::{GetResultPayload, ObjectMeta, ObjectStore, ObjectStoreExt};
use datafusion_datasource::boundary_stream::AlignedBoundaryStream;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tokio_util::io::{StreamReader, SyncIoBridge};

const CHUNK_BYTES: usize = 64 << 10;

pub type Text = BoxStream<'static, Result<Bytes>>;

#[derive(Clone)]
pub struct TextFile {
    pub store: Arc<dyn ObjectStore>,
    pub meta: ObjectMeta,
    pub compression: FileCompressionType,
}

impl TextFile {
    /// It asks for no byte range, which not every web server offers.
    pub async fn whole(&self) -> Result<Text> {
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

    /// The lines that start in `range`, or all of them. A compressed file has no ranges.
    pub async fn lines(&self, range: Option<Range<u64>>, terminator: u8) -> Result<Text> {
        let Some(Range { start, end }) = range else {
            return self.whole().await;
        };
        let (store, path) = (Arc::clone(&self.store), self.meta.location.clone());
        let lines = AlignedBoundaryStream::new(store, path, start, end, self.meta.size, terminator);
        Ok(lines.await?.err_into().fuse().boxed())
    }
}

pub fn read_chunk(reader: &mut impl Read) -> Result<Option<Bytes>> {
    let mut chunk = Vec::with_capacity(CHUNK_BYTES);
    reader.take(CHUNK_BYTES as u64).read_to_end(&mut chunk)?;
    Ok((!chunk.is_empty()).then(|| chunk.into()))
}

/// A reader that waits for `text`, and so may be used only under `spawn_blocking`.
pub fn blocking_reader(text: Text) -> impl Read + Send {
    BufReader::new(SyncIoBridge::new(StreamReader::new(text)))
}

pub async fn spawn_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let outcome = SpawnedTask::spawn_blocking(work).join_unwind().await;
    outcome.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?
}
