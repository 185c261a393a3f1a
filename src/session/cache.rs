//! `cuda_cache` and `cuda_clear_cache`. Neither starts a card, whose cache would be empty.

use datafusion::common::Result;
use datafusion::execution::SessionState;

use super::pin::pins_of;
use crate::cache::{Cache, CachedColumn};

pub(super) fn list(state: &SessionState) -> Result<Vec<CachedColumn>> {
    let gpu = pins_of(state)?.gpu(state);
    let Some(device) = gpu.device() else {
        return Ok(Vec::new());
    };
    let cache = Cache::new(&gpu, device);
    cache.tidy();
    Ok(cache.list())
}

pub(super) async fn clear(state: &SessionState) -> Result<usize> {
    let gpu = pins_of(state)?.gpu(state);
    let Some(device) = gpu.device() else {
        return Ok(0);
    };
    let bytes = Cache::new(&gpu, device).clear();
    gpu.trim().await.map(|()| bytes)
}
