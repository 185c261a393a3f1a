//! `array_agg` and `string_agg`, of values that the device has sorted by their group and their `ORDER BY`.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::functions_aggregate::array_agg::ArrayAgg;
use datafusion::functions_aggregate::string_agg::StringAgg;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::Literal;

use super::{Derived, Recipe, Source};
use crate::codegen::builder::Builder;
use crate::codegen::value::{Value, plain};
use crate::codegen::{Lowered, Materialize};
use crate::column::nested::{Runs, element_of};
use crate::column::{DeviceBatch, DeviceColumn, Kind, Layout, RowNumbers};
use crate::ir::Term;

#[derive(Debug)]
struct Collected {
    /// Writes the values, and then whether a row starts its group.
    values: Materialize,
    /// There is one for `string_agg`.
    separator: Option<String>,
    data_type: DataType,
}

/// The result of `call` for the group that a row of `fold` starts, if the device makes it. `rows` is a new program over
/// the same rows, with the call's `value`, and whether the row starts a group.
pub(in crate::codegen) fn collected(
    fold: &mut Builder,
    call: &AggregateFunctionExpr,
    rows: &Builder,
    [value, starts_group]: [&Value; 2],
) -> Lowered<Option<Value>> {
    let (function, data_type) = (call.fun().inner(), call.field().data_type().clone());
    let separator = call.expressions().get(1).and_then(|separator| {
        let separator = separator.downcast_ref::<Literal>()?.value();
        Some(separator.try_as_str()??.to_owned())
    });
    let is_list = function.is::<ArrayAgg>()
        && !call.ignore_nulls()
        && element_of(&data_type).is_some_and(|element| *element.data_type() == value.data_type);
    let is_text =
        function.is::<StringAgg>() && separator.is_some() && plain(&value.data_type).is_string();
    if call.is_reversed() || !(is_list || is_text) {
        return Ok(None);
    }
    let derived = Derived::new(Collected {
        values: Materialize::plain(rows.clone(), &[value.clone(), starts_group.clone()])?,
        separator,
        data_type: data_type.clone(),
    });
    let (result, valid) = (
        fold.derived(&derived, 0, Kind::Text, &Term::row()),
        fold.derived_validity(&derived, 0, &Term::row()),
    );
    Value::new(&data_type, result, Some(valid)).map(Some)
}

impl Recipe for Collected {
    fn is_by_row(&self) -> bool {
        true
    }

    fn make(&self, source: &mut Source) -> Result<Vec<Arc<DeviceColumn>>> {
        let (stream, rows) = (source.stream, source.rows());
        let elements = &self
            .values
            .run_with(stream, &source.batch, source.bindings)?;
        // SAFETY: that column has a boolean for each row, and the target has as many rows.
        let starts =
            &unsafe { RowNumbers::flagged(stream, elements.values(stream, 1)?, rows, true)? };
        let runs = Runs {
            elements,
            starts,
            is_empty: None,
        };
        let results = match &self.separator {
            Some(separator) => runs.joined(stream, &self.data_type, separator.as_bytes())?,
            None => runs.lists(stream, &self.data_type, None)?,
        };
        let results = DeviceBatch::of_columns([Some(results)], starts.count);
        let target =
            DeviceColumn::zeroed(stream, &Layout::of(&self.data_type, Kind::Text, true), rows)?;
        starts.put(stream, (&results, 0), &target)?;
        source.batch.heaps.extend(results.heaps);
        Ok(vec![Arc::new(target)])
    }
}
