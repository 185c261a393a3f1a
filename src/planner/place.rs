//! The second pass: decides, from the bottom up, which candidates run on the device, and binds them.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::windows::BoundedWindowAggExec;

use super::Report;

use super::recognise::{Candidate, Tree, is_union, only_passes_rows};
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

/// Where one aggregate, top-k, join or union of a query runs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// `"aggregate"`, `"top-k"`, `"join"` or `"union"`.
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
    /// Whether `strict` allows it on the CPU: it is a join or a union, or on the device the query might never end.
    pub is_excused: bool,
}

/// A candidate that runs on the device.
pub(super) struct Placed {
    pub pipeline: Pipeline,
    pub origin: Origin,
}

/// The rows at the bottom of a chain of nodes that hand over on the device.
#[derive(Clone, Default)]
pub(super) struct Origin {
    /// The tables whose pins are among them, and their rows.
    pub pins: Vec<String>,
    pinned_rows: usize,
    /// An estimate of those on the host, and whether there are more, of which there is none.
    host_rows: usize,
    has_unknown_rows: bool,
}

impl Origin {
    /// That of the candidate of `tree`. A candidate below it counts as on the device if it `is_placed`.
    #[recursive::recursive]
    fn add(&mut self, tree: &Tree, is_placed: fn(&Tree) -> bool) {
        for (feed, source) in tree.feeds() {
            let takes = tree
                .candidate
                .as_ref()
                .is_some_and(|candidate| candidate.can_take_on_device(feed));
            if let Some(scan) = source
                .stock
                .downcast_ref::<CudaScanExec>()
                .filter(|_| takes)
            {
                self.pins.push(scan.table.clone());
                self.pinned_rows += scan.rows();
            } else if takes && is_placed(source) {
                self.add(source, is_placed);
            } else {
                let rows = *source.rows.get_or_init(|| estimated_rows(&source.stock));
                self.host_rows = self.host_rows.saturating_add(rows.unwrap_or(0));
                self.has_unknown_rows |= rows.is_none();
            }
        }
    }

    fn of(tree: &Tree, is_placed: fn(&Tree) -> bool) -> Self {
        let mut origin = Self::default();
        origin.add(tree, is_placed);
        origin
    }

    pub fn is_large(&self) -> bool {
        self.pinned_rows.saturating_add(self.host_rows) >= PRELOAD_FROM_ROWS
    }
}

/// How the rows of `tree` lie on the device, if it offers them there.
fn offer(tree: &Tree) -> Option<Supply> {
    if let Some(scan) = tree.stock.downcast_ref::<CudaScanExec>() {
        return Some(scan.resident());
    }
    let (candidate, placed) = (tree.candidate.as_ref()?, tree.placed.as_ref()?);
    placed
        .pipeline
        .bound
        .supply()
        .filter(|_| candidate.found.scope == Scope::Whole && candidate.found.node.fetch().is_none())
}

pub(super) struct Placer<'a> {
    pub gpu: &'a Gpu,
    pub mode: Mode,
    pub batch_rows: usize,

    pub report: Option<&'a Report>,
}

