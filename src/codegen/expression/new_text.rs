//! Functions that build text.

use std::sync::LazyLock;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::BinaryExpr;

use super::exact::between;
use super::function::Arguments;
use super::{literal_of, lower, refuse};
use crate::codegen::builder::Builder;
use crate::codegen::derived::built_text;
use crate::codegen::program::integer_of;
use crate::codegen::value::Value;
use crate::codegen::{Expr, Lowered};
use crate::ir::{Term, call};

/// Padding to more characters than this is left to stock DataFusion, with its own limit.
const WIDEST_PADDING: i128 = 1 << 16;

/// A chain of `||`.
pub(super) fn concatenation(builder: &mut Builder, chain: &Expr) -> Lowered<Value> {
    let (mut parts, mut unvisited) = (Vec::<Value>::new(), vec![chain]);
    while let Some(expr) = unvisited.pop() {
        match expr.downcast_ref::<BinaryExpr>() {
            Some(link) if *link.op() == Operator::StringConcat => {
                unvisited.extend([link.right(), link.left()]);
            }
            _ => parts.push(lower(builder, expr)?),
        }
    }
    let data_type = &parts[0].data_type;
    if let Some(other) = parts
        .iter()
        .find(|part| !data_type.is_string() || part.data_type != *data_type)
    {
        return refuse(format!("{data_type} || {}", other.data_type));
    }
    let append = |out, part| call!(AppendIf, out, true, part);
    built_text(builder, data_type, Value::all_valid(&parts), |out| {
        parts.iter().fold(out, append)
    })
}

/// `concat`, or `concat_ws` if its first argument `is_separator`. They skip nulls.
pub(super) fn concat(
    arguments: &mut Arguments,
    is_separator: bool,
    to: &DataType,
) -> Lowered<Value> {
    let mut parts = arguments.strings()?;
    let separator = is_separator.then(|| parts.remove(0));
    let write = |mut out| {
        let mut has_part = Term::from(false);
        for part in &parts {
            if let Some(separator) = &separator {
                out = call!(AppendIf, out, part.is_valid() & &has_part, separator);
            }
            (out, has_part) = (
                call!(AppendIf, out, part.is_valid(), part),
                has_part | part.is_valid(),
            );
        }
        out
    };
    built_text(arguments.builder, to, Value::all_valid(&separator), write)
}

pub(super) fn replace(arguments: &mut Arguments, to: &DataType) -> Lowered<Value> {
    let operands = [
        arguments.string(0)?,
        arguments.string(1)?,
        arguments.string(2)?,
    ];
    let [text, old, new] = &operands;
    let write = |out| call!(WriteReplaced, out, text, old, new);
    built_text(arguments.builder, to, Value::all_valid(&operands), write)
}

/// `lpad` or `rpad`.
pub(super) fn pad(arguments: &mut Arguments, is_left: bool, to: &DataType) -> Lowered<Value> {
    let (text, width) = (arguments.string(0)?, arguments.value(1)?);
    let known = literal_of(&arguments.exprs[1]).and_then(integer_of);
    let widths = known.map(|width| between(width, width)).or(width.bounds());
    if widths.is_none_or(|widths| widths.greatest > WIDEST_PADDING) {
        return arguments.refuse_form("a width that may be vast");
    }
    let fill = match arguments.exprs.len() {
        2 => arguments.builder.literal(&ScalarValue::from(" "))?,
        _ => arguments.string(2)?,
    };
    let write = |out| call!(WritePadded, out, &text, &width, &fill, is_left);
    built_text(
        arguments.builder,
        to,
        Value::all_valid([&text, &width, &fill]),
        write,
    )
}

/// `lower` or `upper`.
pub(super) fn change_case(
    arguments: &mut Arguments,
    is_lower: bool,
    to: &DataType,
) -> Lowered<Value> {
    static UPPER: LazyLock<Vec<[u32; 4]>> = LazyLock::new(|| changes(char::to_uppercase));
    static LOWER: LazyLock<Vec<[u32; 4]>> = LazyLock::new(|| changes(char::to_lowercase));
    static ROLES: LazyLock<Vec<[u32; 2]>> = LazyLock::new(roles);
    let (text, builder) = (arguments.string(0)?, &mut *arguments.builder);
    let (changes, roles) = if is_lower {
        (&*LOWER, &ROLES[..])
    } else {
        (&*UPPER, &[][..])
    };
    let [changes, change_count, roles, role_count] = [
        builder.constant(bytemuck::cast_slice(changes).to_vec()),
        builder.word(changes.len() as u64),
        builder.constant(bytemuck::cast_slice(roles).to_vec()),
        builder.word(roles.len() as u64),
    ];
    let write = |out| {
        call!(
            WriteInCase,
            out,
            &text,
            changes,
            change_count,
            roles,
            role_count,
            is_lower
        )
    };
    built_text(builder, to, text.valid.clone(), write)
}

/// All that have a case, or that case passes over, and the one after each of their blocks.
fn characters() -> impl Iterator<Item = char> {
    ('\0'..='\u{20000}').chain('\u{e0000}'..='\u{e1000}')
}

/// What the tables are searched by.
fn key(character: char) -> u32 {
    let mut bytes = [0; 4];
    character.encode_utf8(&mut bytes);
    u32::from_be_bytes(bytes)
}

/// The `sql::Cases::Change` of each character that `change` does not leave alone. Stock calls the same functions.
fn changes<I: Iterator<Item = char>>(change: fn(char) -> I) -> Vec<[u32; 4]> {
    let changed = characters().filter(|character| !change(*character).eq([*character]));
    let entry = |character| {
        let text = String::from_iter(change(character));
        let word = text
            .bytes()
            .rev()
            .fold(0, |word, byte| word << 8 | u64::from(byte));
        [
            key(character),
            text.len() as u32,
            word as u32,
            (word >> 32) as u32,
        ]
    };
    changed.map(entry).collect()
}

/// The runs of `sql::Cases::Roles`. Rust does not list them, but shows them in what it makes of a sigma.
fn roles() -> Vec<[u32; 2]> {
    let role = |character: char| {
        let ends_word = |rest| {
            format!("aΣ{character}{rest}")
                .to_lowercase()
                .starts_with("aς")
        };
        match ends_word("a") {
            true => 0,
            false => 1 + u32::from(ends_word("")),
        }
    };
    let mut runs = Vec::from_iter(characters().map(|character| [key(character), role(character)]));
    runs.dedup_by_key(|run| run[1]);
    runs
}
