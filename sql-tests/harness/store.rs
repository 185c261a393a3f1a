//! A store of local files that a test can watch and disturb.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::object_store::local::LocalFileSystem;
use datafusion::object_store::path::Path;
use datafusion::object_store::{
    CopyOptions, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use futures::stream::BoxStream;

type Hook = dyn Fn(&GetOptions) -> Result<()> + Send + Sync;

pub struct Store {
    files: LocalFileSystem,
    /// It is called before each request for a file, which it may refuse.
    hook: Box<Hook>,
    /// Whether it answers as a plain web server does: with streams, and with times and tags of whole seconds.
    is_remote: bool,
}

impl Store {
    pub fn new(
        is_remote: bool,
        hook: impl Fn(&GetOptions) -> Result<()> + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            files: LocalFileSystem::new(),
            hook: Box::new(hook),
            is_remote,
        })
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Store({self:p})")
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[async_trait]
impl ObjectStore for Store {
    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        (self.hook)(&options)?;
        let read = self.files.get_opts(location, options).await?;
        if !self.is_remote {
            return Ok(read);
        }
        let (mut meta, range, attributes) = (
            read.meta.clone(),
            read.range.clone(),
            read.attributes.clone(),
        );
        let seconds = meta.last_modified.timestamp();
        meta.last_modified = chrono::DateTime::from_timestamp(seconds, 0).unwrap_or_default();
        meta.e_tag = Some(format!("{seconds:x}-{:x}", meta.size));
        Ok(GetResult {
            payload: GetResultPayload::Stream(read.into_stream()),
            meta,
            range,
            attributes,
        })
    }

    async fn put_opts(
        &self,
        location: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        self.files.put_opts(location, payload, options).await
    }

    async fn put_multipart_opts(
        &self,
        location: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.files.put_multipart_opts(location, options).await
    }

    fn delete_stream(
        &self,
        locations: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.files.delete_stream(locations)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.files.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.files.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.files.copy_opts(from, to, options).await
    }
}
