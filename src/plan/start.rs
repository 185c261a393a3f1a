//! Starts the card, and weighs a wait for it against what a query stands to gain.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use datafusion::common::Result;

use crate::device::Device;
use crate::pipeline::Gpu;

/// A process that starts the card, loads its columns and exits takes about so many seconds. So its first query starts the
/// card at once only if it should gain more.
const LEAST_GAIN: f64 = 0.8;
/// If not, the card starts with the next query, or when the process has lived this much longer.
const RESPITE: Duration = Duration::from_millis(1500);
/// Estimates can be wrong by so many times.
const ERROR: f64 = 2.;

/// The seconds that a subplan should take.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cost {
    pub on_cpu: f64,
    pub on_device: f64,
}

/// What a node goes by while the card is not ready.
#[derive(Clone, Debug)]
pub(crate) struct Stakes {
    pub cost: Cost,
    /// Whether the stock plan runs, if the node must run where some others do. The first to know sets it.
    pub is_stock: Option<Arc<OnceLock<bool>>>,
}

impl Cost {
    pub fn gain(self) -> f64 {
        self.on_cpu - self.on_device
    }

    /// Whether to wait so many `seconds` for the card. If the stock plan `can_race`, the gain must be beyond doubt.
    pub(super) fn is_worth_waiting(self, seconds: f64, can_race: bool) -> bool {
        self.gain() > seconds * if can_race { ERROR } else { 1. }
    }

    /// Whether to drop a stock plan that has given no row in so many `seconds`, for a card that is now ready.
    pub(super) fn is_worth_switching(self, seconds: f64) -> bool {
        // A plan that outlasts its estimate is expected to go on for half as long again.
        (self.on_cpu - seconds).max(seconds / ERROR) > self.on_device
    }
}

/// The sources of the kernels on which every plan can run.
pub(crate) fn fixed_sources() -> Vec<String> {
    let layers = [
        crate::primitives::fixed_sources(),
        crate::source::fixed_sources(),
        crate::column::fixed_sources(),
        crate::codegen::fixed_sources(),
    ];
    layers.concat()
}

/// Has the card opened and its fixed kernels loaded, in the background.
pub(crate) fn start(gpu: &Gpu) {
    Device::start(gpu.ordinal, fixed_sources);
}

/// The card, once it has its fixed kernels.
pub(crate) async fn ready(gpu: &Gpu) -> Result<Device> {
    start(gpu);
    Device::hurry(gpu.ordinal);
    Ok(Device::when_ready(gpu.ordinal).await?)
}

/// Starts the card for a query that can do without it, and should `gain` so many seconds by it.
pub(crate) fn start_for(gpu: &Gpu, gain: f64) {
    static WAS_WANTED: AtomicBool = AtomicBool::new(false);
    if WAS_WANTED.swap(true, Relaxed) || gain >= LEAST_GAIN || gpu.device().is_some() {
        return start(gpu);
    }
    let ordinal = gpu.ordinal;
    let later = thread::Builder::new()
        .name("cuda-start".into())
        .spawn(move || {
            thread::sleep(RESPITE);
            Device::start(ordinal, fixed_sources);
        });
    if later.is_err() {
        start(gpu);
    }
}

#[cfg(test)]
mod tests {
    use super::Cost;

    const SECOND: Cost = Cost {
        on_cpu: 1.,
        on_device: 0.1,
    };

    #[test]
    fn a_query_waits_only_for_less_than_it_gains() {
        assert!(SECOND.is_worth_waiting(0.4, true));
        assert!(!SECOND.is_worth_waiting(0.8, true));
        assert!(SECOND.is_worth_waiting(0.8, false));
        assert!(!SECOND.is_worth_waiting(10., false));
    }

    #[test]
    fn a_stock_plan_is_dropped_while_much_of_it_is_left() {
        let close = Cost {
            on_device: 0.7,
            ..SECOND
        };
        assert!(close.is_worth_switching(0.1));
        assert!(!close.is_worth_switching(0.8));
        assert!(close.is_worth_switching(10.));
    }
}
