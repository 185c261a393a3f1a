//! The fixed form of each algorithm against its generated one, on the same entries.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::Accumulator::{self, Add, AddDigit, AddFloat, MaxTuple, MaxWord, Moments, Or, Xor};
use super::KeyWord::{self, Bits, Text, TextTail};
use super::{Aggregator, GroupCode, OrderCode, RangeFold, RowCode, Rows};
use super::{list_entries, reduce_by_key, select, sort};
use crate::device::{Buffer, Counter, Device, Error, Stream};
use crate::ir::{Kind, Output, Program, Store, Term, call};
use crate::settings::BackEnd::{self, Compiled, Interpreted};

const TEXTS: u64 = 50;
const TEXT_BYTES: u64 = 32;
const TEXT_KEY: [KeyWord; 3] = [Text { descending: true }, TextTail, Bits];
/// It leaves chunks of 1 MiB, so that most inputs have several.
const MEMORY_LIMIT: usize = 32 << 20;

type Entries = Vec<Vec<u64>>;

fn stream(back_end: BackEnd) -> Stream {
    let stream = Device::open(0).unwrap().stream_with(back_end).unwrap();
    stream.account().session.set_limit(Some(MEMORY_LIMIT));
    stream
}

/// Every operation but the moments.
fn folds() -> Vec<Accumulator> {
    let tuples = [MaxTuple(vec![Bits; 2]), MaxTuple(TEXT_KEY.into())];
    let others = [Add(1), Add(2), Add(4), AddFloat, AddDigit, MaxWord, Or, Xor];
    tuples.into_iter().chain(others).collect()
}

fn all_operations() -> Vec<Accumulator> {
    let moments = [(1, false), (1, true), (2, false), (2, true)];
    let moments = moments.map(|(variables, is_vast)| Moments { variables, is_vast });
    moments.into_iter().chain(folds()).collect()
}

/// Makes random entries of one shape, and reads results of that shape.
struct Case {
    keys: Vec<KeyWord>,
    accumulators: Vec<Accumulator>,
    group: GroupCode,
    /// Copies an entry, unless the word after it is 0.
    code: RowCode,
    random: StdRng,
    uploads: Stream,
    /// The heap, which has each text twice, and then the inputs.
    buffers: Vec<Buffer>,
}

/// Texts of 0 to 24 bytes, which differ only in their lengths and last bytes.
fn text(number: u64) -> Vec<u8> {
    let mut bytes = vec![b'a'; number as usize / 2];
    if let Some(last) = bytes.last_mut() {
        *last += (number % 2) as u8;
    }
    bytes
}

impl Case {
    fn new(keys: &[KeyWord], accumulators: &[Accumulator]) -> Self {
        let group = GroupCode::new(keys, None, accumulators);
        let (uploads, words) = (Device::open(0).unwrap().stream().unwrap(), group.words());
        let padded = |number| text(number % TEXTS).into_iter().chain([0; 32]).take(32);
        let heap = Vec::from_iter((0..2 * TEXTS).flat_map(padded));
        let word = |at| Term::argument(0).load(Kind::U64, Term::row() * (words + 1) + at);
        Self {
            keys: keys.into(),
            accumulators: accumulators.into(),
            code: RowCode::of(Program {
                arguments: 1,
                statements: vec![call!(Keep, word(words).is_not(0))],
                output: Output::Words((0..words).map(word).collect()),
            }),
            group,
            random: StdRng::seed_from_u64(words as u64),
            buffers: vec![uploads.upload(&heap).unwrap()],
            uploads,
        }
    }

    /// A tuple that stands for `number`. Its first words have few values.
    fn tuple(&mut self, words: &[KeyWord], number: u64) -> Vec<u64> {
        let bytes = text(number % TEXTS);
        let mut view = [0; 16];
        view[0] = bytes.len() as u8;
        view[4..][..bytes.len().min(12)].copy_from_slice(&bytes[..bytes.len().min(12)]);
        let [head, mut tail]: [u64; 2] = bytemuck::cast(view);
        if bytes.len() > 12 {
            let place = number % TEXTS + TEXTS * self.random.random_range(0..2);
            tail = self.buffers[0].address() + place * TEXT_BYTES;
        }
        let word = |(at, word): (usize, &KeyWord)| match word {
            Bits if at + 1 == words.len() => number,
            Bits => number % 3,
            Text { .. } => head,
            TextTail => tail,
        };
        words.iter().enumerate().map(word).collect()
    }

    /// Its floats are small integers, whose sums do not depend on their order.
    fn value(&mut self, accumulator: &Accumulator) -> Vec<u64> {
        let (words, bits): (_, u64) = (accumulator.words(), self.random.random());
        let float = ((bits % 200) as f64 - 99.).to_bits();
        match accumulator {
            _ if bits % 11 == 0 => vec![0; words],
            AddFloat => vec![float],
            AddDigit => vec![((bits as i64 >> 42 << 5) as u64) | (3 + u64::from(bits % 97 == 0))],
            Or => vec![1 << (bits % 64)],
            MaxTuple(tuple) => [vec![2], self.tuple(tuple, bits >> 44)].concat(),
            Moments { variables, .. } => {
                let mut value = [vec![1], vec![!7f64.to_bits(); *variables]].concat();
                value.resize(words, float);
                value
            }
            // These carry through every word.
            _ if bits % 3 == 0 => vec![u64::MAX; words],
            _ => (0..words).map(|_| self.random.random()).collect(),
        }
    }

