//! Packs values into words: the keys of a hash table, and tuples that sort as their words do.
//!
//! A value takes only the bits that its range or its dictionary needs, so several often share a
//! word. Text that has no dictionary stays a view of two words, and is compared in full.

use std::ops::Range;

use datafusion::arrow::compute::SortOptions;

use super::Lowered;
use super::builder::Builder;
use super::value::{Value, or_true};
use crate::column::Kind;
use crate::ir::{Op, Term, call};
use crate::primitives::KeyWord;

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
    /// A value like those that the field holds. Its term means nothing.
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

    /// The words, given a value for each field, or `None` for a null.
    pub fn pack<'a>(
        &self,
        builder: &mut Builder,
        values: impl IntoIterator<Item = Option<&'a Value>>,
    ) -> Vec<Term> {
        let mut words = vec![Term::zero(Kind::U64); self.words.len()];
        let mut put = |word: usize, part: Term| words[word] = &words[word] | part;
        for (field, value) in self.fields.iter().zip(values) {
            let valid = value.map_or_else(|| false.into(), Value::is_valid);
            if let Some(null) = field.null {
                let bit = if field.options.nulls_first {
                    valid.clone()
                } else {
                    !&valid
                };
                put(null.word, bit.word(0) << self.shift(null));
            }
            let Some(value) = value else { continue };
            match &field.place {
                Place::Bits(span) => {
                    let word = match (&value.coded, value.range) {
                        (Some((place, _)), _) => place.clone(),
                        (_, Some(range)) => value.term.word(0) - builder.word(range.least as u64),
                        _ if value.kind.is_float() => call!(OrderedWord, value),
                        _ => value.term.word(0) + sign_bit(value.kind),
                    };
                    let word = valid.or_zero(&(word ^ field.flip_bits(*span)));
                    put(span.word, word << self.shift(*span));
                }
                Place::Words(places) => {
                    for (index, word) in places.clone().enumerate() {
                        let part = match value.kind {
                            Kind::Text => value.term.word(index),
                            _ => value.term.word(places.len() - 1 - index) ^ field.flip(index),
                        };
                        put(word, valid.or_zero(&part));
                    }
                }
            }
        }
        words
    }

    /// The field at `index`, from the words that `word` gives. It is null unless `present`.
    pub fn unpack(
        &self,
        builder: &mut Builder,
        index: usize,
        present: Option<Term>,
        word: impl Fn(&mut Builder, usize) -> Term,
    ) -> Lowered<Value> {
        let field = &self.fields[index];
        let (like, data_type) = (&field.like, &field.like.data_type);
        let bits = |builder: &mut Builder, span: Span| {
            (word(builder, span.word) >> self.shift(span)) & span.mask()
        };
        let is_valid = field
            .null
            .map(|null| bits(builder, null).is(field.options.nulls_first));
        let valid = Term::all([&present, &is_valid]);
        let value = match &field.place {
            Place::Bits(span) => {
                let word =
                    or_true(&valid).or_zero(&(bits(builder, *span) ^ field.flip_bits(*span)));
                match (&like.coded, like.range) {
                    (Some((_, codes)), _) => builder.look_up(data_type, codes, &word)?,
                    (_, Some(range)) => builder.widen(data_type, range, &word)?,
                    _ if like.kind.is_float() => {
                        let term = Term::apply_for(Op::OrderedValue, like.kind, vec![word]);
                        Value::new(data_type, term, None)?
                    }
                    _ => Value::new(data_type, word - sign_bit(like.kind), None)?,
                }
            }
            Place::Words(words) => {
                let mut parts = Vec::from_iter(words.clone().map(|index| word(builder, index)));
                if like.kind != Kind::Text {
                    let flipped = parts
                        .iter()
                        .enumerate()
                        .map(|(i, part)| part ^ field.flip(i));
                    parts = flipped.rev().collect();
                }
                Value::of_words(data_type, &parts, None)?
            }
        };
        Ok(Value { valid, ..value })
    }

    /// What each word is, to an algorithm.
    pub fn key_words(&self) -> Vec<KeyWord> {
        let describe = |word: &Word| match *word {
            Word::Bits(_) => KeyWord::Bits,
            Word::Text { descending } => KeyWord::Text { descending },
            Word::TextTail => KeyWord::TextTail,
        };
        self.words.iter().map(describe).collect()
    }

    /// A bit for each word at which a view starts. Entries that are sorted have no more words than that holds.
    fn text_bits(&self) -> Term {
        let bits = self.text_words().fold(0, |bits, word| bits | 1 << word);
        Term::number(Kind::I128, bits)
    }

    /// Whether the sorted entries at two addresses have equal values in their first `words` words.
    pub fn is_same(&self, a: &Term, b: &Term, words: usize) -> Term {
        call!(SameKeys, a, b, words, self.text_bits())
    }

    /// How many entries in a row, up to `most`, are the same in that way as the one at the address `first`. They
    /// follow it if `direction` is 1, and come before it if that is -1.
    pub fn run_length(&self, first: &Term, direction: i64, most: Term, words: usize) -> Term {
        let step = direction * 8 * self.words() as i64;
        call!(RunLength, first, step, most, words, self.text_bits())
    }
}

/// What makes the least integer of `kind` 0.
fn sign_bit(kind: Kind) -> u64 {
    u64::from(kind.is_signed()) << (8 * kind.bytes() - 1)
}

impl Field {
    /// The bits to flip in a value that lies in `span`.
    fn flip_bits(&self, span: Span) -> u64 {
        if self.options.descending {
            span.mask()
        } else {
            0
        }
    }

    /// The bits to flip in word `index` of a wide integer, so that unsigned order is its order.
    fn flip(&self, index: usize) -> u64 {
        let sign = if index == 0 { 1 << 63 } else { 0 };
        if self.options.descending { !sign } else { sign }
    }
}
