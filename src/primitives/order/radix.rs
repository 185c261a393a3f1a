//! Launches `kernels/order/radix_sort.cuh`.

use super::Comparator;
use crate::device::{Block, Buffer, Counter, Error, Result, Stream};
use crate::primitives::Element;
use crate::primitives::scan::{allocate_items, definitions};
use crate::primitives::tuning::tuned;

const THREADS: usize = tuned("RADIX_THREADS");
const TILE: usize = THREADS * tuned("RADIX_ITEMS");
const DIGITS: usize = 256;

/// The sort of one type of key.
pub(crate) struct RadixSort {
    source: String,
    key_bytes: usize,
}

/// The 32-bit values that move with the keys.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Values {
    None,
    Positions,
    At(u64),
}

impl RadixSort {
    /// A count, with the padding of its last tile, must leave two bits of a word to a tile's status.
    pub const MOST_KEYS: usize = (1 << 30) - 2 * TILE;

    pub fn of<T: Element, C: Comparator<T>>() -> Result<Self> {
        if !C::HAS_WORD || size_of::<T>() > size_of::<u64>() {
            return Err(Error::InvalidInput(format!(
                "{} does not map keys of up to 8 bytes to words, as a radix sort needs",
                C::NAME
            )));
        }
        let (definitions, key, order) = (definitions::<T>(&[C::DEFINITION])?, T::NAME, C::NAME);
        Ok(Self {
            source: format!(
                "{definitions}namespace radix {{\ntypedef {key} Key;\ntypedef {order} Order;\n}}\n\
                 #include \"radix_sort.cuh\"\n"
            ),
            key_bytes: size_of::<T>(),
        })
    }

    pub fn into_source(self) -> String {
        self.source
    }

    /// The `count` keys at the address `keys`, stably sorted, and their values if they have any. If it
    /// `may_wait` for the counts of their digits, it skips the bytes in which all keys agree.
    ///
    /// # Safety
    /// Both addresses must hold `count` elements for `stream`.
    pub unsafe fn run(
        &self,
        stream: &Stream,
        (keys, values): (u64, Values),
        count: usize,
        may_wait: bool,
    ) -> Result<[Buffer; 2]> {
        if count > Self::MOST_KEYS {
            return Err(Error::InvalidInput(format!(
                "a radix sort takes {} keys, and was given {count}",
                Self::MOST_KEYS
            )));
        }
        let value_bytes = size_of::<u32>() * usize::from(values != Values::None);
        let room = || -> Result<[Buffer; 2]> {
            Ok([
                allocate_items(stream, count, self.key_bytes)?,
                allocate_items(stream, count, value_bytes)?,
            ])
        };
        let mut output = room()?;
        if count == 0 {
            return Ok(output);
        }
        stream.note(Counter::RadixSort);
        let (module, tiles) = (stream.module(&self.source)?, count.div_ceil(TILE));
        let (counts, count) = (stream.zeroed(4 * DIGITS * self.key_bytes)?, count as u32);
        let counting = module.kernel(c"count_digits", Block::of(THREADS))?;
        let blocks = tiles.min(counting.resident_blocks());
        // SAFETY: the caller vouches for the keys, and there is a count for each digit of each byte.
        unsafe { stream.launch(&counting, blocks, &[&keys, &count, &counts.address()])? };
        let mut passes = Vec::from_iter(0..self.key_bytes as u32);
        if may_wait {
            let counts = stream.download::<u32>(&counts, 0, DIGITS * self.key_bytes)?;
            passes.retain(|pass| !counts[*pass as usize * DIGITS..][..DIGITS].contains(&count));
            // One pass at least writes the output.
            passes.resize(passes.len().max(1), 0);
        }

        let block = Block {
            threads: THREADS,
            shared_bytes: TILE * self.key_bytes.max(size_of::<u32>()),
        };
        let kernel = module.kernel(c"sort_by_digit", block)?;
        let mut spare = (passes.len() > 1).then(room).transpose()?;
        let mut input = [keys, if let Values::At(at) = values { at } else { 0 }];
        for (done, pass) in passes.iter().enumerate() {
            if let Some(spare) = spare.as_mut().filter(|_| done > 0) {
                std::mem::swap(&mut output, spare);
            }
            let states = stream.zeroed(4 * DIGITS * tiles)?;
            let out_values = output[1].address() * u64::from(value_bytes > 0);
            let target = [output[0].address(), out_values];
            // SAFETY: all arrays hold `count` elements, and each tile has a state for each digit.
            unsafe {
                stream.launch(
                    &kernel,
                    tiles,
                    &[
                        &input[0],
                        &input[1],
                        &count,
                        pass,
                        &counts.address(),
                        &states.address(),
                        &target[0],
                        &target[1],
                    ],
                )?;
            }
            input = target;
        }
        Ok(output)
    }
}
