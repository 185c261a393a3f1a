//! Finds the error of a row that failed on the device, by evaluating it with stock DataFusion.

use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions, new_null_array};
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::{DataFusionError, Result, exec_datafusion_err, internal_datafusion_err};
use datafusion::physical_plan::filter::batch_filter;

use super::{Decode, Expr, Input, Step};
use crate::column::{DeviceBatch, download};
use crate::device::Stream;

/// All that a program evaluates, in order.
#[derive(Clone, Debug)]
pub(super) struct Trace {
    schema: SchemaRef,
    pub evaluations: Vec<Evaluation>,
    /// The error of a program that evaluates no expressions.
    pub failure: Option<&'static str>,
}

#[derive(Clone, Debug)]
pub(super) enum Evaluation {
    Step(Step),
    /// An expression, and the filter that guards it.
    Expr(Expr, Option<Expr>),
}

impl Trace {
    pub fn new(schema: &SchemaRef) -> Self {
        Self {
            schema: Arc::clone(schema),
            evaluations: Vec::new(),
            failure: None,
        }
    }

    /// The error of the one row of `row`.
    pub fn error(&self, stream: &Stream, row: &DeviceBatch) -> DataFusionError {
        if let Some(message) = self.failure {
            return exec_datafusion_err!("{message}");
        }
        self.replay(stream, row).err().unwrap_or_else(|| {
            internal_datafusion_err!("an expression failed on the GPU, and not on the CPU")
        })
    }

    fn replay(&self, stream: &Stream, row: &DeviceBatch) -> Result<()> {
        let mut batch = self.download(stream, row)?;
        for evaluation in &self.evaluations {
            match evaluation {
                Evaluation::Step(Step::Project(expressions, schema)) => {
                    batch =
                        Step::Project(expressions.clone(), nullable(schema)).run_on_host(&batch)?;
                }
                Evaluation::Step(filter) => batch = filter.run_on_host(&batch)?,
                Evaluation::Expr(expr, None) => drop(expr.evaluate(&batch)?),
                Evaluation::Expr(expr, Some(filter)) => {
                    drop(expr.evaluate(&batch_filter(&batch, filter)?)?)
                }
            }
        }
        Ok(())
    }

    /// The row on the host, with nulls for the columns that no kernel reads.
    fn download(&self, stream: &Stream, row: &DeviceBatch) -> Result<RecordBatch> {
        let input = Input::of_layouts(Arc::clone(&self.schema), row.layouts());
        let present: Vec<usize> = (0..row.columns.len())
            .filter(|i| row.columns[*i].is_some())
            .collect();
        let decoded = Decode::new(&input, &present)?.run(stream, row)?;
        let schema = nullable(&self.schema);
        let values = download(stream, &decoded, &Arc::new(schema.project(&present)?), 1)?;
        let mut columns: Vec<_> = schema
            .fields()
            .iter()
            .map(|field| new_null_array(field.data_type(), 1))
            .collect();
        for (index, column) in present
            .iter()
            .zip(values.iter().flat_map(RecordBatch::columns))
        {
            columns[*index] = Arc::clone(column);
        }
        let options = RecordBatchOptions::new().with_row_count(Some(1));
        Ok(RecordBatch::try_new_with_options(
            schema, columns, &options,
        )?)
    }
}

fn nullable(schema: &Schema) -> SchemaRef {
    let fields = schema
        .fields()
        .iter()
        .map(|field| Field::clone(field).with_nullable(true));
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}
