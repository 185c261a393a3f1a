//! What the fixed kernels are told of an entry. `kernels/common/description.cuh` is their side.

use std::ffi::c_void;
use std::fmt;
use std::iter::repeat_n;
use std::sync::Arc;

use super::accumulator::Accumulator;
use super::keys::KeyWord;
use super::tuning::tuned;
use crate::device::Parameter;

/// The `Role` of the kernels.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
enum Role {
    Bits,
    Text,
    TextDescending,
    TextTail,
    MomentsRest,
    AddLow,
    Add,
    AddFloat,
    AddDigit,
    MaxWord,
    Or,
    Xor,
    Tuple,
    Moments,
    VastMoments,
    Comoments,
    VastComoments,
    End,
}

/// A kernel argument that gives the role of each word of an entry.
#[derive(Clone)]
pub(super) struct Description(Arc<Fields>);

#[repr(C)]
struct Fields {
    key_words: u32,
    value_words: u32,
    roles: [Role; Description::MOST_WORDS + 1],
}

fn key_role(word: &KeyWord) -> Role {
    match word {
        KeyWord::Bits => Role::Bits,
        KeyWord::Text { descending: false } => Role::Text,
        KeyWord::Text { descending: true } => Role::TextDescending,
        KeyWord::TextTail => Role::TextTail,
    }
}

fn roles(accumulator: &Accumulator) -> Vec<Role> {
    let others = |role| repeat_n(role, accumulator.words() - 1);
    match accumulator {
        Accumulator::Add(_) => others(Role::AddLow).chain([Role::Add]).collect(),
        Accumulator::AddFloat => vec![Role::AddFloat],
        Accumulator::AddDigit => vec![Role::AddDigit],
        Accumulator::MaxWord => vec![Role::MaxWord],
        Accumulator::Or => vec![Role::Or],
        Accumulator::Xor => vec![Role::Xor],
        Accumulator::MaxTuple(tuple) => {
            let tuple = tuple.iter().map(key_role);
            [Role::Tuple].into_iter().chain(tuple).collect()
        }
        Accumulator::Moments { variables, is_vast } => {
            let first = match (variables, is_vast) {
                (1, false) => Role::Moments,
                (1, true) => Role::VastMoments,
                (_, false) => Role::Comoments,
                (_, true) => Role::VastComoments,
            };
            let rest = others(Role::MomentsRest);
            [first].into_iter().chain(rest).collect()
        }
    }
}

impl Description {
    /// Later words have no role, and no part in a key's hash.
    pub const MOST_WORDS: usize = tuned("DESCRIBED_WORDS");
    /// The shared memory in which each block keeps it.
    pub const BYTES: usize = size_of::<Fields>();

    /// The `accumulators` may leave out words of the value, for kernels that read only keys.
    pub fn new(keys: &[KeyWord], value_words: usize, accumulators: &[Accumulator]) -> Self {
        let mut fields = Fields {
            key_words: keys.len() as u32,
            value_words: value_words as u32,
            roles: [Role::End; Self::MOST_WORDS + 1],
        };
        let values = accumulators.iter().flat_map(roles);
        let all = keys.iter().map(key_role).chain(values);
        for (place, role) in fields.roles[..Self::MOST_WORDS].iter_mut().zip(all) {
            *place = role;
        }
        Self(Arc::new(fields))
    }

    pub fn words(&self) -> usize {
        (self.0.key_words + self.0.value_words) as usize
    }

    /// Whether every word has its role.
    pub fn is_whole(&self) -> bool {
        let last = self.0.roles.get(self.words().saturating_sub(1));
        last.is_some_and(|role| *role != Role::End)
    }

    /// Whether it has no moments, and no integer of over `words` words.
    pub fn is_simple(&self, words: usize) -> bool {
        let mut carrying = self.0.roles.split(|role| *role != Role::AddLow);
        !self.0.roles.contains(&Role::MomentsRest) && carrying.all(|low| low.len() < words)
    }
}

impl Parameter for Description {
    fn pointer(&self) -> *const c_void {
        Arc::as_ptr(&self.0).cast()
    }
}

impl fmt::Debug for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let roles = self.0.roles.iter().take(self.words());
        f.debug_list().entries(roles).finish()
    }
}
