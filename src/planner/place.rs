//! The second pass: decides, from the bottom up, which candidates run on the device, and binds them.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::windows::BoundedWindowAggExec;

use super::Report;
use super::needs::Needs;
use super::recognise::{Candidate, Tree};
use super::streaming::{Reading, streams};
use crate::codegen::{Input, Lowered, Supply, Unsupported};
use crate::device::Device;
use crate::pipeline::{Gpu, Pipeline, Plan};
use crate::plan::{CudaScanExec, Scope};
use crate::settings::Mode;
use crate::source::estimated_rows;

/// From so many rows on, all the kernels that a node may need are compiled at once.
const PRELOAD_FROM_ROWS: usize = 1 << 20;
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

pub(super) struct Verdict {
    pub placement: Placement,
    /// Whether it is on the CPU because on the device the query might never end. `strict` allows that.
    pub is_excused: bool,
}

/// A candidate that runs on the device.
pub(super) struct Placed {
    pub pipeline: Pipeline,
    pub origin: Origin,
    pub may_stop: bool,
}

/// The rows at the bottom of a chain of nodes that hand over on the device.
#[derive(Clone)]
pub(super) struct Origin {
    /// The table whose pin they are.
    pub pin: Option<String>,
    /// An estimate.
    rows: Option<usize>,
}

impl Origin {
    pub fn is_large(&self) -> bool {
        self.rows >= Some(PRELOAD_FROM_ROWS)
    }
}

/// How the rows of `tree` lie on the device, and where they come from, if it offers them there.
fn offer(tree: &Tree) -> Option<(Supply, Origin)> {
    if let Some(scan) = tree.stock.downcast_ref::<CudaScanExec>() {
        let supply = scan.resident();
        let origin = Origin {
            pin: Some(scan.table.clone()),
            rows: supply.most_rows,
        };
        return Some((supply, origin));
    }
    let (candidate, placed) = (tree.candidate.as_ref()?, tree.placed.as_ref()?);
    let supply = placed
        .pipeline
        .bound
        .supply()
        .filter(|_| candidate.found.scope == Scope::Whole)?;
    Some((supply, placed.origin.clone()))
}

pub(super) struct Placer<'a> {
    pub gpu: &'a Gpu,
    pub mode: Mode,
    pub batch_rows: usize,
    /// The stock plan, and what it must meet.
    pub root: &'a Plan,
    pub needs: Needs,
    pub report: Option<&'a Report>,
}

