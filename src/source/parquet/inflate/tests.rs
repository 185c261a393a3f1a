//! Holds the Zstd kernels against libzstd.

use ::zstd::bulk::{Compressor, decompress};
use ::zstd::zstd_safe::CParameter;
use rand::prelude::*;

use super::{Codec, Frames, Inflater, Place};
use crate::device::{Device, Stream};

const LEVELS: [i32; 4] = [1, 3, 9, 19];
const MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
const SKIPPABLE: [u8; 10] = [0x5b, 0x2a, 0x4d, 0x18, 2, 0, 0, 0, 7, 7];

/// Its stored bytes, and how many it claims to inflate to.
type Page = (Vec<u8>, usize);

#[derive(Clone, Debug, PartialEq)]
enum Outcome {
    Inflated(Vec<u8>),
    RefusedByParser,
    FailedOnDevice,
}

/// Inflates `pages` in one launch. Each has buffers of its own, so that any access outside them is caught.
fn inflate(pages: &[Page]) -> Vec<Outcome> {
    let stream: Stream = Device::open(0).unwrap().stream().unwrap();
    let status = stream.zeroed(4 * pages.len()).unwrap();
    let mut inflater = Inflater::default();
    let buffers = pages.iter().enumerate().map(|(index, (stored, bytes))| {
        let (codec, skipped) = (Codec::Zstd(Frames::parse(stored, *bytes)?), index % 16);
        let input = stream.upload(&[&[0; 16][..skipped], stored].concat());
        let output = stream.zeroed(bytes.next_multiple_of(16));
        let buffers = [input, output, stream.allocate(codec.scratch_bytes())].map(Result::unwrap);
        let place = Place {
            input: buffers[0].address() + skipped as u64,
            input_bytes: stored.len() as u32,
            output: buffers[1].address(),
            output_bytes: *bytes as u32,
            scratch: buffers[2].address(),
            status: status.address() + 4 * index as u64,
        };
        inflater.add(&codec, place);
        Some(buffers)
    });
    let buffers = Vec::from_iter(buffers);
    let table = stream.upload(&inflater.table()).unwrap();
    // SAFETY: each page has buffers of the sizes that it asks for, and they are alive.
    unsafe { inflater.launch(&stream, table.address()).unwrap() };
    let status = stream.download::<u32>(&status, 0, pages.len()).unwrap();
    let outcome = |index: usize| match (&buffers[index], status[index]) {
        (None, _) => Outcome::RefusedByParser,
        (Some([_, output, _]), 0) => {
            Outcome::Inflated(stream.download(output, 0, pages[index].1).unwrap())
        }
        _ => Outcome::FailedOnDevice,
    };
    (0..pages.len()).map(outcome).collect()
}

fn by_libzstd((stored, bytes): &Page) -> Option<Vec<u8>> {
    let inflated = decompress(stored, *bytes).ok();
    inflated.filter(|inflated| inflated.len() == *bytes)
}

fn assert_all_inflate(pages: &[Page]) {
    for (index, (page, outcome)) in pages.iter().zip(inflate(pages)).enumerate() {
        let Outcome::Inflated(inflated) = outcome else {
            panic!("page {index}: {outcome:?}");
        };
        assert!(Some(inflated) == by_libzstd(page), "page {index} differs");
    }
}

fn compress(bytes: &[u8], level: i32, parameters: &[CParameter]) -> Page {
    let mut compressor = Compressor::new(level).unwrap();
    for parameter in parameters {
        compressor.set_parameter(*parameter).unwrap();
    }
    (compressor.compress(bytes).unwrap(), bytes.len())
}

/// Appends about `count` bytes of one of `KINDS` kinds.
fn append(bytes: &mut Vec<u8>, kind: usize, count: usize, random: &mut StdRng) {
    const WORDS: [&str; 6] = ["ships ", "a ", "quietly ", "over ", "the ", "harbour, "];
    let (end, alphabet) = (bytes.len() + count, 255 >> random.random_range(0..7));
    let mut distances = [9, 40, 3000].map(|most| random.random_range(1..most));
    let copy = |bytes: &mut Vec<u8>, distance: usize, count: usize| {
        let distance = distance.min(bytes.len());
        (0..count).for_each(|_| bytes.push(bytes[bytes.len() - distance]));
    };
    bytes.push(random.random());
    while bytes.len() < end {
        match kind {
            0 => bytes.push(random.random()),
            1 => copy(bytes, 1, count),
            2 => copy(bytes, random.random_range(1..=bytes.len()), count / 3 + 1),
            3 => bytes.push(random.random_range(0..=alphabet) >> random.random_range(0..3)),
            4 => bytes.extend(random.random_range(0..2_000_000_u64).to_le_bytes()),
            5 => bytes.extend((bytes.len() as u64).to_le_bytes()),
            6 => bytes.extend(WORDS.choose(random).unwrap().bytes()),
            // Each way to repeat an offset, with literals before it and without.
            _ => {
                (0..random.random_range(0..3)).for_each(|_| bytes.push(random.random()));
                let distance = distances.choose_mut(random).unwrap();
                *distance -= usize::from(*distance > 4 && random.random_ratio(1, 50));
                copy(bytes, *distance, random.random_range(3..12));
            }
        }
    }
    bytes.truncate(end);
}

