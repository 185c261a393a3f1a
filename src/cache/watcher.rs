//! Gives the cache's memory back when other programs need the card, or the host.

use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sysinfo::{MemoryRefreshKind, System};

use super::columns::{STATE, State};

/// How often a thread looks, while anything is cached.
const PAUSE: Duration = Duration::from_millis(200);
/// The host's tier grows only while one part in so many of the memory is left, and shrinks below half of that.
const SPARED_SHARE: usize = 4;

/// The bytes of the machine, or of the container if that has fewer.
#[derive(Clone, Copy)]
pub(crate) struct HostMemory {
    pub total: usize,
    available: usize,
}

impl HostMemory {
    /// As it was a moment ago.
    pub fn now() -> Self {
        static LAST: Mutex<Option<(Instant, HostMemory)>> = Mutex::new(None);
        let mut last = LAST.lock();
        last.take_if(|last| last.0.elapsed() > PAUSE / 10);
        last.get_or_insert_with(|| (Instant::now(), Self::measure()))
            .1
    }

    fn measure() -> Self {
        let mut system = System::new();
        system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
        let (total, available) = (system.total_memory(), system.available_memory());
        // A container's own count of what is free leaves out the page cache, which gives way.
        let own = system
            .cgroup_limits()
            .map(|own| (own.total_memory, own.total_memory.saturating_sub(own.rss)));
        let own = own.unwrap_or((total, available));
        Self {
            total: total.min(own.0) as usize,
            available: available.min(own.1) as usize,
        }
    }

    pub fn can_spare(self, bytes: usize) -> bool {
        self.available >= bytes + self.total / SPARED_SHARE
    }

    /// What the host's tier should give back.
    fn lacking(self) -> usize {
        (self.total / SPARED_SHARE / 2).saturating_sub(self.available)
    }
}

/// Starts the thread, unless it runs.
pub(super) fn watch(state: &mut State) {
    if !state.is_watched {
        let thread = thread::Builder::new().name("cuda-cache".into());
        state.is_watched = thread.spawn(|| while look() {}).is_ok();
    }
}

/// Looks once, after a pause, and says whether anything is still cached.
fn look() -> bool {
    thread::sleep(PAUSE);
    let mut state = STATE.lock();
    let devices = state.devices();
    state.sweep();
    let on_host = state.on_host.bytes(|_| true);
    if on_host > 0 {
        let most = on_host.saturating_sub(HostMemory::now().lacking());
        state.on_host.shrink(most, |_| true, Some(Instant::now()));
    }
    let (left, goes_on) = (state.devices(), !devices.is_empty() || on_host > 0);
    state.is_watched = goes_on;
    drop(state);
    for device in devices {
        let outcome = match left.contains(&device) {
            true => device.relieve(),
            false => device.release(0),
        };
        outcome.unwrap_or_else(|error| log::debug!("{error}"));
    }
    goes_on
}

#[cfg(test)]
mod tests {
    use super::HostMemory;

    #[test]
    fn the_host_keeps_a_quarter_and_gets_back_an_eighth() {
        let of = |available| HostMemory {
            total: 800,
            available,
        };
        assert!(of(300).can_spare(100) && !of(300).can_spare(101));
        assert_eq!([of(100).lacking(), of(30).lacking()], [0, 70]);
        let now = HostMemory::now();
        assert!(0 < now.available && now.available <= now.total);
    }
}
