//! Spreads work on the host over its cores, from a thread that drives the device.

use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};

use datafusion::common::Result;

use crate::cancel::{self, Token};

/// Runs `work` on each of so many `chunks`, on all cores, and gives the results in order.
pub(crate) fn in_chunks<T: Send>(
    chunks: usize,
    work: impl Fn(usize) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let work = |chunk| cancel::check().and_then(|()| work(chunk));
    let next = AtomicUsize::new(0);
    let share = || {
        let taken = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let taken = taken.take_while(|chunk| *chunk < chunks);
        let done = taken.map(|chunk| Ok((chunk, work(chunk)?)));
        let done = done.collect::<Result<Vec<_>>>();
        done.inspect_err(|_| next.store(chunks, Ordering::Relaxed))
    };
    if chunks < 2 {
        return (0..chunks).map(work).collect();
    }
    let threads = std::thread::available_parallelism().map_or(1, NonZero::get);
    // A function of the user's may expect the runtime that stock DataFusion would call it in.
    let runtime = tokio::runtime::Handle::try_current().ok();
    let token = Token::current();
    let helper = || {
        let _entered = runtime.as_ref().map(tokio::runtime::Handle::enter);
        token.clone().run(share)
    };
    std::thread::scope(|scope| {
        let helpers = Vec::from_iter((1..threads.min(chunks)).map(|_| scope.spawn(helper)));
        let mut all = share()?;
        for helper in helpers {
            all.extend(
                helper
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?,
            );
        }
        all.sort_unstable_by_key(|(chunk, _)| *chunk);
        Ok(all.into_iter().map(|(_, result)| result).collect())
    })
}
