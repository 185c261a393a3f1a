//! Turns preprocessed CUDA C++ into plain C++: the part that macros cannot do.

use std::fmt::Write;

use crate::card::MOST_THREADS;
use crate::instance::DYNAMIC_SHARED_SPACE;

/// Makes `__shared__` variables static, and appends the table of kernels.
pub fn translate(text: &str) -> String {
    let mut output = String::with_capacity(text.len() + 1024);
    let mut kernels: Vec<(&str, Option<&str>)> = Vec::new();
    let (mut in_kernel_head, mut bounds) = (false, None);
    let mut rest = text;
    while let Some(start) = rest.find(is_name_part) {
        output.push_str(&rest[..start]);
        rest = &rest[start..];
        let word;
        (word, rest) = rest.split_at(rest.find(|c| !is_name_part(c)).unwrap_or(rest.len()));
        match word {
            "__global__" => in_kernel_head = !statement(&output).any(|word| word == "template"),
            "__launch_bounds__" => {
                let inside;
                (inside, rest) = parenthesised(rest);
                bounds = Some(inside);
            }
            "__shared__" if statement(&output).any(|word| word == "extern") => {
                let declaration;
                (declaration, rest) = rest.split_at(rest.find(';').unwrap_or(0));
                output.push_str(declaration);
                output.push_str(" asm(\"emulator_dynamic_shared\")");
            }
            "__shared__" if statement(&output).any(|word| word == "static") => {}
            "__shared__" => output.push_str("static"),
            _ => {
                output.push_str(word);
                if in_kernel_head && word != "__attribute__" && rest.trim_start().starts_with('(') {
                    kernels.retain(|kernel| kernel.0 != word);
                    kernels.push((word, bounds.take()));
                    in_kernel_head = false;
                }
            }
        }
    }
    output.push_str(rest);
    output + &table(&kernels)
}

fn table(kernels: &[(&str, Option<&str>)]) -> String {
    let mut entries = String::new();
    let unbounded = MOST_THREADS.to_string();
    for (name, bounds) in kernels {
        let bounds = bounds.unwrap_or(&unbounded);
        let _ = writeln!(
            entries,
            "emulator::describe<{name}>({name}, \"{name}\", {bounds}),"
        );
    }
    format!(
        r#"
# 1 "the emulator's table of kernels"
asm(".local emulator_dynamic_shared\n.comm emulator_dynamic_shared, {DYNAMIC_SHARED_SPACE}, 256");
constexpr emulator::Kernel emulator_kernels[] = {{{entries} {{}}}};
__attribute__((externally_visible)) emulator::Exports emulator_exports = {{emulator_kernels, {}}};
"#,
        kernels.len()
    )
}

pub fn is_name_part(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// The words of the statement that `text` ends in.
fn statement(text: &str) -> impl Iterator<Item = &str> {
    let start = text.rfind([';', '{', '}']).unwrap_or(0);
    text[start..].split(|c| !is_name_part(c))
}

/// What the first pair of parentheses holds, and what follows it.
fn parenthesised(text: &str) -> (&str, &str) {
    let (mut depth, mut start) = (0, 0);
    for (at, c) in text.char_indices() {
        match (c, depth) {
            ('(', 0) => (depth, start) = (1, at + 1),
            ('(', _) => depth += 1,
            (')', 1) => return (&text[start..at], &text[at + 1..]),
            (')', _) => depth -= 1,
            _ => {}
        }
    }
    ("", text)
}
