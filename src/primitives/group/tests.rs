//! What the public API cannot reach: wide entries, filters, small tables and memory limits.

use std::collections::BTreeMap;

use super::{Aggregator, GroupCode};
use crate::device::{Counter, Device, Error, Stream};
use crate::primitives::{Accumulator, KeyWord, RowCode, Rows};

/// Row `r` has the key number `r % keys`, and every seventh row is filtered out. Only the last word
/// of a key tells it from its neighbour.
/// Its value is a 128-bit -r, the bits of r twice, then floats.
const ROWS: &str = "
struct Rows {
  static constexpr int KEYS = Group::KEY_WORDS, VALUES = Group::VALUE_WORDS;
  u64 keys;
  typedef u64 Raw;
  INLINE Raw load(u64 row) const { return row % keys; }
  INLINE bool eval(Raw key, u64 row, Entry<Group>& entry) const {
    for (int i = 0; i < KEYS; i++) entry.key()[i] = i == KEYS - 1 ? key : key / 2;
    u64 first[] = {-row, row ? ~0ull : 0, row << 24, row << 24};
    for (int i = 0; i < VALUES; i++) entry.value()[i] = i < 4 ? first[i] : bit_cast<u64>((f64)i);
    return row % 7 != 6;
  }
};";

fn stream() -> Stream {
    Device::open(0).and_then(|device| device.stream()).unwrap()
}

/// Enough rows for partitioning, with some to spare.
fn many_rows() -> usize {
    20_000 * stream().device().multiprocessors()
}

fn aggregator(key_words: usize, value_words: usize) -> Aggregator {
    use Accumulator::{Add, AddFloat, Or, Xor};
    let mut accumulators = vec![Add(2), Or, Xor];
    accumulators.resize(value_words.saturating_sub(1), AddFloat);
    let keys = vec![KeyWord::Bits; key_words];
    Aggregator::new(&GroupCode::new(&keys, None, &accumulators))
}

fn add(aggregator: &mut Aggregator, stream: &Stream, input: (usize, usize)) -> Result<(), Error> {
    let code = RowCode::new(ROWS, 8);
    // SAFETY: the program takes one word, and reads no memory.
    let rows = unsafe { Rows::new(vec![input.1 as u64], input.0) };
    aggregator.add(stream, &code, &rows)
}

/// Adds each input of so many rows and keys, and checks the result.
fn check(mut aggregator: Aggregator, stream: &Stream, inputs: &[(usize, usize)]) {
    let (key_words, words) = (aggregator.group.key_words, aggregator.group.words());
    let mut totals = BTreeMap::<u64, (i128, u64, u64, f64)>::new();
    if key_words == 0 {
        totals.insert(0, Default::default());
    }
    for &(rows, keys) in inputs {
        add(&mut aggregator, stream, (rows, keys)).unwrap();
        for row in (0..rows as u64).filter(|row| row % 7 != 6) {
            let total = totals.entry(row % keys as u64).or_default();
            total.0 -= i128::from(row);
            total.1 |= row << 24;
            total.2 ^= row << 24;
            total.3 += 1.0;
        }
    }
    let expected = totals.into_iter().map(|(key, (sum, or, xor, count))| {
        let key = (1..=key_words).map(|word| if word == key_words { key } else { key / 2 });
        let floats = (4..).map(|word| (count * f64::from(word)).to_bits());
        let value = [sum as u64, (sum >> 64) as u64, or, xor].into_iter();
        key.chain(value).chain(floats).take(words).collect()
    });
    let (entries, len) = aggregator.finish(stream).unwrap();
    let entries: Vec<u64> = stream.download(&entries, 0, len * words).unwrap();
    let mut entries: Vec<_> = entries.chunks(words).collect();
    entries.sort_unstable();
    assert!(entries == expected.collect::<Vec<Vec<u64>>>());
}

#[test]
fn a_reduction_has_one_entry_however_wide_and_whatever_came() {
    for value_words in [6, 300] {
        let stream = stream();
        check(aggregator(0, value_words), &stream, &[]);
        check(
            aggregator(0, value_words),
            &stream,
            &[(0, 1), (1500, 1), (1, 1)],
        );
        assert_eq!(stream.count(Counter::Reduce), 2);
    }
}

