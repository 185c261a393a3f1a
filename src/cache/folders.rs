//! Has each query see a folder as it is. DataFusion by default keeps a folder's listing for ever.

use std::time::Duration;

use datafusion::execution::cache::cache_manager::DEFAULT_LIST_FILES_CACHE_MEMORY_LIMIT;
use datafusion::execution::runtime_env::RuntimeEnv;

/// The time for which a listing is then kept. No user sets this one, so it also marks the setting as ours.
const NO_TIME: Duration = Duration::from_nanos(1);

/// Turns DataFusion's cache of listings off, unless the user has given it a size, a lifetime or an implementation.
/// `SET` and `RESET` can change that, so it is called for each query.
pub(crate) fn keep_listings_fresh(runtime: &RuntimeEnv) {
    let Some(cache) = runtime.cache_manager.get_list_files_cache() else {
        return;
    };
    let is_default = cache.cache_limit() == DEFAULT_LIST_FILES_CACHE_MEMORY_LIMIT
        && cache.name() == "DefaultListFilesCache";
    match (is_default, cache.cache_ttl()) {
        (true, None) => {
            cache.update_cache_ttl(Some(NO_TIME));
            cache.clear();
        }
        (false, Some(NO_TIME)) => cache.update_cache_ttl(None),
        _ => {}
    }
}
