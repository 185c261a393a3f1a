//! Compares answers of any size, by checksums that allow for the last digits of floats.
//!
//! A row's hash covers all but its finite floats. Those are summed, with a weight from the hash, in
//! a bucket that the hash picks. So a value on the wrong row shows, and so does one wrong value
//! among 100 million.

use std::num::NonZero;
use std::thread;

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::common::Result;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use datafusion::logical_expr::LogicalPlan;

const BUCKETS: usize = 1 << 16;
const RELATIVE_TOLERANCE: f64 = 1e-9;
const ABSOLUTE_TOLERANCE: f64 = 1e-12;

#[derive(Clone, Copy, Default)]
struct Bucket {
    hashes: u64,
    sum: f64,
    magnitude: f64,
}

pub struct Checksum {
    buckets: Vec<Bucket>,
}

/// Whether the query ends in `ORDER BY`.
pub fn is_ordered(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Sort(_) => true,
        LogicalPlan::Limit(_) | LogicalPlan::Projection(_) => is_ordered(plan.inputs()[0]),
        _ => false,
    }
}

impl Checksum {
    /// If `ordered`, each row's position counts too.
    pub fn new(batches: &[RecordBatch], ordered: bool) -> Result<Self> {
        let mut rows = 0;
        let numbered: Vec<_> = batches
            .iter()
            .map(|batch| {
                rows += batch.num_rows();
                (batch, ordered.then_some(rows - batch.num_rows()))
            })
            .collect();
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let share = numbered.len().div_ceil(cores).max(1);
        thread::scope(|scope| {
            let threads: Vec<_> = numbered
                .chunks(share)
                .map(|share| scope.spawn(|| Self::of_share(share)))
                .collect();
            let mut total = Self::of_share(&[])?;
            for thread in threads {
                let share = thread.join().expect("a checksum panicked")?;
                for (total, bucket) in total.buckets.iter_mut().zip(share.buckets) {
                    total.hashes = total.hashes.wrapping_add(bucket.hashes);
                    total.sum += bucket.sum;
                    total.magnitude += bucket.magnitude;
                }
            }
            Ok(total)
        })
    }

    pub fn matches(&self, other: &Self) -> bool {
        self.buckets.iter().zip(&other.buckets).all(|(a, b)| {
            let tolerance = RELATIVE_TOLERANCE * a.magnitude + ABSOLUTE_TOLERANCE;
            a.hashes == b.hashes && (a.sum == b.sum || (a.sum - b.sum).abs() <= tolerance)
        })
    }

    fn of_share(batches: &[(&RecordBatch, Option<usize>)]) -> Result<Self> {
        let mut buckets = vec![Bucket::default(); BUCKETS];
        for (batch, first_row) in batches {
            let (floats, exact): (Vec<_>, Vec<_>) = batch
                .columns()
                .iter()
                .partition(|column| column.data_type().is_floating());
            let floats = floats.iter().map(|column| cast(column, &DataType::Float64));
            let floats = floats.collect::<std::result::Result<Vec<_>, _>>()?;
            let floats: Vec<_> = floats
                .iter()
                .map(|column| column.as_primitive::<Float64Type>())
                .collect();

            let mut hashes = vec![0; batch.num_rows()];
            if let Some(first) = first_row {
                hashes = (*first..).take(hashes.len()).map(|n| n as u64).collect();
            }
            for column in exact {
                let mut own = vec![0; hashes.len()];
                create_hashes([column], &RandomState::default(), &mut own)?;
                for (hash, own) in hashes.iter_mut().zip(own) {
                    *hash = mix(*hash, own);
                }
            }
            for column in &floats {
                for (hash, value) in hashes.iter_mut().zip(*column) {
                    *hash = mix(*hash, kind(value));
                }
            }

            let bucket = |hash: u64| hash as usize % BUCKETS;
            for &hash in &hashes {
                let bucket = &mut buckets[bucket(hash)];
                bucket.hashes = bucket.hashes.wrapping_add(hash);
            }
            for (number, column) in floats.iter().enumerate() {
                for (&hash, value) in hashes.iter().zip(*column) {
                    let hash = mix(hash, number as u64);
                    let weight = 0.5 + (hash >> 40) as f64 / (1 << 25) as f64;
                    let term = weight * value.filter(|v| v.is_finite()).unwrap_or(0.0);
                    buckets[bucket(hash)].sum += term;
                    buckets[bucket(hash)].magnitude += term.abs();
                }
            }
        }
        Ok(Self { buckets })
    }
}

/// Tells apart the floats that cannot be summed.
fn kind(value: Option<f64>) -> u64 {
    match value {
        None => 1,
        Some(value) if value.is_nan() => 2,
        Some(value) if value.is_infinite() => value.to_bits(),
        Some(_) => 3,
    }
}

fn mix(hash: u64, value: u64) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let product = u128::from(hash.wrapping_add(ODD).wrapping_mul(ODD) ^ value) * u128::from(ODD);
    (product >> 64) as u64 ^ product as u64
}
