//! One stream's segments. The device parses those that it can, and the table's own parser the others.

use std::collections::VecDeque;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::datasource::physical_plan::FileOpener;
use datafusion::object_store::ObjectStore;
use datafusion::physical_plan::coop::cooperative;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::Texts;
use super::csv::Pieces;
use super::read::Segment;
use crate::cache::WatchedStore;
use crate::pipeline::{HostStream, Worker};
use crate::source::scan::{Read, Request};

/// A core parses a smaller segment in about the time that the device's launches take.
const SMALL_BYTES: u64 = 256 << 10;

pub(super) struct Share {
    table: Arc<Texts>,
    request: Request,
    index: usize,
    worker: Option<Worker>,
    store: Arc<dyn ObjectStore>,
    opener: Arc<dyn FileOpener>,
    schema: SchemaRef,
    left: VecDeque<Segment>,
    /// Whether the CPU takes the small ones.
    has_many: bool,
    /// The rest of the first that is left, and the rows that it has given.
    open: Option<Pieces>,
    given: usize,
}

impl Share {
    pub fn new(
        table: Arc<Texts>,
        request: Request,
        index: usize,
        left: VecDeque<Segment>,
        has_many: bool,
    ) -> Result<Self> {
        let (config, context) = (
            table.config_for(&request.columns, Vec::new())?,
            &request.query.context,
        );
        let versions = left
            .iter()
            .map(|segment| (segment.file.path().clone(), Arc::clone(&segment.version)));
        let store: Arc<dyn ObjectStore> = Arc::new(WatchedStore {
            url: config.object_store_url.clone(),
            store: context
                .runtime_env()
                .object_store(&config.object_store_url)?,
            versions: versions.collect(),
        });
        let rows = config
            .batch_size
            .unwrap_or_else(|| context.session_config().batch_size());
        let source = config.file_source.with_batch_size(rows);
        Ok(Self {
            opener: source.create_file_opener(Arc::clone(&store), &config, 0)?,
            schema: config.projected_schema()?,
            table,
            request,
            index,
            worker: None,
            store,
            left,
            has_many,
            open: None,
            given: 0,
        })
    }

    pub fn into_stream(self) -> BoxStream<'static, Result<Read>> {
        let next = |mut share: Self| async { Ok(share.next().await?.map(|read| (read, share))) };
        stream::try_unfold(self, next).boxed()
    }

    fn is_for_host(&self, segment: &Segment) -> bool {
        self.table.csv.is_none() || (self.has_many && segment.file.effective_size() < SMALL_BYTES)
    }

    async fn next(&mut self) -> Result<Option<Read>> {
        while let Some(segment) = self.left.front().cloned() {
            if self.open.is_none() && !self.is_for_host(&segment) {
                let (store, columns) = (Arc::clone(&self.store), &self.request.columns);
                // The parser meets any error again, and says more about it.
                let pieces = Pieces::open(&self.table, store, &segment.file, columns).await;
                self.open = pieces.ok().flatten();
            }
            let Some(mut pieces) = self.open.take() else {
                return Ok(Some(self.on_host()));
            };
            if pieces.is_over() {
                segment.count(std::mem::take(&mut self.given), !self.request.is_dynamic)?;
                self.request.query.count("segments_parsed", 1);
                self.left.pop_front();
                continue;
            }
            let worker = match &self.worker {
                Some(worker) => worker,
                None => self
                    .worker
                    .insert(self.request.query.worker(self.index).await?),
            };
            let Some((rows, columns)) = pieces.next(worker, &self.request).await? else {
                return Ok(Some(self.on_host()));
            };
            (self.open, self.given) = (Some(pieces), self.given + rows);
            if rows > 0 {
                return Ok(Some(Read::Device(rows, columns)));
            }
        }
        Ok(None)
    }

    /// The rest of the first segment, and those after it that the device does not try.
    fn on_host(&mut self) -> Read {
        let others = self.left.iter().skip(1);
        let count = 1 + others
            .take_while(|segment| self.is_for_host(segment))
            .count();
        self.request.query.count("segments_on_host", count);
        let (opener, for_cache) = (Arc::clone(&self.opener), !self.request.is_dynamic);
        let mut given = std::mem::take(&mut self.given);
        let batches = stream::iter(Vec::from_iter(self.left.drain(..count)))
            .then(move |segment| parse(segment, Arc::clone(&opener), for_cache))
            .try_flatten()
            .try_filter_map(move |batch: RecordBatch| {
                let skipped = given.min(batch.num_rows());
                given -= skipped;
                let rest = batch.num_rows() - skipped;
                std::future::ready(Ok((rest > 0).then(|| batch.slice(skipped, rest))))
            });
        let batches = RecordBatchStreamAdapter::new(Arc::clone(&self.schema), batches.boxed());
        Read::Host(None, cooperative(batches).boxed())
    }
}

async fn parse(
    segment: Segment,
    opener: Arc<dyn FileOpener>,
    for_cache: bool,
) -> Result<HostStream> {
    let batches = opener.open(segment.file.clone())?.await?;
    let next = move |(mut batches, rows, segment): (HostStream, usize, Segment)| async move {
        match batches.try_next().await? {
            Some(batch) => {
                let rows = rows + batch.num_rows();
                Ok(Some((batch, (batches, rows, segment))))
            }
            None => segment.count(rows, for_cache).map(|()| None),
        }
    };
    Ok(stream::try_unfold((batches, 0, segment), next).boxed())
}