    /// The words of rows with these keys. One row in seven is dropped, and a stretch of many.
    fn words(&mut self, keys: impl Iterator<Item = u64>) -> Entries {
        let (words, accumulators) = (self.keys.clone(), self.accumulators.clone());
        let entry = |(row, key)| {
            let mut entry = self.tuple(&words, key);
            entry.extend(accumulators.iter().flat_map(|it| self.value(it)));
            entry.push(u64::from(row % 7 != 3 && !(5000..14_000).contains(&row)));
            entry
        };
        keys.enumerate().map(entry).collect()
    }

    fn upload(&mut self, words: &[u64]) -> u64 {
        self.buffers.push(self.uploads.upload(words).unwrap());
        self.uploads.synchronize().unwrap();
        self.buffers.last().unwrap().address()
    }

    fn rows(&mut self, keys: impl Iterator<Item = u64>) -> Rows {
        let rows = self.words(keys);
        // SAFETY: the program reads so many words of each row, which live as long as the case.
        unsafe { Rows::new(vec![self.upload(&rows.concat())], rows.len()) }
    }

    /// The entries, with the first address of each text, and with each tuple's first version.
    fn read(&self, stream: &Stream, (entries, count): (Buffer, usize)) -> Entries {
        let (words, heap) = (self.group.words(), self.buffers[0].address());
        let mut all: Vec<u64> = stream.download(&entries, 0, count * words).unwrap();
        let copies = heap + TEXTS * TEXT_BYTES..heap + 2 * TEXTS * TEXT_BYTES;
        for word in all.iter_mut().filter(|word| copies.contains(*word)) {
            *word -= TEXTS * TEXT_BYTES;
        }
        for entry in all.chunks_mut(words) {
            let mut at = self.keys.len();
            for accumulator in &self.accumulators {
                if matches!(accumulator, MaxTuple(_)) {
                    entry[at] = entry[at].min(2);
                }
                at += accumulator.words();
            }
        }
        all.chunks(words).map(Vec::from).collect()
    }

    /// What `work` gives under both back ends.
    fn agreed(&self, work: impl Fn(&Stream) -> Entries) -> Entries {
        let (fixed, generated) = (stream(Interpreted), stream(Compiled));
        let entries = work(&fixed);
        assert!(entries == work(&generated));
        assert!(fixed.count(Counter::Interpreted) > 0);
        assert!(generated.count(Counter::Specialised) > 0);
        entries
    }

    /// The sorted groups of the inputs, each of which is added on its own stream.
    fn groups(&self, inputs: &[(&Stream, &Rows)]) -> Entries {
        let (mut aggregator, last) = (Aggregator::new(&self.group), inputs[inputs.len() - 1].0);
        for (stream, rows) in inputs {
            aggregator.add(stream, &self.code, rows).unwrap();
        }
        sorted(self.read(last, aggregator.finish(last).unwrap()))
    }
}

fn sorted(mut entries: Entries) -> Entries {
    entries.sort_unstable();
    entries
}

#[test]
fn reductions_agree() {
    for (accumulators, count) in [(all_operations(), 20_000), (vec![Add(2); 200], 700)] {
        let mut case = Case::new(&[], &accumulators);
        let rows = case.rows(0..count);
        let total = case.agreed(|stream| case.groups(&[(stream, &rows), (stream, &rows)]));
        assert!(total.len() == 1 && total[0][0] != 0);
    }
}

#[test]
fn few_groups_agree_and_stay_in_shared_memory() {
    for (keys, accumulators) in [(&TEXT_KEY[..], all_operations()), (&[Bits], vec![])] {
        let mut case = Case::new(keys, &accumulators);
        let rows = case.rows((0..33_000).map(|row| row % 5 * 9));
        let groups = case.agreed(|stream| {
            let groups = case.groups(&[(stream, &rows)]);
            assert_eq!(stream.count(Counter::SharedTable), 1);
            assert_eq!(stream.count(Counter::GlobalTable), 0);
            groups
        });
        assert_eq!(groups.len(), 5);
    }
}

