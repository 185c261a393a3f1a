//! What plain arrays cannot show: rows that are filtered out.

use super::{compact, exclusive_sum, for_each, reduce_by_key};
use crate::device::{Buffer, Counter, Device, Stream};
use crate::primitives::{Accumulator, GroupCode, KeyWord, RowCode, Rows};

const ABSENT: u64 = u64::MAX;

const PROGRAM: &str = r#"
#include "common.cuh"
struct Rows {
  const u64* input;
  u64* stored;
  typedef u64 Raw;
  typedef u64 Output;
  INLINE u64 load(u64 row) const { return input[row]; }
  INLINE bool eval(u64 raw, u64, u64& output) const { return (output = raw) != ~0ull; }
  template <class Entry>
  INLINE bool eval(u64 raw, u64 row, Entry& entry) const {
    entry.words[0] = raw;
    for (int i = 0; i < VALUES; i++) entry.value()[i] = row + i;
    return raw != ~0ull;
  }
  INLINE void store(u64 position, u64 output) const { stored[position] = output + 1; }
};"#;

/// Runs of keys with single rows missing, and gaps of many tiles at both ends and inside a run.
fn input(len: u64) -> Vec<u64> {
    let absent =
        |row| row % 7 == 3 || !(2500..28_000).contains(&row) || (9010..17_500).contains(&row);
    let key = |row| match row {
        9000..18_000 => 9,
        _ => row / 5 % 3,
    };
    (0..len)
        .map(|row| if absent(row) { ABSENT } else { key(row) })
        .collect()
}

struct Case {
    stream: Stream,
    code: RowCode,
    rows: Rows,
    stored: Buffer,
    _input: Buffer,
}

fn case(input: &[u64], value_words: usize) -> Case {
    let stream = Device::open(0).unwrap().stream().unwrap();
    let uploaded = stream.upload(input).unwrap();
    let stored = stream.zeroed(size_of_val(input)).unwrap();
    Case {
        code: RowCode::new(format!("constexpr int VALUES = {value_words};{PROGRAM}"), 8),
        // SAFETY: both arrays have this many rows, and live as long as the case.
        rows: unsafe { Rows::new(vec![uploaded.address(), stored.address()], input.len()) },
        stream,
        stored,
        _input: uploaded,
    }
}

#[test]
fn for_each_stores_only_the_rows_that_pass() {
    for len in [0, 9001] {
        let input = input(len);
        let case = case(&input, 0);
        for_each(&case.stream, &case.code, &case.rows).unwrap();
        let stored = case.stream.download::<u64>(&case.stored, 0, input.len());
        let expected: Vec<_> = input.iter().map(|value| value.wrapping_add(1)).collect();
        assert_eq!(stored.unwrap(), expected);
    }
}

#[test]
fn exclusive_sum_ends_in_the_total() {
    for len in [0, 1, 31_000] {
        let input = input(len);
        let mut expected = vec![0];
        for (row, &value) in input.iter().enumerate() {
            expected.push(expected[row] + if value == ABSENT { 0 } else { value });
        }
        let case = case(&input, 0);
        let (offsets, total) = exclusive_sum(&case.stream, &case.code, &case.rows).unwrap();
        let offsets = case.stream.download::<u64>(&offsets, 0, expected.len());
        assert_eq!(offsets.unwrap(), expected);
        assert_eq!(total, expected[input.len()]);
    }
}

#[test]
fn reduce_by_key_joins_runs_across_filtered_rows() {
    for (len, value_words) in [(0, 1), (2000, 1), (31_000, 0), (31_000, 1), (31_000, 5)] {
        let input = input(len);
        let mut expected: Vec<Vec<u64>> = Vec::new();
        for (row, &key) in (0..).zip(&input).filter(|(_, key)| **key != ABSENT) {
            if expected.last().is_none_or(|entry| entry[0] != key) {
                expected.push([vec![key], vec![0; value_words]].concat());
            }
            for (i, value) in (0..).zip(&mut expected.last_mut().unwrap()[1..]) {
                *value += row + i;
            }
        }
        let (case, words) = (case(&input, value_words), 1 + value_words);
        let sums = vec![Accumulator::Add(1); value_words];
        let group = GroupCode::new(&[KeyWord::Bits], None, &sums);
        let (entries, runs) = reduce_by_key(&case.stream, &group, &case.code, &case.rows).unwrap();
        let entries = case.stream.download::<u64>(&entries, 0, runs * words);
        assert_eq!(entries.unwrap(), expected.concat());
        assert_eq!(case.stream.count(Counter::ReduceByKey), 1);
    }
}

#[test]
#[ignore = "takes minutes on the emulator"]
fn five_billion_rows_keep_their_numbers() {
    const BILLION: u64 = 1_000_000_000;
    let Case { stream, stored, .. } = case(&[0; 5], 0);
    let code = RowCode::new(
        r#"#include "common.cuh"
        struct Rows {
          u64* stored;
          typedef u64 Raw;
          typedef u64 Output;
          INLINE u64 load(u64 row) const { return row + 1; }
          INLINE bool eval(u64 raw, u64, u64& output) const {
            return (output = raw) % 1000000000 == 0;
          }
          INLINE void store(u64 position, u64 output) const { stored[position] = output; }
        };"#,
        8,
    );
    // SAFETY: five of these rows pass, and there is room for five.
    let rows = unsafe { Rows::new(vec![stored.address()], 5 * BILLION as usize) };
    assert_eq!(compact(&stream, &code, &rows).unwrap(), 5);
    let stored = stream.download::<u64>(&stored, 0, 5).unwrap();
    assert_eq!(stored, [1, 2, 3, 4, 5].map(|n| n * BILLION));
}
