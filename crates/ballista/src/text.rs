//! Drops the text that a batch holds for rows of other batches.
//!
//! A sort's or a join's batch of views keeps the buffers of all its input. Ballista's plain writer stores them
//! with every batch, and Flight sends them again with every slice of one: time and bytes grow with the square
//! of the text, or faster, until a message is too large.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::datatypes::{
    BinaryViewType, ByteViewType, DataType, FieldRef, StringViewType,
};
use datafusion::common::Result;
use datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};
use datafusion::physical_plan::projection::ProjectionExec;

use crate::engine::Plan;

const NAME: &str = "compact_text";

fn compact<T: ByteViewType>(array: &ArrayRef) -> ArrayRef {
    let views = array.as_byte_view::<T>();
    let held: usize = views.data_buffers().iter().map(|text| text.len()).sum();
    // Rows that share their strings would each get a copy.
    match held > views.total_buffer_bytes_used() {
        true => Arc::new(views.gc()),
        false => Arc::clone(array),
    }
}

fn compact_column(index: usize, field: &FieldRef) -> Arc<dyn PhysicalExpr> {
    let (column, data_type) = (
        Arc::new(Column::new(field.name(), index)),
        field.data_type(),
    );
    let compact = match data_type {
        DataType::Utf8View => compact::<StringViewType>,
        DataType::BinaryView => compact::<BinaryViewType>,
        _ => return column,
    };
    let function = create_udf(
        NAME,
        vec![data_type.clone()],
        data_type.clone(),
        Volatility::Immutable,
        Arc::new(move |args| Ok(compact(&ColumnarValue::values_to_arrays(args)?[0]).into())),
    );
    Arc::new(ScalarFunctionExpr::new(
        NAME,
        Arc::new(function),
        vec![column],
        Arc::clone(field),
        Arc::default(),
    ))
}

/// The rows of `plan`, in batches that hold only their own text.
pub fn compact_text(plan: Plan) -> Result<Plan> {
    let schema = plan.schema();
    let fields = schema.fields().iter().enumerate();
    let columns = fields.map(|(index, field)| (compact_column(index, field), field.name().clone()));
    let columns = Vec::from_iter(columns);
    if columns.iter().all(|(column, _)| column.is::<Column>()) {
        return Ok(plan);
    }
    Ok(Arc::new(ProjectionExec::try_new(columns, plan)?))
}
