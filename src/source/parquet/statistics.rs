//! Estimates a scan's work from a few of the footers that planning has read anyway.

use std::sync::Arc;

use datafusion::common::{ColumnStatistics, ScalarValue};
use datafusion::datasource::physical_plan::parquet::metadata::CachedParquetMetaData;
use datafusion::parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use datafusion::parquet::arrow::parquet_column;
use datafusion::parquet::basic::Compression;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::split_conjunction;
use datafusion::physical_expr::utils::{LiteralGuarantee, collect_columns};

use super::file::{File, Reading};
use super::inflate::Codec;
use super::{Files, Place};
use crate::cache::FileVersion;
use crate::codegen::Expr;
use crate::column::{Kind, Range};
use crate::source::scan::{ScanColumn, ScanStatistics, Surroundings, Work, sample};

const SAMPLED_FILES: usize = 3;
const SAMPLED_GROUPS: usize = 8;
/// The nanoseconds that one Xeon core takes to read a byte, to stage it, and to decode a value.
const READING: f64 = 0.35;
const STAGING: f64 = 0.25;
const DECODING: f64 = 4.7;
/// With no footer at hand: the stored bytes of a value, and how many times it grows when it is inflated.
const GUESSED_VALUE_BYTES: f64 = 4.;
const GUESSED_GROWTH: f64 = 1.5;
/// Text of fewer inflated bytes than this a row is taken to be dictionary codes.
const CODE_BYTES: f64 = 4.;
/// A page index leaves about so much of a row group in which a predicate's range ends.
const EDGE_SHARE: f64 = 0.1;
/// A Bloom filter of so many bytes is for a column whose values are each in few row groups.
const SELECTIVE_BLOOM_BYTES: i32 = 16 << 10;

/// The work on a column of so many stored and inflated bytes, and `values`.
fn work(compression: Compression, [stored, inflated, values]: [f64; 3]) -> Work {
    let inflating = inflated
        * match compression {
            Compression::UNCOMPRESSED => 0.,
            Compression::LZ4 | Compression::LZ4_RAW => 0.7,
            Compression::SNAPPY | Compression::ZSTD(_) => 1.5,
            _ => 4.,
        };
    let (own, link_bytes) = if Codec::takes(compression) {
        (0., stored)
    } else {
        (inflating, inflated)
    };
    Work {
        stock: READING * stored + inflating + DECODING * values,
        staging: READING * stored + own + STAGING * link_bytes,
        link_bytes,
        decoded_bytes: inflated,
    }
}

/// What a value of a nested column takes, beside its inflated page.
const NESTED_VALUE_BYTES: f64 = 4.;

fn range_of(statistics: &ColumnStatistics) -> Option<Range> {
    let number = |value: &ScalarValue| {
        let (kind, data) = (
            Kind::of(&value.data_type())?,
            value.to_array().ok()?.to_data(),
        );
        let all = kind
            .range()
            .filter(|_| data.data_type().is_primitive() && !value.is_null())?;
        let mut bytes = [0; 16];
        bytes[16 - kind.bytes()..].copy_from_slice(data.buffers()[0].get(..kind.bytes())?);
        let unused = 128 - 8 * kind.bytes();
        Some(if all.least < 0 {
            i128::from_le_bytes(bytes) >> unused
        } else {
            (u128::from_le_bytes(bytes) >> unused) as i128
        })
    };
    let range = Range::new(
        number(statistics.min_value.get_value()?)?,
        number(statistics.max_value.get_value()?)?,
    );
    (range.least <= range.greatest).then_some(range)
}

impl Files {
    fn size(&self, place: &Place) -> f64 {
        let size = self.listed(place).object_meta.size as f64;
        place
            .range
            .as_ref()
            .map_or(size, |range| size.min((range.end - range.start) as f64))
            .max(1.)
    }

    /// A file whose footer is in memory.
    fn at_hand(&self, place: &Place, surroundings: &Surroundings) -> Option<File> {
        let (runtime, url, meta) = (
            surroundings.runtime?,
            &self.parts().0.object_store_url,
            &self.listed(place).object_meta,
        );
        let version = FileVersion::listed(url, meta);
        let footer = version
            .as_ref()
            .and_then(|version| Arc::clone(version.footer.get()?).downcast().ok())
            .or_else(|| {
                let entry = runtime
                    .cache_manager
                    .get_file_metadata_cache()
                    .get(&meta.location)
                    .filter(|entry| entry.is_valid_for(meta))?;
                entry
                    .file_metadata
                    .as_any()
                    .downcast_ref()
                    .map(CachedParquetMetaData::parquet_metadata)
                    .cloned()
            });
        File::new(self, place, footer?, version).ok()
    }