impl Placer<'_> {
    /// Places the candidates of `tree`, and says why, from the top down. `is_wanted` says that its rows go
    /// to a join that is worth the device, which a trip to the host and back would only slow.
    #[recursive::recursive]
    pub fn place(&self, tree: &mut Tree, mut is_wanted: bool) -> Result<Vec<Verdict>> {
        let is_optional = tree
            .candidate
            .as_ref()
            .is_some_and(Candidate::has_several_inputs);
        let is_join = is_optional && !is_union(&tree.stock);
        let is_candidate = |tree: &Tree| tree.candidate.is_some();
        let wants = match &tree.candidate {
            Some(_) => {
                is_wanted
                    || (is_join
                        && self.mode == Mode::Auto
                        && pays(&Origin::of(tree, is_candidate), None, false).is_ok())
            }
            None => {
                is_wanted && (only_passes_rows(&tree.stock) || tree.stock.is::<AggregateExec>())
            }
        };
        is_wanted &= tree.candidate.is_some();
        let mut verdicts = Vec::new();
        for child in &mut tree.children {
            verdicts.extend(self.place(child, wants)?);
        }
        let Some(candidate) = &tree.candidate else {
            return Ok(verdicts);
        };
        let (operator, mut is_excused) = (&candidate.found.operator, is_optional);
        let mut outcome = self.choose(tree, candidate, is_wanted, &mut is_excused);
        if outcome.is_ok()
            && let Err(error) = Device::probe(self.gpu.ordinal)
        {
            if self.mode != Mode::Auto && self.report.is_none() && !is_optional {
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
            let offered = tree.feeds().filter_map(|(_, source)| {
                source.below_steps().stock.downcast_ref::<CudaScanExec>()
            });
            let read = placed
                .as_ref()
                .map_or(&[][..], |placed| &placed.origin.pins);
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
        tree: &Tree,
        candidate: &Candidate,
        is_wanted: bool,
        is_excused: &mut bool,
    ) -> Lowered<(Placed, String)> {
        let (found, refuse) = (&candidate.found, |reason: &str| {
            Err(Unsupported(reason.into()))
        });
        if found
            .inputs
            .iter()
            .any(|input| input.boundedness().is_unbounded())
            && !found.is_sorted
        {
            return refuse("its input is unbounded");
        }
        let (mut inputs, mut has_device_input, mut has_device_child) = (Vec::new(), false, false);
        for (feed, source) in tree.feeds() {
            let supply = offer(source).filter(|_| candidate.can_take_on_device(feed));
            has_device_input |= supply.is_some();
            has_device_child |= supply.is_some() && source.placed.is_some();
            inputs.push(Input {
                supply: supply.unwrap_or_else(|| feed.input.supply.clone()),
                ..feed.input.clone()
            });
        }
        if is_union(&found.node) && !has_device_input {
            return refuse("none of its inputs is on the device");
        }
        let is_resident = has_device_input && inputs.iter().all(|input| input.supply.is_resident);
        if let Some(reason) = found.stops_early.filter(|_| !is_resident) {
            return refuse(reason);
        }
        let origin = Origin::of(tree, |source| offer(source).is_some());
        if candidate.has_several_inputs() {
            if tree.reading.needs.order && found.node.output_ordering().is_some() {
                return refuse("the order of its input is needed above it");
            }
        } else if streams(&found.node)
            && !found.is_sorted
            && !is_resident
            && self.keeps_streaming(&found.node, tree.reading, &origin)
        {
            *is_excused = true;
            return refuse("its input is sorted by some of its keys, so the CPU streams");
        }
        let reason = match self.mode {
            Mode::Off => return refuse("cuda.mode is off"),
            Mode::Always => "cuda.mode is always".into(),
            Mode::Strict => "cuda.mode is strict".into(),
            Mode::Auto if has_device_child => "its input is on the device".into(),
            Mode::Auto => {
                let may_pin = !self.report.is_some_and(Report::has_unread_pins);
                match pays(&origin, found.operator.is_light(), may_pin) {
                    Err(_)
                        if is_wanted
                            && !origin.has_unknown_rows
                            && (candidate.has_several_inputs() || !origin.pins.is_empty()) =>
                    {
                        "its rows go to a large join".into()
                    }
                    reason => reason?,
                }
            }
        };
        let pipeline = Pipeline::bind(Arc::clone(&found.operator), inputs)?;
        compiles_soon(self.mode, pipeline.bound.compile_seconds())?;
        Ok((Placed { pipeline, origin }, reason))
    }

    /// Whether `node`, which streams from sorted input, stays on the CPU, as the device would gather all its rows.
    fn keeps_streaming(&self, node: &Plan, reading: Reading, origin: &Origin) -> bool {
        match self.mode {
            Mode::Strict => {
                reading.may_stop && (origin.has_unknown_rows || origin.host_rows > self.batch_rows)
            }
            // Restoring an order takes a sort on the host, and so memory that stock does not need.
            Mode::Always => {
                reading.may_stop || reading.needs.order || node.is::<BoundedWindowAggExec>()
            }
            Mode::Auto | Mode::Off => self.mode == Mode::Auto,
        }
    }
}

/// Why the device is faster on the rows of `origin`, or why not. `is_light` says why the CPU does the
/// work about as fast as it copies them, if it does. A pin is advised only if `may_pin`.
fn pays(origin: &Origin, is_light: Option<&str>, may_pin: bool) -> Lowered<String> {
    let refuse = |reason: String| Err(Unsupported(reason));
    let is_pinned = origin.pinned_rows >= LEAST_PINNED_ROWS
        || (!origin.pins.is_empty() && origin.host_rows == 0);
    let (rows, least, place) = match is_pinned {
        true => (origin.pinned_rows, LEAST_PINNED_ROWS, "pinned"),
        false => (origin.host_rows, LEAST_HOST_ROWS, "on the host"),
    };
    let rows = Some(rows).filter(|rows| *rows >= least || !origin.has_unknown_rows);
    match (rows, is_light.filter(|_| !is_pinned)) {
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
