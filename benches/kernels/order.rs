use std::cmp::Reverse;
use std::collections::BinaryHeap;

use bytemuck::{Pod, Zeroable};
use datafusion_cuda::primitives::{Ascending, Comparator, DeviceVec, Element, PriorityQueue};

use super::scan::random_words;
use super::{Bench, Error};

pub fn run(bench: &Bench) -> Result<(), Error> {
    let rows = bench.options.rows;
    top_k(bench, "", || random_words(rows))?;
    top_k(bench, "_worst_order", || (0..rows as u64).rev().collect())?;
    top_k(bench, "_all_ties", || vec![7; rows])?;
    sort_pairs(bench)?;
    sort::<2>(bench)?;
    sort::<3>(bench)?;
    queue(bench)
}

fn top_k(bench: &Bench, suffix: &str, values: impl Fn() -> Vec<u64>) -> Result<(), Error> {
    let mut cases = [10, 1000, 100_000]
        .map(|k| (k, format!("top_{k}{suffix}")))
        .to_vec();
    cases.retain(|(_, case)| bench.wants(case));
    let Some(&(most, _)) = cases.last() else {
        return Ok(());
    };
    let (stream, values) = (&bench.stream, values());
    let input = DeviceVec::from_slice(stream, &values)?;
    let mut expected: Vec<(u64, u64)> = values.into_iter().zip(0..).collect();
    if most < expected.len() {
        expected.select_nth_unstable(most);
        expected.truncate(most);
    }
    expected.sort_unstable();
    for (k, case) in cases {
        let check = |(least, rows): (DeviceVec<u64>, DeviceVec<u64>)| {
            let found = least.to_vec(stream)?.into_iter().zip(rows.to_vec(stream)?);
            assert!(found.eq(expected.iter().copied().take(k)));
            Ok(())
        };
        bench.time(
            (&case, "kernel"),
            || input.top_k(stream, k, Ascending),
            check,
        )?;
    }
    Ok(())
}

/// Random 64-bit keys: alone, and with 32-bit row ids.
fn sort_pairs(bench: &Bench) -> Result<(), Error> {
    if !bench.wants("sort_pairs") && !bench.wants("sort_keys") {
        return Ok(());
    }
    let (stream, keys) = (&bench.stream, random_words(bench.options.rows));
    let input = DeviceVec::from_slice(stream, &keys)?;
    let ids = DeviceVec::from_slice(stream, &Vec::from_iter(0..keys.len() as u32))?;
    let mut expected = Vec::new();
    let check = |(sorted, ids): (DeviceVec<u64>, DeviceVec<u32>)| {
        let ids = ids.to_vec(stream)?;
        expected = sorted.to_vec(stream)?;
        assert!(ids.len() == keys.len() && expected.iter().zip(&ids).is_sorted_by(|a, b| a < b));
        assert!(ids.iter().map(|id| &keys[*id as usize]).eq(&expected));
        Ok(())
    };
    bench.time(
        ("sort_pairs", "kernel"),
        || input.sorted_pairs(stream, &ids, Ascending),
        check,
    )?;
    let check = |sorted: DeviceVec<u64>| {
        assert!(sorted.to_vec(stream)? == expected);
        Ok(())
    };
    bench.time(
        ("sort_keys", "kernel"),
        || input.sorted(stream, Ascending),
        check,
    )
}

/// Sort keys of several words, the first foremost.
#[derive(Clone, Copy, PartialEq, PartialOrd, Pod, Zeroable)]
#[repr(transparent)]
struct Key<const N: usize>([u64; N]);

// SAFETY: `Ranked` is the same words. Arrays on the device have the alignment that it asks for.
unsafe impl<const N: usize> Element for Key<N> {
    const NAME: &'static str = ["Ranked<2>", "Ranked<3>"][N - 2];
    const DEFINITION: &'static str = "#include \"ranked.cuh\"";
}

struct ByWords;

// SAFETY: this is the order that the SQL operators use.
unsafe impl<const N: usize> Comparator<Key<N>> for ByWords {
    const NAME: &'static str = ["ByRank<WordOrder<2>>", "ByRank<WordOrder<3>>"][N - 2];
    const DEFINITION: &'static str = "";
}

fn sort<const N: usize>(bench: &Bench) -> Result<(), Error> {
    let case = format!("sort_{N}_words");
    if !bench.wants(&case) {
        return Ok(());
    }
    let stream = &bench.stream;
    let mut words = random_words(N * bench.options.rows);
    let keys: &mut [Key<N>] = bytemuck::cast_slice_mut(&mut words);
    // A million groups, as when rows are ranked within groups.
    keys.iter_mut().for_each(|key| key.0[0] >>= 44);
    let input = DeviceVec::from_slice(stream, keys)?;
    let checksum = |keys: &[Key<N>]| {
        let hash = |key: &Key<N>| {
            key.0
                .iter()
                .fold(1, |x: u64, word| x.wrapping_mul(word | 1))
        };
        keys.iter().map(hash).fold(0, u64::wrapping_add)
    };
    let check = |sorted: DeviceVec<Key<N>>| {
        let sorted = sorted.to_vec(stream)?;
        assert!(sorted.is_sorted() && checksum(&sorted) == checksum(keys));
        Ok(())
    };
    bench.time((&case, "kernel"), || input.sorted(stream, ByWords), check)
}

/// Pushes a hundredth of the rows into an empty queue, and then also pops them all.
fn queue(bench: &Bench) -> Result<(), Error> {
    let stream = &bench.stream;
    for (case, pops) in [("queue_push", false), ("queue_push_pop", true)] {
        if !bench.wants(case) {
            continue;
        }
        let values = random_words(bench.options.rows / 100);
        let input = DeviceVec::from_slice(stream, &values)?;
        let count = if pops { values.len() } else { 1 };
        let mut expected = values.clone();
        expected.sort_unstable();
        expected.truncate(count);

        let on_device = || {
            let mut queue = PriorityQueue::new(stream, Ascending)?;
            queue.push(stream, &input)?;
            queue.pop(stream, count)
        };
        bench.time((case, "kernel"), on_device, |popped| {
            assert!(popped.to_vec(stream)? == expected);
            Ok(())
        })?;

        let on_host = || {
            let mut heap = BinaryHeap::with_capacity(values.len());
            values.iter().for_each(|value| heap.push(Reverse(*value)));
            Ok((0..count).map_while(|_| Some(heap.pop()?.0)).collect())
        };
        bench.time((case, "binary_heap"), on_host, |popped: Vec<u64>| {
            assert!(popped == expected);
            Ok(())
        })?;
    }
    Ok(())
}
