//! Decides whether an operator that the device can run should run there.

use datafusion::physical_plan::statistics::{StatisticsArgs, StatisticsContext};

use crate::codegen::{Lowered, Unsupported};
use crate::config::Mode;
use crate::exec::{CudaScanExec, Plan, device_source};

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

/// Why an operator that reads `input` runs on the device, or why not. `stock_input` is the same
/// input before any of it was replaced.
pub(super) fn decide(
    mode: Mode,
    input: &Plan,
    stock_input: &Plan,
    is_sorted: bool,
) -> Lowered<String> {
    let refuse = |reason: String| Err(Unsupported(reason));
    match mode {
        Mode::Off => return refuse("cuda.mode is off".into()),
        Mode::Always => return Ok("cuda.mode is always".into()),
        Mode::Strict => return Ok("cuda.mode is strict".into()),
        Mode::Auto => {}
    }
    let is_pinned = input.is::<CudaScanExec>();
    if !is_pinned && device_source(input).is_some() {
        return Ok("its input is on the device".into());
    }
    if is_sorted {
        return refuse(
            "its input is sorted, which the CPU aggregates faster than it can be copied".into(),
        );
    }
    let statistics =
        StatisticsContext::new().compute(stock_input.as_ref(), &StatisticsArgs::new())?;
    let (least, place) = if is_pinned {
        (LEAST_PINNED_ROWS, "pinned")
    } else {
        (LEAST_HOST_ROWS, "on the host")
    };
    match statistics.num_rows.get_value() {
        None => refuse(
            "the size of its input is not known. Pin the table, or run SET cuda.mode = 'always'"
                .into(),
        ),
        Some(rows) if *rows < least => refuse(format!(
            "its input is small: about {rows} rows {place}, and the device pays from {least}"
        )),
        Some(rows) => Ok(format!("its input is about {rows} rows {place}")),
    }
}