#[test]
fn both_forms_take_turns_on_one_growing_table() {
    let mut case = Case::new(&TEXT_KEY, &all_operations());
    let skewed = |row: u64| {
        if row.is_multiple_of(4) {
            row / 4 % 6000
        } else {
            31
        }
    };
    let [first, second] = [33_000, 4000].map(|count| case.rows((0..count).map(skewed)));
    let expected = case.agreed(|stream| case.groups(&[(stream, &first), (stream, &second)]));
    // A table has at most a place for each row of its first input, so it must grow on any card.
    assert!(expected.len() > 4000);
    let (fixed, generated) = (stream(Interpreted), stream(Compiled));
    assert!(case.groups(&[(&fixed, &first), (&generated, &second)]) == expected);
    assert!(case.groups(&[(&generated, &second), (&fixed, &first)]) == expected);
    assert!(case.groups(&[(&generated, &first), (&fixed, &second)]) == expected);
    assert!(fixed.count(Counter::GlobalTable) > 0 && fixed.count(Counter::TableGrowths) > 0);
}

#[test]
fn wide_entries_group_within_the_memory_that_was_promised() {
    let mut case = Case::new(&[Bits; 150], &vec![Add(2); 125]);
    let [first, second] = [0..40, 20..700].map(|keys| case.rows(keys));
    let expected = case.agreed(|stream| case.groups(&[(stream, &first), (stream, &second)]));
    let (fixed, mut aggregator) = (stream(Interpreted), Aggregator::new(&case.group));
    for rows in [&first, &second] {
        let (budget, bytes) = (
            &fixed.account().session,
            aggregator.tight_bytes(rows.count()),
        );
        budget.set_limit(Some(budget.used() + bytes + (256 << 10)));
        aggregator.add(&fixed, &case.code, rows).unwrap();
    }
    assert!(sorted(case.read(&fixed, aggregator.finish(&fixed).unwrap())) == expected);
}

#[test]
fn listed_entries_agree() {
    let mut case = Case::new(&TEXT_KEY, &[Add(2)]);
    let rows = case.rows(0..700);
    let list = |stream: &Stream| list_entries(stream, &case.group, (&case.code, &rows)).unwrap();
    let entries = case.agreed(|stream| sorted(case.read(stream, list(stream))));
    assert_eq!(entries.len(), 600);
}

#[test]
fn runs_of_any_length_agree() {
    let mut case = Case::new(&TEXT_KEY, &folds());
    let rows = case.rows((0..30_000).map(|row| match row {
        ..3000 => row / 2,
        3000..20_000 => 27,
        _ => row / 300,
    }));
    let fold = |stream: &Stream| reduce_by_key(stream, &case.group, &case.code, &rows).unwrap();
    let runs = case.agreed(|stream| case.read(stream, fold(stream)));
    assert_eq!(runs.len(), 1500 + 1 + 34);
}

#[test]
fn folds_of_ranges_agree_to_the_last_bit_of_a_float() {
    const COUNT: u64 = 1500;
    let mut case = Case::new(&[], &[vec![AddFloat], folds()].concat());
    let (mut entries, words) = (case.words(0..COUNT), case.group.words());
    for entry in &mut entries {
        entry[0] = case.random.random::<f64>().to_bits();
        entry.truncate(words);
    }
    let mut edge = || case.random.random_range(0..=COUNT);
    let mut ranges = Vec::from_iter((0..COUNT).map(|_| edge() | edge() << 32));
    ranges[..2].copy_from_slice(&[5 | 6 << 32, 5 | 5 << 32]);
    let ranges = case.upload(&ranges);
    let code = RowCode::of(Program {
        arguments: 2,
        statements: Vec::new(),
        output: Output::Stores {
            stores: vec![Store {
                kind: Kind::U64,
                address: Term::argument(1),
                value: Term::argument(0).load(Kind::U64, Term::row()),
            }],
            stride: 1,
        },
    });
    let from = case.upload(&entries.concat());
    let folds = case.agreed(|stream| {
        let write = |tree: &Buffer| {
            // SAFETY: both arrays have so many words.
            let rows = unsafe { Rows::new(vec![from, tree.address()], COUNT as usize * words) };
            super::for_each(stream, &code, &rows)
        };
        let folds =
            RangeFold::new(&case.group).run::<_, Error>(stream, COUNT as usize, ranges, write);
        case.read(stream, (folds.unwrap().0, COUNT as usize))
    });
    assert_eq!((folds[0][0], folds[1][0]), (entries[5][0], 0));
}

#[test]
fn selections_and_sorts_agree_whatever_the_order_of_the_rows() {
    let wide = [Bits; OrderCode::MOST_WORDS];
    for (keys, count) in [(&[Bits][..], 300_000), (&TEXT_KEY, 40_000), (&wide, 4500)] {
        let (mut case, order) = (Case::new(keys, &[]), OrderCode::new(keys));
        let rows = case.rows((0..count).rev());
        let all = case
            .agreed(|stream| case.read(stream, sort(stream, &order, &case.code, &rows).unwrap()));
        assert!(all.len() as u64 > count / 2);
        for k in [1, 10, 1100, count as usize / 4, usize::MAX] {
            let fixed = stream(Interpreted);
            let least = select(&fixed, &order, &case.code, &rows, k).unwrap();
            assert!(
                case.read(&fixed, least) == all[..k.min(all.len())],
                "k = {k}"
            );
        }
    }
}
