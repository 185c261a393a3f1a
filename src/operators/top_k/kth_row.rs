//! The best k-th row so far. Rows that cannot beat it are dropped before they are uploaded, and scans
//! skip them through the dynamic filter.

use std::sync::Arc;

use datafusion::arrow::array::{Array, RecordBatch};
use datafusion::arrow::compute::kernels::cmp::{gt_eq, lt_eq};
use datafusion::arrow::compute::{filter_record_batch, is_null as nulls_of, or_kleene};
use datafusion::common::utils::compare_rows;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, is_not_null, is_null, lit};
use parking_lot::Mutex;

use super::BoundTopK;
use crate::codegen::{Expr, resolve};
use crate::source::{LEAST_ROWS, ONE_IN};

/// The sort keys of the best k-th row that any stream of one run has had.
pub(super) struct KthRow {
    top_k: Arc<BoundTopK>,
    keys: Mutex<Option<Vec<ScalarValue>>>,
    /// The column of the first key, if rows can be dropped by it. They cannot if anything is computed
    /// of a row: that may fail, and the query must then.
    first_column: Option<usize>,
}

impl KthRow {
    /// There is none for a window, which has a k-th row in each group.
    pub fn new(top_k: &Arc<BoundTopK>) -> Option<Self> {
        let (ranking, input) = (&top_k.spec.ranking, &top_k.input);
        let is_plain =
            input.steps.is_empty() && ranking.order.iter().all(|key| key.expr.is::<Column>());
        let first = ranking
            .order
            .first()?
            .expr
            .downcast_ref()
            .map(Column::index);
        let first_column = first.filter(|index| {
            let data_type = || input.schema.field(*index).data_type();
            is_plain && (data_type().is_primitive() || data_type().is_string())
        });
        let has_use = first_column.is_some() || top_k.spec.filter.is_some();
        (has_use && ranking.window.is_none()).then(|| Self {
            top_k: Arc::clone(top_k),
            keys: Mutex::default(),
            first_column,
        })
    }

    /// Takes note of an input `row` that k rows are as good as.
    pub fn tighten(&self, row: &RecordBatch) -> Result<()> {
        let (row, order) = (self.top_k.project(row)?, &self.top_k.spec.ranking.order);
        let keys = order.iter().map(|key| {
            let value = resolve(&self.top_k.input.hoisted, &key.expr, None).evaluate(&row)?;
            ScalarValue::try_from_array(&value.into_array(1)?, 0)
        });
        let keys = keys.collect::<Result<Vec<_>>>()?;
        let options = Vec::from_iter(order.iter().map(|key| key.options));
        let mut best = self.keys.lock();
        if let Some(best) = &*best
            && compare_rows(&keys, best, &options)?.is_ge()
        {
            return Ok(());
        }
        if let Some(filter) = &self.top_k.spec.filter {
            let mut pairs = order.iter().zip(&keys).rev();
            filter.update(pairs.try_fold(lit(false), |later, (key, value)| {
                sorts_before(key, value, later)
            })?)?;
        }
        *best = Some(keys);
        Ok(())
    }

    /// `batches`, less rows whose first key is worse. It stops at a batch where too few are.
    pub fn apply(&self, batches: &[RecordBatch]) -> Result<Vec<RecordBatch>> {
        let key = self.keys.lock().as_ref().map(|keys| keys[0].clone());
        let (Some(column), Some(key)) = (self.first_column, key.filter(|key| !key.is_null()))
        else {
            return Ok(batches.to_vec());
        };
        let (key, options) = (key.to_scalar()?, self.top_k.spec.ranking.order[0].options);
        let compare = if options.descending { gt_eq } else { lt_eq };
        let (mut left, mut pays) = (Vec::new(), true);
        for batch in batches {
            if pays && batch.num_rows() >= LEAST_ROWS {
                let keys = batch.column(column);
                let mut passes = compare(keys, &key)?;
                if options.nulls_first && keys.null_count() > 0 {
                    passes = or_kleene(&passes, &nulls_of(keys)?)?;
                }
                let passed = passes.true_count();
                pays = passed <= batch.num_rows() / ONE_IN;
                if pays {
                    if passed > 0 {
                        left.push(filter_record_batch(batch, &passes)?);
                    }
                    continue;
                }
            }
            left.push(batch.clone());
        }
        Ok(left)
    }
}

/// Passes the rows whose `key` sorts before `value`, and those that tie with it and pass `later`.
fn sorts_before(key: &PhysicalSortExpr, value: &ScalarValue, later: Expr) -> Result<Expr> {
    let join = |left: Expr, operator, right: Expr| -> Expr {
        Arc::new(BinaryExpr::new(left, operator, right))
    };
    let expr = || Arc::clone(&key.expr);
    let compare = |operator| join(expr(), operator, lit(value.clone()));
    let before = compare(if key.options.descending {
        Operator::Gt
    } else {
        Operator::Lt
    });
    let (before, ties) = match (value.is_null(), key.options.nulls_first) {
        (true, true) => (lit(false), is_null(expr())?),
        (true, false) => (is_not_null(expr())?, is_null(expr())?),
        (false, true) => (
            join(is_null(expr())?, Operator::Or, before),
            compare(Operator::Eq),
        ),
        (false, false) => (before, compare(Operator::Eq)),
    };
    // Comparisons take -0.0 for 0.0, which the sort tells apart.
    let is_zero = matches!(
        value,
        ScalarValue::Float32(Some(0.0)) | ScalarValue::Float64(Some(0.0))
    );
    Ok(match later {
        _ if is_zero => join(before, Operator::Or, ties),
        later if *later == *lit(false) => before,
        later => join(before, Operator::Or, join(ties, Operator::And, later)),
    })
}
