//! Shows values as DataFusion's own sqllogictest files do.

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};

const FLOAT_DECIMALS: usize = 12;

pub fn rows(batches: &[RecordBatch]) -> Result<Vec<Vec<String>>, ArrowError> {
    let mut rows = Vec::new();
    for batch in batches {
        rows.extend(rows_of(batch.columns(), batch.num_rows())?);
    }
    Ok(rows)
}

pub fn rows_of(columns: &[ArrayRef], count: usize) -> Result<Vec<Vec<String>>, ArrowError> {
    let mut rows = vec![Vec::new(); count];
    let options = FormatOptions::new().with_null("NULL");
    for column in columns {
        let column = decoded(column)?;
        let formatter = ArrayFormatter::try_new(&column, &options)?;
        for (index, row) in rows.iter_mut().enumerate() {
            let text = formatter.value(index).to_string();
            row.push(tidy(text, column.data_type()));
        }
    }
    Ok(rows)
}

/// The values of a dictionary column, or else the column itself.
pub fn decoded(column: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    match column.data_type() {
        DataType::Dictionary(_, values) => decoded(&cast(column, values)?),
        _ => Ok(column.clone()),
    }
}

fn tidy(text: String, data_type: &DataType) -> String {
    match text.parse::<f64>() {
        Ok(value) if data_type.is_floating() => float(value),
        Ok(_) if data_type.is_decimal() => without_trailing_zeros(&text),
        _ if text.is_empty() && !data_type.is_null() => "(empty)".into(),
        _ if data_type.is_null() => "NULL".into(),
        _ => text.trim_end_matches('\n').replace('\0', "\\0"),
    }
}

fn float(value: f64) -> String {
    let shortest = value.to_string().replace("inf", "Infinity");
    match shortest.split_once('.') {
        Some((_, decimals)) if decimals.len() > FLOAT_DECIMALS => {
            without_trailing_zeros(&format!("{value:.FLOAT_DECIMALS$}"))
        }
        _ => without_trailing_zeros(&shortest),
    }
}

fn without_trailing_zeros(number: &str) -> String {
    let trimmed = match number.contains('.') {
        true => number.trim_end_matches('0').trim_end_matches('.'),
        false => number,
    };
    if trimmed == "-0" { "0" } else { trimmed }.into()
}
