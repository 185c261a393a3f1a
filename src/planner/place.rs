//! The second pass: decides, from the bottom up, which candidates run on the device, and binds them.

use std::any::Any;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::unnest::UnnestExec;
use datafusion::physical_plan::windows::BoundedWindowAggExec;

use super::Report;
use super::cost::Machine;
use super::origin::Origin;
use super::recognise::{Candidate, Tree, is_union, only_passes_rows};
use super::streaming::{Reading, streams};
use crate::codegen::{Input, InputLayout, Lowered, Step, Unsupported};
use crate::device::Device;
use crate::operators::Window;
use crate::pipeline::{DeviceOperator, Gpu, Pipeline, Plan};
use crate::plan::{Cost, CudaScanExec, Scope, chain};
use crate::settings::Mode;

/// Where one operator or scan of a query runs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// `"aggregate"`, `"top-k"`, `"join"`, `"sort"`, `"window"`, `"union"`, `"unnest"`, `"limit"`, `"filter"` or `"scan"`.
    pub operator: String,
    /// Its keys and its functions, or its order and its limit.
    pub detail: String,
    /// Whether it runs on the GPU.
    pub on_device: bool,
    /// Why it runs where it does.
    pub reason: String,
    /// The expressions that stock DataFusion computes for it, although it runs on the GPU.
    pub cpu_expressions: Vec<String>,
}

impl Placement {
    pub(super) fn on_cpu(operator: &str, detail: String, reason: String) -> Self {
        Self {
            operator: operator.into(),
            detail,
            on_device: false,
            reason,
            cpu_expressions: Vec::new(),
        }
    }

    /// Whether the short form of `cuda_explain` lists it.
    pub(crate) fn is_major(&self) -> bool {
        ["aggregate", "top-k", "join", "sort", "window"].contains(&&*self.operator)
    }
}

pub(super) struct Verdict {
    pub placement: Placement,
    /// Whether `strict` allows it on the CPU: it is optional, or on the device the query might never end.
    pub is_excused: bool,
}

/// A candidate that runs on the device.
pub(super) struct Placed {
    pub pipeline: Pipeline,
    pub origin: Origin,
    pub cost: Cost,
}

/// How the rows of `tree` lie on the device, if it offers them there.
fn offer(tree: &Tree) -> Option<InputLayout> {
    if let Some(scan) = tree.stock.downcast_ref::<CudaScanExec>() {
        return Some(scan.resident());
    }
    if let Some(offer) = tree.offer() {
        return Some(offer.output_layout());
    }
    let (candidate, placed) = (tree.candidate.as_ref()?, tree.placed.as_ref()?);
    let found = &candidate.found;
    // Stock nodes stay above the device's: a join's limit, or the projections that were below a merge.
    let is_covered = (candidate.has_several_inputs() && found.node.fetch().is_some())
        || !chain(&tree.stock)
            .take(2)
            .any(|node| Arc::ptr_eq(node, &found.node));
    let layout = placed.pipeline.bound.output_layout();
    layout.filter(|_| found.scope == Scope::Whole && !is_covered)
}

/// The inputs that `candidate`, which is that of `tree`, would have, and the sources whose rows it takes on the device.
fn inputs_of<'a>(tree: &'a Tree, candidate: &Candidate) -> (Vec<Input>, Vec<&'a Tree>) {
    let mut taken = Vec::new();
    let inputs = tree.feeds().map(|(feed, source)| {
        let mut input = feed.input.clone();
        if let Some(scan) = source.offer().map(|offer| &offer.scan) {
            input.schema = Arc::clone(&scan.schema);
            input.steps.splice(..0, scan.steps.iter().cloned());
        }
        let layout = offer(source).filter(|_| candidate.can_take_on_device(feed));
        if layout.is_some() {
            taken.push(source);
        }
        Input {
            layout: layout.unwrap_or(input.layout),
            ..input
        }
    });
    (inputs.collect(), taken)
}

