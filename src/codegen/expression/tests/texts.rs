use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, BinaryArray, Float64Array, Int64Array, StringArray,
};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::oracle::Table;
use super::{fill, list};
use crate::codegen::expression::captures::table_of;

const TYPES: [&str; 4] = ["s", "large", "v", "coded"];

fn random_text(random: &mut StdRng, pieces: &[&str], most: usize) -> String {
    let count = random.random_range(0..=most);
    (0..count)
        .map(|_| *pieces.choose(random).unwrap())
        .collect()
}

fn table() -> Table {
    let random = &mut StdRng::seed_from_u64(3);
    let edges = "|a|a\0|ab|abab|twelve bytes|twelve bytes.|twelve bytes!|100%|a_b|\\|a\nb|é|\
                 日本語のテキスト|🙂a🙂|\u{212a}i\u{17f}s|KISS|a long text that ends in ab";
    let mut texts: Vec<_> = edges.split('|').map(String::from).collect();
    texts.resize_with(30, || random_text(random, &["a", "a", "b", "é", "🙂"], 24));
    let patterns = (0..200).map(|_| random_text(random, &["a", "b", "é", "%", "%", "_", "\\"], 5));
    let patterns = StringArray::from_iter_values(patterns.collect::<Vec<_>>());
    let bytes = (0..900).map(|_| {
        let firsts = [b'a', 0x80, 0xc1, 0xc2, 0xe0, 0xe1, 0xed, 0xf0, 0xf4, 0xf5];
        let mut bytes = vec![b'a'; random.random_range(0..20)];
        bytes.extend(firsts.choose(random));
        for _ in 0..random.random_range(0..4) {
            bytes.extend([b'a', 0x80, 0x8f, 0x90, 0x9f, 0xa0, 0xbf].choose(random));
        }
        bytes
    });
    let bytes = BinaryArray::from_iter_values(bytes.collect::<Vec<_>>());
    let numbers = vec![
        i64::MIN,
        i64::MIN + 1,
        -14,
        -2,
        -1,
        0,
        1,
        2,
        5,
        13,
        40,
        i64::MAX,
    ];
    let mut columns: Vec<(String, ArrayRef)> = vec![
        ("pattern".into(), Arc::new(patterns)),
        ("b".into(), Arc::new(bytes)),
        ("n".into(), Arc::new(Int64Array::from(numbers))),
    ];
    let coded = DataType::Dictionary(Box::new(DataType::Int32), Box::new(DataType::Utf8));
    let types = [
        DataType::Utf8,
        DataType::LargeUtf8,
        DataType::Utf8View,
        coded,
    ];
    let texts = StringArray::from(texts);
    for (name, data_type) in TYPES.iter().zip(types) {
        columns.push((name.to_string(), cast(&texts, &data_type).unwrap()));
    }
    Table::new(31 * 31, columns)
}

#[test]
fn comparisons_functions_and_casts() {
    let templates = list(
        "@ = @_2; @ <> 'twelve bytes.'; @ < @_2; @ >= v_2; length(@); octet_length(@);
         substr(@, n); substr(@, n, n_2); substr(@, 2, 12) = 'welve bytes.'; left(@, n); right(@, n);
         starts_with(@, @_2); ends_with(@, @_2); contains(@, @_2); nullif(@, 'ab');
         coalesce(@, @_2); arrow_cast(@, 'Utf8View'); arrow_cast(@, 'Binary') > b;
         arrow_cast(@, 'Dictionary(Int64, LargeUtf8)'); @ IN ('a', 'é', 'twelve bytes.', '');
         @ NOT IN ('z', 'a', 'é', 'twelve bytes!', '', 'b', '日本語のテキスト', 'twelve bytes',
                   'abab')",
    );
    let mut all = fill(&templates, "@", &TYPES);
    all.extend(list("b <= b_2; b::varchar; TRY_CAST(b AS varchar)"));
    table().check(&all);
}

#[test]
fn like_patterns() {
    let patterns = list(
        r"a%; %ab; %ab%; a%b; ab%ab; %a%b%é%; %%a; %ends in a%; twelve bytes%; %🙂; _; %_é_%; a_b;
          a\_b; %\%; %\; %a%a%a%b%b; ki_s; %SS",
    );
    let mut all = fill(&["s LIKE '@'", "v NOT LIKE '@'"], "@", &patterns);
    let ascii: Vec<_> = patterns
        .iter()
        .filter(|pattern| pattern.is_ascii())
        .collect();
    all.extend(fill(&["coded ILIKE '@'"], "@", &ascii));
    all.extend(list(
        "s LIKE pattern; v LIKE pattern_2; s LIKE s_2; s NOT ILIKE 'kiss'",
    ));
    table().check(&all);
}

