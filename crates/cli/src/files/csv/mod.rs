//! Samples and reads a CSV file, taking each column by the name in that file's own header.

mod cells;
mod columns;
mod device;
mod dialect;
mod records;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::Fields;
use datafusion::common::config::{ConfigOptions, CsvOptions};
use datafusion::common::{Result, config_datafusion_err, exec_err};
use datafusion::datasource::file_format::DEFAULT_SCHEMA_INFER_MAX_RECORD;
use datafusion_cuda::CsvFiles;
use futures::{StreamExt, stream};
use indexmap::IndexSet;
use regex::Regex;

pub use self::cells::Cells;
use self::columns::Column;
use self::device::DeviceFiles;
use self::dialect::Dialect;
use self::records::Records;
use super::exact::misfit;
use super::sample::{Inferred, Layout, Quota, Sample};
use super::shape::Shape;
use super::source::Scan;
use super::text::{Start, TextFile, spawn_blocking};
use super::{Batches, Reader};

/// The usual sample. Inference tries several spellings on each cell, which is slower than reading it.
const SAMPLE_CELLS: usize = 50_000;
const FEWEST_RECORDS: usize = 10;

#[derive(Clone, Debug)]
pub struct Csv {
    /// Those that the session has a default for are set.
    options: CsvOptions,
    states_delimiter: bool,
    nulls: Option<Regex>,
}

impl Csv {
    pub fn new(
        options: &CsvOptions,
        states_delimiter: bool,
        session: &ConfigOptions,
    ) -> Result<Self> {
        let mut options = options.clone();
        options.has_header.get_or_insert(session.catalog.has_header);
        options
            .newlines_in_values
            .get_or_insert(session.catalog.newlines_in_values);
        let nulls = options.null_regex.as_deref().map(Regex::new).transpose();
        Ok(Self {
            states_delimiter: states_delimiter || options.delimiter != b',',
            nulls: nulls.map_err(|error| config_datafusion_err!("null_regex: {error}"))?,
            options,
        })
    }

    /// It blocks.
    fn dialect(&self, start: &mut Start) -> Result<Dialect> {
        loop {
            let dialect = Dialect::find(&start.head, &self.options, self.states_delimiter);
            // The head may have only comments.
            if dialect.width > 0 || !start.read_more()? {
                return Ok(dialect);
            }
        }
    }

    /// The rows that start in `range`, or all, and whether DataFusion's reader would not find the same.
    async fn records(&self, file: &TextFile, range: Option<Range<u64>>) -> Result<(Records, bool)> {
        let (this, file, mut start) = (self.clone(), file.clone(), file.start().await?);
        spawn_blocking(move || {
            let (options, dialect) = (&this.options, this.dialect(&mut start)?);
            let is_unusual =
                dialect.delimiter != options.delimiter || dialect.skipped > 1 || dialect.is_padded;
            let part = file.part(
                start,
                range,
                dialect.can_split,
                options.terminator.unwrap_or(b'\n'),
            );
            Ok((
                Records::new(part, dialect, options, this.nulls)?,
                is_unusual,
            ))
        })
        .await
    }
}

#[async_trait]
impl Reader for Csv {
    fn stated_records(&self) -> Option<usize> {
        self.options.schema_infer_max_rec
    }

    async fn sample(&self, file: &TextFile, quota: Quota) -> Result<Sample> {
        let (mut records, is_unusual) = self.records(file, None).await?;
        let (names, path) = (records.dialect.names.clone(), file.meta.location.clone());
        let limit = match quota {
            Quota::Records(records) => records,
            Quota::Share(share) => {
                let usual = DEFAULT_SCHEMA_INFER_MAX_RECORD.max(SAMPLE_CELLS / names.len().max(1));
                FEWEST_RECORDS.max(usual / share)
            }
        };
        let mut columns = vec![Cells::new(self.options.date_format.as_deref()); names.len()];
        let knows_missing = self.nulls.is_none();
        spawn_blocking(move || {
            let mut count = 0;
            while count < limit && records.next_row()? {
                for (position, cells) in columns.iter_mut().enumerate() {
                    // What is not UTF-8 is text, and fails only the queries that read it.
                    if let Some(text) = records.cell(position).unwrap_or(Some("\u{fffd}"))
                        && cells.add(text, records.dialect.delimiter, knows_missing)
                    {
                        cells.witness =
                            Some(format!("line {} of {path} has {text:?}", records.line()));
                    }
                }
                count += 1;
            }
            Ok(Sample {
                shape: Shape::Object(
                    names
                        .into_iter()
                        .zip(columns.into_iter().map(Shape::Cells))
                        .collect(),
                ),
                records: count,
                is_partial: count == limit,
                is_unusual,
                ..Sample::default()
            })
        })
        .await
    }