const KINDS: usize = 8;

fn mixed(count: usize, random: &mut StdRng) -> Vec<u8> {
    let mut bytes = Vec::new();
    while bytes.len() < count {
        let part = 1 + (random.random_range(0..count - bytes.len()) >> random.random_range(0..4));
        append(&mut bytes, random.random_range(0..KINDS), part, random);
    }
    bytes
}

/// A page of up to 2^`most_log` bytes a frame, written in any way.
fn any_page(most_log: u32, random: &mut StdRng) -> Page {
    let mut page = Page::default();
    for left in (0..[1, 1, 1, 3][random.random_range(0..4)]).rev() {
        let most = 1 << random.random_range(3..=most_log);
        let bytes = mixed(random.random_range(1..most), random);
        // A small window makes small blocks, which reuse each other's tables.
        let parameters = [
            CParameter::WindowLog([0, 10, 12][random.random_range(0..3)]),
            CParameter::ChecksumFlag(random.random_ratio(1, 5)),
            CParameter::ContentSizeFlag(left > 0 || random.random()),
        ];
        let level = [-5, 1, 3, 9, 19][random.random_range(0..5)];
        page.0.extend(compress(&bytes, level, &parameters).0);
        page.1 += bytes.len();
        if random.random_ratio(1, 8) {
            page.0.extend(SKIPPABLE);
        }
    }
    page
}

/// The seeds of a fuzz, which `ZSTD_SEEDS` gives more of.
fn seeds() -> impl Iterator<Item = StdRng> {
    let count = std::env::var("ZSTD_SEEDS").map_or(1, |count| count.parse().unwrap());
    (0..count).map(StdRng::seed_from_u64)
}

#[test]
fn every_kind_of_bytes_inflates_at_every_level() {
    let (mut random, mut pages) = (StdRng::seed_from_u64(1), Vec::new());
    for kind in 0..KINDS {
        for (index, level) in LEVELS.into_iter().enumerate() {
            // Each kind fills more than two blocks at one level.
            let count = [20_000, 280_000][usize::from(index == kind % LEVELS.len())];
            let mut bytes = Vec::new();
            append(&mut bytes, kind, count, &mut random);
            pages.push(compress(&bytes, level, &[]));
        }
    }
    pages.push(compress(&mixed(1 << 20, &mut random).repeat(2), 9, &[]));
    assert_all_inflate(&pages);
}

#[test]
fn random_pages_inflate() {
    for mut random in seeds() {
        assert_all_inflate(&Vec::from_iter((0..100).map(|_| any_page(16, &mut random))));
    }
}

#[test]
fn damaged_pages_fail_or_give_what_libzstd_gives() {
    for mut random in seeds() {
        let mut pages = Vec::new();
        for _ in 0..60 {
            let sound = any_page(12, &mut random);
            for _ in 0..12 {
                let (mut stored, mut bytes) = sound.clone();
                // Headers and tables lie at the front.
                let end = [stored.len().min(60), stored.len()][random.random_range(0..2)];
                let at = random.random_range(0..end);
                match random.random_range(0..12) {
                    0 => stored.truncate(at),
                    1 => bytes = [bytes / 2, bytes + 1][at % 2],
                    2 => stored[at..end.min(at + 4)].fill(255),
                    3..6 => stored[at] = random.random(),
                    _ => stored[at] ^= 1 << random.random_range(0..8),
                }
                pages.push((stored, bytes));
            }
        }
        let mut tally = [0; 3];
        for (page, outcome) in pages.iter().zip(inflate(&pages)) {
            match outcome {
                Outcome::RefusedByParser => tally[0] += 1,
                Outcome::FailedOnDevice => tally[1] += 1,
                Outcome::Inflated(inflated) => {
                    assert!(Some(inflated) == by_libzstd(page), "{page:?} differs");
                    tally[2] += 1;
                }
            }
        }
        assert!(tally.iter().all(|count| *count > 50), "{tally:?}");
    }
}

#[test]
fn checksums_are_checked() {
    let mut random = StdRng::seed_from_u64(1);
    let sizes = (1..45).chain([64, 32_768, 70_001]);
    let checked = |size| {
        compress(
            &mixed(size, &mut random),
            1,
            &[CParameter::ChecksumFlag(true)],
        )
    };
    let mut pages = Vec::from_iter(sizes.map(checked));
    assert_all_inflate(&pages);
    for (stored, _) in &mut pages {
        *stored.last_mut().unwrap() ^= 1;
    }
    assert_eq!(inflate(&pages), vec![Outcome::FailedOnDevice; pages.len()]);
}

