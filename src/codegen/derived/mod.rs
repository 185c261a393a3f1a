//! Columns that are made just before a row program runs, for what it cannot compute row by row.
//!
//! A row program has no memory of its own and cannot call the host. So text is built, and stock DataFusion
//! evaluates what the device lacks, in a pass of their own. That pass is a copy of the program so far, which
//! drops the same rows and ends by storing something.
//!
//! An expression is computed in the first of these ways that fits:
//!
//! | Way | For | Cost |
//! |---|---|---|
//! | In the row program | The fused expressions | A few instructions a row |
//! | Built text (`text.rs`) | `upper`, `replace` and their kin | One more pass, or two if a result is over 12 bytes |
//! | A kernel of its own (`text_kernel.cuh`) | Regular expressions with groups, and digests | A pass that stores the operands, and then as built text |
//! | A table over dictionaries (`dictionary.rs`) | An immutable function of resident columns with up to 16,384 combinations | DataFusion evaluates each once |
//! | A table over the values that occur | The same, for up to 2²⁴ combinations | One more pass |
//! | A visit to the host (`stock.rs`) | Any other immutable function | Its columns go there and its results come back |
//! | A stock node below the operator | Volatile functions, types that the device lacks, and over 32 passes | The query reads its source on the CPU |
//!
//! An error counts only if a row that passes the filters has that value. Finding the values that fail takes some
//! evaluations each, so where over 32,768 fail, the stock plan decides.

mod accumulated;
mod collected;
mod dictionary;
mod on_host;
mod stock;
mod text;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use datafusion::common::Result;

use super::{Bindings, Program};
use crate::column::{DerivedColumns, DeviceBatch, DeviceColumn};
use crate::device::Stream;
use crate::primitives::for_each;

pub(super) use accumulated::{accumulated, result_of_none};
pub(super) use collected::collected;
pub(super) use dictionary::{look_up, texts_of};
pub(super) use on_host::by_stock;
pub(crate) use text::fixed_sources;
pub(super) use text::{TextKernel, built_text, by_kernel};

/// The recipe for some derived columns.
#[derive(Debug)]
pub(crate) struct Derived {
    id: u64,
    recipe: Box<dyn Recipe>,
}

pub(super) trait Recipe: std::fmt::Debug + Send + Sync {
    /// Whether its columns have a value for each row of the program.
    fn is_by_row(&self) -> bool;

    /// Its columns, for the `rows` of a run. It adds the memory that their text points into to the batch's heaps.
    fn make(&self, rows: &mut Source) -> Result<Vec<Arc<DeviceColumn>>>;
}

/// What one run of a program reads.
pub(super) struct Source<'a> {
    pub stream: &'a Stream,
    pub batch: DeviceBatch,
    pub bindings: Bindings<'a>,
}

impl Source<'_> {
    pub fn rows(&self) -> usize {
        let entries = self.bindings.entries;
        entries.map_or(self.batch.rows(), |entries| entries.count)
    }

    /// Runs a recipe's pass. The rows on which it fails will fail in the whole program, which knows their errors.
    pub fn run(&mut self, pass: &Program, outputs: &[DeviceColumn]) -> Result<()> {
        let bindings = Bindings {
            outputs,
            ..self.bindings
        };
        let (rows, run) = pass.bind(self.stream, &self.batch, bindings)?;
        for_each(self.stream, pass.code(), &rows)?;
        self.batch.heaps = run.source.batch.heaps;
        Ok(())
    }

    /// The columns of `derived`, which are made unless the batch has them, and the row of theirs that is its first.
    pub fn columns_of(&mut self, derived: &Derived) -> Result<(&[Arc<DeviceColumn>], usize)> {
        let start = self.batch.range.start;
        let known = self
            .batch
            .derived
            .iter()
            .position(|made| made.id == derived.id);
        if known.is_none() {
            let made = DerivedColumns {
                id: derived.id,
                columns: derived.recipe.make(self)?,
                first_row: derived.recipe.is_by_row().then_some(start),
            };
            self.batch.derived.push(made);
        }
        let made = &self.batch.derived[known.unwrap_or(self.batch.derived.len() - 1)];
        Ok((
            &made.columns,
            made.first_row.map_or(0, |first| start - first),
        ))
    }
}

impl Derived {
    pub(super) fn is_by_row(&self) -> bool {
        self.recipe.is_by_row()
    }

    pub(super) fn new(recipe: impl Recipe + 'static) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            recipe: Box::new(recipe),
        })
    }
}
