//! The scalar reduction and the hash map. No case is told how many keys it has.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use datafusion_cuda::primitives::{DeviceVec, Element, HashMap, Sum, reduce};

use super::{Bench, Error};

/// How a row's key number, below the number of keys, follows from its position and from chance.
#[derive(Clone, Copy)]
enum Spread {
    Uniform,
    /// A key's share of the rows is about inversely proportional to its number.
    Zipf,
    /// Key 0 has 40% of the rows.
    Hot,
    Sorted,
}

/// A bijection from key numbers to keys, and back, so that the host's answer is an array.
type Coding<K> = (fn(u64) -> K, fn(K) -> u64);

pub const SPARSE: Coding<u64> = (
    |number| number.wrapping_mul(0xbf58_476d_1ce4_e5b9),
    |key| key.wrapping_mul(0x96de_1b17_3f11_9089),
);
const SPARSE_32: Coding<u32> = (
    |number| (number as u32).wrapping_mul(0x1ce4_e5b9),
    |key| key.wrapping_mul(0x3f11_9089).into(),
);
const HIGH_BITS: Coding<u64> = (u64::reverse_bits, u64::reverse_bits);

/// SplitMix64's output for a position.
pub fn random(position: usize) -> u64 {
    let word = (position as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

/// Never zero, so a key is present if its sum is not.
pub fn value(row: usize) -> u64 {
    1 + random(row + (1 << 60)) % 1_000_000
}

/// Calls `work` on every core, with a piece of `items` and the index of its first.
pub fn in_parallel<T: Send>(items: &mut [T], work: impl Fn(usize, &mut [T]) + Sync) {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let length = items.len().div_ceil(cores).max(1);
    thread::scope(|scope| {
        for (piece, items) in items.chunks_mut(length).enumerate() {
            let work = &work;
            scope.spawn(move || work(piece * length, items));
        }
    });
}

/// A column of keys, and the sum of the values for each key number.
struct Input<K> {
    keys: DeviceVec<K>,
    sums: Vec<AtomicU64>,
    decode: fn(K) -> u64,
}

impl<K: Element + Send> Input<K> {
    fn new(
        bench: &Bench,
        (rows, keys): (usize, usize),
        spread: Spread,
        (encode, decode): Coding<K>,
    ) -> Result<Self, Error> {
        let number = |row| match spread {
            Spread::Zipf => {
                (keys as f64).powf((random(row) >> 11) as f64 / 2_f64.powi(53)) as usize - 1
            }
            Spread::Hot if row % 5 < 2 => 0,
            Spread::Uniform | Spread::Hot => random(row) as usize % keys,
            Spread::Sorted => (row as u128 * keys as u128 / rows as u128) as usize,
        };
        let sums: Vec<_> = (0..keys).map(|_| AtomicU64::new(0)).collect();
        let mut column = vec![K::zeroed(); rows];
        in_parallel(&mut column, |first, column| {
            // Cores would contend for the first keys, so each has its own sums of those.
            let mut own = vec![0; keys.min(1 << 17)];
            for (row, key) in (first..).zip(column) {
                let number = number(row);
                *key = encode(number as u64);
                match own.get_mut(number) {
                    Some(sum) => *sum += value(row),
                    None => _ = sums[number].fetch_add(value(row), Relaxed),
                }
            }
            for (sum, own) in sums.iter().zip(own) {
                sum.fetch_add(own, Relaxed);
            }
        });
        Ok(Self {
            keys: DeviceVec::from_slice(&bench.stream, &column)?,
            sums,
            decode,
        })
    }

    fn time(
        &self,
        bench: &Bench,
        name: (&str, &str),
        values: &DeviceVec<u64>,
        new: impl Fn() -> HashMap<K, u64, Sum>,
    ) -> Result<(), Error> {
        let stream = &bench.stream;
        let work = || {
            let mut map = new();
            map.insert_or_apply(stream, &self.keys, values)?;
            Ok(map)
        };
        bench.time(name, work, |map| {
            let (keys, found) = map.retrieve_all(stream)?;
            let (mut keys, found) = (keys.to_vec(stream)?, found.to_vec(stream)?);
            let (sums, decode) = (&self.sums, self.decode);
            let present = sums.iter().filter(|sum| sum.load(Relaxed) > 0).count();
            assert_eq!(keys.len(), present, "{name:?}");
            in_parallel(&mut keys, |first, keys| {
                for (key, sum) in keys.iter().zip(&found[first..]) {
                    assert_eq!(*sum, sums[decode(*key) as usize].load(Relaxed), "{name:?}");
                }
            });
            let total: u64 = sums.iter().map(|sum| sum.load(Relaxed)).sum();
            assert_eq!(found.iter().sum::<u64>(), total, "{name:?}");
            Ok(())
        })
    }
}

/// The column of values, and its sum.
fn values(bench: &Bench, rows: usize) -> Result<(DeviceVec<u64>, u64), Error> {
    let mut column = vec![0; rows];
    in_parallel(&mut column, |first, column| {
        for (row, slot) in (first..).zip(column) {
            *slot = value(row);
        }
    });
    let sum = column.iter().sum();
    Ok((DeviceVec::from_slice(&bench.stream, &column)?, sum))
}

/// Shared memory first against the global table alone, by rows and keys.
fn compare_paths<K: Element + Send>(bench: &Bench, coding: Coding<K>) -> Result<(), Error> {
    let sizes = [4096, 32_768, 262_144, 2_000_000, 16_000_000];
    for rows in sizes.into_iter().filter(|rows| *rows <= bench.options.rows) {
        for keys in [1, 128, 1000, 10_000, 1_000_000] {
            let case = format!("paths_{}_{rows}_rows_{keys}_keys", K::NAME);
            // There are many of these, so they run only when a filter names them.
            if bench.options.filters.is_empty() || !bench.wants(&case) {
                continue;
            }
            let input = Input::new(bench, (rows, keys), Spread::Uniform, coding)?;
            let (values, _) = values(bench, rows)?;
            for (path, from) in [("shared", 0), ("global", usize::MAX)] {
                let new = || HashMap::new(Sum).with_shared_memory_from(from);
                input.time(bench, (&case, path), &values, new)?;
            }
        }
    }
    Ok(())
}

pub fn run(bench: &Bench) -> Result<(), Error> {
    let mut cases = Vec::new();
    for keys in [1, 128]
        .into_iter()
        .chain((3..=8).map(|power| 10_usize.pow(power)))
    {
        cases.push((format!("group_{keys}"), keys, Spread::Uniform, SPARSE));
    }
    for keys in [1000, 1_000_000, 100_000_000] {
        for (name, spread, coding) in [
            ("zipf", Spread::Zipf, SPARSE),
            ("hot", Spread::Hot, SPARSE),
            ("sorted", Spread::Sorted, SPARSE),
            ("high_bits", Spread::Uniform, HIGH_BITS),
        ] {
            cases.push((format!("group_{name}_{keys}"), keys, spread, coding));
        }
    }
    cases.retain(|case| bench.wants(&case.0));
    if bench.wants("reduce") || !cases.is_empty() {
        let (stream, rows) = (&bench.stream, bench.options.rows);
        let (values, sum) = values(bench, rows)?;
        if bench.wants("reduce") {
            let work = || reduce(stream, &values, Sum);
            bench.time(("reduce", "kernel"), work, |total| {
                assert_eq!(total.to_vec(stream)?, [sum]);
                Ok(())
            })?;
        }
        for (case, keys, spread, coding) in cases {
            let input = Input::new(bench, (rows, keys.min(rows.max(1))), spread, coding)?;
            input.time(bench, (&case, "kernel"), &values, || HashMap::new(Sum))?;
        }
    }
    compare_paths(bench, SPARSE_32)?;
    compare_paths(bench, SPARSE)
}