impl Placer<'_> {
    /// Places the candidates of `tree`, and says why, from the top down.
    #[recursive::recursive]
    pub fn place(&self, tree: &mut Tree) -> Result<Vec<Verdict>> {
        let mut verdicts = Vec::new();
        for child in &mut tree.children {
            verdicts.extend(self.place(child)?);
        }
        let Some(candidate) = &tree.candidate else {
            return Ok(verdicts);
        };
        let (operator, source) = (&candidate.found.operator, tree.at(&candidate.source));
        let mut is_excused = false;
        let mut outcome = self.choose(candidate, source, &mut is_excused);
        if outcome.is_ok()
            && let Err(error) = Device::probe(self.gpu.ordinal)
        {
            if self.mode != Mode::Auto && self.report.is_none() {
                return Err(error.into());
            }
            Gpu::warn(&error);
            outcome = Err(Unsupported(error.to_string()));
        }
        let (placed, reason) = match outcome {
            Ok((placed, reason)) => (Some(placed), reason),
            Err(Unsupported(reason)) => (None, reason),
        };
        let detail = operator
            .describe()
            .into_iter()
            .map(|(key, value)| format!("{key}={value}"));
        let mut placement = Placement {
            operator: operator.names().1.into(),
            detail: Vec::from_iter(detail).join(", "),
            on_device: placed.is_some(),
            reason,
            cpu_expressions: candidate.cpu_expressions.clone(),
        };
        if let Some(report) = self.report {
            let offered = source.below_steps().stock.downcast_ref::<CudaScanExec>();
            let read = placed
                .as_ref()
                .and_then(|placed| placed.origin.pin.as_deref());
            report.note_pins(&mut placement, offered.map(|scan| scan.id), read);
        }
        placement.cpu_expressions.retain(|_| placed.is_some());
        verdicts.insert(
            0,
            Verdict {
                placement,
                is_excused,
            },
        );
        tree.placed = placed;
        Ok(verdicts)
    }

    fn choose(
        &self,
        candidate: &Candidate,
        source: &Tree,
        is_excused: &mut bool,
    ) -> Lowered<(Placed, String)> {
        let (found, refuse) = (&candidate.found, |reason: &str| {
            Err(Unsupported(reason.into()))
        });
        if found.input.boundedness().is_unbounded() && !found.is_sorted {
            return refuse("its input is unbounded");
        }
        let (supply, origin) = offer(source)
            .filter(|_| candidate.can_take_device_input())
            .unwrap_or_else(|| {
                let origin = Origin {
                    pin: None,
                    rows: estimated_rows(&source.stock),
                };
                (candidate.input.supply.clone(), origin)
            });
        if let Some(reason) = found.stops_early.filter(|_| !supply.is_resident) {
            return refuse(reason);
        }
        let reading = streams(&found.node).then(|| Reading::of(&found.node, self.root, self.needs));
        let gathers = !found.is_sorted && !supply.is_resident;
        *is_excused = gathers
            && reading.is_some_and(|reading| self.keeps_streaming(&found.node, reading, &origin));
        if *is_excused {
            return refuse("its input is sorted by some of its keys, so the CPU streams");
        }
        let reason = match self.mode {
            Mode::Off => return refuse("cuda.mode is off"),
            Mode::Always => "cuda.mode is always".into(),
            Mode::Strict => "cuda.mode is strict".into(),
            Mode::Auto if supply.is_resident && source.placed.is_some() => {
                "its input is on the device".into()
            }
            Mode::Auto => {
                let may_pin = !self.report.is_some_and(Report::has_unread_pins);
                pays(&origin, found.operator.is_light(), may_pin)?
            }
        };
        let pipeline = Pipeline::bind(
            Arc::clone(&found.operator),
            Input {
                supply,
                ..candidate.input.clone()
            },
        )?;
        let may_stop = reading.is_some_and(|reading| reading.may_stop);
        compiles_soon(self.mode, pipeline.bound.compile_seconds())?;
        Ok((
            Placed {
                pipeline,
                origin,
                may_stop,
            },
            reason,
        ))
    }

    /// Whether `node`, which streams from sorted input, stays on the CPU, as the device would gather all its rows.
    fn keeps_streaming(&self, node: &Plan, reading: Reading, origin: &Origin) -> bool {
        match self.mode {
            Mode::Strict => {
                reading.may_stop && origin.rows.is_none_or(|rows| rows > self.batch_rows)
            }
            // Restoring an order takes a sort on the host, and so memory that stock does not need.
            Mode::Always => {
                reading.may_stop || reading.in_order || node.is::<BoundedWindowAggExec>()
            }
            Mode::Auto | Mode::Off => self.mode == Mode::Auto,
        }
    }
}

/// Why the device is faster on the rows of `origin`, or why not. `is_light` says why the CPU does the
/// work about as fast as it copies them, if it does. A pin is advised only if `may_pin`.
fn pays(origin: &Origin, is_light: Option<&str>, may_pin: bool) -> Lowered<String> {
    let refuse = |reason: String| Err(Unsupported(reason));
    let (least, place) = match origin.pin.is_some() {
        true => (LEAST_PINNED_ROWS, "pinned"),
        false => (LEAST_HOST_ROWS, "on the host"),
    };
    match (origin.rows, is_light.filter(|_| origin.pin.is_none())) {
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
fn compiles_soon(mode: Mode, seconds: f64) -> Lowered<()> {
    const MOST_SECONDS: f64 = 10.;
    match mode == Mode::Auto && seconds > MOST_SECONDS {
        true => Err(Unsupported(format!(
            "its kernels would take about {seconds:.0} seconds to compile. Run SET cuda.mode = 'always' to wait for that"
        ))),
        false => Ok(()),
    }
}
