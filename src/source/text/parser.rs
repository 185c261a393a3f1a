//! What parses a scan's files, and the options that settle their values.

use std::sync::Arc;

use datafusion::common::config::CsvOptions;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{CsvSource, FileScanConfig, FileSource, JsonSource};
use datafusion::object_store::memory::InMemory;

use super::{CsvFiles, CsvLayout};

/// Lets the cache keep the rows of a `FileSource` that is not DataFusion's. Each of a scan's files has it as an extension.
#[doc(hidden)]
#[derive(Clone)]
pub struct Parser {
    /// The source, before any projection.
    pub source: Arc<dyn FileSource>,
    /// All that settles its rows and its errors, beside the file and the table's schema.
    pub options: String,
    /// There is one if the device may parse its files.
    pub csv: Option<Arc<dyn CsvFiles>>,
}

impl Parser {
    /// That of one of DataFusion's own sources. They never give up a projection, so it has a new one.
    pub(super) fn of_stock(config: &FileScanConfig) -> Option<Self> {
        let schema = config.file_source.table_schema().clone();
        if let Some(csv) = config.file_source.downcast_ref::<CsvSource>() {
            let options = CsvOptions {
                has_header: Some(csv.has_header()),
                delimiter: csv.delimiter(),
                quote: csv.quote(),
                terminator: csv.terminator(),
                escape: csv.escape(),
                comment: csv.comment(),
                newlines_in_values: Some(csv.newlines_in_values()),
                truncated_rows: Some(csv.truncate_rows()),
                ..CsvOptions::default()
            };
            let layout = CsvLayout {
                delimiter: csv.delimiter(),
                quote: csv.quote(),
                has_header: csv.has_header(),
                can_split: true,
                positions: (0..config.file_schema().fields().len()).map(Some).collect(),
                missing: &[],
            };
            let is_ordinary = csv
                .terminator()
                .or(csv.escape())
                .or(csv.comment())
                .is_none();
            return Some(Self {
                csv: is_ordinary.then(|| Arc::new(layout) as _),
                options: format!("{options:?}"),
                source: Arc::new(CsvSource::new(schema).with_csv_options(options)),
            });
        }
        let json = config.file_source.downcast_ref::<JsonSource>()?;
        // Only one that reads lines opens a range. Nothing is read until that is polled.
        let store = Arc::new(InMemory::new());
        let opener = json.with_batch_size(1).create_file_opener(store, config, 0);
        let range = PartitionedFile::new("", 1).with_range(0, 1);
        let has_lines = opener.ok()?.open(range).is_ok();
        Some(Self {
            csv: None,
            options: format!("JSON, lines: {has_lines}"),
            source: Arc::new(JsonSource::new(schema).with_newline_delimited(has_lines)),
        })
    }
}
