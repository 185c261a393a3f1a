//! Reads CSV and JSON tables whose schema is inferred, for the shell and for Python.
//!
//! DataFusion infers a schema from the first rows, and then trusts it: it takes a CSV file's columns
//! by position, cuts `1.9` to an integer, and drops a JSON key that it has not seen. Here the sample
//! is wider, and the scan checks each file against the schema. See `docs/files.md`.
//!
//! | Module | Job |
//! |---|---|
//! | `format` | Wraps DataFusion's formats, which still do all writing and read a stated schema |
//! | `sample`, `shape` | Infer a schema from several files |
//! | `source` | Puts our readers under a stock `DataSourceExec` |
//! | `csv`, `json` | Sample and read one file |
//! | `exact` | Parses the values that Arrow's JSON reader would cut |
//! | `text` | Fetches, decompresses and decodes a file |
//! | `paths`, `pattern` | Make a table of the files that a query names |
//! | `advice` | Says which file is missing, or which cell made a column text |
//! | `capitals` | Plans a statement again that has missed a column for its header's capitals |
//! | `named` | Finds a statement's tables for those two |
//! | `stock` | Takes our readers out of a plan that is to be serialized |

mod advice;
mod capitals;
mod csv;
mod exact;
mod format;
mod json;
mod named;
mod paths;
mod pattern;
mod sample;
mod shape;
mod source;
mod stock;
mod text;

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Fields;
use datafusion::common::Result;
use datafusion_cuda::CsvFiles;
use futures::stream::BoxStream;

pub use advice::plainer_error;
pub use capitals::without_capitals;
pub use format::{add_formats, checked_format};
pub use paths::add_path_tables;
pub use stock::{stock_execution_plan, stock_logical_plan};

use sample::{Inferred, Layout, Quota, Sample};
use source::Scan;
use text::TextFile;

type Batches = BoxStream<'static, Result<RecordBatch>>;

/// One format, with the user's options.
#[async_trait]
trait Reader: Debug + Send + Sync {
    /// The number of records to infer the schema from, if the user has set it.
    fn stated_records(&self) -> Option<usize>;

    async fn sample(&self, file: &TextFile, quota: Quota) -> Result<Sample>;

    /// It may rename their columns, so that the same have one name.
    fn compare(&self, samples: &mut [(TextFile, Sample)]) -> Layout;

    /// Whether a scan may split a file into byte ranges.
    fn can_split(&self) -> bool;

    /// Those of a table with these columns, if the device may parse some.
    fn device_files(
        &self,
        _table: &Fields,
        _inferred: &Arc<Inferred>,
    ) -> Option<Arc<dyn CsvFiles>> {
        None
    }

    /// The projected columns of the records that start in `range`, or of all records.
    async fn read(
        &self,
        file: &TextFile,
        range: Option<Range<u64>>,
        scan: &Scan,
    ) -> Result<Batches>;
}