    pub(super) fn sample_at_hand(&self, surroundings: &Surroundings) -> Vec<Arc<File>> {
        sample(&self.files, SAMPLED_FILES)
            .filter_map(|place| self.at_hand(place, surroundings).map(Arc::new))
            .collect()
    }

    pub(super) fn statistics(&self, surroundings: &Surroundings) -> ScanStatistics {
        let (config, size) = (
            self.parts().0,
            self.files.iter().map(|place| self.size(place)).sum::<f64>(),
        );
        let files = &self.sampled;
        let groups = Vec::from_iter(
            files
                .iter()
                .flat_map(|file| file.groups.iter().map(move |group| (&**file, *group))),
        );
        let (statistics, width) = (
            config.statistics(),
            config.file_schema().fields().len().max(1) as f64,
        );
        let rows_of = |groups: &mut dyn Iterator<Item = &(&File, usize)>| {
            groups
                .map(|(file, group)| file.rows(*group) as f64)
                .sum::<f64>()
        };
        let scale = size / files.iter().map(|file| self.size(&file.place)).sum::<f64>();
        let (rows, segments) = match (&files[..], statistics.num_rows.get_value()) {
            ([], rows) => (
                rows.map_or(size / width / GUESSED_VALUE_BYTES, |rows| *rows as f64),
                usize::MAX,
            ),
            _ => (
                scale * rows_of(&mut groups.iter()),
                (scale * groups.len() as f64) as usize,
            ),
        };
        let sampled = sample(&groups, SAMPLED_GROUPS);
        let each_row = rows / rows_of(&mut sampled.clone()).max(1.);
        let columns = self
            .projection
            .schema
            .fields()
            .iter()
            .enumerate()
            .map(|(column, field)| {
                let (mut sizes, mut compression) = ([0.; 3], Compression::SNAPPY);
                for (chunk, rows) in sampled.clone().flat_map(|(file, group)| {
                    file.chunks(*group, column)
                        .map(|chunk| (chunk, file.values(*group, chunk)))
                }) {
                    let own = [
                        chunk.compressed_size(),
                        chunk.uncompressed_size(),
                        rows as i64,
                    ];
                    sizes
                        .iter_mut()
                        .zip(own)
                        .for_each(|(size, own)| *size += each_row * own.max(0) as f64);
                    compression = chunk.compression();
                }
                let is_stock = files
                    .iter()
                    .any(|file| matches!(file.columns[column], Reading::Stock));
                if files.is_empty() || is_stock {
                    sizes = [
                        GUESSED_VALUE_BYTES,
                        GUESSED_VALUE_BYTES * GUESSED_GROWTH,
                        1.,
                    ]
                    .map(|size| size * rows);
                }
                let (mut work, kind) = (
                    work(compression, sizes),
                    Kind::of(field.data_type()).unwrap_or(Kind::Text),
                );
                if is_stock {
                    work.staging = work.stock + Work::of_upload(rows * kind.bytes() as f64).staging;
                }
                let range = statistics
                    .column_statistics
                    .get(self.projection.leaves[column].root)
                    .and_then(range_of);
                let ids = sampled
                    .clone()
                    .map(|(file, group)| file.id(*group, column))
                    .collect::<Option<Vec<_>>>();
                let known = surroundings
                    .cache
                    .zip(ids.as_ref())
                    .filter(|(_, ids)| !ids.is_empty());
                let cached = known.and_then(|(cache, ids)| cache.layout(field, ids));
                let is_encoded =
                    cached.is_some() || known.is_some_and(|(cache, ids)| cache.has(field, ids));
                let row_bytes = match (kind, range, sizes[1] / rows.max(1.)) {
                    _ if field.data_type().is_nested() => {
                        kind.bytes() as f64
                            + (sizes[1] + NESTED_VALUE_BYTES * sizes[2]) / rows.max(1.)
                    }
                    // If that is too little, the load gives up, and the next query has the footer.
                    (Kind::Text, ..) if files.is_empty() => CODE_BYTES,
                    (Kind::Text, _, inflated) if inflated < CODE_BYTES => inflated.ceil().max(1.),
                    (Kind::Text, _, inflated) => kind.bytes() as f64 + inflated,
                    (_, Some(range), _) if range.bits() <= 64 => {
                        Kind::unsigned(range.bits()).bytes() as f64
                    }
                    _ => kind.bytes() as f64,
                };
                ScanColumn {
                    is_encoded,
                    cached,
                    row_bytes,
                    range,
                    work,
                }
            });
        ScanStatistics {
            rows: rows.min((1_u64 << 48) as f64) as usize,
            segments,
            files: self.files.len(),
            is_decoded: true,
            is_text: false,
            counting: Work::default(),
            stock_share: self.stock_share(files, segments.max(1) as f64),
            pruned_by: self.pruned_by(&groups),
            columns: columns.collect(),
        }
    }

