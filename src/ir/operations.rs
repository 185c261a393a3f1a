//! All that a term can do. Each operation is one line of C++, which the CUDA back end copies to each use, and the
//! interpreter has in its switch.
//!
//! In that line, `$0` is the first operand, `$T` the kind that the operation is for, and `$U` the type in which
//! arithmetic on that kind wraps.

use super::Kind::{self, *};

/// How an operation may be run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Style {
    /// Its result is its operands' words from the one of this number on, and then zeros.
    Words(usize),
    /// A conversion, which may be as free.
    Cast,
    /// It is short, and harmless on any operands.
    Light,
    /// It is short, but only for the rows that are still there.
    Read,
    /// It is longer, and only for those rows.
    Long,
    /// The same, and `kernels/` marks it as `BULKY`.
    Bulky,
    /// It has no result, and may drop the row.
    Statement,
}
use Style::*;

#[derive(Debug)]
pub(super) struct Definition {
    /// The kinds that it is for.
    pub kinds: &'static [Kind],
    /// Nothing stands for the kind that it is for.
    pub operands: &'static [Option<Kind>],
    pub result: Option<Kind>,
    pub style: Style,
    pub header: &'static str,
    code: &'static str,
}

macro_rules! operations {
    (@kind T) => { None };
    (@kind $kind:ident) => { Some($kind) };
    (@kinds) => { &[Bool] };
    (@kinds $kinds:ident) => { $kinds };
    ($($header:literal {
        $($name:ident $(<$kinds:ident>)? ($($operand:ident),*) -> $result:ident, $style:expr, $code:literal;)*
    })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum Op { $($($name,)*)* }

        const DEFINITIONS: &[(Op, Definition)] = &[$($((Op::$name, Definition {
            kinds: operations!(@kinds $($kinds)?),
            operands: &[$(operations!(@kind $operand)),*],
            result: operations!(@kind $result),
            style: $style,
            header: $header,
            code: $code,
        }),)*)*];
    };
}

const SMALL: &[Kind] = &[I8, I16, U8, U16];
const SIGNED: &[Kind] = &[I32, I64, I128];
const INTEGERS: &[Kind] = &[I32, U32, I64, U64, I128];
const WHOLE: &[Kind] = &[Bool, I32, U32, I64, U64, I128];
const FLOATS: &[Kind] = &[F32, F64];
const NUMBERS: &[Kind] = &[I32, U32, I64, U64, I128, F32, F64];
const DIVISIBLE: &[Kind] = &[I32, I64, U64, F32, F64];
const TO_WORDS: &[Kind] = &[Bool, I32, U32, I64, U64, I128, F64];
const TO_FLOATS: &[Kind] = &[Bool, I32, U32, I64, U64, F32, F64];
const POWERS: &[Kind] = &[U64, F32, F64];
const LISTED: &[Kind] = &[I32, U32, I64, U64, I128, Text];
const OF_WORDS: &[Kind] = &[F32, F64, I128, Text, I256];
const VALUES: &[Kind] = &[Bool, I32, U32, I64, U64, I128, F32, F64, Text, I256];
const SORTED: &[Kind] = &[I8, I16, U8, U16, I32, U32, I64, U64, I128, F32, F64];
const STORED: &[Kind] = &[
    Bool, I8, I16, U8, U16, I32, U32, I64, U64, I128, F32, F64, Text, I256,
];

