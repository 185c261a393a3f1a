//! Samples and reads a JSON file, and fails on a key or value that the schema has no place for.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Schema};
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::json::ReaderBuilder;
use datafusion::common::config::JsonOptions;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err, exec_err};
use datafusion::datasource::file_format::DEFAULT_SCHEMA_INFER_MAX_RECORD;
use datafusion::datasource::file_format::json::JsonDecoder;
use datafusion_datasource::decoder::{DecoderDeserializer, deserialize_stream};
use datafusion_datasource_json::utils::JsonArrayToNdjsonReader;
use futures::future::{join, join_all};
use futures::{StreamExt, stream};
use serde::de::Error as _;
use serde_json::value::RawValue;

use super::exact::{big_integer, is_integer, misfit, parse};
use super::sample::{Layout, Quota, Sample};
use super::shape::{BIG_INTEGER, Shape};
use super::source::Scan;
use super::text::{Decoded, Part, TextFile, read_chunk, spawn_blocking};
use super::{Batches, Reader};

/// The usual sample is this many pieces, spread over the file and parsed in parallel.
const PIECES: u64 = 16;
const PIECE_BYTES: u64 = 128 << 10;
/// `observe` recurses, and `serde_json` has the same limit.
const MOST_DEPTH: usize = 128;

#[derive(Debug)]
pub struct Json(pub JsonOptions);

/// The records of an array, with no array around them.
struct Items(JsonArrayToNdjsonReader<Decoded>);

impl Read for Items {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 => self.0.validate_complete().map(|()| 0),
            bytes => Ok(bytes),
        }
    }
}

impl Json {
    /// The records that start in `range`, or all of them, and whether the file can be split.
    async fn records(&self, file: &TextFile, range: Option<Range<u64>>) -> Result<(Decoded, bool)> {
        let start = file.start().await?;
        let is_array = !self.0.newline_delimited || start.head.trim_ascii_start().starts_with(b"[");
        let can_split = start.is_plain && !is_array;
        let Part { text, is_first, .. } = file.part(start, range, can_split, b'\n');
        Ok(match is_array && is_first {
            true => (Box::new(Items(JsonArrayToNdjsonReader::new(text))), false),
            false => (text, can_split),
        })
    }
}

/// `text` is a piece of `file`. Only the records of one that must have some are numbered from the file's start.
async fn sample_piece(file: &TextFile, text: Decoded, least: Least) -> Result<Sample> {
    let path = file.meta.location.clone();
    let place = move |number| match least.records {
        0 => format!("a record of {path}"),
        _ => format!("record {number} of {path}"),
    };
    spawn_blocking(move || sample_records(BufReader::new(text), least, place)).await
}

#[async_trait]
impl Reader for Json {
    fn stated_records(&self) -> Option<usize> {
        self.0.schema_infer_max_rec
    }

    async fn sample(&self, file: &TextFile, quota: Quota) -> Result<Sample> {
        let (text, can_split) = self.records(file, None).await?;
        let share = match quota {
            Quota::Share(share) => share,
            Quota::Records(records) => {
                return sample_piece(file, text, Least { records, bytes: 0 }).await;
            }
        };
        let budget = PIECES * PIECE_BYTES / share as u64;
        let pieces = match can_split {
            true => (budget.min(file.meta.size) / PIECE_BYTES).max(1),
            false => 1,
        };
        let (size, records) = (file.meta.size, DEFAULT_SCHEMA_INFER_MAX_RECORD / share);
        let bytes = match pieces {
            1 => budget,
            _ => budget.min(size).div_ceil(pieces),
        };
        // The last piece ends with the file. They leave no gaps if the file is within the budget.
        let later = (1..pieces).map(|piece| {
            let start = piece * (size - bytes) / (pieces - 1);
            sample_piece(
                file,
                file.lines(start..start + bytes, b'\n'),
                Least {
                    records: 0,
                    bytes: u64::MAX,
                },
            )
        });
        let first = sample_piece(file, text, Least { records, bytes });
        let (first, later) = join(first, join_all(later)).await;
        let mut sample = first?;
        // A server may refuse ranges, and a record may span lines. The scan checks what is missed here.
        let later = Vec::from_iter(later.into_iter().flatten());
        sample.is_partial &= pieces == 1 || size > budget || later.len() + 1 < pieces as usize;
        later.into_iter().for_each(|piece| sample.merge(piece));
        Ok(sample)
    }

    fn compare(&self, _: &mut [(TextFile, Sample)]) -> Layout {
        Layout::Uniform
    }

    fn can_split(&self) -> bool {
        self.0.newline_delimited
    }

