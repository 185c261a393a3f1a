//! A session's card, and getting it ready for a query.

use std::sync::{Arc, Once};

use datafusion::common::Result;

use super::worker::blocking;
use crate::device::{Account, Budget, Device, Error, Urgency, lost};
use crate::settings::CudaOptions;

/// With less device memory than this, the CPU is faster on host data.
const LEAST_USEFUL_ROOM: usize = 16 << 20;

/// The card that a session has chosen, and its share of that card's memory.
#[derive(Clone, Debug)]
pub(crate) struct Gpu {
    pub ordinal: usize,
    pub budget: Arc<Budget>,
}

impl Gpu {
    /// Sets the limit of `budget` to that of `options`, and gives the card that they choose.
    pub fn apply(options: &CudaOptions, budget: &Arc<Budget>) -> Self {
        budget.set_limit(options.memory_limit());
        Self {
            ordinal: options.device,
            budget: Arc::clone(budget),
        }
    }
    pub async fn open(&self) -> Result<Device> {
        let ordinal = self.ordinal;
        match Device::opened(ordinal) {
            Some(outcome) => Ok(outcome?),
            None => blocking(move || Ok(Device::open(ordinal)?)).await,
        }
    }

    pub fn account(&self, device: Device) -> Account {
        Account::new(Arc::clone(&self.budget), device)
    }

    /// Gives the memory that nothing uses back to the card, for other processes.
    pub async fn trim(&self) -> Result<()> {
        let device = self.open().await?;
        blocking(move || Ok(device.trim_to(0)?)).await
    }

    /// Starts to load all of `programs` at once, for a query that will wait for them.
    pub async fn preload(&self, programs: impl FnOnce(Device) -> Vec<String>) -> Result<()> {
        let device = self.open().await?;
        for source in programs(device) {
            device.preload(&source, Urgency::Soon);
        }
        Ok(())
    }

    /// Whether the card is open, and has room and all of `programs`. It gets what it lacks in the background.
    pub fn is_ready(&self, programs: impl Fn(Device) -> Vec<String> + Send + 'static) -> bool {
        let ordinal = self.ordinal;
        let has_all = move |device: Device| {
            let programs = programs(device).into_iter();
            programs
                .filter(|source| !device.preload(source, Urgency::Later))
                .count()
                == 0
        };
        match Device::opened(ordinal) {
            Some(Err(error)) => {
                Self::warn(&error);
                return false;
            }
            Some(Ok(device)) => {
                return has_all(device)
                    && device.measure_memory().is_ok()
                    && self.account(device).room() >= LEAST_USEFUL_ROOM;
            }
            None => {}
        }
        tokio::task::spawn_blocking(move || {
            Device::open(ordinal).inspect_err(Self::warn).map(has_all)
        });
        false
    }

    /// Says, once for the process, why queries stay on the CPU.
    pub fn warn(error: &Error) {
        static WARNED: Once = Once::new();
        // A lost context has had its warning.
        if lost().is_none() {
            WARNED.call_once(|| log::warn!("queries run on the CPU: {error}"));
        }
    }
}
