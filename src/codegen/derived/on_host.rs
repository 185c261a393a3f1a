//! An expression that the device lacks. Only its own columns visit the host, for the rows that have come so far.
//!
//! Those rows write their operands to a table. If the operands can have few values, a row's slot is that of its
//! values, so stock DataFusion sees each of them once. Otherwise each row has its own.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use datafusion::common::Result;

use super::stock::{BATCH_ROWS, Stock, upload_all};
use super::{Derived, Recipe, Source};
use crate::chunks::in_chunks;
use crate::codegen::builder::Builder;
use crate::codegen::program::Binding;
use crate::codegen::value::{Value, kind_of, plain, stored};
use crate::codegen::{Expr, Lowered, Program};
use crate::column::{DeviceBatch, DeviceColumn, Kind, Layout, RowNumbers, download};
use crate::device::Counter;
use crate::ir::Term;

/// Operands with more values than this, or than there are rows, get a slot for each row.
const MOST_SLOTS: usize = 1 << 24;
/// The same for a morsel, whose rows are not known in advance.
const MOST_MORSEL_SLOTS: usize = 1 << 12;
/// Threads take the slots to the host and back in about so many chunks, each of which waits for the device several times.
const CHUNKS: usize = 64;
const MOST_CHUNK_SLOTS: usize = 32 * BATCH_ROWS;

#[derive(Debug)]
struct OnHost {
    stock: Stock,
    /// Stores the operands of each slot that a row has, and then its flag.
    pass: Program,
    layouts: Vec<Layout>,
    /// Unless there is one for each row.
    slots: Option<usize>,
}

/// The value of `expr` as stock DataFusion computes it.
pub(in crate::codegen) fn by_stock(builder: &mut Builder, expr: &Expr) -> Lowered<Value> {
    let (stock, operands) = Stock::new(builder, expr)?;
    let (slot, slots) = slot(builder, &operands).unzip();
    let slot = slot.unwrap_or_else(Term::row);

    let mut pass = builder.pass();
    let flags = pass.binding(Binding::OutputValues(operands.len()));
    pass.keep_if(&!flags.load(Kind::Bool, &slot));
    let mut layouts = Vec::new();
    for (index, value) in operands.iter().enumerate() {
        let values = pass.binding(Binding::OutputValues(index));
        let validity = pass.binding(Binding::OutputValidity(index));
        pass.statement(values.store(
            value.kind,
            &slot,
            stored(&value.data_type, &value.is_valid(), &value.term),
        ));
        pass.statement(validity.store(Kind::Bool, &slot, value.is_valid()));
        layouts.push(Layout::of(plain(&value.data_type), value.kind, true));
    }
    pass.statement(flags.store(Kind::Bool, &slot, true));

    let data_type = stock.data_type.clone();
    let derived = Derived::new(OnHost {
        pass: pass.finish_pass()?,
        stock,
        layouts,
        slots,
    });
    let failed = builder.derived(&derived, 1, Kind::Bool, &slot);
    builder.fail_if(&failed);
    let result = builder.derived(&derived, 0, kind_of(&data_type)?, &slot);
    let valid = builder.derived_validity(&derived, 0, &slot);
    Value::new(&data_type, result, Some(valid))
}

/// The slot of a row's `operands`, and the number of slots, unless they can have too many values.
fn slot(builder: &mut Builder, operands: &[Value]) -> Option<(Term, usize)> {
    let size = |value: &Value| match &value.coded {
        Some((_, codes)) => Some(codes.len()),
        None => {
            let range = value.bounds()?;
            usize::try_from(range.greatest.abs_diff(range.least))
                .ok()?
                .checked_add(1)
        }
    };
    // A null comes after the other values.
    let with_null = |value: &Value| size(value)?.checked_add(usize::from(value.valid.is_some()));
    let slots = operands
        .iter()
        .try_fold(1, |all, value| with_null(value)?.checked_mul(all))?;
    let layout = builder.output_layout();
    let most = match layout.is_resident {
        true => layout
            .most_rows
            .unwrap_or(MOST_SLOTS)
            .clamp(MOST_MORSEL_SLOTS, MOST_SLOTS),
        false => MOST_MORSEL_SLOTS,
    };
    if slots > most {
        return None;
    }
    let mut slot = Term::zero(Kind::U64);
    for value in operands {
        let place = match (&value.coded, value.bounds()) {
            (Some((code, _)), _) => code.clone(),
            (_, range) => value.term.word(0) - builder.word(range?.least as u64),
        };
        let all = builder.word(with_null(value)? as u64);
        // An excluded row may hold anything.
        slot = slot * &all + value.is_valid().choose(place, u64::MAX).lesser(&all - 1);
    }
    Some((slot, slots))
}

impl Recipe for OnHost {
    fn is_by_row(&self) -> bool {
        self.slots.is_none()
    }

    fn make(&self, source: &mut Source) -> Result<Vec<Arc<DeviceColumn>>> {
        let (stream, slots) = (source.stream, self.slots.unwrap_or(source.rows()));
        let (operands, results) = (self.stock.operands(), self.stock.results());
        let blank = |layout| DeviceColumn::zeroed(stream, layout, slots);
        let [value, flag] = &Layout::of_schema(&results)
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()[..]
        else {
            unreachable!("the device holds both results")
        };
        let columns = self
            .layouts
            .iter()
            .map(|layout| DeviceColumn::allocate(stream, layout, slots));
        let mut columns = columns
            .chain([blank(flag)])
            .collect::<Result<Vec<_>, _>>()?;
        source.run(&self.pass, &columns)?;
        let flags = columns.remove(self.layouts.len());
        // SAFETY: there is a flag for each slot, and all the tables have as many rows.
        let used = unsafe { RowNumbers::flagged(stream, flags.values.address(), slots, true)? };
        stream.add(Counter::HostValues, used.count as u64);
        let table = DeviceBatch {
            columns: columns.into_iter().map(Arc::new).map(Some).collect(),
            range: 0..slots,
            ..DeviceBatch::of_heaps(source.batch.heaps.clone())
        };

        let (targets, failures) = ([blank(value)?, blank(flag)?], AtomicUsize::new(0));
        let size = (used.count / CHUNKS).clamp(BATCH_ROWS, MOST_CHUNK_SLOTS);
        let heaps = in_chunks(used.count.div_ceil(size), |chunk| {
            let (slots, mut results) = (used.slice(chunk * size, size), Vec::new());
            for batch in download(
                stream,
                &slots.take_all(stream, &table)?,
                &operands,
                BATCH_ROWS,
            )? {
                self.stock.evaluate(&batch, &failures, &mut results)?;
            }
            let results = upload_all(stream, &results)?;
            for (index, target) in targets.iter().enumerate() {
                slots.put(stream, (&results, index), target)?;
            }
            Ok(results.heaps)
        })?;
        source.batch.heaps.extend(heaps.into_iter().flatten());
        Ok(targets.map(Arc::new).into())
    }
}
