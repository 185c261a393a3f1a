//! An expression of columns that have small dictionaries. Stock DataFusion evaluates it for all their entries
//! or, if that proves costly, for those that the rows have.
//!
//! Its results are the same for every batch, so text among them gets codes of its own, which group and sort as it does.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, Instant};

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, LargeBinaryArray, RecordBatch, UInt32Array,
    new_null_array,
};
use datafusion::arrow::compute::{
    cast, concat, concat_batches, filter_record_batch, take, take_record_batch,
};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{Result, resources_err};

use super::stock::{Stock, upload_all};
use super::{Derived, Recipe, Source};
use crate::codegen::builder::Builder;
use crate::codegen::program::Binding;
use crate::codegen::value::{Codes, Value, kind_of};
use crate::codegen::{Bindings, Expr, Lowered, Materialize, Program, refuse};
use crate::column::{DeviceBatch, DeviceColumn, Dictionary, Kind, Layout, download};
use crate::device::{Counter, Stream};
use crate::ir::Term;

/// The most combinations of entries. A core takes some milliseconds for so many.
const MOST_ENTRIES: usize = 1 << 14;
/// Entries that no row may need are worth no more time than this, nor results of more bytes.
const MOST_TIME: Duration = Duration::from_millis(50);
const MOST_BYTES: usize = 8 << 20;
/// They are evaluated in chunks that double from so many on.
const FIRST_ENTRIES: usize = 16;

/// The derived columns: for each combination, its value or the code of that, and whether it fails; for each code, its text.
const VALUES: usize = 0;
const FAILED: usize = 1;
const TEXTS: usize = 2;

#[derive(Debug)]
struct Lookup {
    stock: Stock,
    /// Each operand's dictionary, and its values: one more, if it can be null.
    operands: Vec<(Arc<Dictionary>, usize)>,
    /// Flags the entry of each row.
    marking: Program,
    table: OnceLock<Table>,
}

#[derive(Debug)]
struct Table {
    /// The derived columns, on the host.
    columns: Vec<RecordBatch>,
    /// The entries that have been evaluated, unless all have.
    evaluated: Option<BooleanArray>,
}

/// The value of `expr`, if all its columns have dictionaries that are small enough.
pub(in crate::codegen) fn look_up(builder: &mut Builder, expr: &Expr) -> Lowered<Value> {
    let (stock, values) = Stock::new(builder, expr)?;
    let (mut operands, mut entries, mut entry) = (Vec::new(), 1_usize, Term::zero(Kind::U64));
    for value in &values {
        let Some((code, Codes::Stored(dictionary))) = &value.coded else {
            return refuse("a table of values that have no dictionary");
        };
        let count = dictionary.len + usize::from(value.valid.is_some());
        entries = entries.saturating_mul(count);
        let all = builder.word(count as u64);
        entry = entry * &all + value.is_valid().choose(code, &all - 1);
        operands.push((Arc::clone(dictionary), count));
    }
    if operands.is_empty() || stock.data_type.is_nested() || entries > MOST_ENTRIES {
        return refuse(format!(
            "a table of no columns, nested values, or over {MOST_ENTRIES} entries"
        ));
    }
    let (data_type, mut marking) = (stock.data_type.clone(), builder.pass());
    let flags = marking.binding(Binding::OutputValues(0));
    marking.statement(flags.store(Kind::Bool, &entry, true));
    let derived = Derived::new(Lookup {
        stock,
        operands,
        marking: marking.finish_pass()?,
        table: OnceLock::new(),
    });
    let failed = builder.derived(&derived, FAILED, Kind::Bool, &entry);
    builder.fail_if(&failed);
    let valid = Some(builder.derived_validity(&derived, VALUES, &entry));
    let value = match kind_of(&data_type)? {
        Kind::Text => {
            let code = builder.derived(&derived, VALUES, Kind::U32, &entry);
            builder.look_up(&data_type, &Codes::Derived(derived, entries), &code)?
        }
        kind => Value::new(
            &data_type,
            builder.derived(&derived, VALUES, kind, &entry),
            None,
        )?,
    };
    Ok(Value { valid, ..value })
}

