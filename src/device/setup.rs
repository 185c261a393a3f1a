//! Says what this machine has of all that the plugin needs.

use super::context::Card;
use super::nvrtc::Nvrtc;
use super::start::Sources;
use super::{Device, cache, libraries};

/// One thing that the plugin needs, as it was found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SetupCheck {
    /// What was looked for, such as `"Driver"` or `"GPU 0"`.
    pub subject: String,
    /// What was found, or else what is wrong and how to fix it.
    pub outcome: Result<String, String>,
}

/// Checks that there are a driver, NVRTC and a card. It starts the driver, so it blocks, but it
/// takes no memory on any card.
pub fn find_gpu() -> super::Result<()> {
    libraries::load()?;
    Card::count().map(drop)
}

/// Checks the driver, NVRTC, each card and the kernel cache. It gets each card ready with the `fixed` set.
pub(crate) fn check_setup(fixed: Sources) -> Vec<SetupCheck> {
    let mut checks = Vec::new();
    let mut note = |subject: &str, outcome: super::Result<String>| {
        let is_ok = outcome.is_ok();
        checks.push(SetupCheck {
            subject: subject.to_owned(),
            outcome: outcome.map_err(|error| match error {
                super::Error::Unavailable(cause) => cause,
                other => other.to_string(),
            }),
        });
        is_ok
    };
    let cuda = |version| format!("for CUDA {}.{}", version / 1000, version % 1000 / 10);
    if note("Driver", libraries::driver_version().map(cuda)) {
        let version = |nvrtc: &Nvrtc| {
            let ((major, minor), newest) = (nvrtc.version, nvrtc.architectures.iter().max());
            format!(
                "version {major}.{minor}, for cards up to sm_{}",
                newest.unwrap_or(&0)
            )
        };
        let has_nvrtc = note("NVRTC", libraries::load().map(version));
        match Card::count() {
            Err(error) => drop(note("GPU", Err(error))),
            Ok(count) => {
                for ordinal in 0..count {
                    let card = match has_nvrtc {
                        true => Device::start_now(ordinal, fixed).map(describe),
                        false => Card::find(ordinal).and_then(|card| card.name()),
                    };
                    note(&format!("GPU {ordinal}"), card);
                }
            }
        }
    }
    checks.push(SetupCheck {
        subject: "Kernel cache".into(),
        outcome: cache::writable_folder()
            .map(|folder| folder.display().to_string())
            .map_err(|cause| {
                format!("{cause}. Set DATAFUSION_CUDA_CACHE to a folder that only you can write")
            }),
    });
    checks
}

fn describe(device: Device) -> String {
    let ((major, minor), nvrtc) = (device.capability(), device.0.target.nvrtc.version);
    format!(
        "{}, compute capability {major}.{minor}, {} MiB. NVRTC {}.{} compiles for it as sm_{}",
        device.name(),
        device.0.memory_bytes >> 20,
        nvrtc.0,
        nvrtc.1,
        device.0.target.architecture
    )
}
