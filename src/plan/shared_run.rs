//! One run of a node, whose rows all its partitions share.

use std::sync::Arc;

use datafusion::common::{DataFusionError, Result};
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, StreamExt, TryFutureExt, stream};
use parking_lot::Mutex;

use super::fallback::Restart;
use crate::pipeline::{BatchStream, DOWNLOAD_ROWS, Opened};

/// Streams, each of which one partition takes.
type Streams = Arc<[Mutex<Option<BatchStream>>]>;
type Claim = (
    Shared<BoxFuture<'static, Result<Streams, Arc<DataFusionError>>>>,
    Restart,
);

/// The run and its memory last only as long as a partition that has not had its part.
#[derive(Default)]
pub(super) struct SharedRun(Mutex<Vec<Option<Claim>>>);

impl SharedRun {
    /// The rows of `partition`. A partition that is executed again starts a new run.
    pub fn claim(
        &self,
        partition: usize,
        partitions: usize,
        start: impl FnOnce() -> BoxFuture<'static, Result<Opened>>,
    ) -> (BatchStream, Restart) {
        let mut claims = self.0.lock();
        let unclaimed = claims.get_mut(partition).and_then(Option::take);
        let (run, restart) = unclaimed.unwrap_or_else(|| {
            let share = move |opened: Opened| {
                let streams = opened
                    .rows
                    .into_streams(partitions, DOWNLOAD_ROWS)
                    .into_iter();
                streams.map(Some).map(Mutex::new).collect()
            };
            let claim = (
                start().map_ok(share).map_err(Arc::new).boxed().shared(),
                Restart::default(),
            );
            *claims = (0..partitions)
                .map(|other| (other != partition).then(|| claim.clone()))
                .collect();
            claim
        });
        let own = move |streams: Streams| {
            let own = streams.iter().skip(partition).step_by(partitions);
            stream::select_all(own.filter_map(|stream| stream.lock().take()))
        };
        let unshare = |error| Arc::try_unwrap(error).unwrap_or_else(DataFusionError::Shared);
        (
            run.map_ok(own)
                .map_err(unshare)
                .try_flatten_stream()
                .boxed(),
            restart,
        )
    }
}
