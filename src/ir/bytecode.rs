//! The back end that writes a program as instructions for `kernels/scan/interpret.cuh`, which describes them.

use datafusion::common::HashMap;

use super::interpreter::head;
use super::operations::{Operation, Style};
use super::term::Form;
use super::{Kind, Output, Program, Term, call, schedule};

/// A register, or a block of 32 uniforms, takes so many bytes.
const REGISTER_BYTES: usize = 1024;
const LANES: usize = 32;

/// The part of a program that one launch runs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pass {
    Tests,
    /// For the rows that have passed those.
    Output,
    Whole,
}

/// Where one word of a value lies.
#[derive(Clone, Copy)]
enum Word {
    /// The value of that number, before it has a register.
    Computed(usize),
    Uniform(usize),
}

/// A word that is the same for all rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Uniform {
    Constant(u64),
    Argument(usize),
}

#[derive(Debug, Default)]
pub(crate) struct Bytecode {
    instructions: Vec<u32>,
    uniforms: Vec<Uniform>,
    registers: usize,
}

struct Instruction {
    operation: Operation,
    operands: Vec<Word>,
    results: std::ops::Range<usize>,
}

impl Program {
    /// The words of its entries, if it gives any.
    pub fn entry_words(&self) -> usize {
        match &self.output {
            Output::Words(words) => words.len(),
            Output::Stores { .. } => 0,
        }
    }

    /// If the program gives entries, more arguments follow its own: the words from one entry to the next, and the
    /// address of each word of the first.
    pub fn bytecode(&self, pass: Pass) -> Bytecode {
        let stores: Vec<Term> = match &self.output {
            _ if pass == Pass::Tests => Vec::new(),
            Output::Stores { stores, stride } => {
                let at = call!(Place) * *stride;
                let stores = stores.iter();
                stores
                    .map(|store| store.address.store(store.kind, &at, &store.value))
                    .collect()
            }
            Output::Words(words) => {
                let first = self.arguments.max(1);
                let at = call!(Place) * Term::argument(first);
                let store = |(word, index)| Term::argument(index).store(Kind::U64, &at, word);
                words.iter().zip(first + 1..).map(store).collect()
            }
        };
        let statements = self.statements.iter().filter(|_| pass != Pass::Output);
        let mut code = Bytecode::default();
        let instructions = code.select(&schedule(statements.chain(&stores), |_| true));
        code.encode(&instructions);
        code
    }
}

impl Bytecode {
    /// The instructions for `terms`. Those that only name words have none.
    fn select(&mut self, terms: &[&Term]) -> Vec<Instruction> {
        let (mut instructions, mut computed) = (Vec::new(), 0);
        let (mut places, mut known) = (HashMap::<&Term, Vec<Word>>::new(), HashMap::new());
        let mut uniform = |uniform| {
            Word::Uniform(*known.entry(uniform).or_insert_with(|| {
                self.uniforms.push(uniform);
                self.uniforms.len() - 1
            }))
        };
        for &term in terms {
            let count = term.kind().words();
            let operands =
                Vec::from_iter(term.operands().iter().flat_map(|of| &places[of]).copied());
            let words = match term.form() {
                Form::Argument(index) => vec![uniform(Uniform::Argument(index))],
                Form::Constant(bits) => {
                    let word =
                        |index: usize| Uniform::Constant((bits >> (64 * index.min(1))) as u64);
                    (0..count).map(word).map(&mut uniform).collect()
                }
                Form::Operation(operation) => match operation.style() {
                    Style::Words(first) => {
                        let word = |index| operands.get(index).copied();
                        let words = (first..first + count).map(word);
                        words
                            .map(|word| word.unwrap_or_else(|| uniform(Uniform::Constant(0))))
                            .collect()
                    }
                    style => {
                        let results =
                            computed..computed + count * usize::from(style != Style::Statement);
                        computed = results.end;
                        instructions.push(Instruction {
                            operation,
                            operands,
                            results: results.clone(),
                        });
                        results.map(Word::Computed).collect()
                    }
                },
            };
            places.insert(term, words);
        }
        instructions
    }

    /// Gives each computed word a register until its last use. An instruction reads all before it writes.
    fn encode(&mut self, instructions: &[Instruction]) {
        let mut uses = vec![0_usize; instructions.last().map_or(0, |last| last.results.end)];
        for word in instructions.iter().flat_map(|each| &each.operands) {
            if let Word::Computed(number) = word {
                uses[*number] += 1;
            }
        }
        let (mut registers, mut free) = (Vec::new(), Vec::new());
        for Instruction {
            operation,
            operands,
            results,
        } in instructions
        {
            let length = (1 + operands.len() + results.len().max(1)).div_ceil(4);
            let start = self.instructions.len();
            self.instructions.extend([head(*operation, length), 0]);
            for word in operands {
                let offset = match *word {
                    Word::Uniform(index) => uniform_offset(index) | 1,
                    Word::Computed(number) => {
                        uses[number] -= 1;
                        free.extend((uses[number] == 0).then_some(registers[number]));
                        registers[number] * REGISTER_BYTES
                    }
                };
                self.instructions.push(offset as u32);
            }
            for number in results.clone() {
                let register = free.pop().unwrap_or(self.registers);
                self.registers = self.registers.max(register + 1);
                registers.push(register);
                let offset = (register * REGISTER_BYTES) as u32;
                match number == results.start {
                    true => self.instructions[start + 1] = offset,
                    false => self.instructions.push(offset),
                }
            }
            free.extend(
                results
                    .clone()
                    .filter(|number| uses[*number] == 0)
                    .map(|number| registers[number]),
            );
            self.instructions.resize(start + 4 * length, 0);
        }
        // The end.
        self.instructions.extend([0; 4]);
    }

    /// The bytes of a warp's registers.
    pub fn register_bytes(&self) -> usize {
        self.registers * REGISTER_BYTES
    }

    /// What a launch with these `arguments` reads: the uniforms, and from the byte of that number on, the instructions.
    pub fn image(&self, arguments: &[u64]) -> (Vec<u64>, usize) {
        let bytes = self.uniforms.len().div_ceil(LANES) * REGISTER_BYTES;
        let mut image = vec![0; bytes / 8];
        for (index, uniform) in self.uniforms.iter().enumerate() {
            let word = match *uniform {
                Uniform::Constant(word) => word,
                Uniform::Argument(index) => arguments[index],
            };
            for half in [0, REGISTER_BYTES / 2] {
                image[(uniform_offset(index) + half) / 8..][..2].fill(word);
            }
        }
        let pairs = self.instructions.chunks(2);
        image.extend(pairs.map(|pair| u64::from(pair[0]) | u64::from(pair[1]) << 32));
        (image, bytes)
    }
}

/// A uniform lies where one lane's part of a register would.
fn uniform_offset(index: usize) -> usize {
    index / LANES * REGISTER_BYTES + index % LANES * 16
}
