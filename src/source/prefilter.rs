//! Drops rows on the host where that costs less than uploading them.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::logical_expr::Operator::{Eq, Gt, GtEq, Lt, LtEq};
use datafusion::physical_expr::expressions::{BinaryExpr, Column, Literal};
use datafusion::physical_expr::{conjunction_opt, split_conjunction};
use datafusion::physical_plan::filter::batch_filter;

use crate::codegen::{Expr, Step};
use crate::column::Kind;

/// A prefilter pays if it reads at most one in so many of the bytes, and passes one in so many rows.
pub(crate) const ONE_IN: usize = 5;
/// After a batch on which it did not pay, it lets so many by.
const RESTING_BATCHES: usize = 63;
/// On fewer rows, its fixed costs outweigh what it saves.
pub(crate) const LEAST_ROWS: usize = 1024;

/// The cheap terms of a fused filter. The kernel still applies the whole filter.
#[derive(Clone)]
pub(super) struct Prefilter {
    predicate: Expr,
    resting: usize,
}

/// The column that `term` compares with a literal.
fn compared_column(term: &Expr) -> Option<usize> {
    let term = term.downcast_ref::<BinaryExpr>()?;
    let column = term.left().downcast_ref::<Column>()?;
    (matches!(term.op(), Eq | Lt | LtEq | Gt | GtEq) && term.right().is::<Literal>())
        .then(|| column.index())
}

impl Prefilter {
    /// For rows of `schema` that go through `steps`, and of which `columns` are uploaded.
    pub fn new(steps: &[Step], schema: &Schema, columns: &[usize]) -> Option<Self> {
        let Step::Filter(filter) = steps.first()? else {
            return None;
        };
        let width =
            |index: &usize| Kind::of(schema.field(*index).data_type()).map_or(0, Kind::bytes);
        let most_bytes = columns.iter().map(width).sum::<usize>() / ONE_IN;
        let mut read = BTreeSet::new();
        let terms = split_conjunction(filter).into_iter().filter(|term| {
            compared_column(term).is_some_and(|column| {
                let bytes = read.iter().map(width).sum::<usize>() + width(&column);
                read.contains(&column) || (bytes <= most_bytes && read.insert(column))
            })
        });
        Some(Self {
            predicate: conjunction_opt(terms.map(Arc::clone))?,
            // An input of one batch has nothing to gain.
            resting: 1,
        })
    }

    pub fn apply(&mut self, batch: RecordBatch) -> Result<RecordBatch> {
        if self.resting > 0 || batch.num_rows() < LEAST_ROWS {
            self.resting = self.resting.saturating_sub(1);
            return Ok(batch);
        }
        let passed = batch_filter(&batch, &self.predicate)?;
        if passed.num_rows() > batch.num_rows() / ONE_IN {
            self.resting = RESTING_BATCHES;
        }
        Ok(passed)
    }
}
