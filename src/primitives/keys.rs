//! The words of a key or of a tuple, and the C++ that hashes and compares them.

use super::description::Description;
use crate::device::LONG_PROGRAM;

/// With more texts than this, the functions over a tuple are called, and not copied to each use.
const MOST_INLINE_TEXTS: usize = 4;
/// More words than this do not fit in registers, so they are visited in a loop.
pub(super) const MOST_UNROLLED_WORDS: usize = 128;

/// One word of a key, or of a tuple that is ordered by its words, the first foremost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum KeyWord {
    /// Compared as an unsigned number.
    Bits,
    /// The head of a view, whose text is compared in full. Its tail is the next word.
    Text {
        descending: bool,
    },
    TextTail,
}

fn texts(words: &[KeyWord]) -> usize {
    let is_text = |word: &&KeyWord| matches!(word, KeyWord::Text { .. });
    words.iter().filter(is_text).count()
}

/// Whether all the words are [`KeyWord::Bits`].
pub(super) fn is_plain(words: &[KeyWord]) -> bool {
    texts(words) == 0
}

/// A member function with a statement for each word: `bits` or `text` of its number.
fn function(
    words: &[KeyWord],
    (signature, first, last): (&str, &str, &str),
    bits: impl Fn(&str) -> String,
    text: impl Fn(usize, bool) -> String,
) -> String {
    let statement = |(i, word): (usize, &KeyWord)| match *word {
        KeyWord::Bits => format!("    {}\n", bits(&i.to_string())),
        KeyWord::Text { descending } => format!("    {}\n", text(i, descending)),
        KeyWord::TextTail => String::new(),
    };
    let body: String = match words.len() {
        count if count > MOST_UNROLLED_WORDS && is_plain(words) => format!(
            "#pragma unroll 1\n    for (int i = 0; i < {count}; i++) {}\n",
            bits("i")
        ),
        _ => words.iter().enumerate().map(statement).collect(),
    };
    let (define, kind) = match texts(words) > MOST_INLINE_TEXTS {
        true => (LONG_PROGRAM, "BULKY"),
        false => ("", "INLINE"),
    };
    format!("{define}  static {kind} {signature} {{{first}\n{body}    return {last};\n  }}\n")
}

/// The members `hash` and `equal` of a `Group` of `kernels/group/entry.cuh`.
pub(super) fn key_members(words: &[KeyWord]) -> String {
    // The fixed kernels must find the same hash.
    let hashed = &words[..words.len().min(Description::MOST_WORDS)];
    let hash = function(
        hashed,
        ("u64 hash(const u64* a)", " u64 h = 0;", "h"),
        |i| format!("h = hash_step(h, a[{i}]);"),
        |i, _| format!("h = hash_step(h, sql::hash(sql::text_at(a + {i})));"),
    );
    hash + &function(
        words,
        ("bool equal(const u64* a, const u64* b)", "", "true"),
        |i| format!("if (a[{i}] != b[{i}]) return false;"),
        |i, _| {
            format!("if (!sql::equal(sql::text_at(a + {i}), sql::text_at(b + {i}))) return false;")
        },
    )
}

/// A struct that orders tuples, as `kernels/order/ranked.cuh` describes it.
pub(super) fn order_struct(name: &str, words: &[KeyWord]) -> String {
    let less = function(
        words,
        ("bool less(const u64* a, const u64* b)", "", "false"),
        |i| format!("if (a[{i}] != b[{i}]) return a[{i}] < b[{i}];"),
        |i, descending| {
            format!(
                "if (int c = sql::compare(sql::text_at(a + {i}), sql::text_at(b + {i}))) return c {} 0;",
                if descending { '>' } else { '<' }
            )
        },
    );
    format!(
        "struct {name} {{\n  static constexpr int WORDS = {};\n  static constexpr bool PLAIN = {};\n{less}}};\n",
        words.len(),
        is_plain(words)
    )
}
