//! An aggregate over the frames of a window. It has the accumulators that it would have in a table.

use datafusion::arrow::datatypes::DataType;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;

use super::call::{Call, Finish, Group};
use super::cells::Cells;
use super::functions::Function;
use super::{argument, conform};
use crate::codegen::builder::Builder;
use crate::codegen::packing::Packing;
use crate::codegen::value::Value;
use crate::codegen::{Expr, Input, Lowered, Program, Unsupported, refuse};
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
    pub fn of_call(
        call: &AggregateFunctionExpr,
        input: &Input,
        repeatable_sums: bool,
    ) -> Lowered<Self> {
        let function = Function::of(call)?;
        // A statistic is centred on a value of its group, which a frame does not have.
        let is_fold = function.has_state() && !matches!(function, Function::Statistic(_));
        if call.is_distinct() || !is_fold {
            return refuse(format!("{} as a window function", call.name()));
        }
        Self::new(
            function,
            &call.expressions(),
            call.field().data_type(),
            input,
            repeatable_sums,
        )
    }

    /// The first or the last `value` that is not null.
    pub fn of_edge(value: &Expr, is_last: bool, input: &Input) -> Lowered<Self> {
        let function = if is_last {
            Function::Last
        } else {
            Function::First
        };
        let data_type = value.data_type(&input.schema)?;
        Self::new(
            function,
            std::slice::from_ref(value),
            &data_type,
            input,
            false,
        )
    }

    fn new(
        function: Function,
        arguments: &[Expr],
        data_type: &DataType,
        input: &Input,
        repeatable_sums: bool,
    ) -> Lowered<Self> {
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
            data_type: data_type.clone(),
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
