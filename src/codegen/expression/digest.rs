//! `md5`, `sha256`, and `encode` as hexadecimal.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::datatypes::DataType;

use super::function::Arguments;
use super::literal_of;
use crate::codegen::Lowered;
use crate::codegen::derived::{TextKernel, by_kernel};
use crate::codegen::value::Value;
use crate::column::Kind;

/// The first 32 bits after the point.
fn fraction(number: f64) -> u32 {
    (number.abs().fract() * 2f64.powi(32)) as u32
}

fn of_bytes(
    arguments: &mut Arguments,
    kernel: TextKernel,
    table: &Arc<[u32]>,
    to: &DataType,
) -> Lowered<Value> {
    let bytes = arguments.value(0)?;
    if bytes.kind != Kind::Text || matches!(bytes.data_type, DataType::FixedSizeBinary(_)) {
        return arguments.refuse(&bytes);
    }
    by_kernel(arguments.builder, &bytes, kernel, Arc::clone(table), to)
}

pub(super) fn md5(arguments: &mut Arguments, to: &DataType) -> Lowered<Value> {
    static SINES: LazyLock<Arc<[u32]>> = LazyLock::new(|| {
        (1..=64)
            .map(|step| fraction(f64::from(step).sin()))
            .collect()
    });
    of_bytes(arguments, TextKernel::Md5, &SINES, to)
}

pub(super) fn sha256(arguments: &mut Arguments, to: &DataType) -> Lowered<Value> {
    static ROOTS: LazyLock<Arc<[u32]>> = LazyLock::new(|| {
        let primes = (2_u32..)
            .filter(|n| (2..*n).all(|d| n % d != 0))
            .map(f64::from);
        let steps = primes.clone().take(64).map(f64::cbrt);
        steps
            .chain(primes.take(8).map(f64::sqrt))
            .map(fraction)
            .collect()
    });
    of_bytes(arguments, TextKernel::Sha256, &ROOTS, to)
}

pub(super) fn encode(arguments: &mut Arguments, to: &DataType) -> Lowered<Value> {
    let encoding = arguments.exprs.get(1).and_then(literal_of);
    match encoding.and_then(|encoding| encoding.try_as_str()?) {
        Some("hex") => of_bytes(arguments, TextKernel::Hex, &Arc::default(), to),
        _ => arguments.refuse_form("this encoding"),
    }
}
