//! The `cuda.*` settings.

use std::any::Any;

use datafusion::common::config::{ConfigEntry, ConfigExtension, ConfigOptions, ExtensionOptions};
use datafusion::common::{Result, config_datafusion_err, config_err};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Mode {
    #[default]
    Auto,
    Always,
    Strict,
    Off,
}

const MODES: [(&str, Mode); 4] = [
    ("auto", Mode::Auto),
    ("always", Mode::Always),
    ("strict", Mode::Strict),
    ("off", Mode::Off),
];

/// How row programs run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum BackEnd {
    /// In the interpreter, until their generated kernels are there.
    #[default]
    Auto,
    Interpreted,
    Compiled,
    /// In each by turns, for tests.
    Alternating,
}

const BACK_ENDS: [(&str, BackEnd); 4] = [
    ("auto", BackEnd::Auto),
    ("interpreted", BackEnd::Interpreted),
    ("compiled", BackEnd::Compiled),
    ("alternating", BackEnd::Alternating),
];

/// The one of `choices` that is called `name`, for the setting `key`.
fn choose<T: Copy>(key: &str, choices: [(&str, T); 4], name: &str) -> Result<T> {
    let [a, b, c, d] = choices.map(|choice| choice.0);
    match choices.iter().find(|it| it.0.eq_ignore_ascii_case(name)) {
        Some(choice) => Ok(choice.1),
        None => config_err!("cuda.{key} is {a}, {b}, {c} or {d}, and not {name:?}"),
    }
}

