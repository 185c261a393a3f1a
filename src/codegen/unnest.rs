//! The programs of `unnest`: one counts each row's elements, and one writes a row for each.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::NullHandling;

use super::builder::Builder;
use super::expression::{List, field};
use super::value::Value;
use super::{Input, Lowered, Materialize, refuse};
use crate::ir::Term;

/// Which columns of the input give up their elements, and then which of the result's give up their fields.
#[derive(Clone, Debug)]
pub(crate) struct UnnestSpec {
    pub lists: Vec<usize>,
    pub structs: Vec<usize>,
    pub nulls: NullHandling,
    pub schema: SchemaRef,
}

#[derive(Debug)]
pub(crate) struct Unnesting {
    /// Runs the input's steps, and writes plain columns, and then the rows that each row is to give.
    pub count: Materialize,
    /// Reads those columns. Each of its entries is the place of an element, and the number of its row.
    pub expand: Materialize,
}

impl Unnesting {
    pub const ENTRY_WORDS: usize = 2;

    pub fn new(spec: &UnnestSpec, input: &Input) -> Lowered<Self> {
        let (mut builder, schema) = (Builder::new(input)?, input.output_schema());
        let columns = |builder: &mut Builder| -> Lowered<Vec<Value>> {
            (0..schema.fields().len())
                .map(|index| builder.column(index))
                .collect()
        };
        let (mut values, mut count) = (
            columns(&mut builder)?,
            Term::from(u64::from(spec.lists.is_empty())),
        );
        for value in spec.lists.iter().map(|index| &values[*index]) {
            let least = match spec.nulls {
                NullHandling::Drop => false.into(),
                NullHandling::Preserve => !value.is_valid(),
                NullHandling::PreserveAndExpandEmpty => true.into(),
            };
            count = count.greater(List::of(value)?.count).greater(least);
        }
        values.push(Value::new(&DataType::UInt64, count, None)?);
        let count = Materialize::plain(builder, &values)?;

        let mut layouts = count.layouts();
        layouts.pop();
        let mut builder = Builder::gathering(
            &Input::of_layouts(Arc::clone(&schema), layouts),
            Self::ENTRY_WORDS,
        )?;
        let (place, mut values) = (builder.entry_word(Self::ENTRY_WORDS, 0), Vec::new());
        for (index, mut value) in columns(&mut builder)?.into_iter().enumerate() {
            if spec.lists.contains(&index) {
                value = List::of(&value)?.element(&place)?;
            }
            match (&value.data_type, spec.structs.contains(&index)) {
                (_, false) => values.push(value),
                (DataType::Struct(fields), _) => {
                    for index in 0..fields.len() {
                        values.push(field(&value.term, fields, index)?);
                    }
                }
                (other, _) => return refuse(format!("the fields of {other}")),
            }
        }
        let types = spec.schema.fields().iter().map(|field| field.data_type());
        let declared = spec.schema.fields().iter().zip(&values);
        if !types.eq(values.iter().map(|value| &value.data_type))
            || declared
                .into_iter()
                .any(|(field, value)| value.valid.is_some() && !field.is_nullable())
        {
            return refuse("this form of unnest");
        }
        Ok(Self {
            count,
            expand: Materialize::plain(builder, &values)?,
        })
    }
}
