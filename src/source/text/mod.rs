//! CSV and JSON files, as scans. The device parses ordinary CSV and the CPU the rest, and the cache keeps their columns.
//!
//! A segment is a file, or a range of its bytes as stock's plan cuts it: a cut elsewhere might fall inside a quoted value.

mod csv;
mod parser;
mod read;
mod share;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig, FileScanConfigBuilder};
use datafusion::datasource::source::DataSourceExec;
use futures::FutureExt;
use futures::future::BoxFuture;

pub(super) use self::csv::FIELDS;
pub use self::csv::{CsvFiles, CsvLayout};
pub use self::parser::Parser;
use self::read::Segment;
use super::estimate::{FIELD_BYTES, text_bytes};
use super::projection::Projection;
use super::scan::{Reader, Scan, ScanColumn, ScanStatistics, Surroundings, Table, Work, sample};
use crate::cache::FileVersion;
use crate::codegen::{Lowered, Unsupported};
use crate::column::Kind;
use crate::pipeline::{Plan, Query};

const SAMPLED_SEGMENTS: usize = 8;
/// A scan that is too large for the card has a segment there for each core.
const MOST_SEGMENT_BYTES: i64 = 64 << 20;
/// The nanoseconds that one core takes to find the fields in a byte, and to parse a value.
const SPLITTING: f64 = 3.;
const PARSING: f64 = 20.;
/// Those in which it fetches a byte for the device to parse.
const FETCHING: f64 = 0.3;
/// Where the CPU parses, that takes as long on either side, but later queries are spared it on the device. So only this much counts there.
const COUNTED_SHARE: f64 = 0.85;

#[derive(Debug)]
struct Texts {
    /// The stock scan, with no projection.
    config: FileScanConfig,
    projection: Projection,
    /// Its files and their byte ranges, none of which is long if it can be cut.
    segments: Vec<PartitionedFile>,
    /// All that settles the rows of a segment, beside its bytes.
    dialect: Arc<str>,
    /// There is one if the device parses all its columns.
    csv: Option<Arc<dyn CsvFiles>>,
}

pub(super) fn scan(
    plan: &Plan,
    stock: &FileScanConfig,
    surroundings: &Surroundings,
) -> Option<Lowered<Scan>> {
    let files = || stock.file_groups.iter().flat_map(FileGroup::iter);
    let own = files().next()?.extension::<Parser>();
    let Parser {
        source,
        options,
        csv,
    } = own.cloned().or_else(|| Parser::of_stock(stock))?;
    // Such a file may be a pipe, which can be read only once.
    if files().any(|file| file.object_meta.size == 0) {
        return Some(Err(Unsupported("one of its files has no size".into())));
    }
    let projection = Projection::of(stock.file_source.as_ref(), &[], plan.schema());
    Some(projection.map(|(projection, steps)| {
        let (fields, schema) = (stock.file_schema().fields(), Arc::clone(&projection.schema));
        // The shell's parser refuses a column that the table lacks only to a query of all columns.
        let is_read = |column| projection.leaves.iter().any(|leaf| leaf.root == column);
        let checks_all = own.is_some() && (0..fields.len()).all(is_read);
        let (compression, mut config) = (stock.file_compression_type, stock.clone());
        config.file_source = source;
        let is_parsed = projection
            .leaves
            .iter()
            .zip(schema.fields())
            .all(|(leaf, field)| leaf.root >= fields.len() || csv::is_parsed(field.data_type()));
        let table = Texts {
            csv: csv.filter(|_| is_parsed && !fields.is_empty() && !compression.is_compressed()),
            dialect: format!("{options} {compression:?} {checks_all} {fields:?}").into(),
            segments: files().flat_map(segments).collect(),
            config,
            projection,
        };
        Scan {
            statistics: table.statistics(surroundings),
            table: Arc::new(table),
            schema,
            steps,
        }
    }))
}

/// A file that DataFusion has given a range can be read from any byte on.
fn segments(file: &PartitionedFile) -> Vec<PartitionedFile> {
    let Some(range) = file
        .range
        .as_ref()
        .filter(|range| range.end - range.start > MOST_SEGMENT_BYTES)
    else {
        return vec![file.clone()];
    };
    let segment = |start: i64| {
        file.clone()
            .with_range(start, range.end.min(start + MOST_SEGMENT_BYTES))
    };
    (range.start..range.end)
        .step_by(MOST_SEGMENT_BYTES as usize)
        .map(segment)
        .collect()
}