/// The address of the texts that [`Codes::Derived`] stand for.
pub(in crate::codegen) fn texts_of(builder: &mut Builder, derived: &Arc<Derived>) -> Term {
    builder.derived_address(derived, TEXTS, false)
}

/// Copies views, which it is given in the place of entries.
static COPY: LazyLock<Materialize> = LazyLock::new(|| {
    let mut builder = Builder::over_entries();
    let views = builder.binding(Binding::Target);
    let text = Value::new(
        &DataType::BinaryView,
        views.load(Kind::Text, Term::row()),
        None,
    );
    text.and_then(|text| Materialize::plain(builder, &[text]))
        .expect("text can be copied")
});

fn entries(
    stream: &Stream,
    batch: &DeviceBatch,
    dictionary: &Dictionary,
    field: &Field,
) -> Result<ArrayRef> {
    let rows = DeviceBatch {
        range: 0..dictionary.len,
        ..DeviceBatch::of_heaps(batch.heaps.clone())
    };
    dictionary.views.read_on(stream)?;
    let bindings = Bindings {
        target: Some(&dictionary.views),
        ..Bindings::default()
    };
    // The text under a null need not be valid in the column's type, so it comes as bytes, and may turn null.
    let schema = Arc::new(Schema::new(vec![Field::new(
        "",
        DataType::LargeBinary,
        true,
    )]));
    let parts = download(
        stream,
        &COPY.run_with(stream, &rows, bindings)?,
        &schema,
        dictionary.len,
    )?;
    let bytes = concat(&Vec::from_iter(
        parts.iter().map(|part| part.column(0).as_ref()),
    ))?;
    Ok(cast(&bytes, field.data_type())?)
}

impl Lookup {
    fn entries(&self) -> usize {
        self.operands.iter().map(|operand| operand.1).product()
    }

    /// Whether each entry is that of a row of `source`.
    fn used(&self, source: &mut Source) -> Result<BooleanArray> {
        let layout = Layout::of(&DataType::Boolean, Kind::Bool, false);
        let flags = [DeviceColumn::zeroed(
            source.stream,
            &layout,
            self.entries(),
        )?];
        // A program over entries has only the codes, which the rows of an earlier one were given.
        if self
            .marking
            .columns()
            .all(|index| source.batch.column(index).is_ok())
        {
            source.run(&self.marking, &flags)?;
        }
        let flags = source
            .stream
            .download::<u8>(&flags[0].values, 0, self.entries())?;
        Ok(flags.iter().map(|flag| Some(*flag != 0)).collect())
    }

    /// The results for all `operands`, unless they prove costly.
    fn all_results(&self, operands: &RecordBatch) -> Result<Option<Vec<RecordBatch>>> {
        let (start, mut results, mut done) = (Instant::now(), Vec::new(), 0);
        while done < operands.num_rows() {
            let bytes: usize = results.iter().map(RecordBatch::get_array_memory_size).sum();
            if start.elapsed() > MOST_TIME || bytes > MOST_BYTES {
                return Ok(None);
            }
            let count = done.max(FIRST_ENTRIES).min(operands.num_rows() - done);
            self.stock.evaluate(
                &operands.slice(done, count),
                &AtomicUsize::new(0),
                &mut results,
            )?;
            done += count;
        }
        Ok(Some(results))
    }

