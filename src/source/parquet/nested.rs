//! Puts a nested column together from its decoded leaves, by their levels.

use std::ffi::CStr;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::parquet::schema::types::ColumnDescPtr;

use super::format::Format;
use crate::column::nested::{Runs, element_of, structs};
use crate::column::{DeviceBatch, DeviceColumn, Kind, Layout, RowNumbers, StoredColumn};
use crate::device::{Buffer, Parameter, Stream};

pub(super) const LEVELS: &str = "#include \"levels.cuh\"\n";

/// A nested column of a file, or a part of it.
#[derive(Debug, PartialEq)]
pub(super) struct Node {
    data_type: DataType,
    /// The level of definition from which it is not null, and the level of repetition of the list that it lies in.
    definition: u32,
    repetition: u32,
    children: Vec<Node>,
}

/// One of the file's own columns.
#[derive(Clone)]
pub(super) struct Leaf {
    pub number: usize,
    pub format: Format,
    pub field: FieldRef,
}

/// A node's values, with one for each place that its lists have, and one for each list that is empty or null.
pub(super) struct Decoded {
    pub values: StoredColumn,
    /// Those of each value, as `levels.cuh` has them.
    pub levels: Arc<DeviceColumn>,
    pub count: usize,
}

impl Node {
    /// That of `field`, below nodes of these `levels` of definition and repetition. It takes its own from the `stored`
    /// columns, and adds them to `leaves`. There is none unless the device decodes them all, and they have the levels that Arrow's type implies.
    pub fn of<'a>(
        field: &Field,
        [definition, repetition]: [u32; 2],
        stored: &mut impl Iterator<Item = (usize, &'a ColumnDescPtr)>,
        leaves: &mut Vec<Leaf>,
    ) -> Option<Self> {
        let (data_type, definition) = (
            field.data_type(),
            definition + u32::from(field.is_nullable()),
        );
        let children = if let DataType::Struct(fields) = data_type {
            let field =
                |field: &FieldRef| Self::of(field, [definition, repetition], stored, leaves);
            fields.iter().map(field).collect::<Option<_>>()?
        } else if let Some(element) = element_of(data_type) {
            vec![Self::of(
                element,
                [definition + 1, repetition + 1],
                stored,
                leaves,
            )?]
        } else {
            let (number, column) = stored.next()?;
            let format = Format::of(column, data_type)?;
            let fits = [format.valid_level, format.repetitions] == [definition, repetition]
                && definition <= u8::MAX.into();
            leaves.push(fits.then(|| Leaf {
                number,
                format: Format {
                    keeps_levels: true,
                    ..format
                },
                field: Arc::new(field.clone().with_nullable(true)),
            })?);
            Vec::new()
        };
        Some(Self {
            data_type: data_type.clone(),
            definition,
            repetition,
            children,
        })
    }

    pub fn may_be_null(&self) -> bool {
        self.definition > 0
    }

    /// Its column of `field`, with so many `rows`, from its own of the decoded `leaves`, unless their levels are damaged.
    pub fn column(
        &self,
        stream: &Stream,
        (field, rows): (&Field, usize),
        leaves: &mut impl Iterator<Item = Decoded>,
    ) -> Result<Option<StoredColumn>> {
        let status = stream.zeroed(size_of::<u32>())?;
        let Some(Decoded { values, count, .. }) = self.assembled(stream, leaves, &status)? else {
            return Ok(None);
        };
        if count != rows || stream.read::<u32>(&status)? != 0 {
            return Ok(None);
        }
        let shared = || internal_datafusion_err!("a new column is shared");
        let DeviceColumn {
            values: views,
            validity,
            ..
        } = Arc::into_inner(values.column).ok_or_else(shared)?;
        let column = Arc::new(DeviceColumn {
            layout: Layout::of(field.data_type(), Kind::Text, field.is_nullable()),
            values: views,
            validity: validity.filter(|_| self.may_be_null()),
        });
        Ok(Some(StoredColumn { column, ..values }))
    }

