//! Text that a row program builds. One run of its pass writes the short strings and measures the others. If there
//! are any, a second writes them to a heap of their size.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;

use super::{Derived, Recipe, Source};
use crate::codegen::builder::Builder;
use crate::codegen::program::Binding;
use crate::codegen::value::Value;
use crate::codegen::{Lowered, Program};
use crate::column::{DeviceColumn, Kind, Layout};
use crate::ir::{Term, call};
use crate::primitives::{RowCode, Rows, exclusive_sum, exclusive_sum_source};

#[derive(Debug)]
struct BuiltText(Program);

fn heap_words() -> RowCode {
    RowCode::new(
        "#include \"text_writer.cuh\"\ntypedef sql::HeapWords Rows;\n",
        8,
    )
}

/// The sources of the fixed kernels that programs launch.
pub(crate) fn fixed_sources() -> Vec<String> {
    vec![exclusive_sum_source(&heap_words())]
}

/// The text that `write` adds to an empty writer, on the rows where it is `valid`.
pub(in crate::codegen) fn built_text(
    builder: &mut Builder,
    data_type: &DataType,
    valid: Option<Term>,
    write: impl FnOnce(Term) -> Term,
) -> Lowered<Value> {
    let (mut pass, row) = (builder.pass(), &Term::row());
    valid.iter().for_each(|valid| pass.keep_if(valid));
    let [views, offsets, heap] = &[0, 1, 2].map(|index| pass.binding(Binding::OutputValues(index)));
    pass.keep_if(&call!(HasWork, offsets, heap, row));
    let text = call!(Written, write(call!(NewWriter, offsets, heap, row)));
    pass.statement(views.store(Kind::Text, row, text));
    let derived = Derived::new(BuiltText(pass.finish_pass()?));
    Value::new(
        data_type,
        builder.derived(&derived, 0, Kind::Text, row),
        valid,
    )
}

impl Recipe for BuiltText {
    fn is_by_row(&self) -> bool {
        true
    }

    fn make(&self, source: &mut Source) -> Result<Vec<Arc<DeviceColumn>>> {
        let (stream, rows) = (source.stream, source.rows());
        let layout = Layout::of(&DataType::BinaryView, Kind::Text, false);
        let mut outputs = vec![DeviceColumn::zeroed(stream, &layout, rows)?];
        source.run(&self.0, &outputs)?;
        // SAFETY: this is the field of `HeapWords`, with a view for each row.
        let views = unsafe { Rows::new(vec![outputs[0].values.address()], rows) };
        let (offsets, words) = exclusive_sum(stream, &heap_words(), &views)?;
        if words > 0 {
            let heap = stream.allocate((words as usize).saturating_mul(8))?;
            outputs.extend([offsets, heap].map(|values| DeviceColumn {
                layout: Layout::of(&DataType::UInt64, Kind::U64, false),
                values,
                validity: None,
            }));
            source.run(&self.0, &outputs)?;
            source
                .batch
                .heaps
                .extend(outputs.pop().map(|heap| Arc::new(heap.values)));
        }
        Ok(vec![Arc::new(outputs.swap_remove(0))])
    }
}
