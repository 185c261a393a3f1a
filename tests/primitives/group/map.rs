use std::collections::BTreeMap;
use std::fmt::Debug;

use datafusion_cuda::primitives::Counter::{GlobalTable, Partitioned, SharedTable, TableGrowths};
use datafusion_cuda::primitives::{
    Counter, DeviceVec, Element, Error, HashMap, Min, Operator, Stream, Sum,
};
use rand::Rng;

use super::{Cover, Product, Span};
use crate::{seeded, size, stream};

/// A map, and what it should hold.
struct Checked<K, V, O> {
    map: HashMap<K, V, O>,
    reference: BTreeMap<K, V>,
    combine: fn(V, V) -> V,
}

impl<K: Element + Ord + Debug, V: Element + PartialEq + Debug, O: Operator<V>> Checked<K, V, O> {
    fn new(operator: O, combine: fn(V, V) -> V) -> Self {
        Self {
            map: HashMap::new(operator),
            reference: BTreeMap::new(),
            combine,
        }
    }

    /// Inserts on a new stream, checks the whole map, and returns what the stream counted.
    fn insert(&mut self, pairs: impl Iterator<Item = (K, V)>) -> Vec<Counter> {
        let stream = stream();
        let (keys, values): (Vec<_>, Vec<_>) = pairs.unzip();
        let (on_device, values_on_device) = (upload(&stream, &keys), upload(&stream, &values));
        let outcome = self
            .map
            .insert_or_apply(&stream, &on_device, &values_on_device);
        outcome.unwrap();
        for (key, value) in keys.into_iter().zip(values) {
            let apply = |held: &mut V| *held = (self.combine)(*held, value);
            self.reference.entry(key).and_modify(apply).or_insert(value);
        }
        let (keys, values) = download(&stream, self.map.retrieve_all(&stream).unwrap());
        assert_eq!(self.map.len(), self.reference.len());
        assert!(keys.into_iter().zip(values).collect::<BTreeMap<_, _>>() == self.reference);
        let counters = [SharedTable, Partitioned, GlobalTable, TableGrowths].into_iter();
        counters
            .filter(|counter| stream.count(*counter) > 0)
            .collect()
    }

    fn find(&self, keys: &[K], identity: V) {
        let stream = stream();
        let answer = self.map.find(&stream, &upload(&stream, keys)).unwrap();
        let (values, found) = download(&stream, answer);
        for (i, key) in keys.iter().enumerate() {
            let expected = self.reference.get(key).map_or((identity, 0), |v| (*v, 1));
            assert_eq!((values[i], found[i]), expected, "{key:?}");
        }
    }
}

fn upload<T: Element>(stream: &Stream, values: &[T]) -> DeviceVec<T> {
    DeviceVec::from_slice(stream, values).unwrap()
}

fn download<A: Element, B: Element>(
    stream: &Stream,
    (a, b): (DeviceVec<A>, DeviceVec<B>),
) -> (Vec<A>, Vec<B>) {
    (a.to_vec(stream).unwrap(), b.to_vec(stream).unwrap())
}

fn sums<K: Element + Ord + Debug>() -> Checked<K, i64, Sum> {
    Checked::new(Sum, i64::wrapping_add)
}

/// `rows` keys, each from its row's number and a random word, with random values.
fn pairs<K>(rows: usize, key: impl Fn(u64, u64) -> K) -> impl Iterator<Item = (K, i64)> {
    let mut random = seeded(rows as u64);
    (0..rows as u64).map(move |row| (key(row, random.random()), random.random()))
}

/// Enough rows to fill every shared table, and to be partitioned.
fn many_rows() -> usize {
    size(100_000, 2_400_000)
}

fn no_key_is_reserved<K: Element + Ord + Debug>(special: [K; 4], other: fn(u64) -> K) {
    for (rows, strategy) in [(1000, GlobalTable), (40_000, SharedTable)] {
        let mut map = sums();
        map.find(&special, 0);
        let taken = map.insert(pairs(rows, |_, random| special[random as usize % 4]));
        assert_eq!(taken, [strategy]);
        map.find(&[&special[..], &[other(5)]].concat(), 0);
    }
    let key = |row, random| {
        special
            .get(row as usize % 5000)
            .map_or(other(random), |key| *key)
    };
    let mut map = sums();
    assert_eq!(
        map.insert(pairs(many_rows(), key)),
        [SharedTable, Partitioned]
    );
    map.find(&[&special[..], &[other(5)]].concat(), 0);
}

#[test]
fn no_64_bit_key_is_reserved() {
    no_key_is_reserved([0, -1, i64::MIN, i64::MAX], |word| word as i64);
}

#[test]
fn no_32_bit_key_is_reserved() {
    no_key_is_reserved([0, -1, i32::MIN, i32::MAX], |word| word as i32);
}

#[test]
fn narrow_keys_index_the_shared_table() {
    for (keys, step) in [(3, 1), (1500, 1), (256, 256), (2, 65_535)] {
        let taken = sums().insert(pairs(40_000, |_, random| (random % keys * step) as u16));
        assert_eq!(taken, [SharedTable]);
    }
}

#[test]
fn shared_tables_adapt_to_any_few_keys() {
    for keys in [1, 2, 33, 128, 1000, 2500] {
        let taken = sums().insert(pairs(size(100_000, 400_000), |_, random| {
            (random % keys) << 44
        }));
        assert_eq!(taken, [SharedTable], "{keys} keys");
    }
}

