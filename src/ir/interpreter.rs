//! Writes the interpreter's switch, from the table of operations.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write;
use std::sync::LazyLock;

use super::operations::{Operation, Style};
use crate::device::LONG_PROGRAM;

/// The operations that take an instruction, each with its number. 0 ends a program.
fn numbered() -> impl Iterator<Item = (Operation, u32)> {
    let computes = |operation: &Operation| !matches!(operation.style(), Style::Words(_));
    Operation::all().filter(computes).zip(1..)
}

pub(super) fn opcode(operation: Operation) -> u32 {
    static OPCODES: LazyLock<HashMap<Operation, u32>> = LazyLock::new(|| numbered().collect());
    OPCODES[&operation]
}

/// The source of the kernel that runs any program.
pub(crate) fn interpreter_source() -> &'static str {
    static SOURCE: LazyLock<String> = LazyLock::new(|| {
        let mut source = LONG_PROGRAM.to_owned();
        let headers = Operation::all().map(|operation| operation.op.definition().header);
        for header in BTreeSet::from_iter(headers.chain(["interpret.cuh"])) {
            let _ = writeln!(source, "#include \"{header}\"");
        }
        source += "INLINE void Machine::execute(u32 opcode) {\n  switch (opcode) {\n";
        for (operation, opcode) in numbered() {
            let _ = writeln!(
                source,
                "    case {opcode}: {{ {} }} break;",
                case(operation)
            );
        }
        source + "    default: __builtin_unreachable();\n  }\n}\n"
    });
    &SOURCE
}

/// A short operation reads and writes all of a thread's rows at once, and a long one takes them in turn.
fn case(operation: Operation) -> String {
    let (style, result) = (operation.style(), operation.result().name());
    let is_long = matches!(style, Style::Long | Style::Bulky);
    let (mut reads, mut next) = (String::new(), 1);
    for (index, kind) in operation.operands().enumerate() {
        let _ = match is_long {
            true => write!(
                reads,
                "const auto a{index} = get<{}>({next}, r); ",
                kind.name()
            ),
            false => write!(
                reads,
                "const auto a{index} = read<{}>({next}); ",
                kind.name()
            ),
        };
        next += kind.words();
    }
    let code = operation.code(|index| format!("a{index}{}", if is_long { "" } else { ".of[r]" }));
    let all = |row: &str| {
        format!("{reads}EachRow<{result}> out = {{}}; EACH_ROW(r) {{ {row} }} write({next}, out);")
    };
    match style {
        _ if is_long => format!("EACH_LIVE_ROW(r) {{ {reads}put<{result}>({next}, r, {code}); }}"),
        Style::Statement => format!(
            "{reads}EACH_ROW(r) if (is_live(r) && ![&]() -> bool {{ {code}; return true; }}()) drop(r);"
        ),
        Style::Read => all(&format!("if (is_live(r)) out.of[r] = {code};")),
        _ if next == 1 => all(&format!("out.of[r] = this->{code}(r);")),
        _ => all(&format!("out.of[r] = {code};")),
    }
}
