//! Launches the kernels that fill the shared tables and the global one, in either form.

use std::sync::Arc;

use super::code::{GroupCode, Shape};
use super::progress::{Progress, Report};
use super::table::Table;
use crate::device::{Block, Kernel, Module, Parameter, Result, Stream};

/// The aggregation of one input, or of one chunk of it.
pub(super) struct Run<'a> {
    pub stream: &'a Stream,
    pub group: &'a GroupCode,
    /// The kernels' first argument.
    pub rows: &'a dyn Parameter,
    pub shape: Shape,
    pub table: &'a mut Table,
    pub progress: Progress,
    pub shared_bytes: usize,
    /// For the fixed kernels: the rows of the input after this chunk.
    pub later_rows: Option<usize>,
}

impl Run<'_> {
    /// Goes on until the rows end, or shared memory proves too small for their keys.
    pub fn in_shared_tables(&mut self, module: &Arc<Module>) -> Result<()> {
        let block = Block {
            threads: self.shape.threads,
            shared_bytes: self.shared_bytes,
        };
        let kernel = module.kernel(c"group_shared", block)?;
        let size = self.group.shared_size(self.shared_bytes);
        loop {
            let report = self.launch(&kernel, Some(&size))?;
            if report.refused == 0 || report.crowded != 0 {
                return Ok(());
            }
            self.grow(report.refused)?;
        }
    }

    /// Does all the rows that are left.
    pub fn in_global_table(&mut self, module: &Arc<Module>) -> Result<()> {
        let kernel = module.kernel(c"group_global", Block::of(self.shape.threads))?;
        loop {
            self.launch(&kernel, None)?;
            if self.progress.rows_left == 0 {
                return Ok(());
            }
            self.grow(3 * self.table.len)?;
        }
    }

    fn grow(&mut self, more: usize) -> Result<()> {
        let rows = self.progress.rows_left + self.later_rows.unwrap_or(0);
        self.table.grow(self.stream, self.group, more.min(rows))
    }

    fn launch(&mut self, kernel: &Kernel, shared: Option<&dyn Parameter>) -> Result<Report> {
        let stream = self.stream;
        let progress = self.progress.view(stream)?;
        let added = self.progress.added();
        let table = self.table.view_mut(stream, self.group, added)?;
        let mut arguments = vec![self.rows, &progress, &table];
        arguments.extend(shared);
        if self.later_rows.is_some() {
            arguments.push(&self.group.description);
        }
        let blocks = self.progress.threads / self.shape.threads;
        // SAFETY: the rows vouch for themselves, the progress has a word for each warp of this
        // grid, and the kernels stop at the table's capacity.
        unsafe { stream.launch(kernel, blocks, &arguments)? };
        let report = self.progress.report(stream)?;
        self.table.len = (self.table.len + report.added).min(self.table.capacity);
        Ok(report)
    }
}