#[test]
fn entries_of_any_width_group_in_both_tables() {
    for (key_words, value_words) in [(1, 0), (3, 6), (40, 160)] {
        let stream = stream();
        check(aggregator(key_words, value_words), &stream, &[]);
        let inputs = [(33_000, 5), (10, 8), (2000, 1500)];
        check(aggregator(key_words, value_words), &stream, &inputs);
        assert_eq!(stream.count(Counter::SharedTable), 1);
        assert_eq!(stream.count(Counter::GlobalTable), 2);
    }
}

#[test]
fn entries_too_wide_for_shared_memory_go_to_the_global_table() {
    let (stream, mut aggregator) = (stream(), aggregator(3, 6));
    aggregator.shared_bytes = 2048;
    check(aggregator, &stream, &[(33_000, 5)]);
    assert_eq!(stream.count(Counter::SharedTable), 0);
    assert_eq!(stream.count(Counter::GlobalTable), 1);
}

#[test]
fn partitioning_takes_as_many_passes_as_the_tables_need() {
    let rows = many_rows();
    for (key_words, value_words, most_ways) in [(1, 0, 264), (1, 0, 40), (2, 4, 12)] {
        let (stream, mut aggregator) = (stream(), aggregator(key_words, value_words));
        aggregator.shared_bytes = 8192;
        aggregator.most_ways = most_ways;
        check(aggregator, &stream, &[(50, 50), (rows, rows - 99)]);
        assert_eq!(stream.count(Counter::Partitioned), 1);
        assert_eq!(stream.count(Counter::GlobalTable), 1);
    }
}

#[test]
fn each_strategy_runs_with_the_shared_memory_of_smaller_cards() {
    for kilobytes in [64, 99, 163] {
        for (keys, strategy) in [(100, Counter::SharedTable), (200_003, Counter::Partitioned)] {
            let (stream, mut aggregator) = (stream(), aggregator(1, 4));
            aggregator.card_bytes = kilobytes << 10;
            check(aggregator, &stream, &[(many_rows(), keys)]);
            assert_eq!(
                (stream.count(strategy), stream.count(Counter::GlobalTable)),
                (1, 0)
            );
        }
    }
}

#[test]
fn two_blocks_share_a_part_of_wide_entries_to_save_a_pass() {
    let (stream, mut aggregator) = (stream(), aggregator(1, 4));
    // Each of 8 parts has about 1,000 keys, and a table holds 998.
    aggregator.shared_bytes = 47 << 10;
    aggregator.most_ways = 8;
    check(aggregator, &stream, &[(many_rows(), 8009)]);
    assert_eq!(stream.count(Counter::Partitioned), 1);
    // The shared tables, one pass, the count of keys, and the parts.
    assert_eq!(stream.count(Counter::KernelLaunches), 4);
}

#[test]
fn partitioning_works_in_slices_under_a_memory_limit() {
    let (stream, rows) = (stream(), many_rows());
    // Room for slices of half the input.
    stream.account().session.set_limit(Some(rows * 11 * 40));
    let mut aggregator = aggregator(1, 4);
    aggregator.shared_bytes = 8192;
    check(aggregator, &stream, &[(rows * 2, 5003)]);
    assert_eq!(stream.count(Counter::Partitioned), 1);
    assert_eq!(stream.count(Counter::GlobalTable), 0);
    assert!(stream.count(Counter::KernelLaunches) > 7);
}

#[test]
fn memory_follows_the_groups_and_running_out_is_an_error() {
    let (stream, rows) = (stream(), many_rows());
    stream.account().session.set_limit(Some(1 << 20));
    check(aggregator(1, 4), &stream, &[(rows, 5003)]);
    let outcome = add(&mut aggregator(1, 4), &stream, (rows, rows));
    assert!(matches!(outcome, Err(Error::OutOfMemory(_))));
    assert_eq!(stream.account().session.used(), 0);
}
