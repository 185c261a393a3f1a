//! Shows how far a pin or a long query has come, if standard error is a terminal.

use std::collections::HashMap;
use std::io::{IsTerminal, stderr};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, LazyLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use datafusion::prelude::SessionContext;
use datafusion_cuda::CudaSessionExt;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use parking_lot::Mutex;

use crate::Result;
use crate::place::Work;

const TICK: Duration = Duration::from_millis(200);
/// A query that ends sooner shows nothing.
const PATIENCE: Duration = Duration::from_secs(2);

static SCREEN: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Shows the rows that a statement has read, until it is dropped.
pub struct QueryProgress(Option<(Sender<()>, JoinHandle<()>)>);

impl QueryProgress {
    pub fn of(work: Arc<Work>) -> Self {
        let start = || {
            let (end, ended) = channel();
            let waits = move |time| ended.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
            // The runtime's own threads may all be busy with the query.
            (end, thread::spawn(move || show_query(&work, waits)))
        };
        Self(stderr().is_terminal().then(start))
    }
}

impl Drop for QueryProgress {
    fn drop(&mut self) {
        if let Some((end, thread)) = self.0.take() {
            drop(end);
            let _ = thread.join();
        }
    }
}

/// `waits` takes that long and gives true, unless the query ends first.
fn show_query(work: &Work, waits: impl Fn(Duration) -> bool) {
    if !waits(PATIENCE) {
        return;
    }
    let style =
        ProgressStyle::with_template("Running: {human_pos} rows read, {elapsed} {wide_bar}");
    let bar = ProgressBar::no_length().with_style(style.expect("the template is valid"));
    let bar = SCREEN.add(bar.with_elapsed(PATIENCE));
    loop {
        let (read, expected) = work.rows();
        bar.update(|state| {
            state.set_pos(read as u64);
            expected.inspect(|rows| state.set_len(read.max(*rows) as u64));
        });
        if !waits(TICK) {
            return bar.finish_and_clear();
        }
    }
}

pub fn show_pins(ctx: &SessionContext) -> Result<()> {
    let counter = ProgressStyle::with_template("Pinning {msg}: {human_pos} rows, {elapsed}")?;
    let gauge =
        ProgressStyle::with_template("Pinning {msg}: {human_pos} rows, {elapsed} {wide_bar}")?;
    let bars = Mutex::new(HashMap::new());
    let work = Work::of(ctx);
    Ok(ctx.cuda_watch_pins(move |progress| {
        if progress.rows > 0 {
            work.note_pin();
        }
        let mut bars = bars.lock();
        let bar = bars.remove(progress.table).unwrap_or_else(|| {
            let bar = match progress.expected_rows {
                Some(rows) => ProgressBar::new(rows as u64).with_style(gauge.clone()),
                None => ProgressBar::no_length().with_style(counter.clone()),
            };
            let bar = SCREEN.add(bar);
            bar.set_message(progress.table.to_owned());
            bar.enable_steady_tick(TICK);
            bar
        });
        bar.set_position(progress.rows as u64);
        match progress.is_over {
            true => bar.finish_and_clear(),
            false => drop(bars.insert(progress.table.to_owned(), bar)),
        }
    })?)
}
