//! What `auto` goes by: an estimate of a subtree's time on the CPU, and on the device.
//!
//! The device's share goes by the rates of the card at hand, and the CPU's by those of a Xeon core. They need only be
//! right to within about two times, since the two estimates are close only where the choice matters little.

use datafusion::arrow::datatypes::Schema;

use crate::column::Kind;
use crate::device::Rates;
use crate::pipeline::{DeviceOperator, Gpu};
use crate::plan::{Cost, ScanPlan};
use crate::source::Work;

/// The seconds that the host takes however few the rows, if they are resident, uploaded, or decoded.
const RESIDENT_SECONDS: f64 = 0.1e-3;
const UPLOAD_SECONDS: f64 = 2.3e-3;
const DECODE_SECONDS: f64 = 3.9e-3;
/// The launches that an input takes beside that.
const LAUNCHES: f64 = 10.;
/// The device works on several inputs at once, so a further one adds only this part of its own.
const OVERLAP: f64 = 0.25;
/// Nanoseconds of one core: to open a file for stock, and for the device, which also asks the store about it.
const STOCK_FILE: f64 = 150e3;
const DEVICE_FILE: f64 = 300e3;
/// To read a row of a pin's table, of which nothing is known.
const PINNED_ROW: f64 = 10.;
/// To pass over a byte in a light operator and in any other, which also takes a time for each row and expression.
const LIGHT_BYTE: f64 = 0.15;
const BYTE: f64 = 0.3;
const ROW: f64 = 12.;
const EXPRESSION: f64 = 4.;
/// To try a pair of rows in a nested loop.
const PAIR: f64 = 10.;
/// A nested value is taken for so many bytes.
const NESTED_BYTES: usize = 128;
/// An interpreted row takes the device as long as reading so many bytes of its memory, and a decoded byte as so many.
const ROW_READS: f64 = 240.;
const DECODING_READS: f64 = 14.;
/// An operator that holds its rows needs at least so many times their bytes.
const HELD_COPIES: f64 = 2.;
/// Each time that rows fill the device's room takes as long as so many launches: if they stream, and if they also leave
/// and come back. The copies themselves take about as long as the CPU loses on so many rows.
const STREAMING_LAUNCHES: f64 = 1e3;
const SPILLING_LAUNCHES: f64 = 25e3;
/// A dynamic filter on sorted rows is expected to leave this part of them.
const PRUNED_SHARE: f64 = 1. / 4.;

#[derive(Clone, Copy)]
pub(super) struct Machine {
    cores: usize,
    rates: Rates,
    /// The session's limit. What other programs leave of the card may have changed by the time that a query runs.
    room: f64,
}

/// What some inputs cost. Times are in seconds.
#[derive(Clone, Copy, Default)]
pub(super) struct InputCost {
    pub rows: usize,
    /// The rows that operators see, and their bytes in Arrow.
    seen_rows: f64,
    bytes: f64,
    /// The bytes of the largest input, and whether an operator has been at any since.
    most_bytes: f64,
    pub is_reduced: bool,
    on_cpu: f64,
    on_device: Time,
}

#[derive(Clone, Copy, Default)]
struct Time {
    latency: f64,
    work: f64,
}

impl Time {
    fn plus(self, other: Self) -> Self {
        let (longer, shorter) = (
            self.latency.max(other.latency),
            self.latency.min(other.latency),
        );
        Self {
            latency: longer + OVERLAP * shorter,
            work: self.work + other.work,
        }
    }
}

impl InputCost {
    fn of(rows: usize, schema: &Schema, on_cpu: f64, on_device: Time) -> Self {
        let widths = schema.fields().iter().map(|field| match field.data_type() {
            nested if nested.is_nested() => NESTED_BYTES,
            flat => Kind::of(flat).map_or(0, Kind::bytes),
        });
        let bytes = rows as f64 * widths.sum::<usize>() as f64;
        Self {
            rows,
            seen_rows: rows as f64,
            bytes,
            most_bytes: bytes,
            is_reduced: false,
            on_cpu,
            on_device,
        }
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            rows: self.rows.saturating_add(other.rows),
            seen_rows: self.seen_rows + other.seen_rows,
            bytes: self.bytes + other.bytes,
            most_bytes: self.most_bytes.max(other.most_bytes),
            is_reduced: self.is_reduced || other.is_reduced,
            on_cpu: self.on_cpu + other.on_cpu,
            on_device: self.on_device.plus(other.on_device),
        }
    }
}

impl Machine {
    /// So many `cores` beside the card of `gpu`.
    pub fn new(cores: usize, gpu: &Gpu) -> Self {
        let device = gpu.device();
        Self {
            cores,
            room: gpu.budget.limit().unwrap_or(usize::MAX) as f64,
            rates: device.map_or(Rates::ASSUMED, |device| device.rates()),
        }
    }

    /// That of an input which takes the host a fixed number of `seconds`, and then some `work`.
    fn time(self, seconds: f64, work: f64) -> Time {
        Time {
            latency: seconds + LAUNCHES * self.rates.launch_seconds,
            work,
        }
    }

