//! One file of a scan: the row groups that are to be read, and how each column is.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, FieldRef, SchemaRef, TimeUnit};
use datafusion::common::stats::Precision::Exact;
use datafusion::common::{Result, ScalarValue, exec_datafusion_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::{
    Int96Coercer, ParquetAccessPlan, RowGroupAccessPlanFilter, apply_file_schema_type_coercions,
};
use datafusion::datasource::physical_plan::{FileSource, ParquetFileMetrics};
use datafusion::parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use datafusion::parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use datafusion::physical_expr_common::physical_expr::snapshot_generation;
use parking_lot::Mutex;

use super::format::Format;
use super::index::{Excerpt, Selection};
use super::nested::{Leaf, Node};
use super::steering::{Adapter, Origin, access};
use super::{Files, Place};
use crate::cache::{FileVersion, SegmentId, Variant};
use crate::codegen::Expr;
use crate::source::projection::Projection;

/// Larger row groups are left to DataFusion's reader.
const MOST_GROUP_ROWS: usize = 1 << 27;
/// So are those with more values in the lists of one column.
const MOST_GROUP_VALUES: i64 = 1 << 31;

#[derive(Clone)]
pub(super) enum Reading {
    /// The device decodes the file's column of this number.
    Pages(usize, Format),
    /// It decodes these leaves, and puts them together.
    Nested(Arc<Node>, Vec<Leaf>),
    Constant(ScalarValue),
    /// The place of each row in the file.
    RowNumbers,
    /// DataFusion's reader has to convert it.
    Stock,
}

pub(super) struct File {
    pub place: Place,
    pub footer: Arc<ParquetMetaData>,
    /// The types in which the file is read.
    pub schema: SchemaRef,
    /// The row groups that statistics do not rule out. None is empty.
    pub groups: Vec<usize>,
    pub columns: Vec<Reading>,
    /// Its version, and the number of each column in that, unless it cannot be cached.
    pub cached_as: Option<(Arc<FileVersion>, Vec<u32>)>,
    /// Those of the groups that are read in part. A file that is cached has none.
    pub selections: HashMap<usize, Selection>,
    constants: HashMap<String, ScalarValue>,
    /// The generation of the dynamic filters, and the groups that it has left.
    left: Mutex<Option<(u64, Vec<usize>)>>,
}

/// The columns that have one value in the file, by its path or by its statistics. DataFusion reads none of them.
fn constants(table: &Files, file: &PartitionedFile) -> HashMap<String, ScalarValue> {
    let config = table.parts().0;
    let of_path = config
        .table_partition_cols()
        .iter()
        .zip(file.partition_values.iter().cloned());
    let mut constants =
        HashMap::from_iter(of_path.map(|(field, value)| (field.name().clone(), value)));
    let Some(statistics) = &file.statistics else {
        return constants;
    };
    for (field, column) in config
        .file_schema()
        .fields()
        .iter()
        .zip(&statistics.column_statistics)
    {
        let value = match (&column.min_value, &column.max_value, column.null_count) {
            (Exact(least), Exact(greatest), Exact(0)) if least == greatest && !least.is_null() => {
                least.cast_to(field.data_type())
            }
            (_, _, nulls @ Exact(_)) if nulls == statistics.num_rows => {
                ScalarValue::try_new_null(field.data_type())
            }
            _ => continue,
        };
        constants.extend(value.map(|value| (field.name().clone(), value)));
    }
    constants
}

/// The file's own schema, with the changes of type that Arrow's reader makes for the table.
fn physical_schema(table: &Files, footer: &Arc<ParquetMetaData>) -> Result<SchemaRef> {
    let ((config, source), options) = (table.parts(), ArrowReaderOptions::new());
    let own =
        Arc::clone(ArrowReaderMetadata::try_new(Arc::clone(footer), options.clone())?.schema());
    let mut schema = apply_file_schema_type_coercions(config.file_schema(), &own)
        .map_or_else(|| Arc::clone(&own), Arc::new);
    let settings = &source.table_parquet_options().global;
    if let Some(name) = &settings.coerce_int96 {
        let units = [
            ("s", TimeUnit::Second),
            ("ms", TimeUnit::Millisecond),
            ("us", TimeUnit::Microsecond),
            ("ns", TimeUnit::Nanosecond),
        ];
        let unit = units.iter().find(|unit| unit.0.eq_ignore_ascii_case(name));
        let unit = unit
            .ok_or_else(|| exec_datafusion_err!("INT96 has no unit {name:?}"))?
            .1;
        let coercer = Int96Coercer::new(footer.file_metadata().schema_descr(), &schema, &unit);
        let coerced = coercer
            .with_timezone(settings.coerce_int96_tz.as_deref().map(Into::into))
            .coerce();
        schema = coerced.map_or(schema, Arc::new);
    }
    if !Arc::ptr_eq(&schema, &own) {
        ArrowReaderMetadata::try_new(Arc::clone(footer), options.with_schema(Arc::clone(&schema)))?;
    }
    Ok(schema)
}

impl fmt::Debug for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.place.fmt(f)
    }
}

