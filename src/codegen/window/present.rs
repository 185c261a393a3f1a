//! `IGNORE NULLS`: finds a frame's nth value by a binary search in the running count of values.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;

use crate::codegen::builder::Builder;
use crate::codegen::value::Value;
use crate::codegen::{Input, Lowered, Materialize};
use crate::column::{DeviceBatch, DeviceColumn, Kind, Layout};
use crate::device::Stream;
use crate::ir::Term;

/// Counts the values of a column that are not null.
#[derive(Debug)]
pub(super) struct Present {
    marks: Materialize,
    /// The place of the counts among the columns of the program that searches them.
    column: usize,
}

impl Present {
    /// A row's mark and its count.
    pub const ROW_BYTES: usize = 9;

    /// For a `column` of `rows`. It appends the counts to the input of the program that `searches` them.
    pub fn new(rows: &Input, column: usize, searches: &mut Input) -> Lowered<Self> {
        let mut builder = Builder::new(rows)?;
        let is_valid = builder.read(column, None)?.is_valid();
        let mark = is_valid.choose(u64::from(DeviceBatch::MARK), 0_u64);
        let mark = Value::new(&DataType::UInt8, mark, None)?;
        let counts = Layout::of(&DataType::UInt64, Kind::U64, false);
        searches.layout.layouts.push(Some(counts));
        Ok(Self {
            marks: Materialize::plain(builder, &[mark])?,
            column: searches.layout.layouts.len() - 1,
        })
    }

    pub fn counts(&self, stream: &Stream, rows: &DeviceBatch) -> Result<Arc<DeviceColumn>> {
        Ok(self.marks.run(stream, rows, None)?.marks_before(stream)?)
    }

    /// The row of the frame's value at `place`, from 1, or from its end if that is negative. If the frame has
    /// too few values, that row is outside it.
    pub fn row_of(
        &self,
        builder: &mut Builder,
        [start, end]: &[Term; 2],
        place: i64,
    ) -> Lowered<Term> {
        let (edge, step) = if place < 0 {
            (end, place + 1)
        } else {
            (start, place)
        };
        let before = builder.read(self.column, Some(edge))?.term;
        let wanted = (before + builder.word(step as u64)).to(Kind::I64);
        Ok(builder.search(
            self.column,
            [start.clone(), end + 1],
            (Kind::I64, wanted),
            false,
        ) - 1)
    }
}
