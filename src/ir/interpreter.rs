//! Writes the interpreter's switch, from the table of operations.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write;
use std::sync::LazyLock;

use super::Kind;
use super::operations::{Operation, Style};
use crate::device::LONG_PROGRAM;

/// The operations that take an instruction, each with its number. 0 ends a program, and the kernel knows the first two.
fn numbered() -> impl Iterator<Item = (Operation, u32)> {
    let computes = |operation: &Operation| !matches!(operation.style(), Style::Words(_));
    Operation::all().filter(computes).zip(1..)
}

/// The head of an instruction of `operation`, which is `length` units long.
pub(super) fn head(operation: Operation, length: usize) -> u32 {
    static OPCODES: LazyLock<HashMap<Operation, u32>> = LazyLock::new(|| numbered().collect());
    let [reads, writes] = fetched_words(operation).unwrap_or_default();
    OPCODES[&operation] | (length << 16 | reads << 24 | writes << 28) as u32
}

/// The words of the operands and of the result of a short operation, which `Fetched` holds for all a thread's rows.
fn fetched_words(operation: Operation) -> Option<[usize; 2]> {
    let reads: usize = operation.operands().map(Kind::words).sum();
    let writes = match operation.style() {
        Style::Long | Style::Bulky => return None,
        Style::Statement => 0,
        _ => operation.result().words(),
    };
    let mut kinds = operation.operands().chain([operation.result()]);
    ((1..=4).contains(&reads) && kinds.all(|kind| kind.words() <= 2)).then_some([reads, writes])
}

/// The source of the kernel that runs any program.
pub(crate) fn interpreter_source() -> &'static str {
    static SOURCE: LazyLock<String> = LazyLock::new(|| {
        let mut source = LONG_PROGRAM.to_owned();
        let headers = Operation::all().map(|operation| operation.op.definition().header);
        for header in BTreeSet::from_iter(headers.chain(["interpret.cuh"])) {
            let _ = writeln!(source, "#include \"{header}\"");
        }
        // Those of the long operations, and then those of the short ones by the words that they read.
        let mut cases = [const { String::new() }; 5];
        for (operation, opcode) in numbered().filter(|of| of.0.operands().count() > 0) {
            let (row, [reads, _]) = (
                for_row(operation),
                fetched_words(operation).unwrap_or_default(),
            );
            let case = match (reads, operation.style()) {
                (0, _) => {
                    let _ = writeln!(
                        source,
                        "__device__ __noinline__ u32 long_{opcode}(const Operands words, u32 live) {{ \
                         EACH_LIVE_ROW(r) {{ {row} }} return live; }}"
                    );
                    format!("return long_{opcode}(operands, live);")
                }
                (_, Style::Light) => format!("EACH_ROW(r) {{ {row} }} break;"),
                _ => format!("EACH_ROW(r) if (live >> r & 1) {{ {row} }} break;"),
            };
            let _ = writeln!(cases[reads], "  case {opcode}: {case}");
        }
        for (reads, cases) in cases.iter().enumerate() {
            let function = match reads {
                0 => "__device__ __noinline__ u32 execute_long(u32 opcode, const Operands operands, u32 live)".into(),
                _ => format!("template <> INLINE void execute(u32 opcode, Fetched<{reads}>& words, u32& live)"),
            };
            let _ = writeln!(
                source,
                "{function} {{ switch (opcode) {{\n{cases}  default: __builtin_unreachable();\n}} }}"
            );
        }
        source
    });
    &SOURCE
}

/// The statements that run `operation` for row `r`.
fn for_row(operation: Operation) -> String {
    let (mut text, mut words) = (String::new(), 0);
    for (index, kind) in operation.operands().enumerate() {
        let _ = write!(
            text,
            "const auto a{index} = words.get<{}>({words}, r); ",
            kind.name()
        );
        words += kind.words();
    }
    let (code, result) = (
        operation.code(|index| format!("a{index}")),
        operation.result().name(),
    );
    text + &match operation.style() {
        Style::Statement => {
            format!("if (![&]() -> bool {{ {code}; return true; }}()) live &= ~(1u << r);")
        }
        _ => format!("words.put<{result}>({words}, r, {code});"),
    }
}
