//! Runs expressions on the device and in stock DataFusion, and compares them row by row.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch, UInt32Array, UInt64Array};
use datafusion::arrow::compute::{cast, take, take_record_batch};
use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::Operator;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, lit};
use datafusion::prelude::SessionContext;

use crate::codegen::builder::Builder;
use crate::codegen::program::integer_of;
use crate::codegen::value::Value;
use crate::codegen::{Expr, Input, Materialize};
use crate::column::{Range, download, upload};
use crate::device::{Device, Stream};

/// The expressions in one program. A bit of the last column says which of them a row evaluates.
const PACKED: usize = 40;
/// Each row that fails needs a run of its own, so only so many are tried for an expression.
const FAILURES_TRIED: usize = 6;

pub struct Table {
    batch: RecordBatch,
    context: SessionContext,
    /// Whether the expressions are to need stock DataFusion's help. Otherwise none may.
    by_stock: bool,
}

impl Table {
    /// Each of `columns` gives two, `x` and `x_2`, whose rows run through the pairs of its values
    /// and a null.
    pub fn new(rows: u32, columns: Vec<(String, ArrayRef)>) -> Self {
        let mut arrays = Vec::new();
        for (name, values) in columns {
            let count = values.len() as u32 + 1;
            for (name, step) in [(format!("{name}_2"), 1), (name, 0)] {
                let places = (0..rows).map(|row| (row + step * (row / count)) % count);
                let places: UInt32Array = places.map(|place| place.checked_sub(1)).collect();
                arrays.push((name, take(&values, &places, None).unwrap()));
            }
        }
        let wanted = UInt64Array::from(vec![0; rows as usize]);
        arrays.push(("wanted".into(), Arc::new(wanted)));
        Self {
            batch: RecordBatch::try_from_iter(arrays).unwrap(),
            context: SessionContext::new(),
            by_stock: false,
        }
    }

    pub fn by_stock(self) -> Self {
        Self {
            by_stock: true,
            ..self
        }
    }

    /// The physical expression that a query would have for `sql`.
    pub fn plan(&self, sql: &str) -> Result<Expr> {
        let schema = Arc::new(DFSchema::try_from(self.batch.schema())?);
        let context = SimplifyContext::builder().with_schema(Arc::clone(&schema));
        let simplifier = ExprSimplifier::new(context.build());
        let expr = self.context.parse_sql_expr(sql, &schema)?;
        let expr = simplifier.simplify(simplifier.coerce(expr, &schema)?)?;
        self.context.create_physical_expr(expr, &schema)
    }

    pub fn builder(&self) -> Builder {
        Builder::new(&Input::on_host(self.batch.schema(), Vec::new())).unwrap()
    }

    /// Asserts that the device gives stock's types, values, nulls and errors, and that the values
    /// lie in the ranges that the compiler claims.
    pub fn check(&self, expressions: &[String]) {
        let stream = Device::open(0).and_then(|device| device.stream()).unwrap();
        let mut faults = Vec::new();
        for pack in expressions.chunks(PACKED) {
            self.check_pack(&stream, pack, &mut faults);
        }
        assert!(faults.is_empty(), "{}", faults.join("\n"));
    }