operations! {
    "sql.cuh" {
        Row() -> U64, Light, "row";
        // The row's place among those that pass.
        Place() -> U64, Light, "at";
        // A generated kernel computes its operand for several rows, before it does anything else for one.
        Early<VALUES>(T) -> T, Words(0), "$0";
        Load<STORED>(U64, U64) -> T, Read, "sql::array<$T>($0)[$1]";
        IsValid(U64, U64) -> Bool, Read, "!$0 || sql::array<bool>($0)[$1]";
        Store<STORED>(U64, U64, T) -> Bool, Statement, "sql::array<$T>($0)[$1] = $2";
        Keep(Bool) -> Bool, Statement, "if (!$0) return false";
        Fail(Bool, U64, U64) -> Bool, Statement, "if ($0) return sql::fail($1, $2)";
        Choose<VALUES>(Bool, T, T) -> T, Light, "$0 ? $1 : $2";

        Wrap<SMALL>(U32) -> T, Light, "sql::wrapped<$T>($0)";
        ToI32<WHOLE>(T) -> I32, Cast, "(i32)$0";
        ToU32<WHOLE>(T) -> U32, Cast, "(u32)$0";
        ToI64<TO_WORDS>(T) -> I64, Cast, "(i64)$0";
        ToU64<TO_WORDS>(T) -> U64, Cast, "(u64)$0";
        ToI128<WHOLE>(T) -> I128, Cast, "(i128)$0";
        ToF32<TO_FLOATS>(T) -> F32, Cast, "(f32)$0";
        ToF64<TO_FLOATS>(T) -> F64, Cast, "(f64)$0";
        Word0<OF_WORDS>(T) -> U64, Words(0), "sql::word_of($0, 0)";
        Word1<OF_WORDS>(T) -> U64, Words(1), "sql::word_of($0, 1)";
        Word2(I256) -> U64, Words(2), "sql::word_of($0, 2)";
        Word3(I256) -> U64, Words(3), "sql::word_of($0, 3)";
        F32OfBits(U32) -> F32, Words(0), "bit_cast<f32>($0)";
        F64OfBits(U64) -> F64, Words(0), "bit_cast<f64>($0)";
        I128OfWords(U64, U64) -> I128, Words(0), "sql::from_words($0, $1)";
        TextOfWords(U64, U64) -> Text, Words(0), "sql::Text{$0, $1}";
        I256OfWords(U64, U64, U64, U64) -> I256, Words(0), "sql::i256{{$0, $1, $2, $3}}";

        Add<NUMBERS>(T, T) -> T, Light, "($U)$0 + ($U)$1";
        Sub<NUMBERS>(T, T) -> T, Light, "($U)$0 - ($U)$1";
        Mul<NUMBERS>(T, T) -> T, Light, "($U)$0 * ($U)$1";
        // An integer divisor must be positive.
        Div<DIVISIBLE>(T, T) -> T, Long, "$0 / $1";
        BitAnd<WHOLE>(T, T) -> T, Light, "$0 & $1";
        BitOr<WHOLE>(T, T) -> T, Light, "$0 | $1";
        BitXor<WHOLE>(T, T) -> T, Light, "$0 ^ $1";
        Not(Bool) -> Bool, Light, "!$0";
        Shl<INTEGERS>(T, U32) -> T, Light, "($U)$0 << $1";
        Shr<INTEGERS>(T, U32) -> T, Light, "$0 >> $1";
        Is<NUMBERS>(T, T) -> Bool, Light, "$0 == $1";
        IsNot<NUMBERS>(T, T) -> Bool, Light, "$0 != $1";
        IsBelow<NUMBERS>(T, T) -> Bool, Light, "$0 < $1";
        IsAtMost<NUMBERS>(T, T) -> Bool, Light, "$0 <= $1";
        Mix(U64) -> U64, Light, "mix($0)";

        Hash(Text) -> U64, Long, "sql::hash($0)";
        Equal(Text, Text) -> Bool, Bulky, "sql::equal($0, $1)";
        Compare(Text, Text) -> I32, Bulky, "sql::compare($0, $1)";
        SameKeys(U64, U64, U32, I128) -> Bool, Bulky, "sql::same_keys($0, $1, $2, $3)";
        RunLength(U64, I64, U64, U32, I128) -> U64, Bulky, "sql::run_length($0, $1, $2, $3, $4)";
    }
    "words.cuh" {
        // The address of a packed array in bits, a row, and the bits of a value.
        LoadBits(U64, U64, U32) -> U64, Read, "load_bits($0, $1, $2)";
    }
    "join_table.cuh" {
        // Whether the row has a key, that key, and a table. With no table, it gives the key.
        Probe(Bool, U64, U64, U64, U64, U64, U64) -> U64, Long,
            "!$0 ? 0 : $3 ? JoinView{$2, $3, $4, $5, $6}.find($1) : $1";
    }
    "operators.cuh" {
        OrderedWord<FLOATS>(T) -> U64, Light, "Ordered<$T>::word($0)";
        OrderedValue<FLOATS>(U64) -> T, Light, "Ordered<$T>::value($0)";
    }
    "integers.cuh" {
        SumOverflows(I128, I128, I128) -> Bool, Long, "sql::sum_overflows($0, $1, $2)";
        ProductOverflows(I128, I128, I128) -> Bool, Bulky, "sql::product_overflows($0, $1, $2)";
        Quotient<SIGNED>(T, T) -> T, Bulky, "sql::quotient($0, $1)";
        QuotientBy(I64, U64, U32) -> I64, Light, "sql::quotient_by($0, $1, $2)";
        ToDouble(I128) -> F64, Bulky, "sql::to_double($0)";
        FromDouble(F64) -> I128, Bulky, "sql::from_double($0)";
    }
    "floats.cuh" {
        PlaceInOrder<FLOATS>(T) -> I64, Light, "sql::place_in_order($0)";
        PlaceInComparison<FLOATS>(T) -> I64, Light, "sql::place_in_comparison($0)";
        WithHostNan<FLOATS>(T, T, T, Bool) -> T, Light, "sql::with_host_nan($0, $1, $2, $3)";
        Negated<FLOATS>(T) -> T, Light, "sql::negated($0)";
        Absolute<FLOATS>(T) -> T, Light, "sql::absolute($0)";
        Widened(F32) -> F64, Light, "sql::widened($0)";
        Narrowed(F64) -> F32, Light, "sql::narrowed($0)";
        Floor<FLOATS>(T) -> T, Light, "floor($0)";
        Ceil<FLOATS>(T) -> T, Light, "ceil($0)";
        Trunc<FLOATS>(T) -> T, Light, "trunc($0)";
        Round<FLOATS>(T) -> T, Long, "round($0)";
        FloatRemainder<FLOATS>(T, T) -> T, Long, "fmod($0, $1)";
    }
    "reals.cuh" {
        Sqrt(F64) -> F64, Long, "sqrt($0)";
        Cbrt(F64) -> F64, Bulky, "sql::exact_cbrt($0)";
        Power(F64, F64) -> F64, Bulky, "sql::exact_pow($0, $1)";
        Exp(F64) -> F64, Long, "exp($0)";
        Ln(F64) -> F64, Long, "log($0)";
        Log2(F64) -> F64, Bulky, "sql::exact_log2($0)";
        Log10(F64) -> F64, Bulky, "sql::exact_log10($0)";
        Sin(F64) -> F64, Long, "sin($0)";
        Cos(F64) -> F64, Long, "cos($0)";
        Tan(F64) -> F64, Long, "tan($0)";
        Asin(F64) -> F64, Long, "asin($0)";
        Acos(F64) -> F64, Long, "acos($0)";
        Atan(F64) -> F64, Long, "atan($0)";
        Atan2(F64, F64) -> F64, Long, "atan2($0, $1)";
    }
    "calendar.cuh" {
        MonthOf(U32) -> I32, Long, "sql::month_of($0)";
        FirstDayOf(U32) -> I32, Long, "sql::first_day_of($0)";
        AddMonths(U32, U32) -> I32, Bulky, "sql::add_months($0, $1)";
        DayOf(I32, U32, U32) -> U64, Bulky, "sql::day_of($0, $1, $2).word()";
        OffsetAt(U64, U64, I64) -> I32, Bulky, "sql::Zone{$0, $1}.offset_at($2)";
        OffsetsOf(U64, U64, I64) -> U64, Bulky, "sql::Zone{$0, $1}.offsets_of($2).word()";
        OffsetOfStart(U64, U64, I64, I32) -> U64, Bulky, "sql::Zone{$0, $1}.offset_of_start($2, $3).word()";
    }
    "search.cuh" {
        IsListed<LISTED>(T, U64, U32) -> Bool, Bulky, "sql::is_listed($0, $1, $2)";
    }
    "strings.cuh" {
        MatchStart(Text, I64, Text) -> I64, Bulky, "sql::match_start($0, $1, $2)";
        MatchEnd(Text, I64, Text) -> I64, Bulky, "sql::match_end($0, $1, $2)";
        MatchAnywhere(Text, I64, Text) -> I64, Bulky, "sql::match_anywhere($0, $1, $2)";
        CharacterCount(Text) -> U32, Bulky, "sql::character_count($0)";
        Suffix(Text, I64) -> Text, Bulky, "sql::substring($0, $1)";
        Substring(Text, I64, I64) -> Text, Bulky, "sql::substring($0, $1, $2)";
        Leftmost(Text, I64) -> Text, Bulky, "sql::leftmost($0, $1)";
        Rightmost(Text, I64) -> Text, Bulky, "sql::rightmost($0, $1)";
        IsUtf8(Text) -> Bool, Bulky, "sql::is_utf8($0)";
    }
    "like.cuh" {
        Like(Text, Text) -> Bool, Long, "sql::like<false>($0, $1)";
        LikeInAnyCase(Text, Text) -> Bool, Long, "sql::like<true>($0, $1)";
    }
    "text_writer.cuh" {
        HasWork(U64, U64, U64) -> Bool, Read, "sql::Writer::has_work($0, $1, $2)";
        NewWriter(U64, U64, U64) -> Writer, Long, "sql::Writer::of($0, $1, $2)";
        AppendIf(Writer, Bool, Text) -> Writer, Bulky, "$0.after([&](auto& out) { if ($1) out.append($2); })";
        Written(Writer) -> Text, Long, "sql::Writer($0).finish()";
    }
    "text_functions.cuh" {
        Trimmed(Text, Text, Bool, Bool) -> Text, Bulky, "sql::trimmed($0, $1, $2, $3)";
        Position(Text, Text) -> U32, Bulky, "sql::position($0, $1)";
        Field(Text, Text, I64) -> Text, Bulky, "sql::field($0, $1, $2)";
        IsAccepted(Text, U64, U32) -> Bool, Bulky, "sql::is_accepted($0, $1, $2)";
        WriteReplaced(Writer, Text, Text, Text) -> Writer, Long,
            "$0.after([&](auto& out) { sql::write_replaced(out, $1, $2, $3); })";
        WritePadded(Writer, Text, I64, Text, Bool) -> Writer, Long,
            "$0.after([&](auto& out) { sql::write_padded(out, $1, $2, $3, $4); })";
        WriteInCase(Writer, Text, U64, U64, U64, U64, Bool) -> Writer, Long,
            "$0.after([&](auto& out) { sql::write_in_case(out, $1, {$2, $3, $4, $5}, $6); })";
    }
    "nested.cuh" {
        // The 8 bytes from a place on, with zeros past the end.
        WordAt(Text, U32) -> U64, Read, "sql::word_within($0, $1)";
        Slice(Text, U32, U32) -> Text, Bulky, "sql::slice_within($0, $1, $2)";
        FindElement(Text, U32, Text) -> I32, Bulky, "sql::find_element($0, $1, $2)";
        FindEntry(Text, U32, U32, Text) -> Text, Bulky, "sql::find_entry($0, $1, $2, $3)";
        HasElements(Text, Text, U32, Bool) -> Bool, Bulky, "sql::has_elements($0, $1, $2, $3)";
        VectorSum(Text, U32, Text, U32, Bool, Bool) -> F64, Bulky, "sql::vector_sum($0, $1, $2, $3, $4, $5)";
        WriteSplit(Writer, Text, Text) -> Writer, Long, "$0.after([&](auto& out) { sql::write_split(out, $1, $2); })";
    }
    "numerals.cuh" {
        ReadTimestamp(Text) -> I128, Bulky, "sql::read_timestamp($0)";
        WriteDigits(Writer, U64, U32) -> Writer, Long, "$0.after([&](auto& out) { sql::write_digits(out, $1, $2); })";
        // A float, and the bits of its kind's significand.
        WriteFloat(Writer, F64, U32) -> Writer, Long, "$0.after([&](auto& out) { sql::write_float(out, $1, $2); })";
        ReadDate(Text) -> U64, Bulky, "sql::read_date($0).word()";
        ReadNumeral(Text) -> I128, Bulky, "sql::read_numeral($0).words()";
        PowerOfTen<POWERS>(U32) -> T, Long, "sql::power_of_ten<$T>($0)";
        WriteNumber(Writer, I128, U32) -> Writer, Long, "$0.after([&](auto& out) { sql::write_number(out, $1, $2); })";
        WriteDate(Writer, I32) -> Writer, Long, "$0.after([&](auto& out) { sql::write_date(out, $1); })";
    }
    "repeatable_sum.cuh" {
        Digit(F64, I32) -> U64, Long, "sql::AddDigit::of($0, $1)";
        DigitsOverflow(U64, U64, U64, U64) -> Bool, Long, "sql::RepeatableSum{{$0, $1, $2, $3}}.has_overflowed()";
        SumOfDigits(U64, U64, U64, U64, Bool) -> F64, Long, "sql::RepeatableSum{{$0, $1, $2, $3}}.value($4)";
    }
    "average.cuh" {
        DecimalAverage(I256, I32, U64, U64, I128) -> I256, Long, "sql::decimal_average($0, $1, $2, $3, $4)";
        Midpoint<NUMBERS>(T, T) -> T, Long, "sql::midpoint($0, $1)";
        Interpolate<FLOATS>(T, T, F64) -> T, Long, "sql::interpolate($0, $1, $2)";
        OriginWord(F64) -> U64, Light, "sql::Moments<1, false>::origin_word($0)";
        SumWord(F64) -> U64, Light, "sql::Moments<1, false>::sum_word($0)";
        // The address of some moments, their variables, whether they are vast, and which variables are meant.
        Mean(U64, I32, Bool, I32) -> F64, Long,
            "sql::of_moments($1, $2, [&](auto of) { return of.mean(sql::array<u64>($0), $3); })";
        Comoment(U64, I32, Bool, I32, I32) -> F64, Long,
            "sql::of_moments($1, $2, [&](auto of) { return of.comoment(sql::array<u64>($0), $3, $4); })";
    }
    "frames.cuh" {
        Edge<SORTED>(U64, U64, Bool, Bool, Bool, I64, I64, T, Bool) -> I64, Long,
            "sql::SortedColumn<$T>{$0, $1, $2, $3}.edge($4, $5, $6, $7, $8)";
    }
}

