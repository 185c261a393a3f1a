//! Says which of a table's CSV files the device may parse, as this reader would give the same rows.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{DataType, FieldRef, Fields};
use datafusion::common::Result;
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use datafusion::object_store::{ObjectMeta, ObjectStore};
use datafusion_cuda::{CsvFiles, CsvLayout};
use indexmap::IndexSet;

use super::cells::{Cells, MISSING, Spelling};
use super::dialect::reader;
use super::records::{is_blank, looks_like_totals};
use super::{Csv, respelt};
use crate::files::sample::Inferred;
use crate::files::text::{TextFile, spawn_blocking};

#[derive(Debug)]
pub struct DeviceFiles {
    pub csv: Csv,
    pub table: Fields,
    pub inferred: Arc<Inferred>,
}

impl DeviceFiles {
    fn is_spelt_plainly(&self, field: &FieldRef) -> bool {
        use Spelling::*;
        let cells = self.inferred.cells.get(field.name());
        let is_plain = |spelling: &Spelling| {
            matches!(spelling, Boolean | Integer | Float | Time(None, _))
                && spelling.data_type() == *field.data_type()
        };
        cells.and_then(Cells::rival_formats).is_none()
            && (matches!(field.data_type(), DataType::Utf8 | DataType::Null)
                || cells.and_then(Cells::spelling).is_some_and(is_plain))
    }
}

#[async_trait]
impl CsvFiles for DeviceFiles {
    async fn layout(
        &self,
        store: &Arc<dyn ObjectStore>,
        file: &ObjectMeta,
    ) -> Result<Option<CsvLayout>> {
        let file = TextFile::new(store, file.clone(), FileCompressionType::UNCOMPRESSED);
        let (csv, mut start) = (self.csv.clone(), file.start().await?);
        if !start.is_plain {
            return Ok(None);
        }
        let dialect = spawn_blocking(move || csv.dialect(&mut start)).await?;
        let known = IndexSet::from_iter(self.table.iter().map(|field| field.name().clone()));
        let names = IndexSet::<String>::from_iter(respelt(dialect.names, &known));
        let has_header = self.csv.options.has_header == Some(true);
        let is_ordinary = names == known
            && dialect.width == self.table.len()
            && dialect.skipped == usize::from(has_header)
            && !dialect.is_padded;
        let position = |field: &FieldRef| {
            names
                .get_index_of(field.name())
                .filter(|_| self.is_spelt_plainly(field))
        };
        Ok(is_ordinary.then(|| CsvLayout {
            delimiter: dialect.delimiter,
            quote: self.csv.options.quote,
            has_header,
            can_split: dialect.can_split,
            positions: self.table.iter().map(position).collect(),
            missing: &MISSING,
        }))
    }

    fn may_end_with(&self, layout: &CsvLayout, row: &[u8]) -> bool {
        let record = reader(&self.csv.options, layout.delimiter, row)
            .into_byte_records()
            .next();
        matches!(record, Some(Ok(record)) if !is_blank(&record) && !looks_like_totals(&record))
    }
}
