//! What threads wait for, and the operations that the lanes of a warp do together.

use std::iter;

use corosensei::Yielder;

use crate::memory::POISON;

pub const LANES: usize = 32;

/// As in `prelude/runtime.h`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(u32)]
#[allow(dead_code, reason = "kernels make these values")]
pub enum Operation {
    #[default]
    Yield,
    Trap,
    Barrier,
    Shuffle,
    Ballot,
    Match,
    /// `__activemask`, whose value tells its call sites apart.
    Active,
}

#[derive(Clone, Copy, Default)]
pub struct Request {
    pub operation: Operation,
    pub mask: u32,
    pub value: u64,
    pub source: u32,
}

/// A thread's way back to its scheduler.
pub type Fiber = Yielder<u64, Request>;

/// What a kernel calls to wait. It gives the operation's result.
///
/// # Safety
/// `current` must point to the pointer to the running fiber.
pub unsafe extern "C" fn suspend(
    current: *mut *const Fiber,
    operation: Operation,
    mask: u32,
    value: u64,
    source: u32,
) -> u64 {
    // SAFETY: each fiber puts itself there when it starts, and here when it goes on.
    unsafe {
        let fiber = *current;
        let result = (*fiber).suspend(Request {
            operation,
            mask,
            value,
            source,
        });
        *current = fiber;
        result
    }
}

pub fn lanes(mut mask: u32) -> impl Iterator<Item = usize> {
    iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize % LANES);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// The masks hold a bit for each lane. A live lane that is in no other is at the block's barrier.
#[derive(Default)]
pub struct Warp {
    pub live: u32,
    pub ready: u32,
    /// The lanes that wait for others of the warp.
    pub meeting: u32,
    pub requests: [Request; LANES],
    pub results: [u64; LANES],
}

impl Warp {
    /// Completes each operation that all its live lanes have come to, and gives those lanes.
    pub fn complete_meetings(&mut self) -> u32 {
        let (mut unseen, mut completed) = (self.meeting, 0);
        while let Some(first) = lanes(unseen).next() {
            let Request {
                operation, mask, ..
            } = self.requests[first];
            let group = self.select(unseen, |other| {
                other.operation == operation && other.mask == mask
            });
            unseen &= !group;
            if mask & self.live & !group == 0 {
                self.complete(operation, group);
                completed |= group;
            }
        }
        self.meeting &= !completed;
        completed
    }

    fn complete(&mut self, operation: Operation, group: u32) {
        let ballot = match operation {
            Operation::Ballot => self.select(group, |request| request.value != 0),
            _ => 0,
        };
        for lane in lanes(group) {
            let Request { value, source, .. } = self.requests[lane];
            self.results[lane] = match operation {
                Operation::Shuffle if group >> source & 1 == 0 => u64::from_ne_bytes([POISON; 8]),
                Operation::Shuffle => self.requests[source as usize].value,
                Operation::Ballot => ballot.into(),
                _ => self.select(group, |other| other.value == value).into(),
            };
        }
    }

    fn select(&self, among: u32, test: impl Fn(&Request) -> bool) -> u32 {
        lanes(among).fold(0, |mask, lane| {
            mask | u32::from(test(&self.requests[lane])) << lane
        })
    }
}