    /// The seconds of so many nanoseconds of work, in at most so many `segments`.
    fn seconds(self, nanoseconds: f64, segments: usize) -> f64 {
        nanoseconds / 1e9 / self.cores.min(segments).max(1) as f64
    }

    fn transfer(self, work: Work, segments: usize) -> f64 {
        self.seconds(work.staging, segments).max(
            work.link_bytes / self.rates.link
                + DECODING_READS * work.decoded_bytes / self.rates.memory,
        )
    }

    pub fn pinned(self, rows: usize, schema: &Schema) -> InputCost {
        InputCost::of(
            rows,
            schema,
            self.seconds(PINNED_ROW * rows as f64, usize::MAX),
            self.time(RESIDENT_SECONDS, 0.),
        )
    }

    /// Rows that stock nodes make either way.
    pub fn on_host(self, rows: usize, schema: &Schema) -> InputCost {
        let bytes = InputCost::of(rows, schema, 0., Default::default()).bytes;
        let work = self.transfer(Work::of_upload(bytes), usize::MAX);
        InputCost::of(rows, schema, 0., self.time(UPLOAD_SECONDS, work))
    }

    /// What a join with no key adds, as stock tries each pair of rows. The device is taken to try them too, though it searches a band.
    pub fn pairs(self, left: usize, right: usize) -> InputCost {
        let pairs = left as f64 * right as f64;
        InputCost {
            on_cpu: self.seconds(PAIR * pairs, usize::MAX),
            on_device: Time {
                latency: 0.,
                work: ROW_READS * pairs / self.rates.memory,
            },
            ..InputCost::default()
        }
    }

    pub fn scan(
        self,
        ScanPlan {
            scan, is_resident, ..
        }: &ScanPlan,
    ) -> InputCost {
        let (statistics, files) = (&scan.statistics, scan.statistics.files as f64);
        let share = if !statistics.pruned_by.is_empty() && !is_resident {
            PRUNED_SHARE
        } else {
            1.
        };
        let mut lacking = match statistics.columns.is_empty() {
            true => statistics.counting,
            false => Work::default(),
        };
        let mut stock = lacking.stock;
        for column in &statistics.columns {
            stock += column.work.stock;
            let work = match (&column.cached, column.is_encoded) {
                (Some(_), _) => continue,
                (None, true) => Work::of_upload(column.row_bytes * statistics.rows as f64),
                (None, false) => column.work,
            };
            lacking.staging += work.staging;
            lacking.link_bytes += work.link_bytes;
            lacking.decoded_bytes += work.decoded_bytes;
        }
        let opening = self.seconds(DEVICE_FILE * files, statistics.files);
        let latency = if statistics.is_decoded {
            DECODE_SECONDS
        } else {
            UPLOAD_SECONDS
        };
        let now = match *is_resident && scan.is_cached() {
            true => self.time(RESIDENT_SECONDS, opening),
            false => self.time(
                latency,
                opening + share * self.transfer(lacking, statistics.segments),
            ),
        };
        let share = share * statistics.stock_share;
        let on_cpu = self.seconds(STOCK_FILE * files, statistics.files)
            + self.seconds(share * stock, statistics.segments);
        let cost = InputCost::of(statistics.rows, &scan.schema, on_cpu, now);
        InputCost {
            seen_rows: share * cost.seen_rows,
            bytes: share * cost.bytes,
            most_bytes: share * cost.bytes,
            ..cost
        }
    }

    /// What it adds that `inputs` must go in many morsels, or leave the device and come back.
    fn past_the_limit(self, inputs: &InputCost, operator: &dyn DeviceOperator) -> f64 {
        let fills = inputs.bytes / self.room.max(1.);
        let held = Some(inputs.bytes - inputs.most_bytes)
            .filter(|others| *others > 0.)
            .unwrap_or(inputs.bytes);
        if operator.holds_input() && !inputs.is_reduced && HELD_COPIES * held > self.room {
            return SPILLING_LAUNCHES * fills * self.rates.launch_seconds;
        }
        STREAMING_LAUNCHES * (fills - 1.).max(0.) * self.rates.launch_seconds
    }

    pub fn cost(self, inputs: &InputCost, operator: &dyn DeviceOperator) -> Cost {
        let work = match operator.is_light() {
            Some(_) => LIGHT_BYTE * inputs.bytes,
            None => {
                BYTE * inputs.bytes
                    + inputs.seen_rows
                        * (ROW + EXPRESSION * operator.expressions().len().max(2) as f64)
            }
        };
        let on_device = inputs.on_device.latency
            + inputs.on_device.work
            + ROW_READS * inputs.seen_rows / self.rates.memory
            + self.past_the_limit(inputs, operator);
        Cost {
            on_cpu: inputs.on_cpu + self.seconds(work, usize::MAX),
            on_device,
        }
    }
}

/// Whether so many resident `rows` are too few for the device, even with a hundred expressions for each.
pub(super) fn never_pays(rows: usize, cores: usize) -> bool {
    let nanoseconds = rows as f64 * (PINNED_ROW + ROW + 100. * EXPRESSION);
    nanoseconds / 1e9 / (cores as f64) < RESIDENT_SECONDS
}
