//! Sorting and top-k.

mod queue;

use datafusion_cuda::primitives::{Ascending, Comparator, Counter, Descending, DeviceVec, Element};
use rand::Rng;

use super::scan::elements::{Affine, ByLastField, Bytes, Triple, Wide};
use super::{seeded, size, stream};

fn check_stable_sort<A: Affine>(len: usize)
where
    ByLastField: Comparator<A>,
{
    let stream = stream();
    let mut values = A::random(len);
    let input = DeviceVec::from_slice(&stream, &values).unwrap();
    let sorted = input.sorted(&stream, ByLastField).unwrap();
    values.sort_by_key(A::rank);
    assert!(sorted.to_vec(&stream).unwrap() == values, "{len}");
    assert_eq!(stream.count(Counter::Sort), 1);
}

#[test]
fn sorting_is_stable() {
    // A tile has 2,805 of these, and a pass merges four runs.
    for len in [0, 1, 2, 12, 2805, 2806, 3 * 2805 + 1, 4 * 2805, 48_000] {
        check_stable_sort::<Triple>(len);
    }
    check_stable_sort::<Bytes>(12_000);
    check_stable_sort::<Wide>(7000);
}

/// Random, rising, falling, all equal, and a sawtooth.
fn arrangements(len: usize) -> [Vec<i64>; 5] {
    let (mut random, rows) = (seeded(1), || 0..len as i64);
    [
        rows().map(|_| random.random()).collect(),
        rows().collect(),
        rows().map(|row| -row).collect(),
        rows().map(|_| 7).collect(),
        rows().map(|row| row % (len as i64 / 8).max(1)).collect(),
    ]
}

#[test]
fn sorts_any_arrangement() {
    let stream = stream();
    for mut values in arrangements(12_000) {
        let input = DeviceVec::from_slice(&stream, &values).unwrap();
        let sorted = input.sorted(&stream, Ascending).unwrap();
        values.sort();
        assert!(sorted.to_vec(&stream).unwrap() == values);
    }
}

fn check_pairs<T: Element + PartialEq, C: Comparator<T>, R: Ord>(
    keys: &[T],
    comparator: C,
    rank: impl Fn(&T) -> R,
) {
    let (stream, mut ids) = (stream(), Vec::from_iter(0..keys.len() as u32));
    let values = DeviceVec::from_slice(&stream, &ids).unwrap();
    let input = DeviceVec::from_slice(&stream, keys).unwrap();
    let (sorted, values) = input.sorted_pairs(&stream, &values, comparator).unwrap();
    ids.sort_by_key(|id| rank(&keys[*id as usize]));
    assert!(values.to_vec(&stream).unwrap() == ids, "{}", ids.len());
    assert!(
        sorted
            .to_vec(&stream)
            .unwrap()
            .iter()
            .eq(ids.iter().map(|id| &keys[*id as usize]))
    );
    assert_eq!(stream.count(Counter::RadixSort), u64::from(!ids.is_empty()));
}

#[test]
fn the_radix_sort_is_stable() {
    for len in [0, 1, 33, 6143, 6144, 6145, size(20_000, 3_000_000)] {
        for keys in arrangements(len) {
            check_pairs(&keys, Ascending, |key| *key);
        }
        let [keys, ..] = arrangements(len);
        check_pairs(
            &Vec::from_iter(keys.iter().map(|key| *key as i8)),
            Descending,
            |key| !*key,
        );
        let floats = Vec::from_iter(keys.iter().map(|key| *key as i16 as f32 / 8.));
        check_pairs(&floats, Descending, |key| (key * -8.) as i32);
    }
}

#[test]
fn many_numbers_take_the_radix_sort() {
    let (stream, [values, ..]) = (stream(), arrangements(70_000));
    let mut values = Vec::from_iter(values.iter().map(|value| *value as u16));
    let sorted = DeviceVec::from_slice(&stream, &values)
        .unwrap()
        .sorted(&stream, Ascending)
        .unwrap();
    values.sort();
    assert!(sorted.to_vec(&stream).unwrap() == values);
    assert_eq!(stream.count(Counter::RadixSort), 1);
}

#[test]
fn the_radix_sort_refuses_what_it_cannot_take() {
    let stream = stream();
    let ids = DeviceVec::from_slice(&stream, &[0, 1]).unwrap();
    let short = DeviceVec::from_slice(&stream, &[1u8])
        .unwrap()
        .sorted_pairs(&stream, &ids, Ascending);
    assert!(short.unwrap_err().to_string().contains("values"));
    let wordless = DeviceVec::from_slice(&stream, &Triple::random(2))
        .unwrap()
        .sorted_pairs(&stream, &ids, ByLastField);
    assert!(wordless.unwrap_err().to_string().contains("words"));
}

/// Checks the top `k` against a stable sort by `rank`, and returns the kernels launched.
fn check_top_k<T, C, R>(values: &[T], k: usize, comparator: C, rank: impl Fn(&T) -> R) -> u64
where
    T: Element + PartialEq,
    C: Comparator<T>,
    R: Ord,
{
    let stream = stream();
    let mut expected: Vec<u64> = (0..values.len() as u64).collect();
    expected.sort_by_key(|&row| rank(&values[row as usize]));
    expected.truncate(k);
    let input = DeviceVec::from_slice(&stream, values).unwrap();
    let (least, positions) = input.top_k(&stream, k, comparator).unwrap();
    assert!(
        positions.to_vec(&stream).unwrap() == expected,
        "{k} of {}",
        values.len()
    );
    let expected = expected.iter().map(|&row| values[row as usize]);
    assert!(least.to_vec(&stream).unwrap().into_iter().eq(expected));
    let strategies = [Counter::PriorityQueue, Counter::Sort].map(|counter| stream.count(counter));
    assert_eq!(strategies, if k <= 1024 { [1, 0] } else { [0, 1] });
    stream.count(Counter::KernelLaunches)
}

#[test]
fn top_k_takes_one_pass_over_any_arrangement() {
    for values in arrangements(size(130_000, 1_000_000)) {
        for k in [10, 1024] {
            // Two to sample, one to gather, the queue, and one to split the answer.
            assert_eq!(check_top_k(&values, k, Ascending, |value| *value), 5);
        }
    }
}

#[test]
fn top_k_takes_any_k() {
    for len in [0, 1, 5, 4096, 4097, 81_000] {
        let [values, ..] = arrangements(len);
        for k in [0, 1, 1000, 20_000, usize::MAX] {
            check_top_k(&values, k, Ascending, |value| *value);
        }
    }
}

#[test]
fn top_k_takes_structs() {
    for k in [7, 1000, 20_000] {
        check_top_k(&Wide::random(9000), k, ByLastField, Wide::rank);
    }
}

#[test]
fn floats_are_in_total_order() {
    let stream = stream();
    let values = [0.0, f32::NAN, -1.5, f32::INFINITY, -0.0, -f32::NAN];
    let input = DeviceVec::from_slice(&stream, &values).unwrap();
    let (_, positions) = input.top_k(&stream, 6, Descending).unwrap();
    assert_eq!(positions.to_vec(&stream).unwrap(), [1, 3, 0, 4, 2, 5]);
}