fn name_of<T: PartialEq>(choices: [(&'static str, T); 4], value: T) -> &'static str {
    let found = choices.iter().find(|choice| choice.1 == value);
    found.map_or("", |choice| choice.0)
}

/// The most memory that a session, or a tier of the cache, takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MemoryLimit {
    Bytes(usize),
    /// A part of what could be used, from 0 to 1.
    Share(f64),
}

impl MemoryLimit {
    fn parse(text: &str) -> Option<Self> {
        let Some(percent) = text.strip_suffix('%') else {
            return bytes_of(text).map(Self::Bytes);
        };
        let share = percent.trim().parse::<f64>().ok()? / 100.;
        (0. ..=1.).contains(&share).then_some(Self::Share(share))
    }

    /// The `value` of the setting `key`, as it was written and as a limit.
    fn setting(key: &str, value: &str) -> Result<(String, Self)> {
        match Self::parse(value) {
            Some(limit) => Ok((value.to_owned(), limit)),
            None => config_err!(
                "cuda.{key} is a size such as '8G', a percentage such as '50%', or '{}', and not {value:?}",
                if key == "memory_limit" { "none" } else { "0" }
            ),
        }
    }

    pub fn is_zero(self) -> bool {
        self.of(usize::MAX) == 0
    }

    /// The limit where so many bytes are `usable`.
    pub fn of(self, usable: usize) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.min(usable),
            Self::Share(share) => (usable as f64 * share) as usize,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct CudaOptions {
    pub mode: Mode,
    pub back_end: BackEnd,
    pub device: usize,
    /// Each has the text that it was set to.
    memory_limit: Option<(String, MemoryLimit)>,
    cache_limit: (String, MemoryLimit),
    host_cache_limit: (String, MemoryLimit),
    pub repeatable_sums: bool,
}

impl Default for CudaOptions {
    fn default() -> Self {
        Self {
            mode: Mode::default(),
            back_end: BackEnd::default(),
            device: 0,
            memory_limit: None,
            cache_limit: ("50%".into(), MemoryLimit::Share(0.5)),
            host_cache_limit: ("25%".into(), MemoryLimit::Share(0.25)),
            repeatable_sums: true,
        }
    }
}

impl CudaOptions {
    pub fn of(config: &ConfigOptions) -> Self {
        config.extensions.get::<Self>().cloned().unwrap_or_default()
    }

    /// Adds these settings to `config`, unless it has its own.
    pub fn register(self, config: &mut ConfigOptions) {
        if config.extensions.get::<Self>().is_none() {
            config.extensions.insert(self);
        }
    }

    /// The defaults, but for those that the environment has, as `DATAFUSION_CUDA_MODE` for `cuda.mode`.
    pub fn from_env() -> Result<Self> {
        let mut options = Self::default();
        for ConfigEntry { key, .. } in options.entries() {
            let variable = format!("DATAFUSION_{}", key.to_uppercase().replace('.', "_"));
            if let Some(value) = std::env::var_os(&variable).filter(|value| !value.is_empty()) {
                let outcome =
                    options.set(key.trim_start_matches("cuda."), &value.to_string_lossy());
                outcome.map_err(|error| error.context(variable))?;
            }
        }
        Ok(options)
    }

    pub fn cache_limit(&self) -> MemoryLimit {
        self.cache_limit.1
    }

    pub fn host_cache_limit(&self) -> MemoryLimit {
        self.host_cache_limit.1
    }

    pub fn memory_limit(&self) -> Option<MemoryLimit> {
        self.memory_limit.as_ref().map(|limit| limit.1)
    }
}

/// The bytes of a size. Every unit is binary, as in DataFusion's own settings.
pub(crate) fn bytes_of(size: &str) -> Option<usize> {
    // DataFusion's sizes may also start with a sign or a point.
    let size = match size.strip_prefix('+').unwrap_or(size) {
        fraction
            if fraction.starts_with('.') && fraction.contains(|c: char| c.is_ascii_digit()) =>
        {
            format!("0{fraction}")
        }
        size => size.to_owned(),
    };
    let bytes = parse_size::Config::new().with_binary().parse_size(size);
    bytes.ok()?.try_into().ok()
}

impl ConfigExtension for CudaOptions {
    const PREFIX: &'static str = "cuda";
}

// DataFusion's macro for this would list the settings without their prefix.
impl ExtensionOptions for CudaOptions {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn as_any_mut(&mut self) -> &mut dyn Any {
        self
    }

    fn cloned(&self) -> Box<dyn ExtensionOptions> {
        Box::new(self.clone())
    }

    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        match key {
            "mode" => self.mode = choose(key, MODES, value)?,
            "back_end" => self.back_end = choose(key, BACK_ENDS, value)?,
            "device" => {
                let invalid = |_| {
                    config_datafusion_err!(
                        "cuda.device is the number of a GPU, from 0, and not {value:?}"
                    )
                };
                self.device = value.parse().map_err(invalid)?;
            }
            "memory_limit" if value.eq_ignore_ascii_case("none") => self.memory_limit = None,
            "memory_limit" => self.memory_limit = Some(MemoryLimit::setting(key, value)?),
            "cache_limit" => self.cache_limit = MemoryLimit::setting(key, value)?,
            "host_cache_limit" => self.host_cache_limit = MemoryLimit::setting(key, value)?,
            "repeatable_sums" => {
                let invalid = |_| {
                    config_datafusion_err!(
                        "cuda.repeatable_sums is true or false, and not {value:?}"
                    )
                };
                self.repeatable_sums = value.to_lowercase().parse().map_err(invalid)?;
            }
            _ => {
                return config_err!(
                    "there is no setting cuda.{key}. There are cuda.mode, cuda.device, cuda.memory_limit, cuda.cache_limit, cuda.host_cache_limit, cuda.repeatable_sums and cuda.back_end"
                );
            }
        }
        Ok(())
    }

    fn entries(&self) -> Vec<ConfigEntry> {
        let entry = |key: &str, value: &str, description| ConfigEntry {
            key: key.into(),
            value: Some(value.into()),
            description,
        };
        vec![
            entry(
                "cuda.mode",
                name_of(MODES, self.mode),
                "What runs on the GPU: auto, always, strict or off",
            ),
            entry(
                "cuda.device",
                &self.device.to_string(),
                "The number of the GPU to use, from 0",
            ),
            entry(
                "cuda.memory_limit",
                self.memory_limit.as_ref().map_or("none", |limit| &limit.0),
                "The most GPU memory that the session's pins, cache and queries hold, such as '64M' or '80%'",
            ),
            entry(
                "cuda.cache_limit",
                &self.cache_limit.0,
                "The most GPU memory that keeps columns for later queries, such as '8G' or '50%'",
            ),
            entry(
                "cuda.host_cache_limit",
                &self.host_cache_limit.0,
                "The most host memory that keeps the columns for which the GPU has no room, such as '32G' or '25%'",
            ),
            entry(
                "cuda.repeatable_sums",
                &self.repeatable_sums.to_string(),
                "Whether sums and averages of floats give the same bits on every run",
            ),
            entry(
                "cuda.back_end",
                name_of(BACK_ENDS, self.back_end),
                "How expressions run on the GPU: auto, interpreted, compiled or alternating",
            ),
        ]
    }
}
