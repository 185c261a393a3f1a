//! Compares answers of any size, by checksums that allow for the last digits of floats.
//!
//! A row's hash covers all but its finite floats. Those are summed, with a weight from the hash, in
//! a bucket that the hash picks. So a value on the wrong row shows, and so does one wrong value
//! among 100 million.

use std::num::NonZero;
use std::thread;

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::compute::{
    SortColumn, cast, concat_batches, lexsort_to_indices, partition, take_record_batch,
};
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::common::Result;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use datafusion::logical_expr::{LogicalPlan, SortExpr};

const BUCKETS: usize = 1 << 16;
/// In a larger result, rows that tie must come in the same order.
const MOST_TIED_ROWS: usize = 1 << 17;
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

/// The `ORDER BY` that a query ends in.
pub struct Order {
    /// The columns of the result that it sorts by, unless it lacks one.
    keys: Option<Vec<usize>>,
    has_limit: bool,
}

impl Order {
    pub fn of(query: &LogicalPlan) -> Option<Self> {
        let (mut plan, mut has_limit) = (query, false);
        while let LogicalPlan::Limit(_) | LogicalPlan::Projection(_) = plan {
            has_limit |= matches!(plan, LogicalPlan::Limit(_));
            plan = plan.inputs()[0];
        }
        let LogicalPlan::Sort(sort) = plan else {
            return None;
        };
        let column = |key: &SortExpr| query.schema().maybe_index_of_column(key.expr.try_as_col()?);
        Some(Self {
            keys: sort.expr.iter().map(column).collect(),
            has_limit,
        })
    }

    /// The rows of `batches` with those that tie in one order, and with only the keys of those that tie at a limit.
    fn settled(&self, batches: &[RecordBatch]) -> Result<Option<Vec<RecordBatch>>> {
        let count: usize = batches.iter().map(RecordBatch::num_rows).sum();
        let Some(keys) = self
            .keys
            .as_ref()
            .filter(|_| (1..=MOST_TIED_ROWS).contains(&count))
        else {
            return Ok(None);
        };
        let rows = concat_batches(&batches[0].schema(), batches)?;
        let (mut ties, mut settled) = (
            partition(rows.project(keys)?.columns())?.ranges(),
            Vec::new(),
        );
        let last = ties.pop_if(|_| self.has_limit);
        for tie in ties {
            let rows = rows.slice(tie.start, tie.len());
            let columns = rows.columns().iter().map(|values| SortColumn {
                values: values.clone(),
                options: None,
            });
            let order = lexsort_to_indices(&Vec::from_iter(columns), None)?;
            settled.push(take_record_batch(&rows, &order)?);
        }
        if let Some(last) = last {
            settled.push(rows.slice(last.start, last.len()).project(keys)?);
        }
        Ok(Some(settled))
    }
}

impl Checksum {
    /// In an `order`, each row's position counts too.
    pub fn new(batches: &[RecordBatch], order: Option<&Order>) -> Result<Self> {
        let settled = order
            .map(|order| order.settled(batches))
            .transpose()?
            .flatten();
        let (batches, ordered) = (settled.as_deref().unwrap_or(batches), order.is_some());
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