    /// How much of so many `groups` page indexes and Bloom filters leave to read.
    fn stock_share(&self, files: &[Arc<File>], groups: f64) -> f64 {
        let (Some(predicate), Some(file)) = (
            &self.predicate,
            files.iter().find(|file| !file.groups.is_empty()),
        ) else {
            return 1.;
        };
        let (settings, chunks) = (
            &self.parts().1.table_parquet_options().global,
            file.footer.row_group(file.groups[0]).columns(),
        );
        let has_bloom_filter = |test: &LiteralGuarantee| {
            let leaf = parquet_column(
                file.footer.file_metadata().schema_descr(),
                &file.schema,
                test.column.name(),
            );
            leaf.and_then(|leaf| chunks.get(leaf.0)?.bloom_filter_length())
                >= Some(SELECTIVE_BLOOM_BYTES)
        };
        let has_pruned = files
            .iter()
            .any(|file| file.groups.len() < file.footer.num_row_groups())
            || self.files.len()
                < self
                    .parts()
                    .0
                    .file_groups
                    .iter()
                    .map(|group| group.len())
                    .max()
                    .unwrap_or(0);
        if settings.bloom_filter_on_read
            && LiteralGuarantee::analyze(predicate)
                .iter()
                .any(has_bloom_filter)
        {
            1. / groups
        } else if settings.enable_page_index
            && has_pruned
            && chunks[0].column_index_offset().is_some()
        {
            1. - (1. - EDGE_SHARE) * groups.min(2.) / groups
        } else {
            1.
        }
    }

    /// The dynamic filters in whose first key the first and the last of `groups` have no value in common.
    fn pruned_by(&self, groups: &[(&File, usize)]) -> Vec<u64> {
        let (Some(predicate), [first, .., last]) = (&self.dynamic, groups) else {
            return Vec::new();
        };
        let bounds = |(file, group): &(&File, usize), name: &str| {
            let partitions = self.parts().0.table_partition_cols().iter();
            if let Some((_, value)) = partitions
                .zip(&self.listed(&file.place).partition_values)
                .find(|(field, _)| field.name() == name)
            {
                return Some([value.clone(), value.clone()]);
            }
            let converter = StatisticsConverter::try_new(
                name,
                &file.schema,
                file.footer.file_metadata().schema_descr(),
            )
            .ok()?;
            let group = [file.footer.row_group(*group)];
            let [least, greatest] = [
                converter.row_group_mins(group),
                converter.row_group_maxes(group),
            ]
            .map(|array| {
                ScalarValue::try_from_array(&array.ok()?, 0)
                    .ok()
                    .filter(|value| !value.is_null())
            });
            Some([least?, greatest?])
        };
        let is_sorted = |column: &Column| {
            let both = bounds(first, column.name()).zip(bounds(last, column.name()));
            both.is_some_and(|(a, b)| a[1] < b[0] || b[1] < a[0])
        };
        let prunes = |filter: &Expr| {
            filter
                .children()
                .first()
                .is_some_and(|key| collect_columns(key).iter().any(is_sorted))
        };
        split_conjunction(predicate)
            .into_iter()
            .filter(|filter| prunes(filter))
            .filter_map(|filter| filter.expression_id())
            .collect()
    }
}