impl File {
    /// What planning made of the same footer and version, or else a new one.
    pub fn open(
        table: &Files,
        place: &Place,
        footer: Arc<ParquetMetaData>,
        version: Option<Arc<FileVersion>>,
    ) -> Result<Arc<Self>> {
        let is_same = |file: &&Arc<Self>| {
            file.place == *place
                && Arc::ptr_eq(&file.footer, &footer)
                && file.cached_as.as_ref().map(|own| Arc::as_ptr(&own.0))
                    == version.as_ref().map(Arc::as_ptr)
        };
        match table.sampled.iter().find(is_same) {
            Some(file) => Ok(Arc::clone(file)),
            None => Self::new(table, place, footer, version).map(Arc::new),
        }
    }

    pub fn new(
        table: &Files,
        place: &Place,
        footer: Arc<ParquetMetaData>,
        version: Option<Arc<FileVersion>>,
    ) -> Result<Self> {
        if footer
            .row_groups()
            .iter()
            .any(|group| group.num_rows() < 0 || group.num_columns() == 0)
        {
            return Err(exec_datafusion_err!("a row group is damaged"));
        }
        let (plan, selections) = access(table.listed(place), &footer)?;
        let mut groups = RowGroupAccessPlanFilter::new(plan);
        if let Some(range) = &place.range {
            groups.prune_by_range(footer.row_groups(), range);
        }
        let mut file = Self {
            place: place.clone(),
            schema: physical_schema(table, &footer)?,
            groups: groups
                .row_group_indexes()
                .filter(|group| footer.row_group(*group).num_rows() > 0)
                .filter(|group| selections.get(group).is_none_or(|own| !own.rows.is_empty()))
                .collect(),
            footer,
            columns: Vec::new(),
            cached_as: None,
            selections,
            constants: constants(table, table.listed(place)),
            left: Mutex::default(),
        };
        if let Some(predicate) = &table.predicate {
            file.groups = file.groups_for(table, predicate)?;
        }
        let (Projection { leaves, schema }, origins) = (&table.projection, file.origins(table)?);
        let columns = leaves.iter().zip(schema.fields()).zip(&origins);
        file.columns = columns
            .clone()
            .map(|((leaf, field), origin)| {
                let reading = match origin {
                    None => Some(Reading::RowNumbers),
                    Some(Origin::Column(root)) => file.reading(root, &leaf.keys, field),
                    Some(Origin::Constant(value)) => (leaf.keys.is_empty()
                        && value.data_type() == *field.data_type()
                        && (field.is_nullable() || !value.is_null()))
                    .then(|| Reading::Constant(value.clone())),
                    Some(Origin::Computed) => None,
                };
                reading
                    .filter(|_| !field.data_type().is_null())
                    .unwrap_or(Reading::Stock)
            })
            .collect();
        let (settings, whole) = (
            &table.parts().1.table_parquet_options().global,
            table.parts().1.table_schema().table_schema(),
        );
        let is_whole = file.selections.is_empty()
            && !origins
                .iter()
                .any(|it| matches!(it, Some(Origin::Computed)));
        file.cached_as = version.filter(|_| is_whole).map(|version| {
            let numbers = columns.map(|((leaf, field), origin)| {
                let (name, constant) = match origin {
                    Some(Origin::Column(name)) => (name, None),
                    Some(Origin::Constant(value)) => {
                        (whole.field(leaf.root).name(), Some(value.clone()))
                    }
                    // No constant of their type is that.
                    _ => (field.name(), Some("row numbers".into())),
                };
                version.number(Variant {
                    name: name.clone(),
                    keys: leaf.keys.clone(),
                    data_type: field.data_type().clone(),
                    is_nullable: field.is_nullable(),
                    constant,
                    int96: [
                        settings.coerce_int96.clone(),
                        settings.coerce_int96_tz.clone(),
                    ],
                })
            });
            let numbers = numbers.collect();
            (version, numbers)
        });
        Ok(file)
    }

