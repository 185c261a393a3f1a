use std::collections::HashMap;
use std::fmt::Debug;
use std::hash::Hash;

use datafusion_cuda::primitives::Counter::{DenseJoin, HashedJoin, Partitioned, RepeatedKeys};
use datafusion_cuda::primitives::{Counter, DeviceVec, Element, Error, JoinTable, Max, Sum};
use rand::Rng;

use crate::{seeded, size, stream};

/// Checks the matches of `probes` in a table of `pairs`, and gives the strategies that built it.
fn check<K: Element + Eq + Hash + Debug>(pairs: &[(K, u64)], probes: &[K]) -> Vec<Counter> {
    let (building, probing) = (stream(), stream());
    let (keys, values): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
    let (keys, values) = (
        DeviceVec::from_slice(&building, &keys),
        DeviceVec::from_slice(&building, &values),
    );
    let table = JoinTable::new(&building, &keys.unwrap(), &values.unwrap()).unwrap();
    let mut reference = HashMap::<K, Vec<u64>>::new();
    pairs
        .iter()
        .for_each(|(key, value)| reference.entry(*key).or_default().push(*value));
    let of_probe = |(place, key)| {
        reference
            .get(key)
            .into_iter()
            .flatten()
            .map(move |value| (place, *value))
    };
    let mut expected = Vec::from_iter((0_u64..).zip(probes).flat_map(of_probe));

    let probes = DeviceVec::from_slice(&probing, probes).unwrap();
    let (places, values) = table.matches(&probing, &probes).unwrap();
    let places = places.to_vec(&probing).unwrap();
    assert!(places.is_sorted());
    let mut found = Vec::from_iter(places.into_iter().zip(values.to_vec(&probing).unwrap()));
    found.sort();
    expected.sort();
    assert!(
        found == expected,
        "{} matches, and not {}",
        found.len(),
        expected.len()
    );
    let sum = expected
        .iter()
        .fold(0_u64, |sum, pair| sum.wrapping_add(pair.1));
    assert_eq!(
        table
            .reduce(&probing, &probes, Sum)
            .unwrap()
            .to_vec(&probing)
            .unwrap(),
        [sum]
    );
    let counters = [DenseJoin, HashedJoin, Partitioned, RepeatedKeys].into_iter();
    counters
        .filter(|counter| building.count(*counter) > 0)
        .collect()
}

#[test]
fn dense_and_scattered_keys_with_and_without_repeats() {
    let (rows, mut random) = (size(5000, 1_000_000) as u64, seeded(1));
    for (step, strategy) in [(1, DenseJoin), (0x9e37_79b9_7f4a_7c15, HashedJoin)] {
        for (keys, widest) in [(rows, 1000), (rows, u64::MAX / 2), (rows / 7, 1000)] {
            let key = |number: u64| number.wrapping_sub(100).wrapping_mul(step);
            let pairs = Vec::from_iter(
                (0..rows).map(|row| (key(row % keys), random.random_range(0..widest))),
            );
            let probes = Vec::from_iter((0..rows).map(|_| key(random.random_range(0..2 * keys))));
            let expected = [strategy, RepeatedKeys];
            assert_eq!(
                check(&pairs, &probes),
                expected[..1 + usize::from(keys < rows)]
            );
        }
    }
}

#[test]
fn a_table_past_the_cache_is_built_by_regions() {
    let key = |number: u32| number.wrapping_mul(0x9e37_79b9);
    let pairs = Vec::from_iter((0..2_100_001).map(|row| (key(row), u64::from(row))));
    let probes = Vec::from_iter((0..2_200_000).step_by(7).map(key));
    assert_eq!(check(&pairs, &probes), [HashedJoin, Partitioned]);
}

#[test]
fn no_key_or_value_is_reserved() {
    let edges = [
        0,
        1,
        u64::MAX,
        i64::MAX as u64,
        i64::MIN as u64,
        u32::MAX.into(),
    ];
    assert_eq!(
        check(&edges.map(|edge| (edge, edge / 4)), &edges),
        [HashedJoin]
    );
    check(&edges.map(|edge| (edge, edge)), &edges);
    for edge in edges {
        assert_eq!(check(&[(edge, edge)], &edges), [DenseJoin]);
        let twice = [&edges.map(|edge| (edge, 0))[..], &[(edge, 5)]].concat();
        assert_eq!(check(&twice, &edges), [HashedJoin, RepeatedKeys]);
    }
    check(&[(1, 0), (2, u32::MAX.into())], &edges);
    check(&[(-1_i8, 1), (0, 2), (i8::MIN, 3)], &[-1, 1, i8::MIN]);
}

#[test]
fn a_hot_key_and_empty_inputs() {
    let hot =
        Vec::from_iter((0..size(3000, 300_000) as u64).map(|row| (u32::from(row % 100 == 0), row)));
    check(&hot, &[0, 2, 1, 0]);
    check(&hot, &[]);
    check::<u32>(&[], &[0, 1]);
}

#[test]
fn floats_are_values_and_lengths_must_agree() {
    let stream = stream();
    let keys = DeviceVec::from_slice(&stream, &[4_u16, 5, 4]).unwrap();
    let values = DeviceVec::from_slice(&stream, &[-1.5_f32, 9.0, 0.25]).unwrap();
    let (table, probes) = (
        JoinTable::new(&stream, &keys, &values).unwrap(),
        DeviceVec::from_slice(&stream, &[4]).unwrap(),
    );
    assert_eq!(
        table
            .reduce(&stream, &probes, Max)
            .unwrap()
            .to_vec(&stream)
            .unwrap(),
        [0.25]
    );
    assert!(matches!(
        JoinTable::new(&stream, &probes, &values),
        Err(Error::InvalidInput(_))
    ));
}