    fn evaluate(&self, source: &mut Source) -> Result<Table> {
        let (stream, batch) = (source.stream, &source.batch);
        let (schema, all) = (self.stock.operands(), self.entries());
        let (mut columns, mut run): (_, usize) = (Vec::new(), all);
        for ((dictionary, count), field) in self.operands.iter().zip(schema.fields()) {
            run /= count;
            let codes = (0..all).map(|entry| Some((entry / run % count) as u32));
            let codes = codes.map(|code| code.filter(|code| (*code as usize) < dictionary.len));
            columns.push(take(
                &entries(stream, batch, dictionary, field)?,
                &UInt32Array::from_iter(codes),
                None,
            )?);
        }
        let (operands, schema) = (RecordBatch::try_new(schema, columns)?, self.stock.results());
        if let Some(results) = self.all_results(&operands)? {
            stream.add(Counter::HostValues, all as u64);
            return Ok(Table {
                columns: self.coded(concat_batches(&schema, &results)?)?,
                evaluated: None,
            });
        }
        let used = self.used(source)?;
        stream.add(Counter::HostValues, used.true_count() as u64);
        // The entries that no row has share a null, which comes first.
        let nothing = vec![
            new_null_array(schema.field(VALUES).data_type(), 1),
            Arc::new(BooleanArray::from(vec![false])),
        ];
        let mut results = vec![RecordBatch::try_new(Arc::clone(&schema), nothing)?];
        if used.true_count() > 0 {
            self.stock.evaluate(
                &filter_record_batch(&operands, &used)?,
                &AtomicUsize::new(0),
                &mut results,
            )?;
        }
        let places = used.values().iter().scan(0, |last, is_used| {
            *last += u32::from(is_used);
            Some(*last * u32::from(is_used))
        });
        let results = take_record_batch(
            &concat_batches(&schema, &results)?,
            &UInt32Array::from_iter_values(places),
        )?;
        Ok(Table {
            columns: self.coded(results)?,
            evaluated: Some(used),
        })
    }

    fn gives_text(&self) -> bool {
        Kind::of(&self.stock.data_type) == Some(Kind::Text)
    }

    /// The derived columns for the `results` of all entries.
    fn coded(&self, results: RecordBatch) -> Result<Vec<RecordBatch>> {
        if !self.gives_text() {
            return Ok(vec![results]);
        }
        let texts = cast(results.column(VALUES), &DataType::LargeBinary)?;
        let texts = texts.as_binary::<i64>();
        // Code 0 is that of the nulls too, so there must be one.
        let distinct = BTreeSet::from_iter(texts.iter().map(Option::unwrap_or_default));
        let distinct = Vec::from_iter(distinct);
        let code = |text: Option<&[u8]>| {
            distinct.partition_point(|other| *other < text.unwrap_or_default()) as u32
        };
        let codes = UInt32Array::new(texts.iter().map(code).collect(), texts.logical_nulls());
        let distinct: ArrayRef = Arc::new(LargeBinaryArray::from_vec(distinct));
        Ok(vec![
            RecordBatch::try_from_iter([
                ("", Arc::new(codes) as _),
                ("", Arc::clone(results.column(FAILED))),
            ])?,
            RecordBatch::try_from_iter([("", distinct)])?,
        ])
    }
}

impl Recipe for Lookup {
    fn is_by_row(&self) -> bool {
        false
    }

    fn make(&self, source: &mut Source) -> Result<Vec<Arc<DeviceColumn>>> {
        let first = match self.table.get() {
            Some(table) => table,
            None => {
                let table = self.evaluate(source)?;
                self.table.get_or_init(|| table)
            }
        };
        let lacks_entries = match &first.evaluated {
            Some(evaluated) => {
                (self.used(source)?.values() & &!evaluated.values()).count_set_bits() > 0
            }
            None => false,
        };
        // Codes must be the same for every batch.
        if lacks_entries && self.gives_text() {
            return resources_err!("an expression of a dictionary gives too much text for the GPU");
        }
        let own = lacks_entries.then(|| self.evaluate(source)).transpose()?;
        let mut columns = Vec::new();
        for part in &own.as_ref().unwrap_or(first).columns {
            let part = upload_all(source.stream, std::slice::from_ref(part))?;
            columns.extend(part.columns.into_iter().flatten());
            source.batch.heaps.extend(part.heaps);
        }
        Ok(columns)
    }
}
