//! Samples and reads a CSV file, taking each column by the name in that file's own header.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{RecordBatch, new_null_array};
use datafusion::arrow::csv::ReaderBuilder;
use datafusion::arrow::csv::reader::Format;
use datafusion::arrow::datatypes::{DataType, Field, Fields, Schema};
use datafusion::common::config::{ConfigOptions, CsvOptions};
use datafusion::common::{Result, config_datafusion_err, exec_err};
use datafusion::datasource::file_format::DEFAULT_SCHEMA_INFER_MAX_RECORD;
use datafusion::datasource::file_format::csv::CsvDecoder;
use datafusion_datasource::decoder::{DecoderDeserializer, deserialize_stream};
use futures::{StreamExt, TryStreamExt, stream};
use indexmap::IndexSet;
use regex::Regex;

use super::exact::misfit;
use super::sample::{Layout, Quota, Sample};
use super::shape::Shape;
use super::source::Scan;
use super::text::{Text, TextFile, blocking_reader, spawn_blocking};
use super::{Batches, Reader};

/// The usual sample. Inference matches each cell against patterns, which is slower than reading it.
const SAMPLE_CELLS: usize = 50_000;
const FEWEST_RECORDS: usize = 10;
/// Most headers end within this many bytes.
const HEADER_BYTES: usize = 16 << 10;

pub struct Csv {
    options: CsvOptions,
    has_header: bool,
    has_newlines_in_values: bool,
    allows_short_rows: bool,
    format: Format,
}

impl Csv {
    pub fn new(options: &CsvOptions, session: &ConfigOptions) -> Result<Self> {
        let has_header = options.has_header.unwrap_or(session.catalog.has_header);
        let allows_short_rows = options.truncated_rows.unwrap_or(false);
        let mut format = Format::default()
            .with_header(has_header)
            .with_delimiter(options.delimiter)
            .with_quote(options.quote)
            .with_truncated_rows(allows_short_rows);
        if let Some(escape) = options.escape {
            format = format.with_escape(escape);
        }
        if let Some(terminator) = options.terminator {
            format = format.with_terminator(terminator);
        }
        if let Some(comment) = options.comment {
            format = format.with_comment(comment);
        }
        if let Some(pattern) = &options.null_regex {
            let nulls = Regex::new(&format!("^$|{pattern}"));
            let nulls = nulls.map_err(|error| config_datafusion_err!("null_regex: {error}"))?;
            format = format.with_null_regex(nulls);
        }
        Ok(Self {
            options: options.clone(),
            has_header,
            has_newlines_in_values: options
                .newlines_in_values
                .unwrap_or(session.catalog.newlines_in_values),
            allows_short_rows,
            format,
        })
    }

    /// The names of the columns, and all of `text` again.
    async fn header(&self, mut text: Text) -> Result<(Vec<String>, Text)> {
        let (mut start, mut is_at_end) = (Vec::new(), false);
        let schema = loop {
            let wanted = HEADER_BYTES.max(2 * start.len());
            while start.len() < wanted && !is_at_end {
                match text.try_next().await? {
                    Some(chunk) => start.extend_from_slice(&chunk),
                    None => is_at_end = true,
                }
            }
            let mut unread = start.as_slice();
            let outcome = self.format.infer_schema(&mut unread, Some(0));
            // A parser that used every byte may have stopped in the middle of the header.
            if is_at_end || !unread.is_empty() {
                break outcome?.0;
            }
        };
        let names = Vec::from_iter(schema.fields().iter().map(|field| field.name().clone()));
        Ok((names, stream::iter([Ok(start.into())]).chain(text).boxed()))
    }
}

#[async_trait]
impl Reader for Csv {
    fn stated_records(&self) -> Option<usize> {
        self.options.schema_infer_max_rec
    }

    async fn sample(&self, file: &TextFile, quota: Quota) -> Result<Sample> {
        let (names, text) = self.header(file.whole().await?).await?;
        let limit = match quota {
            Quota::Records(records) => records,
            Quota::Share(share) => {
                let usual = DEFAULT_SCHEMA_INFER_MAX_RECORD.max(SAMPLE_CELLS / names.len().max(1));
                FEWEST_RECORDS.max(usual / share)
            }
        };
        let (format, text) = (self.format.clone(), blocking_reader(text));
        let infer = move || Ok(format.infer_schema(text, Some(limit))?);
        let (schema, records) = spawn_blocking(infer).await?;
        let types = schema
            .fields()
            .iter()
            .map(|field| field.data_type().clone());
        Ok(Sample {
            shape: Shape::Object(names.into_iter().zip(types.map(Shape::Scalar)).collect()),
            records,
            is_partial: records == limit,
        })
    }

