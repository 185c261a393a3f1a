//! Narrows values while they are staged, because the link is slower than the host's own scan.
//!
//! Rows go in pieces, and each word of a row apart: as its distance from the same word of the
//! piece's first row, in as few bytes as the piece needs. `kernels/common/unpack.cuh` restores them, so
//! no other kernel knows. Small integers, decimals, sorted keys and short text all shrink.

use std::ops::{BitOr, BitXor, Shl, Shr};

use bytemuck::{Pod, Zeroable};

use crate::device::{Block, Buffer, Result, Stream, Uploader};
use crate::primitives::ROW_THREADS;

pub(super) const UNPACK: &str = "#include \"unpack.cuh\"\n";

/// A piece is still in the host's cache when it is read a second time.
const PIECE_ROWS: usize = 8192;
/// Smaller columns, or arrays, go as they are.
const LEAST_ROWS: usize = 16384;
const LEAST_ARRAY_ROWS: usize = 64;
/// So many rows show that a piece cannot shrink, without a pass over it.
const PROBE_ROWS: usize = 32;
/// The host's own prefetcher stops at the end of each page, so a pass asks for the next one.
const PREFETCH_BYTES: usize = 4096;
const PREFETCHED_AT_ONCE: usize = 1024;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Piece {
    source: u64,
    first_word: u64,
    base: u64,
    rows: u32,
    distance_bytes: u16,
    shift: u16,
}

trait Word:
    Pod
    + Into<u64>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
    + Shl<u16, Output = Self>
    + Shr<u16, Output = Self>
{
    fn minus(self, other: Self) -> Self;
}

impl Word for u32 {
    fn minus(self, other: Self) -> Self {
        self.wrapping_sub(other)
    }
}

impl Word for u64 {
    fn minus(self, other: Self) -> Self {
        self.wrapping_sub(other)
    }
}

/// Runs a loop, which must be inlined here, with AVX2 if the host has it.
pub(super) fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the host has the feature.
        return unsafe { with_avx2(work) };
    }
    work()
}

/// Appends what `map` makes of each of `rows`.
fn write_mapped<R, T: Pod>(
    uploader: &mut Uploader,
    rows: &[R],
    map: impl Fn(&R) -> T + Copy,
) -> Result<()> {
    uploader.write_with(rows.len(), |first, out: &mut [T]| {
        vectorised(
            #[inline(always)]
            move || {
                // A local copy cannot overlap `out`, so its values stay in registers.
                let map = map;
                for (out, row) in out.iter_mut().zip(&rows[first..]) {
                    *out = map(row);
                }
            },
        );
    })
}

#[inline(always)]
fn prefetch_after<R>(_rows: &[R]) {
    #[cfg(target_arch = "x86_64")]
    for line in (0..PREFETCHED_AT_ONCE).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        let address = _rows.as_ptr().wrapping_byte_add(PREFETCH_BYTES + line);
        // SAFETY: any address may be prefetched.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) };
    }
}

/// For each word: the bytes that its distances need, and the low zeros that they all have.
#[inline(always)]
fn measure<W: Word, const N: usize>(rows: &[[W; N]]) -> [(usize, u16); N] {
    let (first, mut ones, mut steps) = (rows[0], [W::zeroed(); N], [W::zeroed(); N]);
    for rows in rows.chunks(PREFETCHED_AT_ONCE / size_of::<[W; N]>()) {
        prefetch_after(rows);
        for row in rows {
            for word in 0..N {
                let distance = row[word].minus(first[word]);
                ones[word] = ones[word] | distance;
                // Its highest bit is the lowest from which a distance is all sign.
                steps[word] = steps[word] | (distance ^ (distance << 1));
            }
        }
    }
    std::array::from_fn(|word| match (ones[word].into(), steps[word].into()) {
        (0, _) => (0, 0),
        (ones, steps) => {
            let bits = steps.ilog2() + 1 - ones.trailing_zeros();
            let bytes = bits.div_ceil(8).next_power_of_two();
            (bytes as usize, ones.trailing_zeros() as u16)
        }
    })
}

/// Fills a plain column from the host, array by array.
pub(super) struct Packer<'a> {
    stream: &'a Stream,
    uploader: Uploader<'a>,
    row_bytes: usize,
    rows: usize,
    /// What was sent so far, unless the rows go as they are.
    pieces: Option<Vec<Piece>>,
}

impl<'a> Packer<'a> {
    /// For `rows` rows of `row_bytes` each, which come in at most `arrays` arrays.
    pub fn new(stream: &'a Stream, rows: usize, arrays: usize, row_bytes: usize) -> Result<Self> {
        let packs = row_bytes >= 4 && rows >= LEAST_ROWS.max(arrays * LEAST_ARRAY_ROWS);
        let pieces = usize::from(packs) * (arrays + rows / PIECE_ROWS) * row_bytes.div_ceil(8);
        let bytes = rows * row_bytes + pieces * (size_of::<Piece>() + size_of::<u64>());
        Ok(Self {
            stream,
            uploader: Uploader::new(stream, bytes)?,
            row_bytes,
            rows: 0,
            pieces: packs.then(|| Vec::with_capacity(pieces)),
        })
    }

