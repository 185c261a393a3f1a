//! Decides whether an answer is stock DataFusion's, but for what SQL and float sums leave open.

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, new_empty_array};
use datafusion::arrow::compute::{
    SortColumn, cast, concat, lexsort_to_indices, partition, take_arrays,
};
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, SkipType, col};

use super::{Result, Run, cells, ensure};

/// Relative, and absolute below 1.
const TOLERANCE: f64 = 1e-9;
/// The floats of a query without one of these must be the same to the bit.
const FLOAT_SUMS: [&str; 8] = [
    "sum(", "avg(", "mean(", "var(", "var_", "stddev", "corr(", "regr_",
];

/// How an answer agrees with stock DataFusion's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Agreement {
    /// The same rows in the same order, up to the last digits of float sums.
    RowByRow,
    /// The same rows, in an order that the query leaves open.
    OpenOrder,
    /// Other rows, or another order, among those that tie.
    Ties,
}

/// Runs the query of `actual` in `stock`, and compares the answers.
pub async fn with_stock(stock: &SessionState, actual: &Run) -> Result<Agreement> {
    let expected = Run::new(stock, actual.logical.clone()).await;
    let expected = expected.map_err(|error| format!("only stock DataFusion fails: {error}"))?;
    answers(stock, &expected, actual).await
}

pub async fn answers(stock: &SessionState, expected: &Run, actual: &Run) -> Result<Agreement> {
    let compared = async {
        same_schemas(expected, actual)?;
        let inexact = has_float_sums(actual);
        let (expected, rows) = (Rows::new(expected)?, Rows::new(actual)?);
        let (wanted, found) = (expected.len, rows.len);
        ensure!(wanted == found, "{found} rows, where stock has {wanted}");
        let Err(mut difference) = expected.equal(&rows, inexact) else {
            return Ok(Agreement::RowByRow);
        };
        let choice = Choice::new(&actual.logical)?;
        if choice.sort_keys == 0 {
            match expected.sorted()?.equal(&rows.sorted()?, inexact) {
                Ok(()) => return Ok(Agreement::OpenOrder),
                Err(unordered) => difference = unordered,
            }
        }
        match choice.intruder(stock, &rows, inexact).await? {
            None => Result::Ok(Agreement::Ties),
            Some(intruder) => Err(format!("{difference}\n{intruder}").into()),
        }
    };
    compared.await.map_err(|e| format!("{e}\n{actual}").into())
}

/// Checks that two runs of a query have the same rows in some order, to the bit.
pub fn bit_for_bit(first: &Run, second: &Run) -> Result {
    let (first, second) = (Rows::new(first)?.sorted()?, Rows::new(second)?.sorted()?);
    ensure!(first.len == second.len, "the counts of rows differ");
    first.equal(&second, false)?;
    ensure!(first.columns == second.columns, "the bits of a NaN differ");
    Ok(())
}

pub fn has_float_sums(run: &Run) -> bool {
    let text = run.logical.display_indent().to_string();
    FLOAT_SUMS.iter().any(|name| text.contains(name))
}

fn same_schemas(expected: &Run, actual: &Run) -> Result {
    let (wanted, found) = (expected.plan.schema(), actual.plan.schema());
    ensure!(
        wanted == found,
        "the schema is {found}, where stock has {wanted}"
    );
    let stock_batches = expected.batches.first().map(RecordBatch::schema);
    for found in actual.batches.iter().map(RecordBatch::schema) {
        let fits = found == wanted || Some(&found) == stock_batches.as_ref();
        ensure!(
            fits,
            "a batch has the schema {found}, and its plan {wanted}"
        );
    }
    Ok(())
}

/// A whole answer, with dictionaries decoded.
struct Rows {
    columns: Vec<ArrayRef>,
    len: usize,
}

impl Rows {
    fn new(run: &Run) -> Result<Self> {
        let mut columns = Vec::new();
        for (index, field) in run.plan.schema().fields().iter().enumerate() {
            let mut pieces = Vec::new();
            for batch in &run.batches {
                batch.column(index).to_data().validate_full()?;
                pieces.push(cells::decoded(batch.column(index))?);
            }
            let pieces: Vec<&dyn Array> = pieces.iter().map(AsRef::as_ref).collect();
            columns.push(match pieces.is_empty() {
                true => cells::decoded(&new_empty_array(field.data_type()))?,
                false => concat(&pieces)?,
            });
        }
        let len = run.batches.iter().map(RecordBatch::num_rows).sum();
        Ok(Self { columns, len })
    }

    fn slice(&self, start: usize, len: usize) -> Self {
        let columns = self.columns.iter().map(|c| c.slice(start, len)).collect();
        Self { columns, len }
    }

    /// In an order in which floats count last, as their last digits may differ.
    fn sorted(&self) -> Result<Self> {
        let mut keys = self.columns.clone();
        keys.sort_by_key(|column| {
            (
                column.data_type().is_floating(),
                column.data_type().is_null(),
            )
        });
        let key = |values| SortColumn {
            values,
            options: None,
        };
        let order = lexsort_to_indices(&keys.into_iter().map(key).collect::<Vec<_>>(), None)?;
        let columns = take_arrays(&self.columns, &order, None)?;
        Ok(Self { columns, ..*self })
    }

