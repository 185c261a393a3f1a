//! Drops rows on the host where that costs less than uploading them.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::{BooleanArray, RecordBatch};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::common::cast::as_boolean_array;
use datafusion::logical_expr::Operator::{Eq, Gt, GtEq, Lt, LtEq};
use datafusion::physical_expr::expressions::{BinaryExpr, Column, Literal};
use datafusion::physical_expr::{conjunction_opt, split_conjunction};

use crate::codegen::{Expr, Step};
use crate::column::Kind;

/// A prefilter pays if it reads at most one in so many of the bytes, and passes one in so many rows.
pub(crate) const ONE_IN: usize = 5;
/// After a batch on which it did not pay, it lets so many by.
const RESTING_BATCHES: usize = 63;
/// On fewer rows, its fixed costs outweigh what it saves.
pub(crate) const LEAST_ROWS: usize = 1024;

type Mask = Arc<dyn Fn(&RecordBatch) -> Result<BooleanArray> + Send + Sync>;

/// A cheap test that rows must pass, such as some terms of a fused filter. The kernel still applies the whole.
#[derive(Clone)]
pub(crate) struct Prefilter {
    mask: Mask,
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
        let predicate = conjunction_opt(terms.map(Arc::clone))?;
        Some(Self::by_mask(Arc::new(move |batch| {
            let passes = predicate.evaluate(batch)?.into_array(batch.num_rows())?;
            Ok(as_boolean_array(&passes)?.clone())
        })))
    }

    pub fn by_mask(mask: Mask) -> Self {
        // An input of one batch has nothing to gain.
        Self { mask, resting: 1 }
    }

    pub fn apply(&mut self, batch: RecordBatch) -> Result<RecordBatch> {
        if self.resting > 0 || batch.num_rows() < LEAST_ROWS {
            self.resting = self.resting.saturating_sub(1);
            return Ok(batch);
        }
        let passes = (self.mask)(&batch)?;
        if passes.true_count() > batch.num_rows() / ONE_IN {
            self.resting = RESTING_BATCHES;
            return Ok(batch);
        }
        Ok(filter_record_batch(&batch, &passes)?)
    }
}