#[test]
fn new_text() {
    let templates = list(
        "@ || '-' || @_2; concat(@, 'é', @_2); concat_ws(@, @_2, pattern, 'z'); upper(@); lower(@); btrim(@);
         ltrim(@, 'ab'); rtrim(@, @_2); btrim(@, 'é🙂'); replace(@, 'a', @_2); replace(@, @_2, 'é');
         split_part(@, 'a', n); split_part(@, @_2, -2); strpos(@, @_2); lpad(@, 15); rpad(@, 20, @_2);
         lpad(@, abs(n % 50), 'é🙂b'); rpad(@, -1); length(upper(@) || @)",
    );
    table().check(&fill(&templates, "@", &TYPES));
    let others = list(r"reverse(@); @ ~ pattern; @ ~ '\btext\b'; levenshtein(@, @_2)");
    table().by_stock().check(&fill(&others, "@", &TYPES[..3]));
}

#[test]
fn regular_expressions() {
    let patterns = list(
        r"^a; ab$; (ab)+é?$; ^$; a*; [^a]{3}🙂; \w\s\d; ^b; (?m)^b; a.b; (?s)a.b; kis; (?-u:\b)text; a{2,}|日本",
    );
    let templates = list("s ~ '@'; v !~* '@'; regexp_like(large, '@', 's')");
    table().check(&fill(&templates, "@", &patterns));
}

#[test]
fn replacements() {
    let calls = list(
        r"'a', ''; 'a', '-', 'g'; '', 'é', 'g'; 'a*', '<$0>', 'g'; 'b*?', '.', 'g'; '^', '>', 'g'; '$', '<', 'g';
          '(a)|(é)', '[\2|\\1|\7]', 'g'; '(?<x>a+)(b*)', '${x}$2$$ $2x $'; '^\s*(\w+).*$', '\1'; '^(a+?)b*.*$', '\1';
          '(\S+) (\S+) (\S+)', '\3, a long way from \1 \2'; 'kiss|A', '_', 'gi'; 'a.b', '', 's'; '[^a]{2}', '\0\0', 'g';
          '^t?w?(?:elve\.)?([^ ]+) .*$', '\1'",
    );
    let templates =
        list("regexp_replace(s, @); regexp_replace(v, @); regexp_replace(large || s_2, @)");
    table().check(&fill(&templates, "@", &calls));
    let others = list(
        r"'\bab', ''; '(?m)^b', ''; '^(a)|b.*$', '\1'; '(', ''; 'a', '', ''; 'a', s_2; '(.)(.)(.)(.)(.)', '$1$2$3$4$5'",
    );
    for call in fill(&["regexp_replace(s, @)"], "@", &others) {
        table().by_stock().check(&[call]);
    }
}

fn random_pattern(random: &mut StdRng, depth: usize) -> String {
    let atoms = ["a", "a", "b", "é", ".", "[^a]", "^", "$", ""];
    let kind = random.random_range(0..if depth == 0 { 1 } else { 7 });
    let repeat = *["*", "+", "?", "*?", "+?", "??", "{2}", "{0,2}"]
        .choose(random)
        .unwrap();
    if kind == 0 {
        return atoms.choose(random).unwrap().to_string();
    }
    let [a, b] = [(); 2].map(|()| random_pattern(random, depth - 1));
    match kind {
        1 | 2 => format!("{a}{b}"),
        3 => format!("({a}|{b})"),
        4 => format!("({a}){b}"),
        5 => format!("({a}){repeat}{b}"),
        _ => format!("{a}(?:{b}){repeat}"),
    }
}

/// `REGEX_PATTERNS` sets how many.
#[test]
fn random_replacements() {
    let count = std::env::var("REGEX_PATTERNS").map_or(160, |count| count.parse().unwrap());
    let random = &mut StdRng::seed_from_u64(5);
    let texts =
        Vec::from_iter((0..60).map(|_| random_text(random, &["a", "a", "b", "é", "\n"], 9)));
    let table = Table::new(61, vec![("s".into(), Arc::new(StringArray::from(texts)))]);
    let calls = (0..count).filter_map(|index| {
        let (pattern, is_global) = (random_pattern(random, 3), index % 2 == 0);
        let flags = if is_global { ", 'g'" } else { "" };
        let call = match index % 4 {
            _ if pattern.is_empty() || pattern.matches('(').count() > 4 => None,
            0 => Some(format!("regexp_count(s, '{pattern}')")),
            1 => Some(format!("regexp_match(s, '{pattern}')")),
            _ => None,
        };
        let call = call
            .unwrap_or_else(|| format!("regexp_replace(s, '{pattern}', '<$0|$1|$2|$3>'{flags})"));
        table_of(&pattern, "$1$2$3", is_global).map(|_| call)
    });
    let calls = Vec::from_iter(calls);
    assert!(calls.len() > count * 9 / 10);
    table.check(&calls);
}