    fn equal(&self, other: &Self, inexact: bool) -> Result {
        for (index, (wanted, found)) in self.columns.iter().zip(&other.columns).enumerate() {
            if let Some(row) = first_difference(wanted, found, inexact)? {
                let show = |rows: &Self| rows.slice(row, 1).texts(false).map(|t| t.concat());
                let (wanted, found) = (show(self)?, show(other)?);
                let place = format!("row {row} of {}, column {index}", self.len);
                return Err(
                    format!("{place}:\n  stock  {wanted:.600}\n  device {found:.600}").into(),
                );
            }
        }
        Ok(())
    }

    /// Each row as text, with floats in full or, if `inexact`, rounded.
    fn texts(&self, inexact: bool) -> Result<Vec<String>> {
        let mut rows = cells::rows_of(&self.columns, self.len)?;
        for (index, column) in self.columns.iter().enumerate() {
            let floats = floats(column)?.unwrap_or_default();
            for (row, value) in rows.iter_mut().zip(floats) {
                row[index] = match value {
                    Some(value) if inexact => format!("{:.8e}", value + 0.0),
                    Some(value) => format!("{value:?}"),
                    None => continue,
                };
            }
        }
        Ok(rows.iter().map(|row| row.join(" | ")).collect())
    }
}

fn floats(column: &ArrayRef) -> Result<Option<Vec<Option<f64>>>> {
    if !column.data_type().is_floating() {
        return Ok(None);
    }
    let column = cast(column, &DataType::Float64)?;
    Ok(Some(column.as_primitive::<Float64Type>().iter().collect()))
}

fn first_difference(wanted: &ArrayRef, found: &ArrayRef, inexact: bool) -> Result<Option<usize>> {
    if wanted == found {
        return Ok(None);
    }
    let (Some(wanted), Some(found)) = (floats(wanted)?, floats(found)?) else {
        return Ok((0..wanted.len()).find(|&row| wanted.slice(row, 1) != found.slice(row, 1)));
    };
    let close = |a: f64, b: f64| a.is_finite() && (a - b).abs() <= TOLERANCE * a.abs().max(1.0);
    Ok(wanted.iter().zip(found).position(|pair| match pair {
        (&Some(a), Some(b)) => {
            !(a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan() || inexact && close(a, b))
        }
        (a, b) => a.is_some() != b.is_some(),
    }))
}

/// The rows that a query's last `ORDER BY` and `LIMIT` choose from.
struct Choice {
    /// The query without its limit, and with its sort keys as further columns.
    candidates: LogicalPlan,
    sort_keys: usize,
    offset: usize,
}

impl Choice {
    fn new(query: &LogicalPlan) -> Result<Self> {
        let (unlimited, offset) = match query {
            LogicalPlan::Limit(limit) => match limit.get_skip_type()? {
                SkipType::Literal(offset) => (limit.input.as_ref(), offset),
                SkipType::UnsupportedExpr => (query, 0),
            },
            _ => (query, 0),
        };
        let (mut outputs, sorted): (Vec<_>, _) = match unlimited {
            LogicalPlan::Projection(top) => (top.expr.clone(), top.input.as_ref()),
            other => (
                other
                    .schema()
                    .columns()
                    .into_iter()
                    .map(Expr::from)
                    .collect(),
                other,
            ),
        };
        let mut keys = Vec::new();
        let mut candidates = unlimited.clone();
        if let LogicalPlan::Sort(sort) = sorted {
            for (index, key) in sort.expr.iter().enumerate() {
                let name = format!("sort_key_{index}");
                outputs.push(key.expr.clone().alias(&name));
                keys.push(key.with_expr(col(name)));
            }
            let rows = LogicalPlanBuilder::from(sort.input.clone());
            candidates = rows.project(outputs)?.sort(keys.clone())?.build()?;
        }
        Ok(Self {
            candidates,
            sort_keys: keys.len(),
            offset,
        })
    }

    /// Describes a row that is not one of the candidates that tie for its position, or repeats one.
    async fn intruder(
        self,
        stock: &SessionState,
        rows: &Rows,
        inexact: bool,
    ) -> Result<Option<String>> {
        let mut candidates = Rows::new(&Run::new(stock, self.candidates).await?)?;
        let keys = candidates.columns.split_off(rows.columns.len());
        let ties = match self.sort_keys {
            0 => std::iter::once(0..candidates.len).collect(),
            _ => partition(&keys)?.ranges(),
        };
        for tie in ties {
            let start = tie.start.max(self.offset);
            let end = tie.end.min(self.offset + rows.len);
            if start >= end {
                continue;
            }
            let mut chosen = rows
                .slice(start - self.offset, end - start)
                .texts(inexact)?;
            let mut offered = candidates.slice(tie.start, tie.len()).texts(inexact)?;
            chosen.sort();
            offered.sort();
            let mut offered = offered.iter();
            if let Some(row) = chosen
                .iter()
                .find(|&row| !offered.any(|other| other == row))
            {
                let key = cells::rows_of(&keys, candidates.len)?.swap_remove(tie.start);
                return Ok(Some(format!(
                    "Rows {tie:?} tie at {key:?}, and none is {row:.600}"
                )));
            }
        }
        Ok(None)
    }
}
