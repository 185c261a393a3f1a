//! Drops, before they are uploaded, the rows that cannot be among the best.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch, Scalar, make_comparator};
use datafusion::arrow::compute::kernels::cmp::{gt_eq, lt_eq};
use datafusion::arrow::compute::{SortOptions, filter_record_batch, is_null, or_kleene};
use datafusion::common::Result;
use datafusion::physical_expr::expressions::Column;
use parking_lot::Mutex;

use crate::codegen::{Input, RankingSpec};
use crate::exec::sieve::{LEAST_ROWS, ONE_IN};

/// The best first key that a k-th row has had, in any partition of one run.
pub(super) struct Cutoff {
    column: usize,
    options: SortOptions,
    /// One value, which is not null.
    key: Mutex<Option<ArrayRef>>,
}

impl Cutoff {
    /// There is none if anything is computed of a row: that may fail, and the query must then.
    pub fn new(spec: &RankingSpec, input: &Input) -> Option<Self> {
        let first = spec.order.first()?;
        let column = first.expr.downcast_ref::<Column>()?.index();
        let data_type = input.schema.fields().get(column)?.data_type();
        let applies = spec.window.is_none()
            && input.steps.is_empty()
            && spec.order.iter().all(|key| key.expr.is::<Column>())
            && (data_type.is_primitive() || data_type.is_string());
        applies.then(|| Self {
            column,
            options: first.options,
            key: Mutex::default(),
        })
    }

    /// Takes note of a `row` that k rows are as good as.
    pub fn tighten(&self, row: &RecordBatch) -> Result<()> {
        let (key, mut best) = (row.column(self.column), self.key.lock());
        let is_better = match &*best {
            Some(best) => make_comparator(key, best, self.options)?(0, 0).is_lt(),
            None => true,
        };
        if is_better && key.is_valid(0) {
            *best = Some(Arc::clone(key));
        }
        Ok(())
    }

    /// `batches`, less rows whose first key is worse. It stops at a batch where too few are.
    pub fn apply(&self, batches: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
        let Some(key) = self.key.lock().clone().map(Scalar::new) else {
            return Ok(batches);
        };
        let compare = if self.options.descending {
            gt_eq
        } else {
            lt_eq
        };
        let (mut left, mut pays) = (Vec::new(), true);
        for batch in batches {
            if pays && batch.num_rows() >= LEAST_ROWS {
                let keys = batch.column(self.column);
                let mut passes = compare(keys, &key)?;
                if self.options.nulls_first && keys.null_count() > 0 {
                    passes = or_kleene(&passes, &is_null(keys)?)?;
                }
                let passed = passes.true_count();
                pays = passed <= batch.num_rows() / ONE_IN;
                if pays {
                    if passed > 0 {
                        left.push(filter_record_batch(&batch, &passes)?);
                    }
                    continue;
                }
            }
            left.push(batch);
        }
        Ok(left)
    }
}
