//! Packs values into words: the keys of a hash table, and tuples that sort as their words do.
//!
//! A value takes only the bits that its range or its dictionary needs, so several often share a
//! word. Text that has no dictionary stays a view of two words, and is compared in full.

use std::fmt::Write;
use std::ops::Range;

use datafusion::arrow::compute::SortOptions;

use super::Lowered;
use super::builder::Builder;
use super::value::Value;
use crate::column::Kind;
use crate::device::LONG_PROGRAM;
use crate::primitives::OrderCode;

/// With more texts than this, the functions over a tuple are called, and not copied to each use.
const MOST_INLINE_TEXTS: usize = 4;
/// More words than this do not fit in registers, so they are visited in a loop.
pub(super) const MOST_UNROLLED_WORDS: usize = 128;

#[derive(Clone, Debug, Default)]
pub(super) struct Packing {
    fields: Vec<Field>,
    words: Vec<Word>,
    /// Words before this one take no more fields.
    first_open: usize,
}

#[derive(Clone, Copy, Debug)]
enum Word {
    /// So many of the low bits hold fields, the earliest highest.
    Bits(u32),
    /// The head of a view. Its tail is the next word.
    Text {
        descending: bool,
    },
    TextTail,
}

#[derive(Clone, Debug)]
struct Field {
    /// A value like those that the field holds. Its code means nothing.
    like: Value,
    options: SortOptions,
    null: Option<Span>,
    place: Place,
}

#[derive(Clone, Debug)]
enum Place {
    Bits(Span),
    /// A wide integer, most significant word first, or a view.
    Words(Range<usize>),
}

#[derive(Clone, Copy, Debug)]
struct Span {
    word: usize,
    /// The bits of earlier fields in the word.
    before: u32,
    bits: u32,
}

impl Span {
    fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits)
    }
}

impl Packing {
    /// Packs values that are only compared for equality, as tightly as can be.
    pub fn of_keys(keys: &[Value]) -> Self {
        let mut packing = Self::default();
        for key in keys {
            packing.push(key, SortOptions::default(), false);
        }
        packing.close();
        packing
    }

    /// Appends a value that orders the tuples that are equal so far, and gives its index.
    pub fn push_ordered(&mut self, value: &Value, options: SortOptions) -> usize {
        self.push(value, options, true);
        self.fields.len() - 1
    }

    /// Makes later fields start in a new word, and gives the number of words so far.
    pub fn close(&mut self) -> usize {
        self.first_open = self.words.len();
        self.first_open
    }

    fn push(&mut self, value: &Value, options: SortOptions, in_order: bool) {
        let null = value.valid.is_some().then(|| self.span(1, in_order));
        let bits = match (&value.coded, value.bounds()) {
            (Some((_, codes)), _) => usize::BITS - (codes.len() - 1).leading_zeros(),
            (_, Some(range)) => range.bits(),
            _ => 8 * value.kind.bytes() as u32,
        };
        let first = self.words.len();
        let place = if bits <= 64 {
            Place::Bits(self.span(bits.max(1), in_order))
        } else {
            match value.kind {
                Kind::Text => self.words.extend([
                    Word::Text {
                        descending: options.descending,
                    },
                    Word::TextTail,
                ]),
                kind => self.words.resize(first + kind.bytes() / 8, Word::Bits(64)),
            }
            Place::Words(first..self.words.len())
        };
        self.fields.push(Field {
            like: value.clone(),
            options,
            null,
            place,
        });
    }

    fn span(&mut self, bits: u32, in_order: bool) -> Span {
        let last = self.words.len().saturating_sub(1);
        let first = if in_order {
            self.first_open.max(last)
        } else {
            self.first_open
        };
        for (word, content) in self.words.iter_mut().enumerate().skip(first) {
            if let Word::Bits(used) = content
                && *used + bits <= 64
            {
                *used += bits;
                return Span {
                    word,
                    before: *used - bits,
                    bits,
                };
            }
        }
        self.words.push(Word::Bits(bits));
        Span {
            word: self.words.len() - 1,
            before: 0,
            bits,
        }
    }

    fn shift(&self, span: Span) -> u32 {
        match self.words[span.word] {
            Word::Bits(used) => used - span.before - span.bits,
            _ => 0,
        }
    }

    pub fn words(&self) -> usize {
        self.words.len()
    }

