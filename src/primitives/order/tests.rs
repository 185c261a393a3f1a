//! What plain arrays cannot show: filters, keys that point to memory, and samples that mislead.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::sample::Sample;
use super::select::Selection;
use super::{OrderCode, select, sort};
use crate::device::{Buffer, Counter, Device, Error, Stream};
use crate::primitives::{KeyWord, RowCode, Rows};

/// Keys from `limit` up are filtered out. The words before the last are the key or its address.
const ROWS: &str = "
struct Rows {
  const u64* keys;
  u64 limit, by_address;
  typedef u64 Raw;
  INLINE u64 load(u64 row) const { return keys[row]; }
  INLINE bool eval(u64 key, u64 row, Ranked<Order::WORDS>& output) const {
    if (key >= limit) return false;
    for (int i = 0; i < Order::WORDS; i++) output.words[i] = by_address ? (u64)(keys + row) : key;
    output.words[Order::WORDS - 1] = row;
    return true;
  }
};";

/// Comparing anything but an element that `eval` wrote is an illegal access.
const BY_ADDRESS: &str = "
struct Order {
  static constexpr int WORDS = 2;
  static INLINE bool less(const u64* a, const u64* b) {
    u64 x = peek((const u64*)a[0]), y = peek((const u64*)b[0]);
    return x != y ? x < y : a[1] < b[1];
  }
};";

const KEYS: u64 = 10_000;

struct Case {
    stream: Stream,
    order: OrderCode,
    code: RowCode,
    rows: Rows,
    /// The numbers of the rows that pass, in order.
    expected: Vec<u64>,
    _keys: Buffer,
}

impl Case {
    fn new(len: usize, limit: u64, words: usize, plain: bool) -> Self {
        let stream = Device::open(0).unwrap().stream().unwrap();
        let mut random = StdRng::seed_from_u64(len as u64);
        let keys: Vec<u64> = (0..len).map(|_| random.random_range(0..KEYS)).collect();
        let mut expected: Vec<u64> = (0..len as u64).collect();
        expected.retain(|&row| keys[row as usize] < limit);
        if words > 1 {
            expected.sort_by_key(|&row| keys[row as usize]);
        }
        let keys = stream.upload(&keys).unwrap();
        Self {
            order: match plain {
                true => OrderCode::new(&vec![KeyWord::Bits; words]),
                false => OrderCode::written(BY_ADDRESS.into(), words),
            },
            code: RowCode::new(ROWS, 8),
            // SAFETY: the keys have this many rows, and live as long as the case.
            rows: unsafe { Rows::new(vec![keys.address(), limit, u64::from(!plain)], len) },
            stream,
            expected,
            _keys: keys,
        }
    }

    fn check(&self, k: usize, (items, count): (Buffer, usize)) {
        let words = self.order.words;
        let items = self.stream.download::<u64>(&items, 0, count * words);
        let rows: Vec<_> = items.unwrap().chunks(words).map(|x| x[words - 1]).collect();
        assert!(
            rows == self.expected[..k.min(self.expected.len())],
            "k = {k}"
        );
    }

    /// Returns the kernels launched.
    fn select(&self, k: usize, strategy: Counter) -> u64 {
        let least = select(&self.stream, &self.order, &self.code, &self.rows, k);
        self.check(k, least.unwrap());
        assert_eq!(self.stream.take_count(strategy), 1);
        self.stream.take_count(Counter::KernelLaunches)
    }
}

#[test]
fn filters_of_any_selectivity_take_one_pass() {
    for limit in [0, 1, 30, KEYS / 2] {
        let case = Case::new(40_000, limit, 2, true);
        for k in [1, 10, 1000] {
            assert_eq!(case.select(k, Counter::PriorityQueue), 4);
        }
        case.select(usize::MAX, Counter::Sort);
    }
}

#[test]
fn a_small_input_takes_two_launches() {
    assert_eq!(
        Case::new(4, KEYS, 2, true).select(10, Counter::PriorityQueue),
        2
    );
}

#[test]
fn only_whole_elements_are_compared() {
    for (len, limit) in [(1, KEYS), (770, KEYS), (9000, 20), (9000, KEYS / 2)] {
        let case = Case::new(len, limit, 2, false);
        case.select(3, Counter::PriorityQueue);
        case.select(1000, Counter::PriorityQueue);
        let sorted = sort(&case.stream, &case.order, &case.code, &case.rows);
        case.check(usize::MAX, sorted.unwrap());
    }
}

#[test]
fn elements_may_be_narrow_or_wide() {
    for (words, len) in [
        (1, 5000),
        (3, 5000),
        (33, 4200),
        (OrderCode::MOST_WORDS, 400),
    ] {
        let case = Case::new(len, KEYS / 2, words, true);
        case.select(300, Counter::PriorityQueue);
        case.select(20_000, Counter::Sort);
    }
}

#[test]
fn too_wide_an_element_is_refused() {
    let case = Case::new(1, KEYS, OrderCode::MOST_WORDS + 1, true);
    let refusal = sort(&case.stream, &case.order, &case.code, &case.rows);
    assert!(matches!(refusal, Err(Error::InvalidInput(_))));
}

#[test]
fn a_sample_that_misleads_costs_only_time() {
    let case = Case::new(20_000, KEYS, 2, true);
    let stream = &case.stream;
    let selection = Selection::new(stream, &case.order, &case.code, &case.rows).unwrap();
    let sample = Sample::plan(20_000, 900).unwrap();
    let too_tight = Sample { rank: 1, ..sample };
    let too_little_room = Sample { room: 5, ..sample };
    for strategy in [Counter::PriorityQueue, Counter::Sort] {
        let launches = |sample| {
            case.check(900, selection.finish(strategy, 900, Some(sample)).unwrap());
            stream.take_count(Counter::KernelLaunches)
        };
        let usual = launches(sample);
        assert!(launches(too_tight) > usual && launches(too_little_room) > usual);
    }
}

#[test]
#[ignore = "takes minutes on the emulator"]
fn five_billion_rows_keep_their_numbers() {
    const COUNT: u64 = 5_000_000_000;
    let case = Case::new(0, KEYS, 2, true);
    let code = RowCode::new(
        "struct Rows {
          u64 count;
          typedef u64 Raw;
          INLINE u64 load(u64 row) const { return count - row; }
          INLINE bool eval(u64 key, u64 row, Ranked<2>& output) const {
            output = {key, row};
            return true;
          }
        };",
        8,
    );
    let case = Case {
        code,
        // SAFETY: these rows touch no memory.
        rows: unsafe { Rows::new(vec![COUNT], COUNT as usize) },
        expected: (0..COUNT).rev().take(20_000).collect(),
        ..case
    };
    case.select(1000, Counter::PriorityQueue);
    case.select(20_000, Counter::Sort);
}
