//! Makes a column of a CSV file's cells.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int64Builder, StringBuilder, new_null_array};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, FieldRef, Float64Type};
use datafusion::common::{Result, exec_err};

use super::cells::{Cells, Spelling, value};
use super::records::Records;
use crate::files::exact::REMEDY;

pub struct Column {
    field: FieldRef,
    /// Its place in a record, if the file has it.
    position: Option<usize>,
    knows_missing: bool,
    values: Values,
}

enum Values {
    Text(StringBuilder),
    /// Those of a column with no spelling must all be null.
    Spelt(Option<Spelling>, Int64Builder),
}

impl Column {
    pub fn new(
        field: &FieldRef,
        cells: Option<&Cells>,
        position: Option<usize>,
        knows_missing: bool,
    ) -> Result<Self> {
        if let Some(cells) = cells
            && let Some([a, b]) = cells.rival_formats()
        {
            let (name, witness) = (field.name(), cells.witness.as_deref().unwrap_or_default());
            return exec_err!(
                "The dates of column '{name}' may be {a} or {b}: {witness}. Create the table with \
                 OPTIONS ('format.date_format' '{a}') or the other, or state the schema"
            );
        }
        let spelling = cells
            .and_then(Cells::spelling)
            .filter(|spelling| spelling.data_type() == *field.data_type());
        Ok(Self {
            field: Arc::clone(field),
            position,
            knows_missing,
            values: match field.data_type() {
                DataType::Utf8 => Values::Text(StringBuilder::new()),
                _ => Values::Spelt(spelling.cloned(), Int64Builder::new()),
            },
        })
    }

    /// Adds its cell of the row that `records` are at, or says why that does not fit.
    pub fn add(&mut self, records: &Records) -> std::result::Result<(), String> {
        let text = match self.position {
            Some(position) => records.cell(position)?,
            None => None,
        };
        match &mut self.values {
            Values::Text(texts) => texts.append_option(text),
            Values::Spelt(spelling, numbers) => {
                match text.and_then(|text| value(text, self.knows_missing)) {
                    None => numbers.append_null(),
                    Some(text) => {
                        let number = spelling
                            .as_ref()
                            .and_then(|spelling| spelling.read(text, records.dialect.delimiter));
                        let (name, data_type) = (self.field.name(), self.field.data_type());
                        numbers.append_value(number.ok_or_else(|| {
                        format!("column '{name}' has the value {text}, which {data_type} cannot hold. {REMEDY}")
                    })?);
                    }
                }
            }
        }
        Ok(())
    }

    /// The cells that were added since the last time.
    pub fn finish(&mut self) -> Result<ArrayRef> {
        let numbers = match &mut self.values {
            Values::Text(texts) => return Ok(Arc::new(texts.finish())),
            Values::Spelt(_, numbers) => numbers.finish(),
        };
        Ok(match self.field.data_type() {
            DataType::Null => new_null_array(&DataType::Null, numbers.len()),
            DataType::Float64 => {
                Arc::new(numbers.unary::<_, Float64Type>(|bits| f64::from_bits(bits as u64)))
            }
            other => cast(&numbers, other)?,
        })
    }
}