/// Whether the candidate of `tree`, if it has one, is within the limits of a kernel with the steps of its scans.
fn binds_with_scans(tree: &Tree) -> bool {
    let steps = tree
        .feeds()
        .filter_map(|(_, source)| source.offer())
        .flat_map(|offer| &offer.scan.steps);
    let computes = steps.flat_map(Step::computations).next().is_some();
    let candidate = tree.candidate.as_ref().filter(|_| computes);
    candidate.is_none_or(|candidate| {
        let (inputs, _) = inputs_of(tree, candidate);
        candidate.found.operator.bind(&inputs).is_ok()
    })
}

/// Leaves the scan that feeds a candidate through `tree` to the CPU.
fn withdraw_scan(mut tree: &mut Tree) {
    while tree.candidate.is_none() && tree.children.len() == 1 {
        tree = &mut tree.children[0];
    }
    if tree.offer().is_some() {
        tree.scan = Some(Err(Unsupported(
            "its expressions do not fit in the kernel of the operator above".into(),
        )));
    }
}

pub(super) struct Placer<'a> {
    pub gpu: &'a Gpu,
    pub mode: Mode,
    /// Whether the plan is a stage, whose orders and partitions no node here can restore.
    pub is_stage: bool,
    pub batch_rows: usize,
    pub machine: Machine,
    pub report: Option<&'a Report>,
}

