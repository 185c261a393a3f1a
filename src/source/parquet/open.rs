//! Opens a scan's files: finds their versions and their footers.

use std::sync::Arc;

use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{Result, exec_datafusion_err};
use datafusion::datasource::physical_plan::ParquetFileReaderFactory;
use datafusion::datasource::physical_plan::parquet::DefaultParquetFileReaderFactory;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::object_store::ObjectStore;
use datafusion::parquet::arrow::arrow_reader::ArrowReaderOptions;
use datafusion::parquet::arrow::async_reader::AsyncFileReader;
use datafusion::parquet::file::metadata::PageIndexPolicy;
use futures::{StreamExt, TryStreamExt, stream};

use super::file::File;
use super::index::selections;
use super::{Files, Place};
use crate::cache::{FileVersion, WatchedStore};
use crate::pipeline::Query;
use crate::printed::prints_as;

pub(super) type Factory = Arc<dyn ParquetFileReaderFactory>;

/// A file, and what reads its bytes.
pub(super) struct OpenFile {
    pub file: Arc<File>,
    pub factory: Factory,
}

impl Files {
    /// Whether its reader is of one of DataFusion's own kinds. The user's may decrypt or mask, or refuse some sessions,
    /// so the cache is not used with it.
    pub(super) fn has_stock_reader(&self) -> bool {
        let kinds = [
            "DefaultParquetFileReaderFactory { store: ",
            "CachedParquetFileReaderFactory { store: ",
        ];
        let factory = self.parts().1.parquet_file_reader_factory();
        factory.is_none_or(|factory| prints_as(factory, &kinds))
    }

    fn is_local(&self) -> bool {
        self.parts().0.object_store_url == ObjectStoreUrl::local_filesystem()
    }

    pub(super) fn reader(
        &self,
        factory: &Factory,
        place: &Place,
    ) -> Result<Box<dyn AsyncFileReader + Send>> {
        let (file, options) = (
            self.listed(place),
            &self.parts().1.table_parquet_options().global,
        );
        let hint = file.metadata_size_hint.or(options.metadata_size_hint);
        factory.create_reader(0, file.clone(), hint, &Default::default())
    }

    /// Whether `factory`, which may have been made over any store, gives the bytes that `version` has.
    async fn gives(&self, factory: &Factory, place: &Place, version: &FileVersion) -> bool {
        let (Ok(mut reader), end) = (
            self.reader(factory, place),
            FileVersion::end_of(&self.listed(place).object_meta),
        ) else {
            return false;
        };
        reader
            .get_bytes(end)
            .await
            .is_ok_and(|end| end == version.end)
    }

    async fn open_file(
        &self,
        place: &Place,
        mut factory: Factory,
        watched: Option<(Arc<dyn ObjectStore>, Arc<FileVersion>)>,
        may_cache: bool,
    ) -> Result<OpenFile> {
        let own = Arc::clone(&factory);
        let version = watched.map(|(store, version)| {
            let url = self.parts().0.object_store_url.clone();
            let versions = [(self.listed(place).path().clone(), Arc::clone(&version))].into();
            // DataFusion's own cache of footers goes by size and time alone, and has no room for a large one.
            factory = Arc::new(DefaultParquetFileReaderFactory::new(Arc::new(
                WatchedStore {
                    url,
                    store,
                    versions,
                },
            )));
            version
        });
        let version = version.filter(|_| may_cache);
        let of_footer = if may_cache { &factory } else { &own };
        let known = version
            .as_ref()
            .and_then(|version| Arc::clone(version.footer.get()?).downcast().ok());
        let options = ArrowReaderOptions::new().with_page_index_policy(PageIndexPolicy::Skip);
        let footer = match known {
            Some(footer) => footer,
            None => {
                self.reader(of_footer, place)?
                    .get_metadata(Some(&options))
                    .await?
            }
        };
        let version = version.filter(|version| !version.is_stale());
        version
            .iter()
            .for_each(|version| drop(version.footer.set(Arc::clone(&footer) as _)));
        let mut file = File::open(self, place, footer, version)?;
        // The cache takes whole row groups, which later queries of any predicate can use.
        if file.cached_as.is_none() && self.predicate.is_some() {
            match selections(self, &file, self.reader(of_footer, place)?).await {
                Ok(found) if found.is_empty() => {}
                Ok(found) => file = Arc::new(file.with_selections(found)),
                Err(error) => log::debug!("a page index is not used: {error}"),
            }
        }
        Ok(OpenFile { file, factory })
    }

    pub(super) async fn open_files(self: &Arc<Self>, query: &Query) -> Result<Vec<OpenFile>> {
        let ((config, source), context) = (self.parts(), &query.context);
        let store = context
            .runtime_env()
            .object_store(&config.object_store_url)?;
        let factory = source.parquet_file_reader_factory().cloned();
        let factory = factory
            .unwrap_or_else(|| Arc::new(DefaultParquetFileReaderFactory::new(Arc::clone(&store))));
        let at_once = context
            .session_config()
            .options()
            .execution
            .meta_fetch_concurrency
            .get();

        let mut versions = vec![None; self.files.len()];
        let may_cache = !query.gpu.cache_limit.is_zero();
        // A local file of a known version is read faster than by its store.
        if (may_cache || self.is_local())
            && !self.projection.leaves.is_empty()
            && self.has_stock_reader()
        {
            let look = |(index, place): (usize, Place)| {
                let (this, store, factory) =
                    (Arc::clone(self), Arc::clone(&store), Arc::clone(&factory));
                spawned(async move {
                    let (url, listed) = (
                        &this.parts().0.object_store_url,
                        &this.listed(&place).object_meta,
                    );
                    let version = FileVersion::cacheable(url, store.as_ref(), listed).await?;
                    let is_alike = match &version {
                        Some(version) if index == 0 => this.gives(&factory, &place, version).await,
                        _ => true,
                    };
                    Ok((version, is_alike))
                })
            };
            let found: Vec<_> = stream::iter(self.files.clone())
                .enumerate()
                .map(look)
                .buffered(at_once)
                .try_collect()
                .await?;
            // A column is cached only if all its files can be.
            if found
                .iter()
                .all(|(version, is_alike)| version.is_some() && *is_alike)
            {
                versions = found.into_iter().map(|(version, _)| version).collect();
            }
        }
        let open = |(place, version): (Place, Option<Arc<FileVersion>>)| {
            let (this, factory) = (Arc::clone(self), Arc::clone(&factory));
            let watched = version.map(|version| (Arc::clone(&store), version));
            spawned(async move { this.open_file(&place, factory, watched, may_cache).await })
        };
        stream::iter(self.files.clone().into_iter().zip(versions))
            .map(open)
            .buffered(at_once)
            .try_collect()
            .await
    }
}

async fn spawned<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let task = SpawnedTask::spawn(work);
    task.await
        .map_err(|error| exec_datafusion_err!("a file was not opened: {error}"))?
}
