//! Shows how far a pin has come, if standard error is a terminal.

use std::collections::HashMap;
use std::time::Duration;

use datafusion::prelude::SessionContext;
use datafusion_cuda::CudaSessionExt;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use parking_lot::Mutex;

use crate::Result;
use crate::place::Work;

const TICK: Duration = Duration::from_millis(200);

pub fn show_pins(ctx: &SessionContext) -> Result<()> {
    let counter = ProgressStyle::with_template("Pinning {msg}: {human_pos} rows, {elapsed}")?;
    let gauge =
        ProgressStyle::with_template("Pinning {msg}: {human_pos} rows, {elapsed} {wide_bar}")?;
    let (screen, bars) = (MultiProgress::new(), Mutex::new(HashMap::new()));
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
            let bar = screen.add(bar);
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