    /// One file must have every column. Otherwise a renamed column would become two, each half null.
    fn compare(&self, samples: &[(TextFile, Sample)]) -> Layout {
        let headers = samples
            .iter()
            .map(|(file, it)| (&file.meta.location, it.shape.keys()));
        let headers = Vec::from_iter(headers.filter(|(_, names)| !names.is_empty()));
        let Some((widest, columns)) = headers.iter().min_by_key(|it| usize::MAX - it.1.len())
        else {
            return Layout::Uniform;
        };
        let known = IndexSet::<&str>::from_iter(columns.iter().copied());
        for (file, names) in &headers {
            let extra = names.iter().find(|&name| !known.contains(name));
            if let Some(extra) = extra.filter(|_| !self.allows_short_rows)
                && let Some(missing) = columns.iter().find(|name| !names.contains(name))
            {
                return Layout::Ambiguous(format!(
                    "The headers differ: {file} has the column '{extra}', and {widest} has \
                     '{missing}'. State a schema to read the columns by position, or set \
                     truncated_rows to read both by name"
                ));
            }
        }
        match headers.iter().all(|(_, names)| columns.starts_with(names)) {
            true => Layout::Uniform,
            false => Layout::Reordered,
        }
    }

    fn can_split(&self) -> bool {
        !self.has_newlines_in_values
    }

    async fn read(
        &self,
        file: &TextFile,
        range: Option<Range<u64>>,
        scan: &Scan,
    ) -> Result<Batches> {
        let is_at_start = range.as_ref().is_none_or(|range| range.start == 0);
        let is_whole = range.is_none();
        let text = file
            .lines(range, self.options.terminator.unwrap_or(b'\n'))
            .await?;
        let (names, text) = match (self.has_header, is_whole) {
            (true, true) => self.header(text).await?,
            (true, false) => (self.header(file.whole().await?).await?.0, text),
            (false, _) => (
                scan.table.iter().map(|it| it.name().clone()).collect(),
                text,
            ),
        };
        if names.is_empty() {
            return Ok(stream::empty().boxed());
        }
        let positions = HashMap::from_iter(names.iter().map(String::as_str).zip(0..));
        check_header(&names, &positions, scan)?;

        let mut fields =
            Vec::from_iter(names.iter().map(|it| Field::new(it, DataType::Utf8, true)));
        let (mut projection, mut sources) = (Vec::new(), Vec::new());
        for field in scan.output.fields() {
            let position = positions.get(field.name().as_str()).copied();
            sources.push(position.map(|_| projection.len()));
            projection.extend(position);
            // Arrow cuts no value of these types. The others stay text, for `Scan::batch` to parse.
            if let (Some(position), DataType::Int64 | DataType::Float64 | DataType::Boolean) =
                (position, field.data_type())
            {
                fields[position].set_data_type(field.data_type().clone());
            }
        }
        let decoder = ReaderBuilder::new(Arc::new(Schema::new(Fields::from(fields))))
            .with_format(
                self.format
                    .clone()
                    .with_header(self.has_header && is_at_start),
            )
            .with_batch_size(scan.batch_size)
            .with_projection(projection)
            .build_decoder();
        let scan = scan.clone();
        let arrange = move |batch: RecordBatch| {
            let columns = sources
                .iter()
                .zip(scan.output.fields())
                .map(|(source, field)| match source {
                    Some(index) => Arc::clone(batch.column(*index)),
                    None => new_null_array(field.data_type(), batch.num_rows()),
                });
            scan.batch(columns, batch.num_rows())
        };
        let batches = deserialize_stream(text, DecoderDeserializer::new(CsvDecoder::new(decoder)));
        Ok(batches.map(move |batch| arrange(batch?)).boxed())
    }
}

/// A column that the table lacks is an error if the query asks for all columns, or if it may be
/// another name for one that the file lacks.
fn check_header(names: &[String], positions: &HashMap<&str, usize>, scan: &Scan) -> Result<()> {
    let mut seen = HashSet::new();
    if let Some(name) = names.iter().find(|&name| !seen.insert(name)) {
        return exec_err!("The header has two columns named '{name}'. State the schema");
    }
    let columns = IndexSet::<&str>::from_iter(scan.table.iter().map(|it| it.name().as_str()));
    let Some(extra) = names.iter().find(|name| !columns.contains(name.as_str())) else {
        return Ok(());
    };
    let cause = format!("The header has the column '{extra}', which the table lacks");
    match columns
        .iter()
        .find(|&column| !positions.contains_key(column))
    {
        Some(missing) => Err(misfit(format!("{cause}, and has no '{missing}'"))),
        None if scan.reads_every_column() => Err(misfit(cause)),
        None => Ok(()),
    }
}
