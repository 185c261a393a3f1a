//! Writes Parquet files in chosen and in random ways.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Schema;
use datafusion::parquet::arrow::{ArrowSchemaConverter, ArrowWriter};
use datafusion::parquet::basic::{Compression, Encoding, Type};
use datafusion::parquet::file::properties::{
    WriterProperties, WriterPropertiesBuilder, WriterVersion,
};
use datafusion::prelude::ParquetReadOptions;
use rand::prelude::*;

use super::{Result, Run, Session, ensure};

pub const VERSIONS: [WriterVersion; 2] = [WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0];
/// A column whose type does not have the chosen one is plain.
pub const ENCODINGS: [Encoding; 7] = [
    Encoding::PLAIN,
    Encoding::RLE_DICTIONARY,
    Encoding::RLE,
    Encoding::DELTA_BINARY_PACKED,
    Encoding::DELTA_LENGTH_BYTE_ARRAY,
    Encoding::DELTA_BYTE_ARRAY,
    Encoding::BYTE_STREAM_SPLIT,
];

pub fn codecs() -> [Compression; 7] {
    use Compression::*;
    [
        UNCOMPRESSED,
        SNAPPY,
        LZ4_RAW,
        LZ4,
        ZSTD(Default::default()),
        GZIP(Default::default()),
        BROTLI(Default::default()),
    ]
}

/// Properties that give each column of `schema` the encoding that `choose` says, where its type has that.
pub fn encoded(
    schema: &Schema,
    mut choose: impl FnMut() -> Encoding,
) -> Result<WriterPropertiesBuilder> {
    use {Encoding::*, Type::*};
    let mut properties = WriterProperties::builder()
        .set_dictionary_enabled(false)
        .set_encoding(PLAIN);
    for column in ArrowSchemaConverter::new().convert(schema)?.columns() {
        let (path, encoding) = (column.path().clone(), choose());
        properties = match (encoding, column.physical_type()) {
            (RLE_DICTIONARY, _) => properties.set_column_dictionary_enabled(path, true),
            (RLE, BOOLEAN)
            | (DELTA_BINARY_PACKED, INT32 | INT64)
            | (DELTA_LENGTH_BYTE_ARRAY, BYTE_ARRAY)
            | (DELTA_BYTE_ARRAY, BYTE_ARRAY | FIXED_LEN_BYTE_ARRAY)
            | (BYTE_STREAM_SPLIT, INT32 | INT64 | FLOAT | DOUBLE | FIXED_LEN_BYTE_ARRAY) => {
                properties.set_column_encoding(path, encoding)
            }
            _ => properties,
        };
    }
    Ok(properties)
}

/// Any encodings, codec and version, with pages and row groups of any size for so many `rows`.
pub fn any_way(
    schema: &Schema,
    rows: usize,
    random: &mut StdRng,
) -> Result<WriterPropertiesBuilder> {
    let properties = encoded(schema, || {
        [
            ENCODINGS[random.random_range(0..ENCODINGS.len())],
            Encoding::RLE_DICTIONARY,
        ][random.random_range(0..2)]
    })?;
    let [group_rows, page_rows] =
        [5, 20].map(|most| rows.div_ceil(random.random_range(1..=most)).max(1));
    Ok(properties
        .set_compression(codecs()[[random.random_range(0..7), 1, 2, 4][random.random_range(0..4)]])
        .set_writer_version(VERSIONS[random.random_range(0..2)])
        .set_max_row_group_row_count(Some(group_rows))
        .set_data_page_row_count_limit(page_rows)
        .set_write_batch_size(page_rows.min(1024))
        .set_dictionary_page_size_limit([200, 1 << 20][random.random_range(0..2)]))
}

pub fn write(
    path: &Path,
    schema: &Schema,
    batches: &[RecordBatch],
    properties: WriterPropertiesBuilder,
) -> Result {
    std::fs::create_dir_all(path.parent().ok_or("a file has no folder")?)?;
    let mut writer = ArrowWriter::try_new(
        File::create(path)?,
        schema.clone().into(),
        Some(properties.build()),
    )?;
    batches.iter().try_for_each(|batch| writer.write(batch))?;
    Ok(writer.close().map(drop)?)
}

/// Waits until files that were just written are old enough to be cached.
pub async fn settle() {
    tokio::time::sleep(Duration::from_millis(50)).await;
}

impl Session {
    /// Writes the rows of `sql`, in their order.
    pub async fn write_parquet(
        &self,
        sql: &str,
        path: &Path,
        properties: WriterPropertiesBuilder,
    ) -> Result {
        let mut state = self.stock_state();
        state.config_mut().options_mut().execution.target_partitions = 1;
        let run = Run::new(&state, self.ctx.sql(sql).await?.into_unoptimized_plan()).await?;
        write(path, &run.plan.schema(), &run.batches, properties)
    }

    pub async fn register_parquet(&self, name: &str, path: &Path) -> Result {
        self.ctx.deregister_table(name)?;
        Ok(self
            .ctx
            .register_parquet(name, path.to_string_lossy(), ParquetReadOptions::new())
            .await?)
    }
}

impl Run {
    /// Checks that the device decoded row groups, and DataFusion's reader none.
    pub fn ensure_decoded(&self) -> Result {
        let on_host = self.metric("row_groups_on_host")
            + self.metric("strategy_stock_scan")
            + self.count("DataSourceExec");
        ensure!(on_host == 0, "the CPU read pages in\n{self}");
        self.ensure_counted(&["row_groups_decoded"])
    }

    /// Checks also that the host inflated no page.
    pub fn ensure_inflated(&self) -> Result {
        let on_host = self.metric("chunks_inflated_on_host");
        ensure!(on_host == 0, "the CPU inflated pages in\n{self}");
        self.ensure_decoded()
    }
}
