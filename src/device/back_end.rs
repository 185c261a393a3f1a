//! Chooses between the interpreter and generated kernels, launch by launch, and decides which are worth a compile.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::activity::Counter;
use super::backlog::Need;
use super::error::Result;
use super::module::Module;
use super::stream::Stream;
use crate::settings::BackEnd;

/// Interpreting costs about so many more nanoseconds for a launch, and for a row as long as the card takes to
/// read so many bytes.
const LOST_BY_LAUNCH: u64 = 20_000;
const LOST_BYTES_BY_ROW: f64 = 100.;
/// The nanoseconds that a program must have lost before it is compiled, if several queries have used it, and if only
/// one has. A compile takes longer than either, but on a core that is idle.
const LEAST_LOST_IF_REPEATED: u64 = 200_000;
const LEAST_LOST: u64 = 100_000_000;
/// A longer program is always interpreted. NVRTC takes many minutes over three times as much, and holds up all other compiles.
const MOST_SOURCE_BYTES: usize = 192 << 10;

/// A session's back end, and the number of its latest query.
#[derive(Debug, Default)]
pub(crate) struct Choice(Mutex<(BackEnd, u64)>);

impl Choice {
    pub fn set(&self, back_end: BackEnd) {
        self.0.lock().0 = back_end;
    }

    /// A program that is asked for both before and after this call is one that repeats.
    pub fn begin_query(&self) {
        static QUERIES: AtomicU64 = AtomicU64::new(0);
        self.0.lock().1 = QUERIES.fetch_add(1, Relaxed) + 1;
    }
}

/// What queries have asked of a generated program.
#[derive(Default)]
pub(super) struct Demand {
    turns: AtomicU64,
    first_query: OnceLock<u64>,
    lost: AtomicU64,
}

impl Demand {
    pub fn lost_nanoseconds(&self) -> u64 {
        self.lost.load(Relaxed)
    }

    /// Notes that `query` lost so many `nanoseconds` for lack of the program.
    fn miss(&self, query: u64, nanoseconds: u64) -> Need {
        let least = match *self.first_query.get_or_init(|| query) == query {
            true => LEAST_LOST,
            false => LEAST_LOST_IF_REPEATED,
        };
        match self.lost.fetch_add(nanoseconds, Relaxed) + nanoseconds >= least {
            true => Need::Repays,
            false => Need::Lookup,
        }
    }
}

impl Stream {
    /// The generated programs of `sources`, for work on so many `rows`. With `None`, the caller interprets.
    pub(crate) fn specialised(
        &self,
        sources: &[&str],
        rows: usize,
    ) -> Result<Option<Vec<Arc<Module>>>> {
        let device = self.device();
        let (back_end, query) = *self.account().session.choice.0.lock();
        let programs = || Vec::from_iter(sources.iter().map(|source| device.program(source)));
        let modules = match back_end {
            _ if sources
                .iter()
                .any(|source| source.len() > MOST_SOURCE_BYTES) =>
            {
                None
            }
            BackEnd::Interpreted => None,
            BackEnd::Compiled => Some(self.wait_for(&programs())?),
            BackEnd::Alternating => {
                // Each program takes its own turns, and about half of them begin with the interpreter.
                let programs = programs();
                let turn = programs.first().map_or(0, |first| {
                    first.demand.turns.fetch_add(1, Relaxed) + sources[0].len() as u64
                });
                let is_compiled = turn.is_multiple_of(2);
                is_compiled.then(|| self.wait_for(&programs)).transpose()?
            }
            BackEnd::Auto => {
                let programs = programs();
                let modules: Option<Vec<_>> = programs.iter().map(|it| it.loaded()).collect();
                if modules.is_none() {
                    let by_rows = rows as f64 * LOST_BYTES_BY_ROW / device.rates().memory * 1e9;
                    for program in programs {
                        let lost = LOST_BY_LAUNCH + by_rows as u64;
                        program.request(program.demand.miss(query, lost));
                    }
                }
                modules
            }
        };
        self.note(match modules {
            Some(_) => Counter::Specialised,
            None => Counter::Interpreted,
        });
        Ok(modules)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::Device;

    #[test]
    fn a_program_is_compiled_if_it_repeats_or_runs_long() {
        let (large, small) = (2_000_000, LOST_BY_LAUNCH);
        let needs = |mut misses: &mut dyn Iterator<Item = (u64, u64)>| {
            let demand = Demand::default();
            (&mut misses)
                .position(|(query, lost)| demand.miss(query, lost) == Need::Repays)
                .map(|place| place + 1)
        };
        let once = |lost, launches| std::iter::repeat_n((1, lost), launches);
        assert_eq!(needs(&mut once(large, 30)), None);
        assert_eq!(needs(&mut once(large, 500)), Some(50));
        assert_eq!(needs(&mut (1..).map(|query| (query, large))), Some(2));
        assert_eq!(needs(&mut (1..).map(|query| (query, small))), Some(10));
    }

    #[test]
    fn a_huge_program_is_never_compiled() {
        let stream = Device::open(0)
            .unwrap()
            .stream_with(BackEnd::Compiled)
            .unwrap();
        let source = " ".repeat(MOST_SOURCE_BYTES + 1);
        assert!(stream.specialised(&[&source], 1).unwrap().is_none());
    }

    #[test]
    fn each_back_end_gives_generated_kernels_as_often_as_it_says() {
        let sources = ["extern \"C\" __global__ void chosen(int* out) { *out = 1; }"];
        for (back_end, expected) in [
            (BackEnd::Interpreted, 0),
            (BackEnd::Alternating, 3),
            (BackEnd::Compiled, 6),
            (BackEnd::Auto, 6),
        ] {
            let stream = Device::open(0).unwrap().stream_with(back_end).unwrap();
            let given = (0..6).filter_map(|_| stream.specialised(&sources, 1).unwrap());
            assert_eq!(given.count() as u64, expected, "{back_end:?}");
            assert_eq!(stream.count(Counter::Specialised), expected);
            assert_eq!(stream.count(Counter::Interpreted), 6 - expected);
        }
    }
}
