//! Feeds the k-th best row to the dynamic filter, with which scans skip what cannot beat it.

use std::sync::Arc;

use datafusion::arrow::compute::SortOptions;
use datafusion::common::utils::compare_rows;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::expressions::{
    BinaryExpr, DynamicFilterPhysicalExpr, is_not_null, is_null, lit,
};
use parking_lot::Mutex;

use crate::codegen::Expr;

#[derive(Debug)]
pub(super) struct Bound {
    filter: Arc<DynamicFilterPhysicalExpr>,
    order: Vec<PhysicalSortExpr>,
    best: Mutex<Option<Vec<ScalarValue>>>,
}

impl Bound {
    pub fn new(filter: &Arc<DynamicFilterPhysicalExpr>, order: &[PhysicalSortExpr]) -> Self {
        Self {
            filter: Arc::clone(filter),
            order: order.to_vec(),
            best: Mutex::default(),
        }
    }

    /// Publishes `keys`, unless another partition has published better ones.
    pub fn tighten(&self, keys: Vec<ScalarValue>) -> Result<()> {
        let options: Vec<SortOptions> = self.order.iter().map(|key| key.options).collect();
        let mut best = self.best.lock();
        if let Some(best) = &*best
            && compare_rows(&keys, best, &options)?.is_ge()
        {
            return Ok(());
        }
        let mut predicate = lit(false);
        for (key, value) in self.order.iter().zip(&keys).rev() {
            predicate = sorts_before(key, value, predicate)?;
        }
        *best = Some(keys);
        self.filter.update(predicate)
    }

    pub fn complete(&self) {
        self.filter.mark_complete();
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