#[test]
fn digests() {
    let calls = list("md5(@); sha256(@); encode(@, 'hex'); encode(sha256(@), 'hex')");
    table().check(&fill(&calls, "@", &["s", "large", "v", "b"]));
    // Each length around the ends of the first blocks.
    let texts =
        (0..200).map(|length| String::from_iter(('!'..='~').cycle().skip(length).take(length)));
    let texts = StringArray::from_iter_values(Vec::from_iter(texts));
    Table::new(201, vec![("s".into(), Arc::new(texts))]).check(&fill(&calls, "@", &["s"]));
    table()
        .by_stock()
        .check(&list("sha224(s); encode(b, 'base64')"));
}

#[test]
fn case_follows_unicode() {
    let characters = Vec::from_iter(
        ('\0'..'\u{1f000}')
            .filter(|c| c.is_lowercase() || c.is_uppercase() || c.to_lowercase().ne([*c])),
    );
    let mut texts = Vec::from_iter(characters.chunks(25).map(String::from_iter));
    texts.extend(
        "Σ|ΑΣ|ΑΣΑ|ΑΣ Σ|Α.Σ|ΑΣ.|ΑΣ.Α|Α\u{301}Σ\u{301}|1Σ|ʰΣ|aʰΣʰ|@AZ[`az{ and so on"
            .split('|')
            .map(String::from),
    );
    let rows = texts.len() as u32 + 1;
    Table::new(rows, vec![("s".into(), Arc::new(StringArray::from(texts)))])
        .check(&list("upper(s); lower(s)"));
}

#[test]
fn numerals() {
    let texts = "0|-0|+7| 12 |127|128|-128|-129|1.|.5|-.5|1.50|0.125|1e3|12345678.91|9007199254740993|0.1234567|\
        999999999999999999|18446744073709551615|00000000000000000001|1.2.3|-|nan|inf||2024-02-29|2023-02-29|\
        0000-01-01|2024-2-9|20240229|2024-02-29 10:00:00|2024-13-01|2024/02/29|16777217|3.4";
    let texts = StringArray::from(Vec::from_iter(texts.split('|')));
    let types = list(
        "tinyint; bigint; bigint unsigned; real; double; decimal(9, 2); decimal(38, 19); date",
    );
    let casts = fill(&list("CAST(s AS @); TRY_CAST(s AS @)"), "@", &types);
    Table::new(40, vec![("s".into(), Arc::new(texts))]).check(&casts);
}

#[test]
fn floats_are_written_as_stock_writes_them() {
    let random = &mut StdRng::seed_from_u64(7);
    let powers = (-15..56).flat_map(|power| {
        let number = 2_f64.powi(power);
        [
            number,
            number.next_down(),
            number.next_up(),
            f64::from((number as f32).next_down()),
        ]
    });
    let others = (0..3000).map(|index| match index % 3 {
        0 => random.random_range(-1.0..1.0) * 10_f64.powi(random.random_range(-5..17)),
        1 => f64::from(random.random_range(-99999..99999)) / 10_f64.powi(random.random_range(0..8)),
        _ => f64::from(random.random::<u32>()) / 2_f64.powi(random.random_range(0..12)),
    });
    let edges = [0., -0., 0.3, 1e15, 1e300, f64::NAN, f64::NEG_INFINITY];
    let numbers = Float64Array::from_iter_values(Vec::from_iter(powers.chain(others).chain(edges)));
    Table::new(
        numbers.len() as u32 + 1,
        vec![("x".into(), Arc::new(numbers))],
    )
    .check(&list("x::varchar; x::real::varchar"));
}

#[test]
fn timestamps_are_read_as_stock_reads_them() {
    let texts = "2024-02-29|2023-02-29|2024-02-29 23:59:59|2024-02-29T24:00:00|2024-02-29T23:59:60|1969-12-31T23:59:59.5|\
        1969-12-31 23:59:58|2024-02-29T10:00:00.123456789Z|2024-02-29T10:00:00.1234567891|2024-02-29T10:00:00.|\
        1970-01-01T00:10:00.25+01:00|2024-02-29 10:00:00-09:30|2024-02-29T10:00:00+0100|2024-02-29T10:00|2024-02-29t10:00:00z|\
        2300-01-01|1500-01-01T00:00:00|2024-02-29T10:00:00 Europe/Paris|2024-02-29T1a:00:00|2024-02-29T10:00:00Z |2024|";
    let texts = StringArray::from(Vec::from_iter(texts.split('|')));
    let calls = list(
        "CAST(s AS TIMESTAMP); TRY_CAST(s AS TIMESTAMP(0)); TRY_CAST(s AS TIMESTAMP(3)); to_timestamp(s); \
         to_timestamp_seconds(s); to_timestamp_millis(s); to_timestamp_micros(s); to_timestamp_nanos(s)",
    );
    Table::new(texts.len() as u32 + 1, vec![("s".into(), Arc::new(texts))]).check(&calls);
}
