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
use crate::codegen::value::{Value, kind_of, plain};
use crate::codegen::{Expr, Lowered, Program};
use crate::column::{
    DeviceBatch, DeviceColumn, Kind, Layout, RowNumbers, download, gather_sources,
    relocate_sources, upload_sources,
};
use crate::device::Counter;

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
    let slot = slot.unwrap_or_else(|| "row".into());

    let mut pass = builder.pass();
    let flags = pass.binding(Binding::OutputValues(operands.len()));
    let flag = format!("sql::array<bool>({flags})[{slot}]");
    pass.keep_if(&format!("!{flag}"));
    let mut layouts = Vec::new();
    for (index, value) in operands.iter().enumerate() {
        let (kind, valid, code) = (value.kind.name(), value.is_valid(), &value.code);
        let values = pass.binding(Binding::OutputValues(index));
        let validity = pass.binding(Binding::OutputValidity(index));
        pass.statement(format!(
            "sql::array<{kind}>({values})[{slot}] = {valid} ? ({kind})({code}) : {kind}{{}}"
        ));
        pass.statement(format!("sql::array<bool>({validity})[{slot}] = {valid}"));
        layouts.push(Layout::of(plain(&value.data_type), value.kind, true));
    }
    pass.statement(format!("{flag} = true"));

    let data_type = stock.data_type.clone();
    let derived = Derived::new(OnHost {
        pass: pass.finish_pass()?,
        stock,
        layouts,
        slots,
    });
    let failed = builder.derived(&derived, 1, Kind::Bool, &slot);
    builder.fail_if(&failed);
    let code = builder.derived(&derived, 0, kind_of(&data_type)?, &slot);
    let valid = builder.derived_validity(&derived, 0, &slot);
    Value::new(&data_type, code, Some(valid))
}

/// C++ for the slot of a row's `operands`, and the number of slots, unless they can have too many values.
fn slot(builder: &mut Builder, operands: &[Value]) -> Option<(String, usize)> {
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
    let supply = builder.supply();
    let most = match supply.is_resident {
        true => supply
            .most_rows
            .unwrap_or(MOST_SLOTS)
            .clamp(MOST_MORSEL_SLOTS, MOST_SLOTS),
        false => MOST_MORSEL_SLOTS,
    };
    if slots > most {
        return None;
    }
    let mut slot = "0".to_owned();
    for value in operands {
        let place = match (&value.coded, value.bounds()) {
            (Some((code, _)), _) => code.clone(),
            (_, range) => format!(
                "(u64){} - {}",
                value.code,
                builder.word(range?.least as u64)
            ),
        };
        let (all, valid) = (builder.word(with_null(value)? as u64), value.is_valid());
        // An excluded row may hold anything.
        let code = format!("{slot} * {all} + lesser<u64>({valid} ? {place} : ~0ull, {all} - 1)");
        slot = builder.variable(Kind::U64, code);
    }
    Some((slot, slots))
}

impl Recipe for OnHost {
    fn is_by_row(&self) -> bool {
        self.slots.is_none()
    }

    fn pass(&self) -> Option<&Program> {
        Some(&self.pass)
    }

    fn sources(&self) -> Vec<String> {
        let has_text = self.layouts.iter().any(|layout| layout.kind == Kind::Text);
        let mut sources = upload_sources(&self.stock.results(), &[0]);
        sources.extend(gather_sources());
        sources.extend(relocate_sources().into_iter().filter(|_| has_text));
        sources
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
