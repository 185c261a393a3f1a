//! A session's card, and getting it ready for a query.

use std::sync::{Arc, Once};

use datafusion::common::Result;

use super::worker::blocking;
use crate::device::{Account, Budget, Device, Error, lost};
use crate::settings::{CudaOptions, MemoryLimit};

/// With less device memory than this, the CPU is faster on host data.
const LEAST_USEFUL_ROOM: usize = 16 << 20;

/// The card that a session has chosen, and its share of that card's memory.
#[derive(Clone, Debug)]
pub(crate) struct Gpu {
    pub ordinal: usize,
    pub budget: Arc<Budget>,
    pub cache_limit: MemoryLimit,
    pub host_cache_limit: MemoryLimit,
    /// Whether each copy and launch is timed. That takes two events, which cost the host more than the launch does.
    pub is_timed: bool,
}

impl Gpu {
    /// Sets the limit of `budget` to that of `options`, and gives the card that they choose.
    pub fn apply(options: &CudaOptions, budget: &Arc<Budget>) -> Self {
        budget.apply(options.memory_limit());
        budget.choice.set(options.back_end);
        Self {
            ordinal: options.device,
            budget: Arc::clone(budget),
            cache_limit: options.cache_limit(),
            host_cache_limit: options.host_cache_limit(),
            is_timed: false,
        }
    }

    /// The card, if it is open already.
    pub fn device(&self) -> Option<Device> {
        Device::opened(self.ordinal)?.ok()
    }
    pub async fn open(&self) -> Result<Device> {
        let ordinal = self.ordinal;
        match Device::opened(ordinal) {
            Some(outcome) => Ok(outcome?),
            None => blocking(move || Ok(Device::open(ordinal)?)).await,
        }
    }

    /// The memory that pins leave to queries. Until the card is open, only the session's own limit is known.
    pub fn room(&self) -> usize {
        let limit = self.budget.limit().unwrap_or(usize::MAX);
        self.device()
            .map_or(limit, |device| self.account(device).room())
    }

    pub fn account(&self, device: Device) -> Account {
        Account::new(Arc::clone(&self.budget), device)
    }

    /// Gives the memory that nothing uses back to the card, for other processes.
    pub async fn trim(&self) -> Result<()> {
        let device = self.open().await?;
        blocking(move || Ok(device.release(0)?)).await
    }

    /// Whether the card has enough room to be of use.
    pub fn has_room(&self, device: Device) -> bool {
        device.measure_memory().is_ok() && self.had_room(device)
    }

    /// Whether the card is open, and has too little.
    pub fn is_full(&self) -> bool {
        self.device().is_some_and(|device| !self.has_room(device))
    }

    /// Whether it had room when it was last measured. Measuring takes as long as a small query.
    pub fn had_room(&self, device: Device) -> bool {
        self.account(device).room() >= LEAST_USEFUL_ROOM
    }

    /// Says, once for the process, why queries stay on the CPU.
    pub fn warn(error: &Error) {
        static WARNED: Once = Once::new();
        // A lost context has had its warning.
        if lost().is_none() {
            // The Python package turns this target's records into warnings.
            let target = "datafusion_cuda::no_gpu";
            WARNED.call_once(|| log::warn!(target: target, "queries run on the CPU: {error}"));
        }
    }
}
