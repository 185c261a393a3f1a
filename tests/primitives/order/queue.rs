//! The priority queue.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use datafusion_cuda::primitives::{
    Ascending, Comparator, Counter, Descending, DeviceVec, Element, Error, PriorityQueue, Stream,
};
use rand::Rng;

use crate::scan::elements::{Affine, ByLastField, Wide};
use crate::{seeded, size, stream};

/// Pushes and pops random amounts beside a host heap whose greatest `rank` leaves first.
fn check_against_heap<T, C, R>(values: &[T], comparator: C, rank: impl Fn(&T) -> R)
where
    T: Element + Ord,
    C: Comparator<T>,
    R: Ord,
{
    let (mut random, mut rest, mut left) = (seeded(1), values, Vec::new());
    let streams = [stream(), stream()];
    let mut queue = PriorityQueue::new(&streams[0], comparator).unwrap();
    let mut heap = BinaryHeap::new();
    while !(rest.is_empty() && heap.is_empty()) {
        let stream = &streams[random.random_range(0..2)];
        let most = [3, 1500, values.len() / 3][random.random_range(0..3)];
        let count = random.random_range(0..=most);
        if !rest.is_empty() && random.random_bool(0.6) {
            let pushed = rest.split_off(..count.min(rest.len())).unwrap();
            let elements = DeviceVec::from_slice(stream, pushed).unwrap();
            queue.push(stream, &elements).unwrap();
            heap.extend(pushed.iter().map(&rank));
        } else {
            let popped = queue.pop(stream, count).unwrap().to_vec(stream).unwrap();
            let expected = (0..count).map_while(|_| heap.pop());
            assert!(popped.iter().map(&rank).eq(expected));
            left.extend(popped);
        }
        assert_eq!(queue.len(), heap.len());
    }
    let mut values = values.to_vec();
    values.sort();
    left.sort();
    assert!(left == values);
    assert!(
        streams
            .iter()
            .all(|stream| stream.count(Counter::KernelLaunches) > 0)
    );
}

fn numbers(len: usize) -> Vec<u64> {
    let mut random = seeded(2);
    (0..len).map(|_| random.random::<u32>().into()).collect()
}

#[test]
fn a_min_queue_matches_a_binary_heap() {
    check_against_heap(&numbers(30_000), Ascending, |x| Reverse(*x));
}

#[test]
fn a_max_queue_matches_a_binary_heap() {
    check_against_heap(&numbers(15_000), Descending, |x| *x);
}

#[test]
fn a_queue_of_structs_with_ties_loses_none() {
    check_against_heap(&Wide::random(9000), ByLastField, |x| Reverse(x.rank()));
}

/// Each block has a stretch of `data`. In turn it pushes a piece, and every other time pops into
/// that piece's place. It leaves ones wherever it has pushed and not popped.
const EXCHANGE: &str = "
__device__ void run(sorting::Queue queue, u64* data, u64 count) {
  u64 end = (blockIdx.x + 1) * count / gridDim.x;
  int turn = 0;
  for (u64 at = blockIdx.x * count / gridDim.x; at < end; turn++) {
    int piece = lesser<u64>(end - at, 1 + mix(at + 1) % queue.NODE);
    if (!queue.push(data + at, piece)) return;
    int popped = turn % 2 ? queue.pop(data + at, piece) : 0;
    for (int i = popped + threadIdx.x; i < piece; i += blockDim.x) data[at + i] = ~0ull;
    at += piece;
  }
}";

/// Returns what is left in the data, and in the queue.
fn exchange(
    stream: &Stream,
    queue: &mut PriorityQueue<u64, Ascending>,
    values: &[u64],
) -> (Vec<u64>, Vec<u64>) {
    let mut data = DeviceVec::from_slice(stream, values).unwrap();
    // SAFETY: all threads make each call, and stay within the data.
    unsafe { queue.launch(stream, EXCHANGE, size(8, 16), &mut data) }.unwrap();
    let mut data = data.to_vec(stream).unwrap();
    data.retain(|value| *value != u64::MAX);
    let rest = queue.pop(stream, usize::MAX).unwrap();
    (data, rest.to_vec(stream).unwrap())
}

#[test]
fn many_blocks_push_and_pop_at_once() {
    let stream = stream();
    let mut queue = PriorityQueue::new(&stream, Ascending).unwrap();
    let mut values = numbers(50_000);
    queue.reserve(&stream, values.len()).unwrap();
    let (mut popped, rest) = exchange(&stream, &mut queue, &values);
    assert!(popped.len() > values.len() / 4 && rest.is_sorted());
    popped.extend(rest);
    popped.sort();
    values.sort();
    assert!(popped == values);
}

#[test]
fn pops_among_pushes_take_the_least() {
    let stream = stream();
    let mut queue = PriorityQueue::new(&stream, Ascending).unwrap();
    let mut least = numbers(30_000);
    let greater: Vec<_> = least.iter().map(|value| value + (1 << 32)).collect();
    let elements = DeviceVec::from_slice(&stream, &least).unwrap();
    queue.push(&stream, &elements).unwrap();
    queue.reserve(&stream, greater.len()).unwrap();
    let (mut popped, rest) = exchange(&stream, &mut queue, &greater);
    popped.sort();
    least.sort();
    assert!(!popped.is_empty() && least.starts_with(&popped));
    assert!(rest.starts_with(&least[popped.len()..]) && rest.is_sorted());
}

#[test]
fn a_full_queue_refuses_a_push_from_a_kernel() {
    let stream = stream();
    let mut queue = PriorityQueue::new(&stream, Ascending).unwrap();
    let values = numbers(100);
    assert_eq!(exchange(&stream, &mut queue, &values), (values, vec![]));
}

#[test]
fn a_queue_too_large_for_the_card_is_refused() {
    let stream = stream();
    let mut queue = PriorityQueue::<u64, _>::new(&stream, Ascending).unwrap();
    let refusal = queue.reserve(&stream, usize::MAX);
    assert!(matches!(refusal, Err(Error::OutOfMemory(_))));
}

#[test]
fn a_kernel_may_pop_into_its_own_shared_memory() {
    const RAISE_THE_FIRST: &str = "
    __device__ void run(sorting::Queue queue, u64*, u64) {
      __shared__ u64 batch[64];
      int taken = queue.pop(batch, 64);
      if (threadIdx.x < taken) batch[threadIdx.x] += 2000;
      queue.push(batch, taken);
    }";
    let stream = stream();
    let mut queue = PriorityQueue::new(&stream, Ascending).unwrap();
    let mut data = DeviceVec::from_slice(&stream, &Vec::from_iter(0..2000u64)).unwrap();
    queue.push(&stream, &data).unwrap();
    // SAFETY: all threads make each call, and touch only their block's batch.
    unsafe { queue.launch(&stream, RAISE_THE_FIRST, 10, &mut data) }.unwrap();
    let popped = queue.pop(&stream, 2000).unwrap().to_vec(&stream).unwrap();
    assert!(popped.into_iter().eq(640..2640));
}