/// An operation, for one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Operation {
    pub op: Op,
    pub kind: Kind,
}

impl Op {
    pub(super) fn definition(self) -> &'static Definition {
        &DEFINITIONS[self as usize].1
    }
}

impl Operation {
    pub fn all() -> impl Iterator<Item = Self> {
        let of = |(op, of): &'static (Op, Definition)| {
            of.kinds.iter().map(|&kind| Self { op: *op, kind })
        };
        DEFINITIONS.iter().flat_map(of)
    }

    pub fn operands(self) -> impl Iterator<Item = Kind> {
        let operands = self.op.definition().operands.iter();
        operands.map(move |operand| operand.unwrap_or(self.kind.held()))
    }

    pub fn result(self) -> Kind {
        self.op.definition().result.unwrap_or(self.kind.held())
    }

    /// Never [`Style::Cast`]: the interpreter extends each integer to a whole word, so some casts are free there.
    pub fn style(self) -> Style {
        let (from, to) = (self.kind, self.result());
        match self.op.definition().style {
            Cast if !from.is_whole() || !to.is_whole() => Light,
            Cast if to.bytes() == 8 || (from.is_unsigned() && from.bytes() < to.bytes()) => {
                Words(0)
            }
            Cast => Light,
            style => style,
        }
    }

    /// Its C++, given that of each operand.
    pub fn code(self, operand: impl Fn(usize) -> String) -> String {
        let mut parts = self.op.definition().code.split('$');
        let mut code = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            match part.as_bytes()[0] {
                b'U' if self.kind.is_whole() => code += &format!("u{}", 8 * self.kind.bytes()),
                b'T' | b'U' => code += self.kind.name(),
                digit => code += &operand((digit - b'0').into()),
            }
            code += &part[1..];
        }
        code
    }
}
