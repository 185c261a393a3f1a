//! A store that holds each read of a file against the version that its rows will be kept as.
//!
//! A check before or after a load is not enough: a link can point elsewhere for just a part of it.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::execution::object_store::{ObjectStoreRegistry, ObjectStoreUrl};
use datafusion::object_store::path::Path;
use datafusion::object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload,
    OBJECT_STORE_COALESCE_DEFAULT, ObjectMeta, ObjectStore, ObjectStoreExt, PutMultipartOptions,
    PutOptions, PutPayload, PutResult, Result, coalesce_ranges,
};
use futures::stream::BoxStream;
use url::Url;

use super::files::FileVersion;
use super::local::read_ranges;
use crate::pipeline::blocking;

#[derive(Debug)]
pub(crate) struct WatchedStore {
    pub url: ObjectStoreUrl,
    pub store: Arc<dyn ObjectStore>,
    /// One that a read does not find becomes stale. The bytes are given all the same, as stock's scan would have them.
    pub versions: HashMap<Path, Arc<FileVersion>>,
}

impl fmt::Display for WatchedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.store.fmt(f)
    }
}

#[async_trait]
impl ObjectStore for WatchedStore {
    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        let read = self.store.get_opts(location, options).await?;
        if let Some(version) = self.versions.get(location) {
            version.check(&self.url, &read);
        }
        Ok(read)
    }

    /// A local file is opened once for all the ranges.
    async fn get_ranges(&self, location: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let is_local = self
            .versions
            .get(location)
            .is_some_and(|version| version.is_opened_locally());
        let Some(first) = ranges.first().filter(|_| is_local) else {
            let read = |range| self.get_range(location, range);
            return coalesce_ranges(ranges, read, OBJECT_STORE_COALESCE_DEFAULT).await;
        };
        let read = self
            .get_opts(location, GetOptions::new().with_range(Some(first.clone())))
            .await?;
        let ranges = ranges.to_vec();
        let all = blocking(move || Ok(read_ranges(&read, &ranges)?));
        all.await.map_err(|error| Error::Generic {
            store: "LocalFileSystem",
            source: error.into(),
        })
    }

    async fn put_opts(
        &self,
        location: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        self.store.put_opts(location, payload, options).await
    }

    async fn put_multipart_opts(
        &self,
        location: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.store.put_multipart_opts(location, options).await
    }

    fn delete_stream(
        &self,
        locations: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.store.delete_stream(locations)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.store.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.store.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.store.copy_opts(from, to, options).await
    }
}

/// A session's stores, some of them watched.
#[derive(Debug)]
pub(super) struct WatchedStores {
    pub all: Arc<dyn ObjectStoreRegistry>,
    pub watched: Vec<Arc<WatchedStore>>,
}

impl ObjectStoreRegistry for WatchedStores {
    fn register_store(
        &self,
        url: &Url,
        store: Arc<dyn ObjectStore>,
    ) -> Option<Arc<dyn ObjectStore>> {
        self.all.register_store(url, store)
    }

    fn get_store(&self, url: &Url) -> datafusion::common::Result<Arc<dyn ObjectStore>> {
        match self
            .watched
            .iter()
            .find(|store| url.as_str().starts_with(store.url.as_str()))
        {
            Some(watched) => Ok(Arc::clone(watched) as _),
            None => self.all.get_store(url),
        }
    }
}