    fn check_pack(&self, stream: &Stream, pack: &[String], faults: &mut Vec<String>) {
        let plan = |sql: &String| self.plan(sql).unwrap_or_else(|e| panic!("{sql}: {e}"));
        let exprs: Vec<Expr> = pack.iter().map(plan).collect();
        let (program, ranges) = self.compile(&exprs);
        let run = |rows: RecordBatch, wanted: Vec<u64>| -> Result<RecordBatch> {
            let mut columns = rows.columns().to_vec();
            columns.pop();
            columns.push(Arc::new(UInt64Array::from(wanted)));
            run(
                stream,
                &program,
                RecordBatch::try_new(rows.schema(), columns)?,
            )
        };

        // A slice would share its neighbours' bytes, which some casts look at.
        let copy = |row| take_record_batch(&self.batch, &UInt64Array::from(vec![row])).unwrap();
        let rows: Vec<_> = (0..self.batch.num_rows() as u64).map(copy).collect();
        let on_host = |expr: &Expr| -> Vec<Result<ArrayRef>> {
            rows.iter()
                .map(|row| expr.evaluate(row)?.into_array(1))
                .collect()
        };
        let expected: Vec<_> = exprs.iter().map(on_host).collect();
        let succeeding = |row: usize| {
            let bits = expected.iter().enumerate();
            bits.map(|(bit, results)| u64::from(results[row].is_ok()) << bit)
                .sum()
        };
        let actual = run(
            self.batch.clone(),
            (0..rows.len()).map(succeeding).collect(),
        );
        let actual = actual.unwrap_or_else(|error| panic!("{error}, in one of {pack:#?}"));

        for (index, results) in expected.iter().enumerate() {
            let failures = results.iter().filter(|result| result.is_err()).count();
            let (mut failure, stride) = (0, failures.div_ceil(FAILURES_TRIED));
            let fault = results.iter().enumerate().find_map(|(row, result)| {
                let fault = match result {
                    Ok(value) => differs(value, &actual.column(index).slice(row, 1), ranges[index]),
                    Err(error) => {
                        failure += 1;
                        let tried = (failure % stride == 0).then(|| rows[row].clone())?;
                        let got = run(tried, vec![1 << index]).err().map(|e| e.to_string());
                        (got != Some(error.to_string())).then(|| format!("{got:?}, not {error}"))
                    }
                };
                Some(format!("{}, row {row}: {}", pack[index], fault?))
            });
            faults.extend(fault);
        }
    }

    fn compile(&self, exprs: &[Expr]) -> (Materialize, Vec<Option<Range>>) {
        let mut builder = self.builder();
        let wanted: Expr = Arc::new(Column::new("wanted", self.batch.num_columns() - 1));
        let values = exprs.iter().enumerate().map(|(index, expr)| {
            let bit = BinaryExpr::new(
                Arc::clone(&wanted),
                Operator::BitwiseAnd,
                lit(1u64 << index),
            );
            let filter: Expr = Arc::new(BinaryExpr::new(Arc::new(bit), Operator::Gt, lit(0u64)));
            let value = builder.carry(expr, Some(&filter));
            let value = value.unwrap_or_else(|reason| panic!("{expr}: {reason}"));
            let is_wanted = builder.evaluate(&filter, None).unwrap().is_true();
            Value {
                valid: Some(value.is_valid() & is_wanted),
                ..value
            }
        });
        let values: Vec<Value> = values.collect();
        assert_eq!(
            !builder.by_stock.is_empty(),
            self.by_stock,
            "{:?}",
            builder.by_stock
        );
        let ranges = values.iter().map(|value| value.range).collect();
        (Materialize::plain(builder, &values).unwrap(), ranges)
    }
}

fn run(stream: &Stream, program: &Materialize, batch: RecordBatch) -> Result<RecordBatch> {
    let columns = Vec::from_iter(0..batch.num_columns());
    let input = upload(stream, &batch.schema(), &[batch], &columns)?;
    let output = program.run(stream, &input, None)?;
    let layouts = program.layouts().into_iter().flatten();
    let fields = layouts.map(|layout| Field::new("", layout.data_type, true));
    let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
    Ok(download(stream, &output, &schema, output.rows())?.remove(0))
}

fn differs(expected: &ArrayRef, actual: &ArrayRef, range: Option<Range>) -> Option<String> {
    if expected.data_type() != actual.data_type() {
        return Some(format!(
            "{}, not {}",
            actual.data_type(),
            expected.data_type()
        ));
    }
    let scalar = |array: &ArrayRef| {
        let plain = cast(array, super::super::plain(array.data_type())).unwrap();
        ScalarValue::try_from_array(&plain, 0).unwrap()
    };
    // Scalars compare floats by their bits.
    let (expected, actual) = (scalar(expected), scalar(actual));
    if expected != actual {
        return Some(format!("{actual:?}, not {expected:?}"));
    }
    let (number, range) = (integer_of(&actual).filter(|_| !actual.is_null())?, range?);
    (!Range::new(number, number).is_within(range)).then(|| format!("{number} is not in {range:?}"))
}
