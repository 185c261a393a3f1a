//! Text that a row program or a kernel of its own builds. One run writes the short strings and measures the others. If there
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
use crate::primitives::{
    RowCode, Rows, exclusive_sum, exclusive_sum_source, for_each, for_each_source,
};

#[derive(Debug)]
struct BuiltText(Program);

/// A `Function` of `kernels/sql/text_kernel.cuh`. In the interpreter, their registers would slow all other programs.
#[derive(Clone, Copy, Debug)]
pub(in crate::codegen) enum TextKernel {
    Hex,
    Md5,
    RegexCount,
    RegexGroups,
    RegexReplace,
    Sha256,
}

#[derive(Debug)]
struct KernelText {
    /// Stores the operand of each row that needs a result, and then its flag.
    pass: Program,
    kernel: TextKernel,
    table: Arc<[u32]>,
}

impl TextKernel {
    const ALL: [Self; 6] = [
        Self::Hex,
        Self::Md5,
        Self::RegexCount,
        Self::RegexGroups,
        Self::RegexReplace,
        Self::Sha256,
    ];

    fn code(self) -> RowCode {
        let header = match self {
            Self::RegexCount | Self::RegexGroups | Self::RegexReplace => "captures",
            _ => "digests",
        };
        let source =
            format!("#include \"{header}.cuh\"\ntypedef sql::TextRows<sql::{self:?}> Rows;\n");
        RowCode::new(source, RowCode::BYTES_IN_FLIGHT)
    }
}

fn heap_words() -> RowCode {
    RowCode::new(
        "#include \"text_writer.cuh\"\ntypedef sql::HeapWords Rows;\n",
        8,
    )
}

/// The sources of the fixed kernels that programs launch.
pub(crate) fn fixed_sources() -> Vec<String> {
    let kernels = TextKernel::ALL.map(|kernel| for_each_source(&kernel.code()));
    [exclusive_sum_source(&heap_words())]
        .into_iter()
        .chain(kernels)
        .collect()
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

/// What `kernel` makes of `text`, with the constants in `table`.
pub(in crate::codegen) fn by_kernel(
    builder: &mut Builder,
    text: &Value,
    kernel: TextKernel,
    table: Arc<[u32]>,
    data_type: &DataType,
) -> Lowered<Value> {
    let (mut pass, row) = (builder.pass(), &Term::row());
    text.valid.iter().for_each(|valid| pass.keep_if(valid));
    let [texts, wanted] = &[0, 1].map(|index| pass.binding(Binding::OutputValues(index)));
    pass.statement(texts.store(Kind::Text, row, &text.term));
    pass.statement(wanted.store(Kind::Bool, row, true));
    let derived = Derived::new(KernelText {
        pass: pass.finish_pass()?,
        kernel,
        table,
    });
    let result = builder.derived(&derived, 0, Kind::Text, row);
    Value::new(data_type, result, text.valid.clone())
}

fn views() -> Layout {
    Layout::of(&DataType::BinaryView, Kind::Text, false)
}

/// The column that `write` fills. It is given that, and on its second run the offsets and the heap too.
fn in_two_runs(
    source: &mut Source,
    write: impl Fn(&mut Source, &[DeviceColumn]) -> Result<()>,
) -> Result<Vec<Arc<DeviceColumn>>> {
    let (stream, rows) = (source.stream, source.rows());
    let mut outputs = vec![DeviceColumn::zeroed(stream, &views(), rows)?];
    write(source, &outputs)?;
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
        write(source, &outputs)?;
        source
            .batch
            .heaps
            .extend(outputs.pop().map(|heap| Arc::new(heap.values)));
    }
    Ok(vec![Arc::new(outputs.swap_remove(0))])
}

impl Recipe for BuiltText {
    fn is_by_row(&self) -> bool {
        true
    }

    fn make(&self, source: &mut Source) -> Result<Vec<Arc<DeviceColumn>>> {
        in_two_runs(source, |source, outputs| source.run(&self.0, outputs))
    }
}

impl Recipe for KernelText {
    fn is_by_row(&self) -> bool {
        true
    }

    fn make(&self, source: &mut Source) -> Result<Vec<Arc<DeviceColumn>>> {
        let (stream, rows) = (source.stream, source.rows());
        let flags = Layout::of(&DataType::Boolean, Kind::Bool, false);
        let operands = [
            DeviceColumn::allocate(stream, &views(), rows)?,
            DeviceColumn::zeroed(stream, &flags, rows)?,
        ];
        source.run(&self.pass, &operands)?;
        let (table, code) = (stream.upload(&self.table)?, self.kernel.code());
        let address = |column: &DeviceColumn| column.values.address();
        in_two_runs(source, |_, outputs| {
            let mut fields = Vec::from_iter(operands.iter().map(address));
            fields.push(table.address());
            fields.extend([0, 1, 2].map(|index| outputs.get(index).map_or(0, address)));
            // SAFETY: these are the fields of `TextRows`, whose arrays have an element for each row.
            Ok(for_each(stream, &code, &unsafe {
                Rows::new(fields, rows)
            })?)
        })
    }
}
