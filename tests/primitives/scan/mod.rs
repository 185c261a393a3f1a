//! The scan, compaction and reduce-by-key.

pub mod elements;

use std::fmt::Debug;

use datafusion_cuda::primitives::{Counter, DeviceVec, Element, Error, Max, Min, Operator, Sum};
use rand::Rng;

use self::elements::{Affine, Bytes, Compose, Triple, Wide};
use super::{seeded, size, stream};

/// Lengths around a warp and a tile, and one of more tiles than the look-back reads at once.
fn lengths() -> [usize; 7] {
    [0, 1, 31, 33, 5376, 5377, size(200_000, 400_000)]
}

fn check_scans<T, O>(operator: O, identity: T, combine: fn(T, T) -> T, values: &[T])
where
    T: Element + PartialEq + Debug,
    O: Operator<T> + Copy,
{
    let stream = stream();
    let mut expected = vec![identity];
    for (row, &value) in values.iter().enumerate() {
        expected.push(combine(expected[row], value));
    }
    let input = DeviceVec::from_slice(&stream, values).unwrap();
    let inclusive = input.inclusive_scan(&stream, operator).unwrap();
    let exclusive = input.exclusive_scan(&stream, operator).unwrap();
    let len = values.len();
    assert!(inclusive.to_vec(&stream).unwrap() == expected[1..], "{len}");
    assert!(
        exclusive.to_vec(&stream).unwrap() == expected[..len],
        "{len}"
    );
    let one_pass_each = if len == 0 { 0 } else { 2 };
    assert_eq!(stream.count(Counter::KernelLaunches), one_pass_each);
}

fn check_composition<A: Affine>()
where
    Compose: Operator<A>,
{
    for len in lengths() {
        let values = A::random(len.min(2_000_000 / size_of::<A>()));
        check_scans(Compose, A::identity(), A::then, &values);
    }
}

#[test]
fn scans_numbers() {
    let mut random = seeded(1);
    for len in lengths() {
        let values: Vec<i64> = (0..len).map(|_| random.random()).collect();
        check_scans(Sum, 0, i64::wrapping_add, &values);
    }
    let values: Vec<i32> = (0..20_000).map(|i| random.random_range(-i..=i)).collect();
    check_scans(Min, i32::MAX, i32::min, &values);
    let values: Vec<f64> = values.into_iter().map(f64::from).collect();
    check_scans(Sum, 0.0, |a, b| a + b, &values);
}

#[test]
fn scans_three_bytes_packed_in_a_word() {
    check_composition::<Bytes>();
}

#[test]
fn scans_twelve_bytes_packed_in_two_words() {
    check_composition::<Triple>();
}

#[test]
fn scans_values_too_wide_to_pack() {
    check_composition::<Wide>();
}

#[test]
fn compaction_keeps_the_order() {
    let (stream, mut random) = (stream(), seeded(2));
    for len in lengths().into_iter().chain([size(100, 5_000_000)]) {
        let values = Bytes::random(len);
        let input = DeviceVec::from_slice(&stream, &values).unwrap();
        for share in [0.0, 0.001, 0.5, 1.0] {
            let flags: Vec<u8> = (0..len)
                .map(|_| 2 * random.random_bool(share) as u8)
                .collect();
            let keep = DeviceVec::from_slice(&stream, &flags).unwrap();
            let kept = input
                .compact(&stream, &keep)
                .unwrap()
                .to_vec(&stream)
                .unwrap();
            let expected = values.iter().zip(&flags).filter(|(_, flag)| **flag != 0);
            assert!(kept.iter().eq(expected.map(|pair| pair.0)), "{len} {share}");
        }
    }
}

fn check_runs<V, O>(operator: O, combine: fn(V, V) -> V, values: &[V])
where
    V: Element + PartialEq,
    O: Operator<V> + Copy,
{
    let mut random = seeded(3);
    for change in [0.0, 0.0002, 0.3, 1.0] {
        let (mut keys, mut key) = (Vec::new(), 0u16);
        let mut expected: (Vec<u16>, Vec<V>) = Default::default();
        for &value in values {
            key ^= u16::from(random.random_bool(change));
            match expected.1.last_mut() {
                Some(last) if keys.last() == Some(&key) => *last = combine(*last, value),
                _ => expected.extend([(key, value)]),
            }
            keys.push(key);
        }
        let stream = stream();
        let keys = DeviceVec::from_slice(&stream, &keys).unwrap();
        let values = DeviceVec::from_slice(&stream, values).unwrap();
        let (keys, folds) = keys.reduce_by_key(&stream, &values, operator).unwrap();
        let found = (
            keys.to_vec(&stream).unwrap(),
            folds.to_vec(&stream).unwrap(),
        );
        assert!(found == expected, "{} {change}", values.len());
        assert_eq!(stream.count(Counter::ReduceByKey), 1);
    }
}

#[test]
fn reduces_runs_of_any_length() {
    let mut random = seeded(4);
    for len in [0, 1, 2048, size(70_000, 200_000)] {
        let values: Vec<i64> = (0..len).map(|_| random.random()).collect();
        check_runs(Max, i64::max, &values);
    }
}

#[test]
fn reduces_wide_runs_in_order() {
    check_runs(Compose, Wide::then, &Wide::random(size(12_000, 40_000)));
}

#[test]
fn arrays_of_different_lengths_are_refused() {
    let stream = stream();
    let three = DeviceVec::from_slice(&stream, &[1u8; 3]).unwrap();
    let two = DeviceVec::from_slice(&stream, &[1u8; 2]).unwrap();
    let refusal = three.compact(&stream, &two).unwrap_err();
    assert_eq!(refusal.to_string(), "there are 3 elements, but 2 flags");
    let refusal = two.reduce_by_key(&stream, &three, Sum);
    assert!(matches!(refusal, Err(Error::InvalidInput(_))));
}
