//! The programs of a sort: one collects the rows, and one turns their keys into words for the radix sort.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::Result;
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::expressions::Column;

use super::builder::Builder;
use super::materialize::narrowest;
use super::packing::Packing;
use super::value::Value;
use super::{Expr, Input, InputLayout, Lowered, Materialize, Step, resolve};
use crate::column::{DeviceBatch, Encoding, KeyBits, Kind, Layout, Range};
use crate::device::Stream;
use crate::primitives::RadixSort;

/// An order of rows.
#[derive(Clone, Debug, Default)]
pub(crate) struct SortSpec {
    pub order: Vec<PhysicalSortExpr>,
    /// For a window: so many of the keys are a partition's, and so many tell peers apart.
    pub partition_keys: usize,
    pub peer_keys: usize,
}

#[derive(Debug)]
pub(crate) struct Sorting {
    read: Read,
    /// What [`Self::collect`] gives: the columns after the input's steps, and then those that are computed.
    pub rows: Input,
    /// The place there of each key, and of each further value that was asked for.
    pub keys: Vec<usize>,
    pub places: Vec<usize>,
    /// The keys that are text with no dictionary. Their ranks follow the rows' columns.
    texts: Vec<usize>,
    words: Materialize,
    pub bits: KeyBits,
}

#[derive(Debug)]
enum Read {
    /// The rows are these columns of the input.
    Columns(Vec<usize>),
    Program(Box<Materialize>),
}

/// The columns that `input` gives, if its steps only choose among them.
fn chosen_columns(input: &Input) -> Option<Vec<usize>> {
    let all = Vec::from_iter(0..input.schema.fields().len());
    input
        .steps
        .iter()
        .try_fold(all, |columns, step| match step {
            Step::Filter(_) => None,
            Step::Project(expressions, _) => {
                let column = |expr: &Expr| Some(columns[expr.downcast_ref::<Column>()?.index()]);
                expressions.iter().map(column).collect()
            }
        })
}

impl Sorting {
    /// Beside the keys, it collects some `further` values, each with whether it must be plain.
    pub fn new(spec: &SortSpec, further: &[(Expr, bool)], input: &Input) -> Lowered<Self> {
        let (mut builder, schema) = (Builder::new(input)?, input.output_schema());
        let (mut fields, mut columns) = (schema.fields().to_vec(), Vec::new());
        for index in 0..fields.len() {
            let value = builder.column(index)?;
            columns.push(narrowest(&mut builder, value, input.layout.is_resident));
        }
        let mut places = Vec::new();
        for (expr, is_plain) in spec
            .order
            .iter()
            .map(|key| (&key.expr, &false))
            .chain(further.iter().map(|(a, b)| (a, b)))
        {
            let column = resolve(&input.hoisted, expr, None)
                .downcast_ref()
                .map(Column::index);
            let column =
                column.filter(|index| !is_plain || columns[*index].0.encoding == Encoding::Plain);
            places.push(column.unwrap_or(columns.len()));
            if column.is_none() {
                let value = builder.carry(expr, None)?;
                fields.push(Arc::new(Field::new("", value.data_type.clone(), true)));
                columns.push(narrowest(
                    &mut builder,
                    value,
                    input.layout.is_resident && !is_plain,
                ));
            }
        }
        let (read, layouts) =
            match chosen_columns(input).filter(|chosen| chosen.len() == columns.len()) {
                Some(chosen) => {
                    let layouts = chosen
                        .iter()
                        .map(|index| input.layout.layouts[*index].clone())
                        .collect();
                    (Read::Columns(chosen), layouts)
                }
                None => {
                    let program = Materialize::new(builder, columns)?;
                    let layouts = program.layouts();
                    (Read::Program(Box::new(program)), layouts)
                }
            };
        let rows = Input {
            schema: Arc::new(Schema::new(fields)),
            layout: InputLayout::resident(layouts, input.layout.most_rows),
            steps: Vec::new(),
            hoisted: input.hoisted.clone(),
        };
        let further = places.split_off(spec.order.len());
        let is_text = |place: &usize| {
            rows.layout.layouts[*place]
                .as_ref()
                .is_some_and(|layout| layout.stored() == Kind::Text)
        };
        let texts = Vec::from_iter(places.iter().copied().filter(is_text));
        let (words, bits) = words(spec, &rows, &places, &texts)?;
        Ok(Self {
            read,
            rows,
            keys: places,
            places: further,
            texts,
            words,
            bits,
        })
    }

