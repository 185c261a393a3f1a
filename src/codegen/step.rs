use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, Literal};
use datafusion::physical_expr::split_conjunction;
use datafusion::physical_plan::filter::batch_filter;

use super::Expr;
use super::program::integer_of;
use crate::column::Range;

/// The work of a stock node that is fused into a kernel.
#[derive(Clone, Debug)]
pub(crate) enum Step {
    Filter(Expr),
    /// The expressions, and the schema of their values.
    Project(Vec<Expr>, SchemaRef),
}

impl PartialEq for Step {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Filter(a), Self::Filter(b)) => a == b,
            (Self::Project(a, own), Self::Project(b, other)) => a == b && own == other,
            _ => false,
        }
    }
}

impl Step {
    /// The schema after `steps`, given the one before them.
    pub fn schema_after(steps: &[Self], before: &SchemaRef) -> SchemaRef {
        let last = steps.iter().rev().find_map(|step| match step {
            Self::Filter(_) => None,
            Self::Project(_, schema) => Some(schema),
        });
        Arc::clone(last.unwrap_or(before))
    }

    /// The column before `steps` that the one at `column` after them copies.
    pub fn source_of(steps: &[Self], column: usize) -> Option<usize> {
        steps
            .iter()
            .rev()
            .try_fold(column, |column, step| match step {
                Self::Filter(_) => Some(column),
                Self::Project(expressions, _) => {
                    Some(expressions[column].downcast_ref::<Column>()?.index())
                }
            })
    }

    /// Columns before `steps` that their filters compare with integers, and the ranges that pass.
    pub fn ranges(steps: &[Self]) -> Vec<(usize, Range)> {
        let range = |before: &[Self], term: &Expr| {
            let term = term.downcast_ref::<BinaryExpr>()?;
            let column = Self::source_of(before, term.left().downcast_ref::<Column>()?.index())?;
            let bound = term.right().downcast_ref::<Literal>()?.value();
            let bound = integer_of(bound).filter(|_| !bound.is_null())?;
            let (least, greatest) = match term.op() {
                Operator::Eq => (bound, bound),
                Operator::Lt | Operator::LtEq => (i128::MIN, bound),
                Operator::Gt | Operator::GtEq => (bound, i128::MAX),
                _ => return None,
            };
            Some((column, Range::new(least, greatest)))
        };
        let mut ranges = Vec::new();
        for (index, step) in steps.iter().enumerate() {
            if let Self::Filter(filter) = step {
                ranges.extend(
                    split_conjunction(filter)
                        .into_iter()
                        .filter_map(|term| range(&steps[..index], term)),
                );
            }
        }
        ranges
    }

    /// The expressions that compute something.
    pub fn computations(&self) -> impl Iterator<Item = &Expr> + Clone {
        let expressions = match self {
            Self::Filter(predicate) => std::slice::from_ref(predicate),
            Self::Project(expressions, _) => expressions,
        };
        expressions
            .iter()
            .filter(move |expr| matches!(self, Self::Filter(_)) || !expr.is::<Column>())
    }

    /// Runs the step as stock DataFusion does.
    pub fn run_on_host(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        match self {
            Self::Filter(predicate) => batch_filter(batch, predicate),
            Self::Project(expressions, schema) => {
                let rows = batch.num_rows();
                let columns = expressions
                    .iter()
                    .map(|expr| expr.evaluate(batch)?.into_array(rows));
                let columns = columns.collect::<Result<Vec<_>>>()?;
                // A column that no kernel reads may have been replaced with nulls, and passes through as such.
                let is_blank = |(field, column): (&FieldRef, &ArrayRef)| {
                    column.data_type().is_null() && !field.data_type().is_null()
                };
                let mut schema = Arc::clone(schema);
                if schema.fields().iter().zip(&columns).any(is_blank) {
                    let blank = Arc::new(Field::new("", DataType::Null, true));
                    let fields = schema.fields().iter().zip(&columns);
                    let fields =
                        fields.map(|pair| Arc::clone(if is_blank(pair) { &blank } else { pair.0 }));
                    schema = Arc::new(Schema::new(Vec::from_iter(fields)));
                }
                let options = RecordBatchOptions::new().with_row_count(Some(rows));
                Ok(RecordBatch::try_new_with_options(
                    schema, columns, &options,
                )?)
            }
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Filter(predicate) => write!(f, "filter({predicate})"),
            Self::Project(expressions, _) => {
                let expressions: Vec<_> = expressions.iter().map(ToString::to_string).collect();
                write!(f, "project({})", expressions.join(", "))
            }
        }
    }
}
