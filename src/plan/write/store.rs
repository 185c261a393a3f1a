//! The stores of one write. They hold its last file back until it has succeeded, and delete the others if it does not.
//!
//! Only a write of one file can replace an older one: those in a folder have names of their own.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::execution::object_store::ObjectStoreRegistry;
use datafusion::object_store::path::Path;
use datafusion::object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
    UploadPart,
};
use futures::stream::BoxStream;
use parking_lot::Mutex;
use url::Url;

type Place = (Arc<dyn ObjectStore>, Path);

/// A file that one more request makes visible.
#[derive(Debug)]
enum Ready {
    Bytes(PutPayload, Box<PutOptions>),
    Parts(Box<dyn MultipartUpload>),
}

#[derive(Debug, Default)]
struct Files {
    is_stopped: bool,
    held: Option<(Place, Ready)>,
    visible: Vec<Place>,
}

/// What is not finished when it is dropped is undone in the background.
pub(super) struct Write(Arc<Stores>);

#[derive(Debug)]
struct Stores {
    all: Arc<dyn ObjectStoreRegistry>,
    files: Arc<Mutex<Files>>,
}

#[derive(Clone, Debug)]
struct Store {
    inner: Arc<dyn ObjectStore>,
    files: Arc<Mutex<Files>>,
}

#[derive(Debug)]
struct Upload {
    store: Store,
    path: Path,
    inner: Option<Box<dyn MultipartUpload>>,
}

impl Ready {
    async fn publish(self, (store, path): &Place) -> Result<()> {
        match self {
            Self::Bytes(bytes, options) => store.put_opts(path, bytes, *options).await.map(drop),
            Self::Parts(mut upload) => upload.complete().await.map(drop),
        }
    }

    async fn discard(self) {
        if let Self::Parts(mut upload) = self
            && let Err(error) = upload.abort().await
        {
            log::debug!("the parts of a failed write remain: {error}");
        }
    }
}

impl Files {
    async fn undo(self) {
        if let Some((_, ready)) = self.held {
            ready.discard().await;
        }
        for (store, path) in self.visible {
            match store.delete(&path).await {
                Ok(()) | Err(Error::NotFound { .. }) => {}
                Err(error) => log::warn!("{path} remains of a write that failed: {error}"),
            }
        }
    }
}

impl Write {
    pub fn new(all: Arc<dyn ObjectStoreRegistry>) -> Self {
        let files = Arc::default();
        Self(Arc::new(Stores { all, files }))
    }

    pub fn stores(&self) -> Arc<dyn ObjectStoreRegistry> {
        Arc::clone(&self.0) as _
    }

    /// After a call of this, files are discarded. The sink is not told, so that it reports the first error.
    pub fn stopper(&self) -> impl Fn() + use<> {
        let files = Arc::clone(&self.0.files);
        move || files.lock().is_stopped = true
    }

    /// Makes the last file visible, and keeps all, unless it was stopped.
    pub async fn finish(&self) -> Result<bool> {
        let last = {
            let files = &mut *self.0.files.lock();
            if files.is_stopped {
                return Ok(false);
            }
            let is_of_several = !files.visible.is_empty();
            let place = files.held.as_ref().filter(|_| is_of_several);
            files.visible.extend(place.map(|(place, _)| place.clone()));
            files.held.take()
        };
        if let Some((place, ready)) = last {
            ready.publish(&place).await?;
        }
        self.0.files.lock().visible.clear();
        Ok(true)
    }

    fn take(&self) -> Files {
        let stopped = Files {
            is_stopped: true,
            ..Files::default()
        };
        std::mem::replace(&mut self.0.files.lock(), stopped)
    }

    /// Removes what is not finished.
    pub async fn undo(self) {
        self.take().undo().await;
    }
}

impl Drop for Write {
    fn drop(&mut self) {
        let files = self.take();
        if (files.held.is_some() || !files.visible.is_empty())
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(files.undo());
        }
    }
}

impl Store {
    /// Holds a file back, in the place of the one before it.
    async fn hold(&self, path: Path, ready: Ready) -> Result<PutResult> {
        let earlier = {
            let files = &mut *self.files.lock();
            match files.is_stopped {
                true => Err(ready),
                false => {
                    let earlier = files.held.replace(((Arc::clone(&self.inner), path), ready));
                    files
                        .visible
                        .extend(earlier.iter().map(|(place, _)| place.clone()));
                    Ok(earlier)
                }
            }
        };
        match earlier {
            Ok(Some((place, earlier))) => earlier.publish(&place).await?,
            Ok(None) => {}
            Err(unwanted) => unwanted.discard().await,
        }
        Ok(PutResult {
            e_tag: None,
            version: None,
        })
    }
}

impl ObjectStoreRegistry for Stores {
    fn register_store(
        &self,
        url: &Url,
        store: Arc<dyn ObjectStore>,
    ) -> Option<Arc<dyn ObjectStore>> {
        self.all.register_store(url, store)
    }

    fn get_store(&self, url: &Url) -> datafusion::common::Result<Arc<dyn ObjectStore>> {
        Ok(Arc::new(Store {
            inner: self.all.get_store(url)?,
            files: Arc::clone(&self.files),
        }))
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

#[async_trait]
impl ObjectStore for Store {
    async fn put_opts(
        &self,
        path: &Path,
        bytes: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        self.hold(path.clone(), Ready::Bytes(bytes, Box::new(options)))
            .await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        Ok(Box::new(Upload {
            inner: Some(self.inner.put_multipart_opts(path, options).await?),
            store: self.clone(),
            path: path.clone(),
        }))
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.inner.get_opts(path, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.inner.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.inner.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.inner.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.inner.copy_opts(from, to, options).await
    }
}

fn ended() -> Error {
    Error::Generic {
        store: "datafusion-cuda",
        source: "the upload has ended".into(),
    }
}

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, bytes: PutPayload) -> UploadPart {
        match &mut self.inner {
            Some(inner) => inner.put_part(bytes),
            None => Box::pin(async { Err(ended()) }),
        }
    }

    async fn complete(&mut self) -> Result<PutResult> {
        let parts = Ready::Parts(self.inner.take().ok_or_else(ended)?);
        self.store.hold(self.path.clone(), parts).await
    }

    /// One that is held back is the write's to discard.
    async fn abort(&mut self) -> Result<()> {
        match self.inner.take() {
            Some(mut inner) => inner.abort().await,
            None => Ok(()),
        }
    }
}
