//! Ends a row program, and writes its `Rows` struct.

use std::collections::HashMap;
use std::fmt::Write;

use super::Builder;
use crate::codegen::program::{Argument, Binding, PASSED_WORDS, Program};
use crate::codegen::{Lowered, Unsupported};
use crate::device::LONG_PROGRAM;
use crate::primitives::RowCode;

/// Bounds the time to compile a kernel.
const MAX_VARIABLES: usize = 4000;

/// A program with more calls than this of the functions that `kernels/` marks as `BULKY` is long.
const MOST_INLINE_CALLS: usize = 24;
/// With more than this, it takes one row at a time, as each further row is another copy to compile.
const MOST_UNROLLED_CALLS: usize = 12;
const BULKY_FUNCTIONS: [&str; 24] = [
    "trimmed<",
    "position(",
    "field(",
    "is_accepted(",
    "sql::read_",
    "sql::exact_",
    "sql::day_of(",
    ".append(",
    "equal(",
    "compare(",
    "match_",
    "character_count(",
    "substring(",
    "leftmost(",
    "rightmost(",
    "is_utf8(",
    "is_listed",
    "add_months(",
    "offset_",
    "offsets_of(",
    "to_double(",
    "from_double(",
    "quotient(",
    "product_overflows(",
];
/// A thread works on one row at a time of a program with more variables than this.
const MOST_UNROLLED_VARIABLES: usize = 256;

/// A program of more statements than this is cut into blocks of so many: see `sql::never`.
const MOST_UNCUT_STATEMENTS: usize = 512;
const BLOCK_STATEMENTS: usize = 32;

impl Builder {
    /// Ends a program whose output is `words`, in a struct of type `output`.
    pub fn finish_words(
        mut self,
        output: &str,
        words: &[String],
        members: &str,
    ) -> Lowered<Program> {
        for (index, word) in words.iter().enumerate() {
            self.statement(format!("out.words[{index}] = {word}"));
        }
        self.finish(output, 8 * words.len(), members)
    }

    /// As [`Self::finish_words`], with the places of the words that are not `0` as arguments.
    pub fn finish_sparse(mut self, output: &str, words: &[String]) -> Lowered<Program> {
        self.statement("out = {}");
        for (index, word) in words.iter().enumerate().filter(|word| word.1 != "0") {
            let place = self.word(index as u64);
            self.statement(format!("out.words[{place}] = {word}"));
        }
        self.finish(output, 8 * words.len(), "")
    }

    /// Ends a program that stores `words` as an entry of its target.
    pub fn finish_stored(mut self, words: &[String], members: &str) -> Lowered<Program> {
        let target = self.binding(Binding::Target);
        let members = format!(
            "{members}  struct Output {{ u64 words[{}]; }};
  INLINE void store(u64 at, const Output& out) const {{ sql::array<Output>({target})[at] = out; }}
",
            words.len()
        );
        self.finish_words("Output", words, &members)
    }

    /// Ends the program. `eval` fills `out`, of type `output`, which takes `output_bytes`.
    /// `members` are further members of `Rows`.
    pub fn finish(self, output: &str, output_bytes: usize, members: &str) -> Lowered<Program> {
        if self.variables.len().max(self.argument_words) > MAX_VARIABLES {
            return Err(Unsupported(format!(
                "its expressions take over {MAX_VARIABLES} operations"
            )));
        }
        let includes: String = self
            .headers
            .iter()
            .map(|header| format!("#include \"{header}\"\n"))
            .collect();
        let (mut fields, mut loads) = (String::new(), String::new());
        for (index, (kind, code)) in self.raw_fields.iter().enumerate() {
            let _ = write!(fields, " {} r{index};", kind.name());
            let _ = writeln!(loads, "    raw.r{index} = {code};");
        }
        let (words, body) = (self.argument_words.clamp(1, PASSED_WORDS + 1), self.body);
        let calls: usize = BULKY_FUNCTIONS
            .iter()
            .map(|name| body.matches(name).count())
            .sum();
        let long = if calls > MOST_INLINE_CALLS {
            LONG_PROGRAM
        } else {
            ""
        };
        let is_unrolled =
            calls <= MOST_UNROLLED_CALLS && self.variables.len() <= MOST_UNROLLED_VARIABLES;
        let statements = body.lines().count();
        let body = if statements > MOST_UNCUT_STATEMENTS {
            in_blocks(&body)
        } else {
            body
        };
        let prelude = self.prelude;
        let source = format!(
            "{long}{includes}{prelude}struct Rows {{
  u64 w[{words}];
  struct Raw {{{fields} }};
{members}  INLINE Raw load(u64 row) const {{
    Raw raw;
{loads}    return raw;
  }}
  INLINE bool eval(const Raw& raw, u64 row, {output}& out) const {{
{body}    return true;
  }}
}};
"
        );
        // A register holds 4 bytes.
        let raw_bytes: usize = self
            .raw_fields
            .iter()
            .map(|field| field.0.bytes().max(4))
            .sum();
        let passes = self.arguments.iter().map(|argument| match argument {
            Argument::Derived {
                derived,
                column: 0,
                is_validity: false,
            } => derived.compile_seconds(),
            _ => 0.,
        });
        let passes: f64 = passes.sum();
        Ok(Program {
            code: RowCode {
                source,
                row_bytes: raw_bytes.max(output_bytes).max(if is_unrolled {
                    0
                } else {
                    RowCode::BYTES_IN_FLIGHT
                }),
            },
            // Fitted to NVRTC 13.0, on programs near each limit.
            compile_seconds: statements as f64 / 2000.
                + calls as f64 / 125.
                + output_bytes as f64 / 2000.
                + passes,
            arguments: self.arguments,
            trace: self.trace,
        })
    }
}

/// `body` in blocks, with each variable set just before its first use, so that few are held at once.
fn in_blocks(body: &str) -> String {
    #[recursive::recursive]
    fn write<'a>(line: &'a str, unwritten: &mut HashMap<&str, &'a str>, lines: &mut Vec<&'a str>) {
        for word in line.split(|c: char| !c.is_ascii_alphanumeric()) {
            if let Some(definition) = unwritten.remove(word) {
                write(definition, unwritten, lines);
            }
        }
        lines.push(line);
    }
    let (mut unwritten, mut lines) = (HashMap::new(), Vec::new());
    for line in body.split_inclusive('\n') {
        let declared = line
            .strip_prefix("    const ")
            .and_then(|rest| rest.split_once(" = "));
        match declared.and_then(|(declared, _)| declared.rsplit(' ').next()) {
            Some(variable) => drop(unwritten.insert(variable, line)),
            None => write(line, &mut unwritten, &mut lines),
        }
    }
    let blocks = lines.chunks(BLOCK_STATEMENTS).map(<[_]>::concat);
    Vec::from_iter(blocks).join("    if (sql::never()) return false;\n")
}
