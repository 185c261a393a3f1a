//! Decides whether an operator that the device can run should run there.

use crate::codegen::{Lowered, Unsupported};
use crate::config::Mode;
use crate::exec::{CudaScanExec, Origin, Plan, device_source, estimated_rows};

/// Below these, 16 cores beside an H100 finish before the device's fixed costs are paid.
const LEAST_HOST_ROWS: usize = 2_000_000;
const LEAST_PINNED_ROWS: usize = 100_000;

/// Where one aggregate or top-k of a query runs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// `"aggregate"` or `"top-k"`.
    pub operator: String,
    /// Its keys and its functions, or its order and its limit.
    pub detail: String,
    /// Whether it runs on the GPU.
    pub on_device: bool,
    /// Why it runs where it does.
    pub reason: String,
    /// The expressions that a stock node computes for it, although it runs on the GPU.
    pub cpu_expressions: Vec<String>,
}

/// Where the rows of `input` come from. `stock_input` is the same input before any was replaced.
pub(super) fn origin(input: &Plan, stock_input: &Plan) -> Origin {
    if let Some(source) = device_source(input) {
        return source.origin();
    }
    Origin {
        is_pinned: false,
        rows: estimated_rows(stock_input),
    }
}

/// Why an operator that reads `input` runs on the device, or why not. `is_light` says why the CPU
/// does the operator's work about as fast as it copies the rows, if it does. A pin is advised only if `may_pin`.
pub(super) fn decide(
    mode: Mode,
    (input, origin): (&Plan, Origin),
    is_light: Option<&str>,
    may_pin: bool,
) -> Lowered<String> {
    let refuse = |reason: String| Err(Unsupported(reason));
    match mode {
        Mode::Off => return refuse("cuda.mode is off".into()),
        Mode::Always => return Ok("cuda.mode is always".into()),
        Mode::Strict => return Ok("cuda.mode is strict".into()),
        Mode::Auto => {}
    }
    if !input.is::<CudaScanExec>() && device_source(input).is_some() {
        return Ok("its input is on the device".into());
    }
    let (least, place) = match origin.is_pinned {
        true => (LEAST_PINNED_ROWS, "pinned"),
        false => (LEAST_HOST_ROWS, "on the host"),
    };
    match (origin.rows, is_light.filter(|_| !origin.is_pinned)) {
        (Some(rows), _) if rows < least => refuse(format!(
            "its input is small: about {rows} rows {place}, and the device pays from {least}"
        )),
        (_, Some(why)) => refuse(format!(
            "{why}, so the CPU is done before the rows are copied{}",
            if may_pin { ". Pin the table" } else { "" }
        )),
        (Some(rows), None) => Ok(format!("its input is about {rows} rows {place}")),
        (None, None) => refuse(format!(
            "the size of its input is not known. {} SET cuda.mode = 'always'",
            if may_pin {
                "Pin the table, or run"
            } else {
                "Run"
            }
        )),
    }
}

/// Refuses in `auto` what would keep the compiler busy for so many `seconds`.
pub(super) fn compiles_soon(mode: Mode, seconds: f64) -> Lowered<()> {
    const MOST_SECONDS: f64 = 10.;
    match mode == Mode::Auto && seconds > MOST_SECONDS {
        true => Err(Unsupported(format!(
            "its kernels would take about {seconds:.0} seconds to compile. Run SET cuda.mode = 'always' to wait for that"
        ))),
        false => Ok(()),
    }
}
