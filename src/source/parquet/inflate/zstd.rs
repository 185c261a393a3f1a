//! Reads the headers in a page of Zstd (RFC 8878), so that the device can decode all its blocks at once.
//!
//! The parser takes no page that libzstd would refuse for its headers, and leaves it the rare ones that it alone can read.

use bytemuck::{Pod, Zeroable};

const MAGIC: u64 = 0xfd2f_b528;
/// The last four bits of a skippable frame's magic number are free.
const SKIPPABLE_MAGIC: u64 = 0x184d_2a50;
const MOST_BLOCK_BYTES: usize = 128 << 10;
/// libzstd refuses larger windows.
const MOST_WINDOW_LOG: usize = 31;
const LEAST_COPY_BYTES: usize = 3;
/// A block's header may have 3 bytes, and its [`Block`] has 80. So a page may have a few blocks, and then one for so many
/// inflated bytes.
const FREE_BLOCKS: usize = 16;
const BYTES_A_BLOCK: usize = 512;

/// How a block stores its literals. The first two are also the format's numbers for blocks that have nothing else.
const RAW: u32 = 0;
const REPEATED: u32 = 1;
const ONE_STREAM: u32 = 2;
const FOUR_STREAMS: u32 = 3;

/// The nanoseconds that one core takes, and one chain of an H200, for a sequence and a coded literal, and for a byte
/// that is written, hashed, or only copied because its block has no sequences.
const SEQUENCE: Time = Time {
    host: 10.,
    device: 76.,
};
const LITERAL: Time = Time {
    host: 1.,
    device: 9.,
};
const WRITTEN_BYTE: Time = Time {
    host: 0.3,
    device: 0.75,
};
const HASHED_BYTE: Time = Time {
    host: 0.15,
    device: 0.5,
};
const COPIED_BYTE: Time = Time {
    host: 0.3,
    device: 0.1,
};

/// The `ZstdFrame` of `zstd_frames.cuh`. Its output and its first block count from the page's, until it is placed.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Frame {
    pub output: u64,
    pub status: u64,
    pub bytes: u32,
    pub first_block: u32,
    blocks: u32,
    most_block_bytes: u32,
    has_checksum: u32,
    checksum: u32,
}

/// The `ZstdBlock` of `zstd.cuh`. It has no addresses until it is placed.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Block {
    pub input: u64,
    pub scratch: u64,
    pub status: u64,
    literal_kind: u32,
    literal_count: u32,
    tree: u32,
    streams: [u32; 5],
    sequence_count: u32,
    modes: [u32; 4],
    end: u32,
}

/// The frames of one page, and all their blocks.
#[derive(Default)]
pub(crate) struct Frames {
    pub(super) frames: Vec<Frame>,
    pub(super) blocks: Vec<Block>,
}

/// The nanoseconds that some pages would take: to inflate and stage on one core, or to inflate on the device.
#[derive(Clone, Copy, Default)]
pub(crate) struct Time {
    pub host: f64,
    pub device: f64,
}

/// Reads `bytes` from byte `at` on.
struct Cursor<'a> {
    bytes: &'a [u8],
    at: usize,
}

/// Where a frame's latest Huffman code is described, and the latest table of each of a sequence's codes.
#[derive(Default)]
struct Tables {
    tree: Option<u32>,
    modes: [Option<u32>; 3],
}

impl Time {
    fn times(self, count: u32) -> Self {
        Self {
            host: self.host * f64::from(count),
            device: self.device * f64::from(count),
        }
    }

    /// That of this work, and then of `later` work that waits for it.
    fn then(self, later: Self) -> Self {
        Self {
            host: self.host + later.host,
            device: self.device + later.device,
        }
    }

    /// That of this work and `other` work, which the device does side by side.
    pub fn with(self, other: Self) -> Self {
        Self {
            host: self.host + other.host,
            device: self.device.max(other.device),
        }
    }
}

