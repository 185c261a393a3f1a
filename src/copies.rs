//! Shares large copies on the host between its cores, as one core moves a fifth of what the link does.
//!
//! Copies are served in the order of their coming. Streams that start together therefore finish one after another, and
//! the card works on the first while the host still copies for the last.

use std::mem::MaybeUninit;
use std::num::NonZero;
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};

/// One core copies so much at a time.
pub(crate) const PIECE_BYTES: usize = 2 << 20;

/// The bytes that the host's cores have copied for any card.
pub(crate) static COPIED: AtomicU64 = AtomicU64::new(0);

/// The program's own pool may be waiting for a query. There is none if the process can start no more threads.
static CORES: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
    // With no core left, a thread that holds the driver's lock has to wait for one, and all streams with it.
    let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
    let pool = ThreadPoolBuilder::new().num_threads(cores - cores / 4);
    pool.thread_name(|_| "cuda-copies".into()).build().ok()
});

/// A piece of some sources that are laid end to end.
pub(crate) struct Piece {
    /// Where it lies in the whole.
    pub place: Range<usize>,
    /// The index of each source in it, and which of that source's bytes it has.
    pub parts: Vec<(usize, Range<usize>)>,
}

impl Piece {
    /// Cuts sources of these `sizes` into pieces of `most_bytes`.
    pub fn all(sizes: impl IntoIterator<Item = usize>, most_bytes: usize) -> Vec<Self> {
        let (mut all, mut end) = (Vec::<Self>::new(), 0);
        for (index, size) in sizes.into_iter().enumerate() {
            let mut first = 0;
            while first < size {
                let bytes = (size - first).min(most_bytes - end % most_bytes);
                all.resize_with(end / most_bytes + 1, || Self {
                    place: end..end,
                    parts: Vec::new(),
                });
                let piece = &mut all[end / most_bytes];
                piece.parts.push((index, first..first + bytes));
                (first, end) = (first + bytes, end + bytes);
                piece.place.end = end;
            }
        }
        all
    }

    pub fn end(all: &[Self]) -> usize {
        all.last().map_or(0, |last| last.place.end)
    }

    /// Has `read` fill each part of `target`, from a source and an offset in that.
    pub fn fill<E>(
        &self,
        mut target: &mut [u8],
        read: impl Fn(usize, usize, &mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        self.parts.iter().try_for_each(|(index, bytes)| {
            let own = target.split_off_mut(..bytes.len());
            read(*index, bytes.start, own.expect("a target holds its piece"))
        })
    }
}

/// Runs `copy` on all the `items`, and waits for that. A `copy` must not call this.
pub(crate) fn spread<T: Send, E: Send>(
    items: Vec<T>,
    copy: impl Fn(T) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let Some(cores) = (items.len() > 1).then(|| CORES.as_ref()).flatten() else {
        return items.into_iter().try_for_each(copy);
    };
    let failure = Mutex::new(None);
    cores.in_place_scope_fifo(|scope| {
        for item in items {
            scope.spawn_fifo(|_| {
                let may_go_on = failure.lock().is_none();
                if may_go_on && let Err(error) = copy(item) {
                    *failure.lock() = Some(error);
                }
            });
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// Has `fill` write each piece of sources of these `sizes` to its place in `target`.
pub(crate) fn spread_over<T: Send, E: Send>(
    target: &mut [T],
    sizes: impl IntoIterator<Item = usize>,
    fill: impl Fn(&Piece, &mut [T]) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let pieces = Piece::all(sizes, PIECE_BYTES);
    assert_eq!(Piece::end(&pieces), target.len());
    COPIED.fetch_add(target.len() as u64, Relaxed);
    let items = pieces.iter().zip(target.chunks_mut(PIECE_BYTES));
    spread(items.collect(), |(piece, target)| fill(piece, target))
}

/// The same at the end of `target`. The core that fills a piece maps and zeroes its memory.
pub(crate) fn append<E: Send>(
    target: &mut Vec<u8>,
    sizes: impl Iterator<Item = usize> + Clone,
    fill: impl Fn(&Piece, &mut [u8]) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let bytes = sizes.clone().sum();
    target.reserve_exact(bytes);
    let spare = &mut target.spare_capacity_mut()[..bytes];
    spread_over(spare, sizes, |piece, memory| {
        memory.fill(MaybeUninit::new(0));
        // SAFETY: each byte has just been written.
        fill(piece, unsafe { memory.assume_init_mut() })
    })?;
    // SAFETY: every piece has been written.
    unsafe { target.set_len(target.len() + bytes) };
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn byte(index: usize, offset: usize) -> u8 {
        (index + offset % 251) as u8
    }

    #[test]
    fn sources_of_any_size_follow_each_other() {
        let sizes = [0, 3, PIECE_BYTES - 3, 0, 2 * PIECE_BYTES + 5, 1].into_iter();
        let source = |(index, size)| (0..size).map(move |offset| byte(index, offset));
        let all = Vec::from_iter(sizes.clone().enumerate().flat_map(source));
        let read = |index, first, target: &mut [u8]| {
            let bytes = (first..).map(|offset| byte(index, offset));
            target.iter_mut().zip(bytes).for_each(|(to, it)| *to = it);
            Ok::<_, ()>(())
        };
        let mut target = vec![9; 7];
        append(&mut target, sizes, |piece, own| piece.fill(own, read)).unwrap();
        assert!(target[..7] == [9; 7] && target[7..] == all);
    }

    #[test]
    fn a_piece_that_fails_adds_nothing() {
        let mut target = vec![1];
        let outcome = append(
            &mut target,
            [5 * PIECE_BYTES].into_iter(),
            |piece, _| match piece.place.start / PIECE_BYTES {
                3 => Err("the fourth"),
                _ => Ok(()),
            },
        );
        assert_eq!((outcome, target), (Err("the fourth"), vec![1]));
    }
}