/// A frame with a window of 128 KB and no size, of blocks that each have a type, a size and a body.
fn frame(blocks: &[(usize, usize, &[u8])]) -> Vec<u8> {
    let mut stored = [&MAGIC[..], &[0, 7 << 3]].concat();
    for (index, (kind, size, body)) in blocks.iter().enumerate() {
        let header = size << 3 | kind << 1 | usize::from(index + 1 == blocks.len());
        stored.extend(header.to_le_bytes()[..3].iter().chain(*body));
    }
    stored
}

/// A frame of 8 raw bytes and then some compressed `blocks`.
fn after_raw(blocks: &[&[u8]]) -> Vec<u8> {
    let compressed = blocks.iter().map(|block| (2, block.len(), *block));
    let raw = (0, 8, &b"abcdefgh"[..]);
    frame(&Vec::from_iter([raw].into_iter().chain(compressed)))
}

/// The modes of a block whose three tables each have one symbol, which follows, and of one that repeats the tables.
const ONE_SYMBOL: u8 = 0b0101_0100;
const AS_BEFORE: u8 = 0b1111_1100;

#[test]
fn forms_that_libzstd_seldom_writes_inflate() {
    // Five literals that are one byte, and two sequences of one literal and four bytes at the latest offset.
    let repeated: &[u8] = &[5 << 3 | 1, b'x', 2, ONE_SYMBOL, 1, 0, 1, 1];
    // No literals, and so many sequences that their count takes three bytes.
    let many: &[u8] = &[0, 255, 9, 0, ONE_SYMBOL, 0, 0, 0, 1];
    // Three sequences whose offsets are each 1 less than the latest, which the block before has made 5.
    let five: &[u8] = &[0, 1, ONE_SYMBOL, 0, 3, 0, 0b1000];
    let falling: &[u8] = &[0, 3, ONE_SYMBOL, 0, 1, 0, 0b1111];
    assert_all_inflate(&[
        (after_raw(&[repeated]), 8 + 13),
        (
            after_raw(&[repeated, &[0, 0], &[8, b'y', 1, AS_BEFORE, 1]]),
            8 + 13 + 5,
        ),
        (after_raw(&[many]), 8 + 3 * (0x7f00 + 9)),
        (after_raw(&[five, falling]), 8 + 3 + 9),
        (
            frame(&[(0, 0, &[]), (1, 70_000, &[9]), (0, 0, &[])]),
            70_000,
        ),
        (
            [&SKIPPABLE, &compress(&[], 1, &[]).0[..], &after_raw(&[])].concat(),
            8,
        ),
    ]);
}

#[test]
fn sequences_stay_in_their_frame() {
    let first = compress(&[1; 100], 1, &[]).0;
    // An offset of 9 after 8 bytes, in a first frame and in a second.
    let far = after_raw(&[&[0, 1, ONE_SYMBOL, 0, 3, 0, 0b1100]]);
    let pages = [
        (far.clone(), 11),
        ([first, far].concat(), 111),
        // An offset of 0, and the greatest.
        (after_raw(&[&[0, 1, ONE_SYMBOL, 0, 1, 0, 0b11]]), 11),
        (
            after_raw(&[&[0, 1, ONE_SYMBOL, 0, 31, 0, 255, 255, 255, 255]]),
            11,
        ),
        // A literal that the block lacks, a copy past the end, and one that stops short of it.
        (after_raw(&[&[0, 1, ONE_SYMBOL, 1, 0, 0, 1]]), 12),
        (after_raw(&[&[0, 1, ONE_SYMBOL, 0, 0, 30, 1]]), 12),
        (after_raw(&[&[0, 1, ONE_SYMBOL, 0, 0, 0, 1]]), 12),
        // A code that there is not, and a stream that lacks the bits of its sequences.
        (after_raw(&[&[0, 1, ONE_SYMBOL, 36, 0, 0, 1]]), 11),
        (after_raw(&[&[0, 100, ONE_SYMBOL, 0, 2, 0, 1]]), 308),
    ];
    assert!(pages.iter().all(|page| by_libzstd(page).is_none()));
    assert_eq!(inflate(&pages), vec![Outcome::FailedOnDevice; pages.len()]);
}

#[test]
fn the_parser_leaves_rare_pages_to_libzstd() {
    let no_size = after_raw(&[]);
    let empty_blocks = frame(&[&[(0, 0, &[][..]); 100][..], &[(1, 8, &[1])]].concat());
    for page in [(no_size.repeat(2), 16), (empty_blocks, 8)] {
        assert!(by_libzstd(&page).is_some());
        assert!(Frames::parse(&page.0, page.1).is_none());
    }
}