    /// That of the root of each of the scan's columns. The rows' numbers have none.
    fn origins(&self, table: &Files) -> Result<Vec<Option<Origin>>> {
        let (config, schema) = (table.parts().0, table.parts().1.table_schema());
        // DataFusion asks no adapter if there is no predicate, and the file has the table's columns.
        let is_asked = table.parts().1.filter().is_some() || *config.file_schema() != self.schema;
        let adapter = config
            .expr_adapter_factory
            .as_ref()
            .filter(|_| is_asked)
            .map(|_| Adapter::new(table, &self.schema, &self.constants));
        let adapter = adapter.transpose()?;
        let origins = table.projection.leaves.iter().map(|leaf| {
            let Some(root) = schema
                .schema_without_virtual_columns()
                .fields()
                .get(leaf.root)
            else {
                return Ok(None);
            };
            Ok(Some(match &adapter {
                Some(adapter) => adapter.origin(root.name(), leaf.root)?,
                None => self
                    .constant(root)
                    .map_or_else(|| Origin::Column(root.name().clone()), Origin::Constant),
            }))
        });
        origins.collect()
    }

    /// The one value of the column `field`, if the file lacks it or has only that.
    fn constant(&self, field: &FieldRef) -> Option<ScalarValue> {
        let is_lacking = self.schema.column_with_name(field.name()).is_none();
        let null = || is_lacking.then(|| ScalarValue::try_new_null(field.data_type()).ok())?;
        self.constants.get(field.name()).cloned().or_else(null)
    }

    /// That of the `field` that `keys` pick from the structs of the column `root`, if this file has it in that type.
    fn reading(&self, root: &str, keys: &[ScalarValue], field: &FieldRef) -> Option<Reading> {
        let (mut own, mut path, mut definition) =
            (self.schema.column_with_name(root)?.1, vec![root], 0);
        for key in keys {
            let DataType::Struct(fields) = own.data_type() else {
                return None;
            };
            definition += u32::from(own.is_nullable());
            own = fields.find(key.try_as_str()??)?.1;
            path.push(own.name());
        }
        if own.data_type() != field.data_type() {
            return None;
        }
        let stored = self
            .footer
            .file_metadata()
            .schema_descr()
            .columns()
            .iter()
            .enumerate();
        let mut stored =
            stored.filter(|(_, leaf)| leaf.path().parts().iter().take(path.len()).eq(&path));
        if !own.data_type().is_nested() {
            let (number, leaf) = stored.next()?;
            return Some(Reading::Pages(
                number,
                Format::of(leaf, own.data_type()).filter(|format| format.repetitions == 0)?,
            ));
        }
        let mut leaves = Vec::new();
        let node = Node::of(own, [definition, 0], &mut stored, &mut leaves)?;
        (stored.next().is_none() && (field.is_nullable() || !node.may_be_null()))
            .then(|| Reading::Nested(Arc::new(node), leaves))
    }

    /// Whether its nested columns can be decoded together with those of `other`.
    pub fn nests_like(&self, other: &Self) -> bool {
        self.columns
            .iter()
            .zip(&other.columns)
            .all(|both| match both {
                (Reading::Nested(own, _), Reading::Nested(other, _)) => own == other,
                (Reading::Nested(..), _) | (_, Reading::Nested(..)) => false,
                _ => true,
            })
    }

    /// The same file, of which only the `selections` of some groups are read.
    pub fn with_selections(&self, selections: HashMap<usize, Selection>) -> Self {
        let mut groups = self.groups.clone();
        groups.retain(|group| selections.get(group).is_none_or(|own| !own.rows.is_empty()));
        Self {
            place: self.place.clone(),
            footer: Arc::clone(&self.footer),
            schema: Arc::clone(&self.schema),
            groups,
            columns: self.columns.clone(),
            cached_as: None,
            selections,
            constants: self.constants.clone(),
            left: Mutex::default(),
        }
    }

    /// A `predicate` on the table, in the terms of the file's own schema.
    pub fn adapted(&self, table: &Files, predicate: &Expr) -> Result<Expr> {
        Adapter::new(table, &self.schema, &self.constants)?.adapted(predicate)
    }

    /// Those of its groups whose statistics leave it open that a row passes `predicate`.
    fn groups_for(&self, table: &Files, predicate: &Expr) -> Result<Vec<usize>> {
        let (source, predicate) = (table.parts().1, self.adapted(table, predicate)?);
        let Some(pruning) = table
            .pruning(predicate, &self.schema)
            .filter(|_| source.table_parquet_options().global.pruning)
        else {
            return Ok(self.groups.clone());
        };
        let mut plan = ParquetAccessPlan::new_none(self.footer.num_row_groups());
        self.groups.iter().for_each(|group| plan.scan(*group));
        let (mut groups, metrics) = (
            RowGroupAccessPlanFilter::new(plan),
            ParquetFileMetrics::new(0, "", &Default::default()),
        );
        groups.prune_by_statistics(
            &self.schema,
            self.footer.file_metadata().schema_descr(),
            self.footer.row_groups(),
            &pruning,
            &metrics,
        );
        Ok(groups.row_group_indexes().collect())
    }