    /// One file must have every column. Otherwise a renamed column would become two, each half null.
    fn compare(&self, samples: &mut [(TextFile, Sample)]) -> Layout {
        let (mut known, mut is_unusual) = (IndexSet::new(), false);
        for (_, sample) in samples.iter_mut() {
            if let Shape::Object(columns) = &mut sample.shape {
                let names = respelt(Vec::from_iter(columns.keys().cloned()), &known);
                is_unusual |= sample.is_unusual || !columns.keys().eq(&names);
                known.extend(names.iter().cloned());
                *columns = names
                    .into_iter()
                    .zip(std::mem::take(columns).into_values())
                    .collect();
            }
        }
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
            if let Some(extra) = extra.filter(|_| self.options.truncated_rows != Some(true))
                && let Some(missing) = columns.iter().find(|name| !names.contains(name))
            {
                return Layout::Ambiguous(format!(
                    "The headers differ: {file} has the column '{extra}', and {widest} has \
                     '{missing}'. State a schema to read the columns by position, or set \
                     truncated_rows to read both by name"
                ));
            }
        }
        match !is_unusual && headers.iter().all(|(_, names)| columns.starts_with(names)) {
            true => Layout::Uniform,
            false => Layout::Unusual,
        }
    }

    fn can_split(&self) -> bool {
        self.options.newlines_in_values != Some(true)
    }

    fn device_files(&self, table: &Fields, inferred: &Arc<Inferred>) -> Option<Arc<dyn CsvFiles>> {
        let CsvOptions {
            terminator,
            escape,
            comment,
            ..
        } = self.options;
        let is_ordinary = terminator.or(escape).or(comment).is_none() && self.nulls.is_none();
        is_ordinary.then(|| {
            Arc::new(DeviceFiles {
                csv: self.clone(),
                table: table.clone(),
                inferred: Arc::clone(inferred),
            }) as _
        })
    }

    async fn read(
        &self,
        file: &TextFile,
        range: Option<Range<u64>>,
        scan: &Scan,
    ) -> Result<Batches> {
        let (records, _) = self.records(file, range).await?;
        if records.dialect.names.is_empty() {
            return Ok(stream::empty().boxed());
        }
        let known = IndexSet::from_iter(scan.table.iter().map(|field| field.name().clone()));
        let names = respelt(records.dialect.names.clone(), &known);
        let positions = HashMap::from_iter(names.iter().map(String::as_str).zip(0..));
        check_header(&names, &positions, scan)?;
        let columns = scan.output.fields().iter().map(|field| {
            let (cells, position) = (
                scan.inferred.cells.get(field.name()),
                positions.get(field.name().as_str()),
            );
            Column::new(field, cells, position.copied(), self.nulls.is_none())
        });
        let state = (records, columns.collect::<Result<Vec<_>>>()?, scan.clone());
        let batches = stream::try_unfold(state, |(mut records, mut columns, scan)| {
            spawn_blocking(move || {
                let batch = next_batch(&mut records, &mut columns, &scan)?;
                Ok((batch.num_rows() > 0).then_some((batch, (records, columns, scan))))
            })
        });
        Ok(batches.boxed())
    }
}

fn next_batch(records: &mut Records, columns: &mut [Column], scan: &Scan) -> Result<RecordBatch> {
    let mut rows = 0;
    while rows < scan.batch_size && records.next_row()? {
        if let Err(cause) = columns
            .iter_mut()
            .try_for_each(|column| column.add(records))
        {
            return Err(records.fault(records.line(), cause));
        }
        rows += 1;
    }
    Ok(RecordBatch::try_new_with_options(
        Arc::clone(&scan.output),
        columns
            .iter_mut()
            .map(Column::finish)
            .collect::<Result<_>>()?,
        &RecordBatchOptions::new().with_row_count(Some(rows)),
    )?)
}

/// `names`, each in the letter case of one that is `known`, unless the file has that one too.
fn respelt(names: Vec<String>, known: &IndexSet<String>) -> Vec<String> {
    let own = HashSet::<String>::from_iter(names.iter().cloned());
    let lacking = known.iter().filter(|name| !own.contains(*name));
    let mut lacking = HashMap::<_, _>::from_iter(lacking.map(|name| (name.to_lowercase(), name)));
    let respell = |name: String| match known.contains(&name) {
        true => name,
        false => lacking
            .remove(&name.to_lowercase())
            .cloned()
            .unwrap_or(name),
    };
    names.into_iter().map(respell).collect()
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
