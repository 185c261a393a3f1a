//! Launches the kernels that inflate pages.

mod zstd;

use std::cmp::Reverse;

use bytemuck::{Pod, Zeroable, cast_slice};
use datafusion::common::Result;
use datafusion::parquet::basic::Compression;

use self::zstd::Frames;
pub(super) use self::zstd::Time;
use crate::device::{Block, Stream};
use crate::primitives::tuned;

const ZSTD: &str = "#include \"zstd_entropy.cuh\"\n#include \"zstd_frames.cuh\"\n";
const INFLATE_THREADS: usize = tuned("INFLATE_THREADS");
const ZSTD_TEAMS: usize = tuned("ZSTD_TEAMS");
const TEAM_THREADS: usize = 4;

/// How a page that the device inflates is compressed.
pub(super) enum Codec {
    Snappy,
    Lz4,
    Zstd(Frames),
}

/// The device addresses of one page, and its sizes.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub input: u64,
    pub input_bytes: u32,
    pub output: u64,
    pub output_bytes: u32,
    /// It has [`Codec::scratch_bytes`], and is free again once the page is inflated.
    pub scratch: u64,
    /// A word that gets a flag if the page is damaged.
    pub status: u64,
}

/// The `Deflated` of `inflate.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Deflated {
    input: u64,
    output: u64,
    status: u64,
    input_bytes: u32,
    output_bytes: u32,
    is_lz4: u64,
}

/// Pages that share each launch.
#[derive(Default)]
pub(super) struct Inflater {
    pages: Vec<Deflated>,
    zstd: Frames,
    /// The Zstd blocks that have sequences, and those that have coded literals.
    jobs: [Vec<u32>; 2],
}

/// The program for Snappy, and perhaps for LZ4 too.
fn program(has_lz4: bool) -> String {
    format!("constexpr bool ANY_PAGE = {has_lz4};\n#include \"inflate.cuh\"\n")
}

pub(super) fn fixed_sources() -> [String; 3] {
    [program(false), program(true), ZSTD.into()]
}

impl Codec {
    /// Whether the device inflates such pages, as a rule.
    pub fn takes(compression: Compression) -> bool {
        use Compression::*;
        matches!(compression, SNAPPY | LZ4_RAW | ZSTD(_))
    }

    /// That of a page's `stored` data, which claims so many `inflated` bytes, if the device can inflate it.
    pub fn of(compression: Compression, stored: &[u8], inflated: usize) -> Option<Self> {
        match compression {
            Compression::SNAPPY => Some(Self::Snappy),
            Compression::LZ4_RAW => Some(Self::Lz4),
            Compression::ZSTD(_) => Frames::parse(stored, inflated).map(Self::Zstd),
            _ => None,
        }
    }

    pub fn scratch_bytes(&self) -> usize {
        match self {
            Self::Zstd(page) => page.blocks.iter().map(zstd::Block::scratch_bytes).sum(),
            _ => 0,
        }
    }

    /// The most that a page adds to the table of an [`Inflater`].
    pub fn table_bytes(&self) -> usize {
        match self {
            Self::Zstd(Frames { frames, blocks }) => {
                size_of_val(&frames[..]) + blocks.len() * size_of::<(zstd::Block, [u32; 2])>()
            }
            _ => size_of::<Deflated>(),
        }
    }
}

impl Inflater {
    pub fn add(&mut self, codec: &Codec, place: Place) {
        let Place { input, status, .. } = place;
        let Codec::Zstd(page) = codec else {
            return self.pages.push(Deflated {
                input,
                output: place.output,
                status,
                input_bytes: place.input_bytes,
                output_bytes: place.output_bytes,
                is_lz4: matches!(codec, Codec::Lz4).into(),
            });
        };
        let Frames { frames, blocks } = &mut self.zstd;
        for mut frame in page.frames.iter().copied() {
            frame.output += place.output;
            frame.first_block += blocks.len() as u32;
            frame.status = status;
            frames.push(frame);
        }
        let mut scratch = place.scratch;
        for mut block in page.blocks.iter().copied() {
            (block.input, block.scratch, block.status) = (input, scratch, status);
            scratch += block.scratch_bytes() as u64;
            blocks.push(block);
        }
    }

    /// The table that [`Self::launch`] needs on the device. Its size is a multiple of 8.
    pub fn table(&mut self) -> Vec<u8> {
        // The longest work starts first, and the blocks that share a warp are alike.
        let Frames { frames, blocks } = &mut self.zstd;
        self.pages.sort_by_key(|page| Reverse(page.output_bytes));
        frames.sort_by_key(|frame| Reverse(frame.bytes));
        self.jobs = [zstd::Block::sequences, zstd::Block::coded_literals].map(|work| {
            let work = |index: &u32| work(&blocks[*index as usize]);
            let mut jobs = Vec::from_iter((0..blocks.len() as u32).filter(|job| work(job) > 0));
            jobs.sort_by_key(|job| Reverse(work(job)));
            jobs
        });
        let mut table = self.parts().concat();
        table.resize(table.len().next_multiple_of(8), 0);
        table
    }

    fn parts(&self) -> [&[u8]; 5] {
        [
            cast_slice(&self.pages),
            cast_slice(&self.zstd.frames),
            cast_slice(&self.zstd.blocks),
            cast_slice(&self.jobs[0]),
            cast_slice(&self.jobs[1]),
        ]
    }

    /// # Safety
    /// `table` must be the address of [`Self::table`]. Each page's addresses must have been given out for `stream`, and lie
    /// in buffers that are written up to a multiple of 16 bytes.
    pub unsafe fn launch(&self, stream: &Stream, table: u64) -> Result<()> {
        let mut next = table;
        let [pages, frames, blocks, jobs, _] = self.parts().map(|part| {
            next += part.len() as u64;
            next - part.len() as u64
        });
        let writers = Block::of(INFLATE_THREADS);
        if !self.pages.is_empty() {
            let program = program(self.pages.iter().any(|page| page.is_lz4 != 0));
            let kernel = stream.module(&program)?.kernel(c"inflate", writers)?;
            // SAFETY: the caller vouches for the pages, and each has a block.
            unsafe { stream.launch(&kernel, self.pages.len(), &[&pages])? };
        }
        let counts = self.jobs.each_ref().map(|jobs| jobs.len() as u32);
        if counts != [0, 0] {
            let teams = Block::of(ZSTD_TEAMS * TEAM_THREADS);
            let kernel = stream.module(ZSTD)?.kernel(c"decode_entropy", teams)?;
            let warps = self.jobs.iter().map(|jobs| jobs.len().div_ceil(ZSTD_TEAMS));
            // SAFETY: the parser has checked that each block lies in its page, and each job has a team.
            unsafe {
                stream.launch(
                    &kernel,
                    warps.sum(),
                    &[&blocks, &jobs, &counts[0], &counts[1]],
                )?;
            }
        }
        if !self.zstd.frames.is_empty() {
            let kernel = stream.module(ZSTD)?.kernel(c"write_frames", writers)?;
            // SAFETY: the parser has checked that the frames fill their page's output, and each has a block.
            unsafe { stream.launch(&kernel, self.zstd.frames.len(), &[&frames, &blocks])? };
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