impl Placer<'_> {
    /// Places the candidates of `tree`, and says why, from the top down. `is_wanted` says that its rows go
    /// to a join that is worth the device, which a trip to the host and back would only slow.
    #[recursive::recursive]
    pub fn place(&self, tree: &mut Tree, mut is_wanted: bool) -> Result<Vec<Verdict>> {
        let is_join = tree
            .candidate
            .as_ref()
            .is_some_and(Candidate::has_several_inputs)
            && !is_union(&tree.stock);
        let is_candidate = |tree: &Tree| tree.candidate.is_some();
        let wants = match &tree.candidate {
            Some(candidate) => {
                is_wanted
                    || (is_join
                        && self.mode == Mode::Auto
                        && self
                            .pays(
                                &Origin::of(tree, self.machine, is_candidate),
                                &*candidate.found.operator,
                            )
                            .is_ok())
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
        if self.mode != Mode::Auto && !binds_with_scans(tree) {
            tree.children.iter_mut().for_each(withdraw_scan);
        }
        let Some(candidate) = &tree.candidate else {
            verdicts.splice(
                ..0,
                tree.left_over.clone().map(|placement| Verdict {
                    placement,
                    is_excused: self.is_stage || (tree.reading.may_stop && streams(&tree.stock)),
                }),
            );
            return Ok(verdicts);
        };
        let operator = &candidate.found.operator;
        let (is_optional, mut is_excused) = (operator.is_optional(), operator.is_optional());
        let mut outcome = self.choose(tree, candidate, is_wanted, &mut is_excused);
        if outcome.is_ok()
            && let Err(error) = Device::probe(
                self.gpu.ordinal,
                self.mode != Mode::Auto || self.report.is_some(),
            )
        {
            if self.mode != Mode::Auto && self.report.is_none() && !is_optional {
                return Err(error.into());
            }
            if self.mode == Mode::Auto {
                Gpu::warn(&error);
            }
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
        let (inputs, taken) = inputs_of(tree, candidate);
        let has_device_input = !taken.is_empty();
        let has_device_child = taken.iter().any(|source| source.placed.is_some());
        if (is_union(&found.node) || only_passes_rows(&found.node) || found.node.is::<UnnestExec>())
            && !has_device_input
        {
            return refuse("none of its inputs is on the device");
        }
        let is_resident = has_device_input && inputs.iter().all(|input| input.layout.is_resident);
        if let Some(reason) = found.stops_early.filter(|_| !is_resident) {
            return refuse(reason);
        }
        let origin = Origin::of(tree, self.machine, |source| offer(source).is_some());
        let cost = self.machine.cost(&origin.cost, &*found.operator);
        if candidate.has_several_inputs() {
            if let Some(obstacle) = &candidate.obstacle {
                *is_excused |= self.is_stage || tree.reading.may_stop;
                return refuse(obstacle);
            }
        } else if (&*found.operator as &dyn Any).is::<Window>() {
            let may_stop = tree.reading.may_stop;
            if streams(&found.node) && (may_stop || (!is_resident && self.mode != Mode::Strict)) {
                *is_excused = may_stop;
                return refuse("its input is in order already, so the CPU streams");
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
            // A query finds this out when it starts.
            Mode::Auto if self.report.is_some() && origin.pins.is_empty() && self.gpu.is_full() => {
                return refuse("the card has next to no memory for it");
            }
            Mode::Auto => {
                let is_helped = is_wanted
                    && origin.unknown_rows.is_none()
                    && (candidate.has_several_inputs() || has_device_input);
                match self.pays(&origin, &*found.operator) {
                    Ok(reason) => reason,
                    Err(_) if has_device_child => "its input is on the device".into(),
                    Err(_) if is_helped => "its rows go to a large join".into(),
                    Err(refusal) => return Err(refusal),
                }
            }
        };
        let pipeline = Pipeline::bind(Arc::clone(&found.operator), inputs)?;
        Ok((
            Placed {
                pipeline,
                origin,
                cost,
            },
            reason,
        ))
    }

    /// Why the device is faster at `operator` over the rows of `origin`, or why not.
    fn pays(&self, origin: &Origin, operator: &dyn DeviceOperator) -> Lowered<String> {
        let Cost { on_cpu, on_device } = self.machine.cost(&origin.cost, operator);
        let (rows, ms) = (origin.cost.rows, |seconds: f64| {
            format!(
                "{:.*} ms",
                if seconds < 0.01 { 2 } else { 0 },
                seconds * 1e3
            )
        });
        let estimates = format!(
            "about {rows} rows should take {} on the GPU and {} on the CPU",
            ms(on_device),
            ms(on_cpu)
        );
        let may_pin = origin.pins.is_empty() && !self.report.is_some_and(Report::has_unread_pins);
        let advice = match may_pin && (origin.host_rows > 0 || origin.has_uncached_scan) {
            true => ". Pin the table",
            false => "",
        };
        Err(Unsupported(
            match (operator.is_light(), &origin.unknown_rows) {
                _ if on_device < on_cpu => return Ok(estimates),
                (Some(why), _) if !origin.is_small(on_cpu) => {
                    format!(
                        "{why}, so the CPU is done before the rows are copied: {estimates}{advice}"
                    )
                }
                (_, Some(source)) => {
                    let advice = if may_pin {
                        "Pin the table, or run"
                    } else {
                        "Run"
                    };
                    format!(
                        "the size of its input, from {source}, is not known. {advice} SET cuda.mode = 'always'"
                    )
                }
                _ if origin.is_small(on_cpu) => format!("its input is small: {estimates}"),
                _ => format!("reading its input is most of the work: {estimates}{advice}"),
            },
        ))
    }

    /// Whether `node`, which streams from sorted input, stays on the CPU, as the device would gather all its rows.
    fn keeps_streaming(&self, node: &Plan, reading: Reading, origin: &Origin) -> bool {
        match self.mode {
            Mode::Strict => {
                reading.may_stop
                    && (origin.unknown_rows.is_some() || origin.host_rows > self.batch_rows)
            }
            // Restoring an order takes a sort on the host, and so memory that stock does not need.
            Mode::Always => {
                reading.may_stop || reading.needs.order || node.is::<BoundedWindowAggExec>()
            }
            Mode::Auto | Mode::Off => self.mode == Mode::Auto,
        }
    }
}
