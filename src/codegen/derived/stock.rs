//! Stock DataFusion's evaluation of an expression, on values that come from the device.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use datafusion::arrow::array::{
    Array, ArrayRef, BooleanArray, RecordBatch, RecordBatchOptions, make_array, new_null_array,
};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::{Result, exec_err};
use datafusion::physical_expr::utils::collect_columns;

use crate::cancel;
use crate::codegen::builder::Builder;
use crate::codegen::value::{Value, kind_of, plain};
use crate::codegen::{Expr, Lowered};
use crate::column::{DeviceBatch, Kind, upload};
use crate::device::Stream;

/// The rows that an expression is given at once.
pub(super) const BATCH_ROWS: usize = 8192;
/// Each value that fails takes some evaluations to find. After so many, the query fails.
const MOST_FAILURES: usize = 1 << 15;

/// An expression, and the columns that it reads.
#[derive(Debug)]
pub(super) struct Stock {
    expr: Expr,
    /// Of all the columns that it sees. Those that it does not read have the type Null.
    schema: SchemaRef,
    pub columns: Vec<usize>,
    pub data_type: DataType,
}

impl Stock {
    /// `expr` over what `builder` now sees, and the values of its columns.
    pub fn new(builder: &mut Builder, expr: &Expr) -> Lowered<(Self, Vec<Value>)> {
        let mut columns = Vec::from_iter(collect_columns(expr).iter().map(|read| read.index()));
        columns.sort_unstable();
        columns.dedup();
        let values = columns.iter().map(|index| builder.column(*index));
        let values = values.collect::<Lowered<_>>()?;
        let data_type = expr.data_type(builder.schema())?;
        kind_of(&data_type)?;
        let field = |(index, field): (usize, &Arc<Field>)| match columns.contains(&index) {
            true => Field::clone(field).with_nullable(true),
            false => Field::new("", DataType::Null, true),
        };
        let fields = Vec::from_iter(builder.schema().fields().iter().enumerate().map(field));
        let stock = Self {
            expr: Arc::clone(expr),
            schema: Arc::new(Schema::new(fields)),
            columns,
            data_type,
        };
        Ok((stock, values))
    }

    /// The schema of its columns alone, out of their dictionaries.
    pub fn operands(&self) -> SchemaRef {
        let types = self
            .columns
            .iter()
            .map(|index| self.schema.field(*index).data_type());
        let fields = types.map(|data_type| Field::new("", plain(data_type).clone(), true));
        Arc::new(Schema::new(Vec::from_iter(fields)))
    }

    /// The schema of what [`Self::evaluate`] gives: a value, and whether it failed.
    pub fn results(&self) -> SchemaRef {
        Arc::new(Schema::new(vec![
            Field::new("value", plain(&self.data_type).clone(), true),
            Field::new("failed", DataType::Boolean, false),
        ]))
    }

    fn attempt(&self, operands: &RecordBatch) -> Result<ArrayRef> {
        let rows = operands.num_rows();
        let mut arrays = vec![new_null_array(&DataType::Null, rows); self.schema.fields().len()];
        for (index, array) in self.columns.iter().zip(operands.columns()) {
            arrays[*index] = cast(array, self.schema.field(*index).data_type())?;
        }
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        let batch = RecordBatch::try_new_with_options(Arc::clone(&self.schema), arrays, &options)?;
        let values = self.expr.evaluate(&batch)?.into_array(rows)?;
        let kinds = [values.data_type(), &self.data_type].map(Kind::of);
        if values.len() != rows || (kinds[0] != kinds[1] && !values.data_type().is_null()) {
            return exec_err!("{} gave other values than it declared", self.expr);
        }
        relabelled(&values, plain(&self.data_type))
    }

    /// Appends the results for `operands`. It halves them until it has the rows that fail, and counts those `failures`.
    pub fn evaluate(
        &self,
        operands: &RecordBatch,
        failures: &AtomicUsize,
        results: &mut Vec<RecordBatch>,
    ) -> Result<()> {
        cancel::check()?;
        let rows = operands.num_rows();
        let (values, failed) = match self.attempt(operands) {
            Ok(values) => (values, BooleanBuffer::new_unset(rows)),
            Err(_) if rows > 1 => {
                self.evaluate(&operands.slice(0, rows / 2), failures, results)?;
                return self.evaluate(
                    &operands.slice(rows / 2, rows - rows / 2),
                    failures,
                    results,
                );
            }
            Err(error) if failures.fetch_add(1, Ordering::Relaxed) > MOST_FAILURES => {
                return Err(error);
            }
            Err(_) => (
                new_null_array(plain(&self.data_type), 1),
                BooleanBuffer::new_set(1),
            ),
        };
        let columns = vec![values, Arc::new(BooleanArray::from(failed))];
        results.push(RecordBatch::try_new(self.results(), columns)?);
        Ok(())
    }
}

/// `values` as `data_type`, which is of their kind. A function may label its result otherwise than it has declared,
/// as with a time zone. Stock's operators then read the same numbers, which a cast would change.
fn relabelled(values: &ArrayRef, data_type: &DataType) -> Result<ArrayRef> {
    let values = cast(values, plain(values.data_type()))?;
    match values.data_type().is_primitive() && data_type.is_primitive() {
        true => Ok(make_array(
            values
                .into_data()
                .into_builder()
                .data_type(data_type.clone())
                .build()?,
        )),
        false => Ok(cast(&values, data_type)?),
    }
}

/// All the columns of `batches`, of which there is one at least, on the device.
pub(super) fn upload_all(stream: &Stream, batches: &[RecordBatch]) -> Result<DeviceBatch> {
    let schema = batches[0].schema();
    upload(
        stream,
        &schema,
        batches,
        &Vec::from_iter(0..schema.fields().len()),
    )
}
