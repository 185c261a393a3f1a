//! Structs of flat fields, such as `(a, b)`, which the device compares as those fields.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::ScalarValue;
use datafusion::functions::core::r#struct::StructFunc;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{CastExpr, lit};

use super::{compare, literal_of, lower, refuse};
use crate::codegen::builder::Builder;
use crate::codegen::value::Value;
use crate::codegen::{Expr, Lowered};
use crate::ir::Term;

/// The fields of `expr`, if it is a struct that is written out, and so is not null.
pub(in crate::codegen) fn fields_of(expr: &Expr, schema: &Schema) -> Option<Vec<Expr>> {
    if let Some(call) = expr.downcast_ref::<ScalarFunctionExpr>() {
        return call
            .fun()
            .inner()
            .is::<StructFunc>()
            .then(|| call.args().to_vec());
    }
    if let Some(ScalarValue::Struct(literal)) = literal_of(expr) {
        let field = |field: &ArrayRef| ScalarValue::try_from_array(field, 0).ok().map(lit);
        return literal
            .is_valid(0)
            .then(|| literal.columns().iter().map(field).collect())?;
    }
    let cast = expr.downcast_ref::<CastExpr>()?;
    let fields = fields_of(cast.expr(), schema)?;
    let (DataType::Struct(from), DataType::Struct(to)) =
        (cast.expr().data_type(schema).ok()?, cast.cast_type())
    else {
        return None;
    };
    // A cast matches fields by their names.
    let is_in_order = from
        .iter()
        .map(|field| field.name())
        .eq(to.iter().map(|field| field.name()));
    let options = || Some(cast.cast_options().clone());
    let casts = fields.into_iter().zip(to).map(|(field, to)| {
        Arc::new(CastExpr::new(field, to.data_type().clone(), options())) as Expr
    });
    is_in_order.then(|| casts.collect())
}

/// Whether `tuple` is among `items`, if all are such structs. Inside a struct, a null equals a null.
pub(super) fn is_among(
    builder: &mut Builder,
    tuple: &Expr,
    items: &[Expr],
) -> Lowered<Option<Value>> {
    let schema = Arc::clone(builder.schema());
    let Some(fields) = fields_of(tuple, &schema) else {
        return Ok(None);
    };
    let values = fields.iter().map(|field| lower(builder, field));
    let (values, mut found) = (values.collect::<Lowered<Vec<_>>>()?, Term::from(false));
    for item in items {
        let item = fields_of(item, &schema).filter(|item| item.len() == values.len());
        let Some(item) = item.filter(|_| values.iter().all(|value| !value.kind.is_float())) else {
            return refuse("this comparison of structs");
        };
        let mut is_same = Term::from(true);
        for (value, field) in values.iter().zip(&item) {
            let field = lower(builder, field)?;
            is_same = is_same & compare::compare(value, Operator::IsNotDistinctFrom, &field)?.term;
        }
        found = found | is_same;
    }
    Value::new(&DataType::Boolean, found, None).map(Some)
}