    /// The bits that are used, if all fields share one word.
    pub fn single_word_bits(&self) -> Option<u32> {
        match self.words[..] {
            [Word::Bits(bits)] => Some(bits),
            _ => None,
        }
    }

    /// The bits that each word uses.
    pub fn word_bits(&self) -> Vec<u32> {
        let bits = |word: &Word| {
            if let Word::Bits(used) = word {
                *used
            } else {
                64
            }
        };
        self.words.iter().map(bits).collect()
    }

    /// Where the views lie.
    pub fn text_words(&self) -> impl Iterator<Item = usize> {
        (0..self.words.len()).filter(|word| matches!(self.words[*word], Word::Text { .. }))
    }

    /// The code of each word, given a value for each field, or `None` for a null.
    pub fn pack<'a>(
        &self,
        builder: &mut Builder,
        values: impl IntoIterator<Item = Option<&'a Value>>,
    ) -> Vec<String> {
        builder.include("operators.cuh");
        let mut parts = vec![Vec::new(); self.words.len()];
        for (field, value) in self.fields.iter().zip(values) {
            let valid = value.map_or("false", Value::is_valid);
            if let Some(null) = field.null {
                let not = if field.options.nulls_first { "" } else { "!" };
                parts[null.word].push(format!("(u64){not}{valid} << {}", self.shift(null)));
            }
            let Some(value) = value else { continue };
            let code = &value.code;
            match &field.place {
                Place::Bits(span) => {
                    let word = match (&value.coded, value.range) {
                        (Some((place, _)), _) => place.clone(),
                        (_, Some(range)) => {
                            format!("((u64){code} - {})", builder.word(range.least as u64))
                        }
                        _ if value.kind == Kind::Bool => format!("(u64){code}"),
                        _ => format!("Ordered<{}>::word({code})", value.kind.name()),
                    };
                    let flip = if field.options.descending {
                        span.mask()
                    } else {
                        0
                    };
                    parts[span.word].push(format!(
                        "({valid} ? {word} ^ {flip}ull : 0) << {}",
                        self.shift(*span)
                    ));
                }
                Place::Words(words) => {
                    for (index, word) in words.clone().enumerate() {
                        let part = match value.kind {
                            Kind::Text => format!("{code}.{}", ["head", "tail"][index]),
                            _ => format!(
                                "sql::word_of({code}, {}) ^ {}ull",
                                words.len() - 1 - index,
                                field.flip(index)
                            ),
                        };
                        parts[word].push(format!("({valid} ? {part} : 0)"));
                    }
                }
            }
        }
        let word = |parts: Vec<String>| {
            if parts.is_empty() {
                "0".to_owned()
            } else {
                parts.join(" | ")
            }
        };
        parts
            .into_iter()
            .map(|parts| builder.variable(Kind::U64, word(parts)))
            .collect()
    }

    /// The field at `index`, from the words that `word` gives. It is null unless `present`.
    pub fn unpack(
        &self,
        builder: &mut Builder,
        index: usize,
        present: Option<String>,
        word: impl Fn(&mut Builder, usize) -> String,
    ) -> Lowered<Value> {
        builder.include("operators.cuh");
        let field = &self.fields[index];
        let (like, data_type) = (&field.like, &field.like.data_type);
        let bits = |builder: &mut Builder, span: Span| {
            format!(
                "({} >> {} & {}ull)",
                word(builder, span.word),
                self.shift(span),
                span.mask()
            )
        };
        let is_valid = field.null.map(|null| {
            let bit = bits(builder, null);
            builder.variable(
                Kind::Bool,
                format!("{bit} == {}", u8::from(field.options.nulls_first)),
            )
        });
        let valid = builder.all([&present, &is_valid]);
        let value = match &field.place {
            Place::Bits(span) => {
                let flip = if field.options.descending {
                    span.mask()
                } else {
                    0
                };
                let valid = valid.as_deref().unwrap_or("true");
                let word = format!("({valid} ? {} ^ {flip}ull : 0)", bits(builder, *span));
                match (&like.coded, like.range) {
                    (Some((_, codes)), _) => builder.look_up(data_type, codes, &word)?,
                    (_, Some(range)) => builder.widen(data_type, range, &word)?,
                    _ if like.kind == Kind::Bool => builder.value(data_type, word, None)?,
                    _ => builder.value(
                        data_type,
                        format!("Ordered<{}>::value({word})", like.kind.name()),
                        None,
                    )?,
                }
            }
            Place::Words(words) => {
                let mut parts: Vec<String> =
                    words.clone().map(|index| word(builder, index)).collect();
                if like.kind != Kind::Text {
                    let flipped = parts
                        .iter()
                        .enumerate()
                        .map(|(i, part)| format!("{part} ^ {}ull", field.flip(i)));
                    parts = flipped.rev().collect();
                }
                builder.value_of_words(data_type, &parts, None)?
            }
        };
        Ok(Value { valid, ..value })
    }

    /// A C++ function `name(a, b)` that says whether the first `words` words hold equal values.
    pub fn equal_function(&self, name: &str, words: usize) -> String {
        if self.is_plain() && words > MOST_UNROLLED_WORDS {
            return format!(
                "  static INLINE bool {name}(const u64* a, const u64* b) {{\n#pragma unroll 1\n    for (int i = 0; i < {words}; i++) if (a[i] != b[i]) return false;\n    return true;\n  }}\n"
            );
        }
        let tests = self.words[..words]
            .iter()
            .enumerate()
            .map(|(i, word)| match word {
                Word::Bits(_) => format!(" && a[{i}] == b[{i}]"),
                Word::Text { .. } => {
                    format!(" && sql::equal(sql::text_at(a + {i}), sql::text_at(b + {i}))")
                }
                Word::TextTail => String::new(),
            });
        format!(
            "{} bool {name}(const u64* a, const u64* b) {{ return true{}; }}\n",
            self.function_start(),
            tests.collect::<String>()
        )
    }

    pub fn hash_function(&self) -> String {
        if self.is_plain() && self.words() > MOST_UNROLLED_WORDS {
            return format!(
                "  static INLINE u64 hash(const u64* a) {{\n    u64 h = 0;\n#pragma unroll 1\n    for (int i = 0; i < {}; i++) h = mix(h ^ a[i]);\n    return h;\n  }}\n",
                self.words()
            );
        }
        let steps = self.words.iter().enumerate().map(|(i, word)| match word {
            Word::Bits(_) => format!(" h = mix(h ^ a[{i}]);"),
            Word::Text { .. } => format!(" h = mix(h ^ sql::hash(sql::text_at(a + {i})));"),
            Word::TextTail => String::new(),
        });
        format!(
            "{} u64 hash(const u64* a) {{ u64 h = 0;{} return h; }}\n",
            self.function_start(),
            steps.collect::<String>()
        )
    }

    /// The members of a C++ struct that orders tuples, as `kernels/order/ranked.cuh` describes it.
    pub fn order_members(&self) -> String {
        let mut tests = String::new();
        for (i, word) in self.words.iter().enumerate() {
            let _ = match word {
                Word::Bits(_) => {
                    writeln!(tests, "    if (a[{i}] != b[{i}]) return a[{i}] < b[{i}];")
                }
                Word::Text { descending } => writeln!(
                    tests,
                    "    if (int c = sql::compare(sql::text_at(a + {i}), sql::text_at(b + {i}))) return c {} 0;",
                    if *descending { '>' } else { '<' }
                ),
                Word::TextTail => Ok(()),
            };
        }
        format!(
            "  static constexpr int WORDS = {};\n  static constexpr bool PLAIN = {};
{} bool less(const u64* a, const u64* b) {{\n{tests}    return false;\n  }}\n",
            self.words.len(),
            self.is_plain(),
            self.function_start()
        )
    }

    pub fn order_code(&self) -> OrderCode {
        OrderCode {
            source: format!(
                "#include \"ranked.cuh\"\n#include \"text.cuh\"\nstruct Order {{\n{}}};\n",
                self.order_members()
            ),
            words: self.words.len(),
            plain: self.is_plain(),
        }
    }

    fn function_start(&self) -> String {
        match self.text_words().count() > MOST_INLINE_TEXTS {
            true => format!("{LONG_PROGRAM}  static BULKY"),
            false => "  static INLINE".into(),
        }
    }

    fn is_plain(&self) -> bool {
        self.text_words().next().is_none()
    }
}

impl Field {
    /// The bits to flip in word `index` of a wide integer, so that unsigned order is its order.
    fn flip(&self, index: usize) -> u64 {
        let sign = if index == 0 { 1 << 63 } else { 0 };
        if self.options.descending { !sign } else { sign }
    }
}
