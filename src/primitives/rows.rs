//! Row programs: the input of every algorithm. `kernels/common/common.cuh` describes their C++ side.

use std::sync::{Arc, OnceLock};

use super::tuning::tuned;
use crate::device::Words;
use crate::ir::{Bytecode, Pass, Program};

/// The code of a row program. Each form of it is written when it is first needed.
#[derive(Clone, Debug)]
pub(crate) struct RowCode(Arc<Forms>);

#[derive(Debug, Default)]
struct Forms {
    program: Option<Program>,
    source: OnceLock<String>,
    row_bytes: OnceLock<usize>,
    bytecode: [OnceLock<Bytecode>; 3],
}

impl RowCode {
    /// A thread loads one row at a time if it has so many bytes.
    pub const BYTES_IN_FLIGHT: usize = tuned("BYTES_IN_FLIGHT");

    /// A program that is written by hand, and so can only be compiled.
    pub fn new(source: impl Into<String>, row_bytes: usize) -> Self {
        Self(Arc::new(Forms {
            source: source.into().into(),
            row_bytes: row_bytes.into(),
            ..Forms::default()
        }))
    }

    pub fn of(program: Program) -> Self {
        Self(Arc::new(Forms {
            program: Some(program),
            ..Forms::default()
        }))
    }

    pub fn is_interpretable(&self) -> bool {
        self.0.program.is_some()
    }

    pub(super) fn program(&self) -> &Program {
        let program = self.0.program.as_ref();
        program.expect("a program that is written by hand is not interpreted")
    }

    /// CUDA source, includes and all, that defines `Rows` and whatever else the algorithm names.
    pub fn source(&self) -> &str {
        self.0.source.get_or_init(|| self.program().cuda())
    }

    pub(super) fn bytecode(&self, pass: Pass) -> &Bytecode {
        self.0.bytecode[pass as usize].get_or_init(|| self.program().bytecode(pass))
    }

    /// About how many bytes of registers one row takes.
    pub fn row_bytes(&self) -> usize {
        *self.0.row_bytes.get_or_init(|| {
            let (bytes, is_long) = self.program().row_bytes();
            bytes.max(if is_long { Self::BYTES_IN_FLIGHT } else { 0 })
        })
    }

    /// How many rows a thread should load at a time: a power of two.
    pub(super) fn rows_in_flight(&self) -> usize {
        const MOST: usize = tuned("ROWS_IN_FLIGHT");
        1 << (Self::BYTES_IN_FLIGHT / self.row_bytes().max(1))
            .clamp(1, MOST)
            .ilog2()
    }
}

/// The input of one run of a row program.
#[derive(Clone, Debug)]
pub(crate) struct Rows {
    arguments: Words,
    count: usize,
}

impl Rows {
    /// # Safety
    /// `arguments` must be the `Rows` struct of the code that these rows are used with, and valid
    /// for `count` rows on the stream that they are used on, until that work has been queued.
    pub unsafe fn new(arguments: Vec<u64>, count: usize) -> Self {
        Self {
            arguments: Words(arguments),
            count,
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub(super) fn arguments(&self) -> &Words {
        &self.arguments
    }
}