#[test]
fn sorted_keys_are_flushed_as_they_pass() {
    let taken = sums().insert(pairs(size(400_000, 1_500_000), |row, _| row / 20));
    assert_eq!(taken, [SharedTable, TableGrowths]);
}

#[test]
fn the_strategy_changes_when_the_keys_do() {
    let few = many_rows() as u64 / 3;
    let key = |row, random| if row < few { random % 7 } else { random };
    let taken = sums().insert(pairs(many_rows(), key));
    assert!(taken.starts_with(&[SharedTable, Partitioned]), "{taken:?}");
}

#[test]
fn a_block_with_too_many_keys_goes_on_in_the_global_table() {
    // Too few rows to partition.
    let rows = size(45_000, 2_000_000);
    let taken = sums().insert(pairs(rows, |_, random| random));
    assert_eq!(taken, [SharedTable, GlobalTable, TableGrowths]);
}

#[test]
fn a_map_grows_and_passes_between_streams_and_strategies() {
    let mut map = sums();
    assert_eq!(map.insert(pairs(0, |row, _| row)), []);
    assert_eq!(map.insert(pairs(1, |row, _| row)), [GlobalTable]);
    let taken = map.insert(pairs(20_000, |row, _| row * 3));
    assert_eq!(taken, [GlobalTable, TableGrowths]);
    let keys = many_rows() as u64;
    assert!(
        map.insert(pairs(many_rows(), |row, _| row))
            .contains(&Partitioned)
    );
    let taken = map.insert(pairs(many_rows(), |_, random| random % (keys * 2)));
    assert_eq!(taken, [Partitioned]);
    map.find(&(keys - 500..keys + 500).collect::<Vec<_>>(), 0);
    assert_eq!(map.insert(pairs(500, |row, _| row * 7)), [GlobalTable]);
}

#[test]
fn skewed_keys_are_partitioned() {
    let rows = many_rows() as u64;
    let shapes: [&dyn Fn(u64, u64) -> u64; 5] = [
        &|_, random| if random % 3 == 0 { 42 } else { random },
        &|_, random| 1e18_f64.powf(random as f64 / u64::MAX as f64) as u64,
        &|row, _| row * 2 / 3,
        &|row, random| if row > rows * 3 / 4 { 0 } else { random },
        &|row, _| row << 40,
    ];
    for (shape, key) in shapes.into_iter().enumerate() {
        let taken = sums().insert(pairs(many_rows(), key));
        assert_eq!(taken, [SharedTable, Partitioned], "shape {shape}");
    }
}

#[test]
fn keys_that_defeat_partitioning_end_in_the_global_table() {
    // The kernels' hash of a one-word key.
    let step = |word: u64, factor: u64| (word ^ word >> 32).wrapping_mul(factor);
    let hash = |key| step(step(key, 0x9e37_79b9_7f4a_7c15), 0xd6e8_feb8_6659_fd93);
    // The first overflow some parts. The second miss the part that is sampled.
    for hashes in [0..u64::MAX / 8, u64::MAX / 64..u64::MAX] {
        let keys = (0..).filter(|key| hashes.contains(&hash(*key)));
        let taken = sums().insert(keys.zip(1..).take(many_rows()));
        assert_eq!(taken, [SharedTable, GlobalTable, TableGrowths]);
    }
}

/// Checks an operator under each strategy, with one key holding a quarter of the rows.
fn under_every_strategy<K: Element + Ord + Debug, V: Element + PartialEq + Debug>(
    mut map: Checked<K, V, impl Operator<V>>,
    key: fn(u32) -> K,
    value: fn(u32) -> V,
) {
    for (rows, keys, strategy) in [
        (1000, 50, GlobalTable),
        (33_000, 50, SharedTable),
        (33_000, 700, SharedTable),
        (many_rows(), u32::MAX, Partitioned),
    ] {
        let hot_or_not = |row, random| {
            if row % 4 == 0 {
                0
            } else {
                random as u32 % keys
            }
        };
        let pairs = pairs(rows, hot_or_not).map(|(k, v)| (key(k), value(v as u32)));
        assert!(map.insert(pairs).contains(&strategy), "{strategy:?}");
    }
}

#[test]
fn floats_add_under_contention() {
    let map = Checked::new(Sum, |a: f64, b| a + b);
    under_every_strategy(map, u64::from, |word| f64::from(word % 100) / 4.0);
}

#[test]
fn minimums_are_kept() {
    under_every_strategy(Checked::new(Min, i32::min), u64::from, |word| word as i32);
}

#[test]
fn an_operator_without_an_atomic_is_swapped_in() {
    under_every_strategy(
        Checked::new(Product, u32::wrapping_mul),
        u64::from,
        |word| word | 1,
    );
}

#[test]
fn keys_and_values_may_have_several_words() {
    let key = |word| Span {
        low: word / 2,
        high: 0,
        count: word % 2,
    };
    under_every_strategy(Checked::new(Cover, Span::cover), key, Span::of);
    Checked::new(Cover, Span::cover).find(&[key(1)], Span::EMPTY);
}

#[test]
fn each_key_needs_a_value() {
    let stream = stream();
    let (keys, values) = (upload(&stream, &[1_u64, 2]), upload(&stream, &[1_i64]));
    let outcome = HashMap::new(Sum).insert_or_apply(&stream, &keys, &values);
    assert!(matches!(outcome, Err(Error::InvalidInput(text)) if text.contains("2 keys and 1")));
}