impl Texts {
    /// The stock scan of some of the scan's `columns`.
    fn config_for(&self, columns: &[usize], files: Vec<FileGroup>) -> Result<FileScanConfig> {
        let (config, source) = (
            &self.config,
            self.projection
                .apply(self.config.file_source.as_ref(), columns)?,
        );
        let builder = FileScanConfigBuilder::new(config.object_store_url.clone(), source)
            .with_file_groups(files)
            .with_file_compression_type(config.file_compression_type)
            .with_preserve_order(config.preserve_order)
            .with_batch_size(config.batch_size);
        Ok(builder.build())
    }

    fn statistics(&self, surroundings: &Surroundings) -> ScanStatistics {
        let files = Vec::from_iter(&self.segments);
        let known = sample(&files, SAMPLED_SEGMENTS).filter_map(|file| {
            let version = FileVersion::listed(&self.config.object_store_url, &file.object_meta)?;
            Some(Segment::new(self, file, version))
                .filter(|segment| segment.counted_rows().is_some())
        });
        let known = Vec::from_iter(known);
        let bytes = text_bytes(&self.config, files.iter().copied()) as f64;
        let rows = match known.iter().map(Segment::rows).sum::<usize>() {
            0 => {
                bytes / FIELD_BYTES as f64 / self.config.file_schema().fields().len().max(1) as f64
            }
            rows => {
                rows as f64 * bytes
                    / text_bytes(&self.config, known.iter().map(|segment| &segment.file)) as f64
            }
        };
        let is_all_known = known.len() == files.len().min(SAMPLED_SEGMENTS);
        let cache = surroundings.cache.filter(|_| is_all_known);
        let columns = self
            .projection
            .schema
            .fields()
            .iter()
            .enumerate()
            .map(|(column, field)| {
                let filled = known.iter().filter(|segment| segment.rows() > 0);
                let ids = Vec::from_iter(filled.map(|segment| segment.id(self, column)));
                let cache = cache.filter(|_| !ids.is_empty());
                let kind = Kind::of(field.data_type()).unwrap_or(Kind::Text);
                let row_bytes = kind.bytes() as f64
                    + if kind == Kind::Text {
                        FIELD_BYTES as f64
                    } else {
                        0.
                    };
                ScanColumn {
                    cached: cache.and_then(|cache| cache.layout(field, &ids)),
                    is_encoded: cache.is_some_and(|cache| cache.has(field, &ids)),
                    row_bytes,
                    range: None,
                    work: Work::of_upload(rows * row_bytes),
                }
            });
        let mut columns = Vec::from_iter(columns);
        let (all, lacking) = (
            columns.len() as f64,
            columns.iter().filter(|column| !column.is_encoded).count(),
        );
        for ScanColumn { work, .. } in &mut columns {
            let parsing = |columns: f64| SPLITTING * bytes / columns + PARSING * rows;
            work.stock = parsing(all);
            let lacking = lacking.max(1) as f64;
            match self.csv {
                Some(_) => {
                    (work.staging, work.link_bytes) = (FETCHING * bytes / lacking, bytes / lacking)
                }
                None => work.staging = COUNTED_SHARE * (work.staging + parsing(lacking)),
            }
        }
        ScanStatistics {
            rows: rows as usize,
            segments: files.len(),
            files: files.len(),
            is_decoded: self.csv.is_some(),
            is_text: true,
            counting: Work {
                stock: SPLITTING * bytes,
                staging: FETCHING * bytes,
                link_bytes: bytes,
                ..Work::default()
            },
            stock_share: 1.,
            columns,
            ..ScanStatistics::default()
        }
    }
}

impl Table for Texts {
    fn name(&self) -> &'static str {
        "CudaTextExec"
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        let format = self.config.file_source.file_type();
        vec![
            ("format", format.into()),
            ("first", self.segments[0].path().to_string()),
        ]
    }

    fn stock(&self) -> Result<Plan> {
        let all = Vec::from_iter(0..self.projection.leaves.len());
        let config = self.config_for(&all, self.config.file_groups.clone())?;
        Ok(DataSourceExec::from_data_source(config))
    }

    fn open(self: Arc<Self>, query: Query) -> BoxFuture<'static, Result<Arc<dyn Reader>>> {
        read::open(self, query).boxed()
    }
}