    /// Appends the rows of an array, which is aligned as Arrow's are.
    pub fn write(&mut self, rows: &[u8]) -> Result<()> {
        if self.pieces.is_none() {
            return self.uploader.write(rows);
        }
        rows.chunks(PIECE_ROWS * self.row_bytes)
            .try_for_each(|piece| match self.row_bytes {
                4 => self.write_piece::<u32, 1>(bytemuck::cast_slice(piece)),
                8 => self.write_piece::<u64, 1>(bytemuck::cast_slice(piece)),
                16 => self.write_piece::<u64, 2>(bytemuck::cast_slice(piece)),
                _ => self.write_piece::<u64, 4>(bytemuck::cast_slice(piece)),
            })
    }

    fn write_piece<W: Word, const N: usize>(&mut self, rows: &[[W; N]]) -> Result<()> {
        let is_full = |(bytes, _): &(usize, u16)| *bytes == size_of::<W>();
        let mut sizes = measure(&rows[..rows.len().min(PROBE_ROWS)]);
        if !sizes.iter().all(is_full) {
            sizes = vectorised(
                #[inline(always)]
                || measure(rows),
            );
        }
        for (word, size) in sizes.iter().enumerate() {
            let (base, shift) = match is_full(size) {
                true => (W::zeroed(), 0),
                false => (rows[0][word], size.1),
            };
            self.pieces.get_or_insert_default().push(Piece {
                source: self.uploader.next_address(),
                first_word: (self.rows * N + word) as u64,
                base: base.into(),
                rows: rows.len() as u32,
                distance_bytes: size.0 as u16,
                shift,
            });
            let distance =
                move |row: &[W; N]| -> u64 { (row[word % N].minus(base) >> shift).into() };
            let uploader = &mut self.uploader;
            match size.0 {
                0 => {}
                _ if N == 1 && is_full(size) => {
                    uploader.write(bytemuck::cast_slice(rows.as_flattened()))?;
                }
                1 => write_mapped(uploader, rows, move |row| distance(row) as u8)?,
                2 => write_mapped(uploader, rows, move |row| distance(row) as u16)?,
                4 => write_mapped(uploader, rows, move |row| distance(row) as u32)?,
                _ => write_mapped(uploader, rows, distance)?,
            }
            let padding = uploader.next_address().wrapping_neg() as usize % size_of::<u64>();
            uploader.write(&[0; size_of::<u64>()][..padding])?;
        }
        self.rows += rows.len();
        Ok(())
    }

    /// Queues all that is left to do, and does not wait for it.
    pub fn finish(mut self) -> Result<Buffer> {
        let Some(pieces) = self.pieces else {
            return self.uploader.finish();
        };
        let table = self.uploader.next_address();
        self.uploader.write(bytemuck::cast_slice(&pieces))?;
        let _packed = self.uploader.finish()?;
        let stream = self.stream;
        let column = stream.allocate(self.rows * self.row_bytes)?;
        let kernel = stream
            .module(UNPACK)?
            .kernel(c"unpack", Block::of(ROW_THREADS))?;
        // SAFETY: each piece lies in the packed buffer, and its rows lie in the column.
        unsafe {
            stream.launch(
                &kernel,
                pieces.len(),
                &[&table, &column.address(), &self.row_bytes],
            )?;
        }
        Ok(column)
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::device::{Counter, Device};

    /// The bytes that crossed the link.
    fn round_trip(arrays: &[Vec<u32>], row_bytes: usize) -> u64 {
        let stream = Device::open(0).unwrap().stream().unwrap();
        let all = arrays.concat();
        let mut packer =
            Packer::new(&stream, all.len() * 4 / row_bytes, arrays.len(), row_bytes).unwrap();
        for array in arrays {
            let aligned = datafusion::arrow::buffer::Buffer::from_slice_ref(array);
            packer.write(&aligned).unwrap();
        }
        let column = packer.finish().unwrap();
        assert_eq!(stream.count(Counter::KernelLaunches), 1);
        assert!(stream.download::<u32>(&column, 0, all.len()).unwrap() == all);
        stream.count(Counter::BytesToDevice)
    }

    #[test]
    fn distances_of_every_width_and_shift_come_back() {
        let random = &mut StdRng::seed_from_u64(1);
        for row_bytes in [4_usize, 8, 16, 32] {
            let bits = 8 * row_bytes.min(8) as u32;
            let array = |width: u32| {
                let shapes: Vec<(u64, u32)> = (0..4)
                    .map(|_| (random.random(), random.random_range(0..=bits - width)))
                    .collect();
                let rows = [0, 1, 33, 701, PIECE_ROWS + 5][random.random_range(0..5)];
                // The extremes come last, where no probe sees them.
                let distances = (0..rows).map(|row| match rows - row {
                    _ if row == 0 => 0,
                    1 => i64::MIN >> (64 - width),
                    2 => i64::MAX >> (64 - width),
                    _ => random.random_range(-1..1),
                });
                let words = distances.flat_map(|distance| {
                    let shapes = shapes[..row_bytes.div_ceil(8)].iter();
                    shapes.map(move |(base, shift)| base.wrapping_add((distance << shift) as u64))
                });
                let halves = words.flat_map(|word| [word as u32, (word >> 32) as u32]);
                halves.step_by(8 / row_bytes.min(8)).collect()
            };
            round_trip(&Vec::from_iter((1..=bits).map(array)), row_bytes);
        }
    }

    #[test]
    fn small_decimals_take_two_bytes_and_noise_no_more_than_itself() {
        let decimals: Vec<i128> = (0..100_000).map(|row| row % 5000).collect();
        assert!(round_trip(&[bytemuck::cast_slice(&decimals).to_vec()], 16) < 202_000);
        let noise = StdRng::seed_from_u64(2).random_iter().take(200_000);
        assert!(round_trip(&[noise.collect()], 8) < 801_000);
    }
}