    fn assembled(
        &self,
        stream: &Stream,
        leaves: &mut impl Iterator<Item = Decoded>,
        status: &Buffer,
    ) -> Result<Option<Decoded>> {
        if self.children.is_empty() {
            return Ok(leaves.next());
        }
        let children = self
            .children
            .iter()
            .map(|child| child.assembled(stream, leaves, status));
        let Some(mut children) = children.collect::<Result<Option<Vec<_>>>>()? else {
            return Ok(None);
        };
        let DataType::Struct(fields) = &self.data_type else {
            return self.lists(stream, children.remove(0), status).map(Some);
        };
        let (levels, count) = (Arc::clone(&children[0].levels), children[0].count);
        if children.iter().any(|child| child.count != count) {
            return Ok(None);
        }
        let (valid, definition) = (stream.allocate(count)?, u64::from(self.definition));
        for child in &children[usize::from(children.len() > 1)..] {
            let [own, other] = [&levels, &child.levels].map(|levels| levels.values.address());
            // SAFETY: all three arrays have so many places.
            unsafe {
                launch(
                    stream,
                    c"describe_structs",
                    count,
                    &[
                        &own,
                        &other,
                        &count,
                        &definition,
                        &valid.address(),
                        &status.address(),
                    ],
                )?
            };
        }
        let all =
            DeviceBatch::of_columns(children.into_iter().map(|child| Some(child.values)), count);
        let values = structs(stream, &all, fields, Some(valid))?;
        Ok(Some(Decoded {
            values,
            levels,
            count,
        }))
    }

    fn lists(&self, stream: &Stream, elements: Decoded, status: &Buffer) -> Result<Decoded> {
        let [repetition, definition] =
            [self.repetition, self.definition].map(|level| u64::from(level) + 1);
        let (all, status) = (elements.count, status.address());
        let (flags, levels) = (stream.allocate(all)?, elements.levels.values.address());
        // SAFETY: each element has its levels and a flag.
        let starts = unsafe {
            launch(
                stream,
                c"flag_starts",
                all,
                &[
                    &levels,
                    &all,
                    &repetition,
                    &definition,
                    &flags.address(),
                    &status,
                ],
            )?;
            RowNumbers::flagged(stream, flags.address(), all, true)?
        };
        let (count, levels) = (
            starts.count,
            starts.take(stream, &DeviceBatch::of(&elements.levels, all), 0)?,
        );
        let (is_empty, valid) = (stream.allocate(count)?, stream.allocate(count)?);
        let size = match self.data_type {
            DataType::FixedSizeList(_, size) => size as u64,
            _ => u64::MAX,
        };
        let [own, firsts] = [&levels, &starts.column()].map(|column| column.values.address());
        // SAFETY: each list has a place in the four arrays.
        unsafe {
            launch(
                stream,
                c"describe_lists",
                count,
                &[
                    &own,
                    &firsts,
                    &count,
                    &all,
                    &definition,
                    &size,
                    &is_empty.address(),
                    &valid.address(),
                    &status,
                ],
            )?;
        }
        let runs = Runs {
            elements: &DeviceBatch::of_columns([Some(elements.values)], all),
            starts: &starts,
            is_empty: Some(&is_empty),
        };
        let values = runs.lists(stream, &self.data_type, Some(valid))?;
        Ok(Decoded {
            values,
            levels,
            count,
        })
    }
}

/// # Safety
/// As for [`Stream::launch`].
unsafe fn launch(
    stream: &Stream,
    name: &'static CStr,
    count: usize,
    arguments: &[&dyn Parameter],
) -> Result<()> {
    // SAFETY: the caller vouches for the arguments.
    Ok(unsafe { crate::column::launch(stream, (LEVELS, name), count, arguments) }?)
}
