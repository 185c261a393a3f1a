//! The scalar reduction.

use super::code::{GroupCode, Shape};
use super::elements::{reduction_group, retrieve};
use super::runs::fold_runs;
use super::table::Table;
use crate::device::{Block, Buffer, Counter, Result, Stream};
use crate::primitives::back_end::{Chunks, specialised};
use crate::primitives::operator::Operator;
use crate::primitives::rows::{RowCode, Rows};
use crate::primitives::tuning::tuned;
use crate::primitives::vec::{DeviceVec, Element};

/// Combines all of `values` with `operator`, in no fixed order, so the operator must be
/// commutative. An empty array gives its identity.
///
/// The result is an array of one element, and the call does not wait for it. [`Sum`] adds `f32`
/// values as `f64`, and rounds once.
///
/// ```no_run
/// use datafusion_cuda::primitives::{Device, DeviceVec, Sum, reduce};
///
/// let stream = Device::open(0)?.stream()?;
/// let values = DeviceVec::from_slice(&stream, &[1_i64, 2, 3])?;
/// assert_eq!(reduce(&stream, &values, Sum)?.to_vec(&stream)?, [6]);
/// # Ok::<(), datafusion_cuda::primitives::Error>(())
/// ```
///
/// [`Sum`]: crate::primitives::Sum
pub fn reduce<T: Element, O: Operator<T>>(
    stream: &Stream,
    values: &DeviceVec<T>,
    _operator: O,
) -> Result<DeviceVec<T>> {
    let code = RowCode::new("typedef ValueRows<Group, Value> Rows;", size_of::<T>());
    reduce_program::<T, O>(stream, &code, &values.rows(stream)?)
}

/// As [`reduce`], for a row program that gives entries of the `Group` of `T` under `O`.
pub(in crate::primitives) fn reduce_program<T: Element, O: Operator<T>>(
    stream: &Stream,
    code: &RowCode,
    rows: &Rows,
) -> Result<DeviceVec<T>> {
    let group = reduction_group::<T, O>();
    let mut total = Table::of_identity(stream, &group)?;
    if rows.count() > 0 {
        reduce_rows(stream, &group, (code, rows), &mut total.entries)?;
    }
    Ok(retrieve::<u8, T>(stream, &group, &total)?.1)
}

fn shape(group: &GroupCode, code: &RowCode) -> Shape {
    const THREADS: usize = tuned("REDUCE_THREADS");
    Shape {
        threads: THREADS.min(group.threads(code)),
        items: code.rows_in_flight(),
    }
}

/// Applies `rows` to the one value in `total`.
pub(super) fn reduce_rows(
    stream: &Stream,
    group: &GroupCode,
    (code, rows): (&RowCode, &Rows),
    total: &mut Buffer,
) -> Result<()> {
    let (shape, total) = (shape(group, code), total.write_on(stream)?);
    let source = group.program(&shape.after(code.source()), "reduce.cuh");
    stream.note(Counter::Reduce);
    let modules = specialised(stream, (code, &group.description), &[&source], rows.count())?;
    let Some(modules) = modules else {
        let mut chunks = Chunks::new(stream, (code, rows), group.words());
        while let Some(chunk) = chunks.next(|_| 0)? {
            // SAFETY: `total` holds one entry of the group.
            unsafe { fold_runs(stream, group, &chunk, 0, total)? };
        }
        return Ok(());
    };
    let kernel = modules[0].kernel(c"reduce", Block::of(shape.threads))?;
    let blocks = kernel.blocks_for(rows.count(), shape.items);
    // SAFETY: the rows vouch for themselves, and `total` holds one value of the group.
    unsafe { stream.launch(&kernel, blocks, &[rows.arguments(), &rows.count(), &total]) }
}