    /// Whether the scan's dynamic filters, as they are now, rule out `group`.
    pub fn is_ruled_out(&self, table: &Files, group: usize) -> bool {
        let Some(predicate) = &table.dynamic else {
            return false;
        };
        let (generation, mut left) = (snapshot_generation(predicate), self.left.lock());
        left.take_if(|left| left.0 != generation);
        let prune = || {
            (
                generation,
                self.groups_for(table, predicate)
                    .unwrap_or_else(|_| self.groups.clone()),
            )
        };
        left.get_or_insert_with(prune)
            .1
            .binary_search(&group)
            .is_err()
    }

    /// Those that are read of `group`.
    pub fn rows(&self, group: usize) -> usize {
        let all = self.footer.row_group(group).num_rows() as usize;
        self.selections
            .get(&group)
            .map_or(all, Selection::row_count)
    }

    /// The values, null or not, that are read of a `chunk` of `group`.
    pub fn values(&self, group: usize, chunk: &ColumnChunkMetaData) -> usize {
        match chunk.column_descr().max_rep_level() {
            0 => self.rows(group),
            _ => chunk.num_values().clamp(0, MOST_GROUP_VALUES) as usize,
        }
    }

    /// The rows that its selections leave out.
    pub fn skipped_rows(&self) -> usize {
        let skipped =
            |group: &usize| self.footer.row_group(*group).num_rows() as usize - self.rows(*group);
        self.selections
            .keys()
            .map(skipped)
            .fold(0, usize::saturating_add)
    }

    /// What is read of a column that the device decodes, unless all of its chunk is.
    pub fn excerpt(&self, group: usize, column: usize) -> Option<&Excerpt> {
        self.selections.get(&group)?.excerpts.get(&column)
    }

    pub fn id(&self, group: usize, column: usize) -> Option<SegmentId> {
        let (version, numbers) = self.cached_as.as_ref()?;
        Some(SegmentId::of_row_group(version, numbers[column], group))
    }

    /// The chunks that the device decodes for one of the scan's columns.
    pub fn chunks(
        &self,
        group: usize,
        column: usize,
    ) -> impl Iterator<Item = &ColumnChunkMetaData> {
        let (flat, leaves) = match &self.columns[column] {
            Reading::Pages(leaf, _) => (Some(*leaf), &[][..]),
            Reading::Nested(_, leaves) => (None, &leaves[..]),
            Reading::Constant(_) | Reading::RowNumbers | Reading::Stock => (None, &[][..]),
        };
        let numbers = flat
            .into_iter()
            .chain(leaves.iter().map(|leaf| leaf.number));
        numbers.filter_map(move |number| self.footer.row_group(group).columns().get(number))
    }

    /// Where `chunk` lies, if it lies in the file.
    pub fn chunk_bytes(&self, table: &Files, chunk: &ColumnChunkMetaData) -> Option<Range<u64>> {
        let start = chunk
            .dictionary_page_offset()
            .unwrap_or(chunk.data_page_offset());
        let start = u64::try_from(start).ok()?;
        let end = start + u64::try_from(chunk.compressed_size()).ok()?;
        (start < end && end <= table.listed(&self.place).object_meta.size).then_some(start..end)
    }

    /// The bytes to read for each of `columns` that has pages, unless DataFusion's reader must give the group.
    pub fn ranges(
        &self,
        table: &Files,
        group: usize,
        columns: &[usize],
    ) -> Option<Vec<Range<u64>>> {
        let stored = columns.iter().filter(|column| {
            !matches!(
                self.columns[**column],
                Reading::Constant(_) | Reading::RowNumbers
            )
        });
        // A provider's selection has no excerpts.
        if self
            .selections
            .get(&group)
            .is_some_and(|own| own.excerpts.is_empty())
        {
            return None;
        }
        let (mut ranges, mut rows) = (Vec::new(), self.rows(group));
        for column in stored {
            match self.excerpt(group, *column) {
                Some(excerpt) => {
                    ranges.extend_from_slice(&excerpt.bytes);
                    rows = rows.max(excerpt.rows);
                }
                None if matches!(self.columns[*column], Reading::Stock) => return None,
                None => {
                    for chunk in self.chunks(group, *column) {
                        let is_countable = (0..=MOST_GROUP_VALUES).contains(&chunk.num_values());
                        ranges.push(self.chunk_bytes(table, chunk).filter(|_| is_countable)?);
                    }
                }
            }
        }
        (rows <= MOST_GROUP_ROWS).then_some(ranges)
    }
}
