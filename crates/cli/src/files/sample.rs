//! Infers one schema from a table's files.

use std::collections::BTreeMap;

use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::Result;
use datafusion::datasource::file_format::DEFAULT_SCHEMA_INFER_MAX_RECORD;
use futures::{StreamExt, stream};

use super::Reader;
use super::csv::Cells;
use super::shape::Shape;
use super::text::TextFile;

/// Each sampled file costs a request, and a table may have millions.
const MOST_FILES: usize = 1000;

/// How much of one file to sample.
#[derive(Clone, Copy)]
pub enum Quota {
    /// This many records, from the start.
    Records(usize),
    /// The format's usual sample, divided by this number.
    Share(usize),
}

#[derive(Default)]
pub struct Sample {
    pub shape: Shape,
    pub records: usize,
    /// Whether there may be records that it has not seen.
    pub is_partial: bool,
    /// Whether DataFusion's reader would not find the same rows.
    pub is_unusual: bool,
    /// Where the value is that made a key of JSON text.
    pub texts: BTreeMap<String, String>,
}

impl Sample {
    pub fn merge(&mut self, other: Self) {
        self.shape.merge(other.shape);
        self.records += other.records;
        self.is_partial |= other.is_partial;
        for (key, witness) in other.texts {
            self.texts.entry(key).or_insert(witness);
        }
    }
}

/// How the columns of the sampled files compare, from best to worst.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Layout {
    /// DataFusion's reader would find the same columns as ours.
    #[default]
    Uniform,
    Unusual,
    /// The files make no one table, for this reason, which fails each scan.
    Ambiguous(String),
}

/// What a scan needs of the sample, beside the schema.
#[derive(Clone, Debug, Default)]
pub struct Inferred {
    pub layout: Layout,
    /// Those of each column of CSV.
    pub cells: BTreeMap<String, Cells>,
    /// As in [`Sample`].
    pub texts: BTreeMap<String, String>,
}

impl Inferred {
    pub fn merge(&mut self, other: Self) {
        self.layout = other.layout.max(std::mem::take(&mut self.layout));
        self.texts.extend(other.texts);
        for (name, cells) in other.cells {
            self.cells
                .entry(name)
                .and_modify(|known| known.merge(cells.clone()))
                .or_insert(cells);
        }
    }
}

/// It fails only where DataFusion's inference would too. `CREATE EXTERNAL TABLE sales` first looks
/// `sales` up, which infers from a folder of that name without the statement's schema and options.
pub async fn infer(
    reader: &dyn Reader,
    mut files: Vec<TextFile>,
    concurrency: usize,
) -> Result<(Schema, Inferred)> {
    // A store lists in any order, and the first file decides the order of the columns.
    files.sort_by(|a, b| a.meta.location.cmp(&b.meta.location));
    let mut samples = match reader.stated_records() {
        Some(records) => first_records(reader, &files, records).await?,
        None => spread(reader, &files, concurrency).await?,
    };
    let layout = reader.compare(&mut samples);
    let mut all = Sample {
        is_partial: samples.len() < files.len(),
        ..Sample::default()
    };
    for (_, sample) in samples {
        all.merge(sample);
    }
    // A column that is empty in the sample may have values elsewhere, and text can hold them.
    let unknown = match all.is_partial {
        true => DataType::Utf8,
        false => DataType::Null,
    };
    let (schema, mut cells) = (Schema::new(all.shape.fields(&unknown)), BTreeMap::new());
    if let Shape::Object(columns) = all.shape {
        cells.extend(columns.into_iter().filter_map(|(name, shape)| match shape {
            Shape::Cells(cells) => Some((name, cells)),
            _ => None,
        }));
    }
    Ok((
        schema,
        Inferred {
            layout,
            cells,
            texts: all.texts,
        },
    ))
}

async fn first_records(
    reader: &dyn Reader,
    files: &[TextFile],
    mut records: usize,
) -> Result<Vec<(TextFile, Sample)>> {
    let mut samples = Vec::new();
    for file in files {
        let sample = reader.sample(file, Quota::Records(records)).await;
        let path = &file.meta.location;
        let sample =
            sample.map_err(|error| error.context(format!("Cannot infer a schema from {path}")))?;
        records -= sample.records;
        samples.push((file.clone(), sample));
        if records == 0 {
            break;
        }
    }
    Ok(samples)
}

/// The usual sample of the first file, and as much again from the others, the last included.
async fn spread(
    reader: &dyn Reader,
    files: &[TextFile],
    concurrency: usize,
) -> Result<Vec<(TextFile, Sample)>> {
    let count = files.len().min(MOST_FILES);
    let take = |index: usize| async move {
        let (file, share) = match index {
            0 => (&files[0], 1),
            _ => (&files[index * (files.len() - 1) / (count - 1)], count - 1),
        };
        (file, reader.sample(file, Quota::Share(share)).await)
    };
    let mut outcomes = stream::iter(0..count).map(take).buffered(concurrency);
    let mut samples = Vec::new();
    while let Some((file, outcome)) = outcomes.next().await {
        match outcome {
            Ok(sample) => samples.push((file.clone(), sample)),
            // The fault may lie beyond DataFusion's own sample, and is then the scan's to report.
            Err(_) if samples.is_empty() => {
                let first = &files[..1];
                samples = first_records(reader, first, DEFAULT_SCHEMA_INFER_MAX_RECORD).await?;
            }
            // A query may prune a later file that is broken. One that reads it gets the error.
            Err(_) => {}
        }
    }
    Ok(samples)
}