impl<'a> Cursor<'a> {
    /// Passes `count` bytes, and gives a cursor that ends with them.
    fn part(&mut self, count: usize) -> Option<Cursor<'a>> {
        let (at, bytes) = (self.at, self.bytes.get(..self.at.checked_add(count)?)?);
        self.at = bytes.len();
        Some(Cursor { bytes, at })
    }

    /// Passes a little-endian number of `count` bytes.
    fn number(&mut self, count: usize) -> Option<u64> {
        let part = self.part(count)?;
        let bytes = part.bytes[part.at..].iter().rev();
        Some(bytes.fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    fn size(&mut self, count: usize) -> Option<usize> {
        self.number(count)?.try_into().ok()
    }

    fn left(&self) -> usize {
        self.bytes.len() - self.at
    }
}

impl Block {
    pub fn sequences(&self) -> u32 {
        self.sequence_count
    }

    /// The literals that the device must decode.
    pub fn coded_literals(&self) -> u32 {
        self.literal_count * u32::from(self.literal_kind >= ONE_STREAM)
    }

    pub fn scratch_bytes(&self) -> usize {
        let words = self.sequence_count + 1 + self.coded_literals().div_ceil(4);
        words as usize * size_of::<u32>()
    }

    fn least_bytes(&self) -> usize {
        self.literal_count as usize + LEAST_COPY_BYTES * self.sequence_count as usize
    }

    /// A block of `count` literals that are not coded.
    fn plain(input: &mut Cursor, literal_kind: u32, count: usize) -> Option<Self> {
        let stored = input.part(if literal_kind == RAW { count } else { 1 })?;
        Some(Self {
            literal_kind,
            literal_count: count as u32,
            streams: [stored.at as u32; 5],
            ..Self::default()
        })
    }

    /// A block that has the literals at the front of `input`.
    fn with_literals(input: &mut Cursor, tables: &mut Tables) -> Option<Self> {
        const WITH_TREE: usize = 2;
        let first = input.size(1)?;
        let (kind, form) = (first & 3, first >> 2 & 3);
        if kind < WITH_TREE {
            let count = match form {
                0 | 2 => first >> 3,
                _ => first >> 4 | input.size(form.div_ceil(2))? << 4,
            };
            return Self::plain(input, kind as u32, count);
        }
        let (more_bytes, bits) = [(2, 10), (2, 10), (3, 14), (4, 18)][form];
        let sizes = first as u64 >> 4 | input.number(more_bytes)? << 4;
        let count = (sizes % (1 << bits)) as u32;
        let mut coded = input.part((sizes >> bits) as usize)?;
        if kind == WITH_TREE {
            tables.tree = Some(coded.at as u32);
            match coded.size(1)? {
                bytes @ ..128 => coded.part(bytes)?,
                weights => coded.part((weights - 127).div_ceil(2))?,
            };
        }
        let (literal_kind, jumps, least_count) = match form {
            0 => (ONE_STREAM, 0, 1),
            _ => (FOUR_STREAMS, 3, 6),
        };
        let (mut sizes, mut streams) = (coded.part(2 * jumps)?, [coded.bytes.len() as u32; 5]);
        for stream in &mut streams[..jumps] {
            *stream = coded.part(sizes.size(2)?)?.at as u32;
        }
        streams[jumps] = coded.at as u32;
        (count >= least_count).then_some(Self {
            literal_kind,
            literal_count: count,
            tree: tables.tree?,
            streams,
            ..Self::default()
        })
    }

    /// The compressed block that is all of `input`.
    fn compressed(mut input: Cursor, tables: &mut Tables) -> Option<Self> {
        const AS_BEFORE: usize = 3;
        let mut block = Self::with_literals(&mut input, tables)?;
        block.sequence_count = match input.size(1)? {
            0 => return (input.left() == 0).then_some(block),
            count @ ..128 => count,
            255 => 0x7f00 + input.size(2)?,
            high => (high - 128) << 8 | input.size(1)?,
        } as u32;
        (block.modes, block.end) = ([input.at as u32; 4], input.bytes.len() as u32);
        let modes = input.size(1)?;
        for (code, latest) in tables.modes.iter_mut().enumerate() {
            if modes >> (6 - 2 * code) & 3 != AS_BEFORE {
                *latest = Some(block.modes[code]);
            }
            block.modes[code] = (*latest)?;
        }
        (block.sequence_count > 0 && modes & 3 == 0).then_some(block)
    }
}

impl Frames {
    /// Those of a page that is stored as `bytes`, and says that it has so many `inflated` bytes. Both are at most 1 GiB.
    pub fn parse(bytes: &[u8], inflated: usize) -> Option<Self> {
        let (mut input, mut page, mut written) = (Cursor { bytes, at: 0 }, Self::default(), 0);
        let most_blocks = FREE_BLOCKS + inflated / BYTES_A_BLOCK;
        while input.left() > 0 {
            match input.number(4)? {
                MAGIC => {
                    let frame = page.read_frame(&mut input, inflated - written, most_blocks)?;
                    let output = written as u64;
                    page.frames.push(Frame { output, ..frame });
                    written += frame.bytes as usize;
                }
                magic if magic & !15 == SKIPPABLE_MAGIC => {
                    let bytes = input.size(4)?;
                    input.part(bytes)?;
                }
                _ => return None,
            }
        }
        (written == inflated).then_some(page)
    }

    pub fn time(&self) -> Time {
        let of_frame = |frame: &Frame| {
            let (mut decoding, mut copied) = (Time::default(), 0);
            for block in &self.blocks[frame.first_block as usize..][..frame.blocks as usize] {
                decoding = decoding.with(SEQUENCE.times(block.sequence_count));
                decoding = decoding.with(LITERAL.times(block.coded_literals()));
                copied += block.literal_count * u32::from(block.sequence_count == 0);
            }
            decoding
                .then(COPIED_BYTE.times(copied))
                .then(WRITTEN_BYTE.times(frame.bytes - copied))
                .then(HASHED_BYTE.times(frame.bytes * frame.has_checksum))
        };
        let times = self.frames.iter().map(of_frame);
        times.fold(Time::default(), Time::with)
    }

    /// Adds the blocks of a frame, for which the page has so much `room` left.
    fn read_frame(&mut self, input: &mut Cursor, room: usize, most_blocks: usize) -> Option<Frame> {
        let flags = input.size(1)?;
        let [is_one_segment, is_reserved, has_checksum] = [32, 8, 4].map(|bit| flags & bit != 0);
        let window = input.size(usize::from(!is_one_segment))?;
        let (window_log, eighths) = (10 + window / 8, 8 + window as u64 % 8);
        let dictionary = input.number([0, 1, 2, 4][flags & 3])?;
        let bytes = match [usize::from(is_one_segment), 2, 4, 8][flags >> 6] {
            // Frames are written side by side, so only a page's last can do without its size.
            0 => room,
            2 => 256 + input.size(2)?,
            count => input.size(count)?,
        };
        if is_reserved || dictionary != 0 || window_log > MOST_WINDOW_LOG || bytes > room {
            return None;
        }
        let most_block_bytes = match is_one_segment {
            true => bytes.min(MOST_BLOCK_BYTES),
            false => (eighths << (window_log - 3)).min(MOST_BLOCK_BYTES as u64) as usize,
        };
        let (first_block, mut tables, mut least_bytes) = (self.blocks.len(), Tables::default(), 0);
        loop {
            let header = input.size(3)?;
            let (is_last, kind, size) = (header & 1 != 0, header as u32 >> 1 & 3, header >> 3);
            let block = match kind {
                RAW | REPEATED => Block::plain(input, kind, size)?,
                2 => Block::compressed(input.part(size)?, &mut tables)?,
                _ => return None,
            };
            // This bounds the scratch memory by the size of the output.
            least_bytes += block.least_bytes();
            let fits = size.max(block.least_bytes()) <= most_block_bytes && least_bytes <= bytes;
            if !fits || self.blocks.len() == most_blocks {
                return None;
            }
            self.blocks.push(block);
            if is_last {
                break;
            }
        }
        Some(Frame {
            bytes: bytes as u32,
            first_block: first_block as u32,
            blocks: (self.blocks.len() - first_block) as u32,
            most_block_bytes: most_block_bytes as u32,
            has_checksum: has_checksum.into(),
            checksum: input.number(4 * usize::from(has_checksum))? as u32,
            ..Frame::default()
        })
    }
}