    async fn read(
        &self,
        file: &TextFile,
        range: Option<Range<u64>>,
        scan: &Scan,
    ) -> Result<Batches> {
        // Arrow can refuse new keys only at every level or at none, and must then decode all columns.
        // A query that picks columns without objects is right whatever other keys there are.
        let is_strict = scan.reads_every_column()
            || scan
                .output
                .fields()
                .iter()
                .any(|field| has_objects(field.data_type()));
        let (decoded, projection) = match is_strict {
            true => (&scan.table, scan.projection.clone()),
            false => (scan.output.fields(), (0..scan.projection.len()).collect()),
        };
        let schema = Schema::new(Vec::from_iter(decoded.iter().map(numbers_as_text)));
        let decoder = ReaderBuilder::new(Arc::new(schema))
            .with_batch_size(scan.batch_size)
            .with_coerce_primitive(true)
            .with_strict_mode(is_strict)
            .build_decoder()?;
        let text = stream::try_unfold(self.records(file, range).await?.0, |mut text| {
            spawn_blocking(move || Ok(read_chunk(&mut text)?.map(|chunk| (chunk, text))))
        });
        let text = text.fuse().boxed();
        let batches = deserialize_stream(text, DecoderDeserializer::new(JsonDecoder::new(decoder)));
        let scan = scan.clone();
        let batches = batches.map(move |batch| {
            let batch = batch.map_err(explain)?;
            let columns = projection
                .iter()
                .zip(scan.output.fields())
                .map(|(index, field)| parse(batch.column(*index), field));
            Ok(RecordBatch::try_new_with_options(
                Arc::clone(&scan.output),
                columns.collect::<Result<_>>()?,
                &RecordBatchOptions::new().with_row_count(Some(batch.num_rows())),
            )?)
        });
        Ok(batches.boxed())
    }
}

/// Adds the remedy to the errors that the schema causes. Arrow has one kind for those and for syntax.
fn explain(error: ArrowError) -> DataFusionError {
    match error {
        ArrowError::JsonError(cause)
            if cause.starts_with("whilst decoding field")
                || cause.ends_with("missing from schema") =>
        {
            misfit(cause)
        }
        other => other.into(),
    }
}

fn has_objects(data_type: &DataType) -> bool {
    match data_type {
        DataType::List(item) => has_objects(item.data_type()),
        other => matches!(other, DataType::Struct(_)),
    }
}

fn numbers_as_text(field: &FieldRef) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(numbers_as_text).collect()),
        DataType::List(item) => DataType::List(numbers_as_text(item)),
        DataType::Boolean => DataType::Boolean,
        _ => DataType::Utf8,
    };
    Arc::new(Field::new(field.name(), data_type, true))
}

/// A sample goes on until it has both amounts, or the text ends.
#[derive(Clone, Copy)]
struct Least {
    records: usize,
    bytes: u64,
}

fn sample_records(
    text: impl Read,
    least: Least,
    place: impl Fn(usize) -> String,
) -> Result<Sample> {
    let mut records = serde_json::Deserializer::from_reader(text).into_iter::<Box<RawValue>>();
    let mut sample = Sample::default();
    while sample.records < least.records || (records.byte_offset() as u64) < least.bytes {
        let Some(record) = records.next() else {
            return Ok(sample);
        };
        let number = sample.records + 1;
        let invalid = |error| exec_datafusion_err!("Record {number} is not valid JSON: {error}");
        let record = record.map_err(invalid)?;
        if !record.get().starts_with('{') {
            return exec_err!("Record {number} is not a JSON object");
        }
        let values: BTreeMap<String, &RawValue> =
            serde_json::from_str(record.get()).map_err(invalid)?;
        let keys = sample.shape.add_object().expect("each record is an object");
        for (key, value) in values {
            let shape = keys.entry(key.clone()).or_default();
            observe(shape, value, 1).map_err(invalid)?;
            if matches!(shape, Shape::Scalar(DataType::Utf8)) {
                let witness = || format!("{} has {:.80}", place(number), value.get());
                sample.texts.entry(key).or_insert_with(witness);
            }
        }
        sample.records = number;
    }
    sample.is_partial = true;
    Ok(sample)
}

/// Widens `shape` to hold `value`. Numbers stay text, as a parser would round a long integer.
fn observe(shape: &mut Shape, value: &RawValue, depth: usize) -> serde_json::Result<()> {
    if depth > MOST_DEPTH {
        return Err(serde_json::Error::custom(format!(
            "values nest over {MOST_DEPTH} deep"
        )));
    }
    let text = value.get();
    match text.as_bytes()[0] {
        b'{' => {
            let Some(keys) = shape.add_object() else {
                return Ok(());
            };
            for (key, value) in serde_json::from_str::<BTreeMap<String, &RawValue>>(text)? {
                observe(keys.entry(key).or_default(), value, depth + 1)?;
            }
        }
        b'[' => {
            let Some(items) = shape.add_list() else {
                return Ok(());
            };
            for item in serde_json::from_str::<Vec<&RawValue>>(text)? {
                observe(items, item, depth + 1)?;
            }
        }
        b'n' => {}
        b't' | b'f' => shape.add_scalar(DataType::Boolean),
        b'"' => shape.add_scalar(DataType::Utf8),
        _ if text.parse::<i64>().is_ok() => shape.add_scalar(DataType::Int64),
        _ if !is_integer(text) => shape.add_scalar(DataType::Float64),
        _ if big_integer(text).is_some() => shape.add_scalar(BIG_INTEGER),
        _ => shape.add_scalar(DataType::Utf8),
    }
    Ok(())
}
