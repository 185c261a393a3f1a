//! An aggregate over the frames of a window. It has the accumulators that it would have in a table.

use datafusion::arrow::datatypes::DataType;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;

use super::call::{Call, Finish, Group};
use super::cells::Cells;
use super::functions::Function;
use super::statistics::Statistic;
use super::{argument, conform};
use crate::codegen::builder::Builder;
use crate::codegen::packing::Packing;
use crate::codegen::value::Value;
use crate::codegen::{Input, Lowered, Program, Unsupported, refuse};
use crate::primitives::{GroupCode, RadixSort};

/// A block of a tree holds so many words in registers, twice.
const MOST_WORDS: usize = 32;

pub(in crate::codegen) struct FrameFold {
    /// Stores each row's contribution.
    pub rows: Program,
    pub group: GroupCode,
    finish: Finish,
    data_type: DataType,
}

impl FrameFold {
    pub fn new(
        call: &AggregateFunctionExpr,
        input: &Input,
        repeatable_sums: bool,
    ) -> Lowered<Self> {
        let function = Function::of(call)?;
        let is_fold = match function {
            Function::Statistic(statistic) => matches!(statistic, Statistic::Variance { .. }),
            _ => function.has_state(),
        };
        if call.is_distinct() || !is_fold {
            return refuse(format!("{} as a window function", call.name()));
        }
        let (arguments, data_type) = (call.expressions(), call.field().data_type().clone());
        let (mut builder, mut cells) = (Builder::new(input)?, Cells::default());
        let arguments = arguments
            .iter()
            .map(|expr| argument(&mut builder, input, function, expr, None));
        let mut call = Call {
            arguments: arguments.collect::<Lowered<_>>()?,
            builder: &mut builder,
            cells: &mut cells,
            stage: 0,
            filter: None,
            outputs: vec![data_type.clone()],
            reads_state: false,
            writes_state: false,
            is_scalar: true,
            has_empty_groups: true,
            most_rows: Some(RadixSort::MOST_KEYS),
            repeatable_sums,
        };
        let finish = function.accumulate(&mut call, Vec::new(), true)?;
        let group = cells.table(&Packing::default()).group;
        if group.value_words > MOST_WORDS {
            return Err(Unsupported(format!(
                "a window's accumulators take over {MOST_WORDS} words"
            )));
        }
        Ok(Self {
            rows: builder.finish_stored(cells.contribution(Some(0)))?,
            data_type,
            group,
            finish,
        })
    }

    /// The result, in a program whose entries are the folds of the frames.
    pub fn result(&self, builder: &mut Builder) -> Lowered<Value> {
        let mut group = Group {
            builder,
            key_words: 0,
            entry_words: self.group.value_words,
        };
        let mut results = (self.finish)(&mut group)?;
        conform(&mut results, [&self.data_type])?;
        Ok(results.remove(0))
    }
}
