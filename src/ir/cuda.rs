//! The back end that writes a program as the `Rows` struct of `kernels/common/common.cuh`.

use std::collections::BTreeSet;
use std::fmt::Write;

use datafusion::common::HashMap;

use super::operations::{Op, Style};
use super::term::Form;
use super::{Kind, Output, Program, Term, schedule};
use crate::device::LONG_PROGRAM;

/// A program with more bulky operations than this calls them, and has no copy at each use.
const MOST_INLINE_CALLS: usize = 24;
/// With more than this, or more terms, it takes one row at a time, as each further row is another copy to compile.
const MOST_UNROLLED_CALLS: usize = 12;
const MOST_UNROLLED_TERMS: usize = 1024;
/// A program of more terms than this is cut into blocks of so many: see `sql::never`.
const MOST_UNCUT_TERMS: usize = 1536;
const BLOCK_TERMS: usize = 96;

fn is_early(term: &Term) -> bool {
    term.operation().is_some_and(|of| of.op == Op::Early)
}

fn bulky_calls(terms: &[&Term]) -> usize {
    let operations = terms.iter().filter_map(|term| term.operation());
    operations.filter(|of| of.style() == Style::Bulky).count()
}

fn constant(kind: Kind, bits: i128) -> String {
    let (low, high) = (bits as u64, (bits >> 64) as u64);
    match kind {
        _ if bits == 0 => format!("{}{{}}", kind.name()),
        Kind::I128 => format!("sql::from_words({low}ull, {high}ull)"),
        Kind::F32 => format!("bit_cast<f32>({low}u)"),
        Kind::F64 => format!("bit_cast<f64>({low}ull)"),
        _ => format!("({}){low}ull", kind.name()),
    }
}

/// The body of a function.
#[derive(Default)]
struct Body<'a> {
    text: String,
    names: HashMap<&'a Term, String>,
}

impl<'a> Body<'a> {
    /// Computes `roots`, and what they need but for the terms that have names already.
    fn compute(mut self, roots: impl IntoIterator<Item = &'a Term>) -> Self {
        let terms = schedule(roots, |term| !self.names.contains_key(term));
        let is_cut = terms.len() > MOST_UNCUT_TERMS;
        for (index, term) in terms.into_iter().enumerate() {
            if is_cut && index % BLOCK_TERMS == BLOCK_TERMS - 1 {
                self.text += "    if (sql::never()) return {};\n";
            }
            if !self.names.contains_key(term) {
                let name = self.define(term);
                self.names.insert(term, name);
            }
        }
        self
    }

    fn define(&mut self, term: &Term) -> String {
        let operation = match term.form() {
            Form::Constant(bits) => return constant(term.kind(), bits),
            Form::Argument(index) => return format!("w[{index}]"),
            Form::Operation(operation) => operation,
        };
        let code = operation.code(|index| self.names[&term.operands()[index]].clone());
        let name = format!("v{}", self.names.len());
        let _ = match operation.style() {
            Style::Statement => writeln!(self.text, "    if (!HAS_PASSED) {{ {code}; }}"),
            // NVRTC evaluates a `const` one anew at each use, in time that can double with each link of a chain.
            _ => writeln!(self.text, "    {} {name} = {code};", term.kind().name()),
        };
        name
    }
}

impl Program {
    /// About how many bytes of registers a row takes, and whether the program is too long to have several in flight.
    pub fn row_bytes(&self) -> (usize, bool) {
        // A register holds 4 bytes.
        let bytes = |term: &&Term| term.kind().bytes().max(4);
        let terms = self.terms();
        let loaded: usize = terms.iter().filter(|term| is_early(term)).map(bytes).sum();
        let output: usize = self.outputs().iter().map(bytes).sum();
        // A program with no output is a pass that builds text or marks slots, whose work is long.
        let is_long = output == 0
            || bulky_calls(&terms) > MOST_UNROLLED_CALLS
            || terms.len() > MOST_UNROLLED_TERMS;
        (loaded.max(output), is_long)
    }

    /// CUDA source, includes and all, that defines `Rows`.
    pub fn cuda(&self) -> String {
        let terms = self.terms();
        let operations = terms.iter().filter_map(|term| term.operation());
        let headers = operations.map(|of| of.op.definition().header);
        let mut source = String::new();
        if bulky_calls(&terms) > MOST_INLINE_CALLS {
            source += LONG_PROGRAM;
        }
        for header in BTreeSet::from_iter(headers.chain(["sql.cuh"])) {
            let _ = writeln!(source, "#include \"{header}\"");
        }

        let early = Vec::from_iter(terms.into_iter().filter(|term| is_early(term)));
        let mut load = Body::default().compute(early.iter().copied());
        let (mut fields, mut eval) = (String::new(), Body::default());
        for (index, term) in early.into_iter().enumerate() {
            let _ = write!(fields, " {} r{index};", term.kind().name());
            let _ = writeln!(load.text, "    raw.r{index} = {};", load.names[term]);
            eval.names.insert(term, format!("raw.r{index}"));
        }
        let mut eval = eval.compute(self.statements.iter().chain(self.outputs()));
        for (index, term) in self.outputs().into_iter().enumerate() {
            let _ = match self.output {
                Output::Words(_) => {
                    writeln!(eval.text, "    out.words[{index}] = {};", eval.names[term])
                }
                Output::Stores { .. } => {
                    writeln!(eval.text, "    out.c{index} = {};", eval.names[term])
                }
            };
        }
        let (words, members, load, eval) =
            (self.arguments.max(1), self.store(), load.text, eval.text);
        source
            + &format!(
                "struct Rows {{
  u64 w[{words}];
  struct Raw {{{fields} }};
{members}  INLINE Raw load(u64 row) const {{
    Raw raw;
{load}    return raw;
  }}
  template <bool HAS_PASSED = false, class Out>
  INLINE bool eval(const Raw& raw, u64 row, Out& out) const {{
{eval}    return true;
  }}
}};
"
            )
    }

    /// The members of a program that stores its output itself.
    fn store(&self) -> String {
        let Output::Stores { stores, stride } = &self.output else {
            return String::new();
        };
        let mut body = Body::default().compute(stores.iter().map(|store| &store.address));
        let mut fields = String::new();
        for (index, store) in stores.iter().enumerate() {
            let (kind, address) = (store.kind.name(), &body.names[&store.address]);
            let _ = write!(fields, " {kind} c{index};");
            let _ = writeln!(
                body.text,
                "    sql::array<{kind}>({address})[at * {stride}] = out.c{index};"
            );
        }
        format!(
            "  struct Output {{{fields} }};\n  INLINE bool store(u64 at, const Output& out) const {{\n{}    return true;\n  }}\n",
            body.text
        )
    }
}