    /// The input columns that it reads.
    pub fn columns(&self) -> Arc<[usize]> {
        let columns = match &self.read {
            Read::Columns(columns) => BTreeSet::from_iter(columns.iter().copied()),
            Read::Program(program) => program.columns_read().collect(),
        };
        columns.into_iter().collect()
    }

    pub fn layouts(&self) -> Vec<Layout> {
        self.rows.layout.layouts.iter().flatten().cloned().collect()
    }

    /// Whether [`Self::words`] has to sort text.
    pub fn ranks_text(&self) -> bool {
        !self.texts.is_empty()
    }

    /// The rows of `batch` that pass the input's steps, in the layouts of [`Self::rows`].
    pub fn collect(&self, stream: &Stream, batch: &DeviceBatch) -> Result<DeviceBatch> {
        match &self.read {
            Read::Program(program) => program.run(stream, batch, None),
            Read::Columns(columns) => Ok(DeviceBatch {
                columns: columns
                    .iter()
                    .map(|index| batch.columns[*index].clone())
                    .collect(),
                ..batch.clone()
            }),
        }
    }

    /// The keys of collected `rows`, as columns of words. If it ranks text, they must be the first of their columns.
    pub fn words(&self, stream: &Stream, rows: &DeviceBatch) -> Result<DeviceBatch> {
        if self.bits.words.is_empty() {
            return Ok(DeviceBatch {
                range: 0..rows.rows(),
                ..DeviceBatch::default()
            });
        }
        assert!(rows.range.start == 0 || self.texts.is_empty());
        let mut keys = rows.clone();
        for text in &self.texts {
            keys.columns.push(Some(rows.text_ranks(stream, *text)?));
        }
        self.words.run(stream, &keys, None)
    }
}

/// The program that writes the words of the keys at `places` of `rows`.
fn words(
    spec: &SortSpec,
    rows: &Input,
    places: &[usize],
    texts: &[usize],
) -> Lowered<(Materialize, KeyBits)> {
    let (mut keys, first_rank) = (rows.clone(), rows.schema.fields().len());
    let rank = Layout::of(&DataType::UInt32, Kind::U32, false);
    keys.layout
        .layouts
        .resize(first_rank + texts.len(), Some(rank));
    let most_rows = rows
        .layout
        .most_rows
        .unwrap_or(usize::MAX)
        .min(RadixSort::MOST_KEYS);
    // In whole bytes, so that a table's kernels do not change as it grows.
    let ranks = Range::new(
        0,
        (1 << Range::new(0, most_rows as i128)
            .bits()
            .max(1)
            .next_multiple_of(8))
            - 1,
    );

    let (mut builder, mut packing, mut values) =
        (Builder::new(&keys)?, Packing::default(), Vec::new());
    let mut ends = vec![0];
    for (key, place) in spec.order.iter().zip(places) {
        let mut value = builder.read(*place, None)?.flat()?;
        if let Some(text) = texts.iter().position(|text| text == place) {
            value = Value {
                valid: value.valid,
                range: Some(ranks),
                ..builder.read(first_rank + text, None)?
            };
        }
        packing.push_ordered(&value, key.options);
        ends.push(packing.word_bits().iter().sum());
        values.push(value);
    }
    let bits = KeyBits {
        words: packing.word_bits(),
        partition: ends[spec.partition_keys],
        peers: ends[spec.peer_keys],
    };
    let words = packing.pack(&mut builder, values.iter().map(Some));
    let columns = words
        .into_iter()
        .zip(&bits.words)
        .map(|(word, bits)| match bits {
            ..=32 => (Layout::of(&DataType::UInt32, Kind::U32, false), word, None),
            _ => (Layout::of(&DataType::UInt64, Kind::U64, false), word, None),
        });
    Ok((Materialize::new(builder, columns.collect())?, bits))
}
