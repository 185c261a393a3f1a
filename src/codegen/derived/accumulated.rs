//! An aggregate whose last step is stock DataFusion's own accumulator. The device has filtered its values, made
//! them distinct if they are to be, and sorted them by their group and their `ORDER BY`.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use datafusion::physical_expr::GroupsAccumulatorAdapter;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;

use super::stock::{BATCH_ROWS, upload_all};
use super::{Derived, Recipe, Source};
use crate::chunks::in_chunks;
use crate::codegen::builder::Builder;
use crate::codegen::value::{Value, kind_of};
use crate::codegen::{Expr, Lowered, Materialize};
use crate::column::{DeviceColumn, Layout, RowNumbers, download};
use crate::device::Counter;
use crate::ir::Term;

/// One thread takes the groups that start in a stretch of so many values, and downloads so many at a time.
const CHUNK_ROWS: usize = 16 * BATCH_ROWS;

#[derive(Debug)]
struct Accumulated {
    call: AggregateFunctionExpr,
    /// Writes the values, and then whether a row starts its group.
    values: Materialize,
    schema: SchemaRef,
    /// What the accumulator takes, over those values.
    arguments: Vec<Expr>,
    result: Field,
}

pub(in crate::codegen) fn result_of_none(call: &AggregateFunctionExpr) -> Lowered<ScalarValue> {
    Ok(call
        .create_accumulator()?
        .evaluate()?
        .cast_to(call.field().data_type())?)
}

/// The result of `call` for the group that a row of `fold` starts. `rows` is a new program over the same rows, with
/// the `values` that the call's `arguments` refer to, and then whether the row starts a group.
pub(in crate::codegen) fn accumulated(
    fold: &mut Builder,
    call: &AggregateFunctionExpr,
    (rows, values): (Builder, &[Value]),
    arguments: Vec<Expr>,
) -> Lowered<Value> {
    let data_type: DataType = result_of_none(call)?.data_type();
    let fields = values[..values.len() - 1]
        .iter()
        .map(|value| Field::new("", value.data_type.clone(), true));
    let derived = Derived::new(Accumulated {
        call: call.clone(),
        schema: Arc::new(Schema::new(Vec::from_iter(fields))),
        values: Materialize::plain(rows, values)?,
        arguments,
        result: Field::new("", data_type.clone(), true),
    });
    let result = fold.derived(&derived, 0, kind_of(&data_type)?, &Term::row());
    Value::new(
        &data_type,
        result,
        Some(fold.derived_validity(&derived, 0, &Term::row())),
    )
}

impl Accumulated {
    fn accumulator(&self) -> Result<Box<dyn GroupsAccumulator>> {
        if self.call.groups_accumulator_supported() {
            return self.call.create_groups_accumulator();
        }
        let call = self.call.clone();
        Ok(Box::new(GroupsAccumulatorAdapter::new(move || {
            call.create_accumulator()
        })))
    }
}

impl Recipe for Accumulated {
    fn is_by_row(&self) -> bool {
        true
    }

    fn make(&self, source: &mut Source) -> Result<Vec<Arc<DeviceColumn>>> {
        let (stream, rows) = (source.stream, source.rows());
        let values = self
            .values
            .run_with(stream, &source.batch, source.bindings)?;
        let flags = values.values(stream, self.schema.fields().len())?;
        // SAFETY: that column has a boolean for each row, and the results have as many rows.
        let firsts = unsafe { RowNumbers::flagged(stream, flags, rows, true)? };
        let mut starts = stream.download::<usize>(&firsts.column().values, 0, firsts.count)?;
        starts.push(rows);
        stream.add(Counter::HostValues, rows as u64);
        let layout = Layout::plain(&self.result).expect("the device holds the results");
        let target = DeviceColumn::zeroed(stream, &layout, rows)?;

        let group_from = |row: usize| starts.partition_point(|start| *start < row.min(rows));
        let heaps = in_chunks(rows.div_ceil(CHUNK_ROWS), |chunk| {
            let groups = group_from(chunk * CHUNK_ROWS)..group_from((chunk + 1) * CHUNK_ROWS);
            if groups.is_empty() {
                return Ok(Vec::new());
            }
            let (own, mut accumulator) = (&starts[groups.start..=groups.end], self.accumulator()?);
            let lengths = own.windows(2).map(|ends| ends[1] - ends[0]).enumerate();
            let mut numbers = lengths.flat_map(|(group, rows)| std::iter::repeat_n(group, rows));
            let all = values.slice(own[0], own[groups.len()] - own[0]);
            for first in (0..all.rows()).step_by(CHUNK_ROWS) {
                for batch in download(
                    stream,
                    &all.slice(first, CHUNK_ROWS),
                    &self.schema,
                    CHUNK_ROWS,
                )? {
                    let rows = batch.num_rows();
                    let arrays = self
                        .arguments
                        .iter()
                        .map(|expr| expr.evaluate(&batch)?.into_array(rows));
                    let (arrays, numbers) = (
                        arrays.collect::<Result<Vec<_>>>()?,
                        Vec::from_iter(numbers.by_ref().take(rows)),
                    );
                    accumulator.update_batch(&arrays, &numbers, None, groups.len())?;
                }
            }
            let results = accumulator.evaluate(EmitTo::All)?;
            let results = upload_all(stream, &[RecordBatch::try_from_iter([("", results)])?])?;
            firsts
                .slice(groups.start, groups.len())
                .put(stream, (&results, 0), &target)?;
            Ok(results.heaps)
        })?;
        source.batch.heaps.extend(heaps.into_iter().flatten());
        Ok(vec![Arc::new(target)])
    }
}
