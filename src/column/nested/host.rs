//! Turns Arrow's nested arrays into the device's strings of bytes, and back.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, BinaryViewArray, BooleanArray, FixedSizeListArray,
    GenericListArray, LargeBinaryArray, MapArray, OffsetSizeTrait, StructArray, make_array,
    new_null_array,
};
use datafusion::arrow::buffer::{BooleanBuffer, Buffer, MutableBuffer, NullBuffer, OffsetBuffer};
use datafusion::arrow::datatypes::{DataType, FieldRef, Fields};
use datafusion::common::{Result, exec_datafusion_err, internal_datafusion_err};

use super::{Slot, WORD_BYTES, element_of, slots_of, width_of};
use crate::column::download::convert;
use crate::column::upload::{upload_bytes, without_dictionary};
use crate::column::upload_text::as_views;

/// What stands for a value of any width that has no bytes.
static ZEROS: [u8; 32] = [0; 32];

/// An array's values, as slots take them.
struct Values {
    width: usize,
    fixed: Buffer,
    texts: Option<BinaryViewArray>,
    nulls: Option<NullBuffer>,
}

impl Values {
    fn of(array: &ArrayRef) -> Result<Self> {
        let array = without_dictionary(array)?;
        let (width, data) = (width_of(array.data_type()), array.to_data());
        let (fixed, texts) = match array.data_type() {
            DataType::Null => (vec![0_u8; array.len()].into(), None),
            DataType::Boolean => (
                array.as_boolean().values().iter().map(u8::from).collect(),
                None,
            ),
            nested if nested.is_nested() => (Buffer::default(), Some((&bytes_of(&array)?).into())),
            _ if width == 0 => (Buffer::default(), Some(as_views(&array)?)),
            _ => (data.buffers()[0].slice(data.offset() * width), None),
        };
        Ok(Self {
            width,
            fixed,
            texts,
            nulls: array.logical_nulls().filter(|nulls| nulls.null_count() > 0),
        })
    }

    fn is_valid(&self, row: usize) -> bool {
        self.nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row))
    }

    fn text(&self, row: usize) -> &[u8] {
        self.texts.as_ref().map_or(&[], |texts| texts.value(row))
    }

    /// Appends the slots of these `rows`. `end` is where the bytes before theirs end, and then their own.
    fn write_slots(&self, rows: Range<usize>, end: &mut usize, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.fixed[rows.start * self.width..rows.end * self.width]);
        for row in rows.filter(|_| self.width == 0) {
            *end += self.text(row).len();
            out.extend_from_slice(&(*end as u32).to_le_bytes());
        }
    }
}

/// The bytes of each value of a nested `array`, with its nulls.
pub(crate) fn encode(array: &ArrayRef) -> Result<ArrayRef> {
    let (offsets, bytes, _) = bytes_of(array)?.into_parts();
    Ok(Arc::new(LargeBinaryArray::try_new(
        offsets,
        bytes,
        array.nulls().cloned(),
    )?))
}

fn bytes_of(array: &ArrayRef) -> Result<LargeBinaryArray> {
    let (mut out, mut offsets) = (Vec::new(), vec![0]);
    if let Some(structs) = array.as_struct_opt() {
        let fields = structs
            .columns()
            .iter()
            .map(Values::of)
            .collect::<Result<Vec<_>>>()?;
        let head_bytes = slots_of(structs.fields()).1;
        for row in 0..array.len() {
            let bit = |bits: u8, field: &Values| bits << 1 | u8::from(field.is_valid(row));
            out.extend(
                fields
                    .chunks(8)
                    .map(|fields| fields.iter().rev().fold(0, bit)),
            );
            let mut end = head_bytes;
            fields
                .iter()
                .for_each(|field| field.write_slots(row..row + 1, &mut end, &mut out));
            fields
                .iter()
                .for_each(|field| out.extend_from_slice(field.text(row)));
            offsets.push(out.len() as i64);
        }
    } else {
        let (elements, ends) = elements_of(array)?;
        let elements = Values::of(&elements.slice(ends[0], ends[array.len()] - ends[0]))?;
        for (row, own) in ends.windows(2).enumerate() {
            let rows = own[0] - ends[0]..own[usize::from(array.is_valid(row))] - ends[0];
            let has_nulls =
                elements.nulls.is_some() && rows.clone().any(|row| !elements.is_valid(row));
            out.extend_from_slice(&(2 * rows.len() as u32 + u32::from(has_nulls)).to_le_bytes());
            elements.write_slots(rows.clone(), &mut (WORD_BYTES * (1 + rows.len())), &mut out);
            for row in rows.clone().filter(|_| elements.width == 0) {
                out.extend_from_slice(elements.text(row));
            }
            if has_nulls {
                out.extend(rows.map(|row| u8::from(elements.is_valid(row))));
            }
            offsets.push(out.len() as i64);
        }
    }
    if offsets
        .windows(2)
        .any(|ends| ends[1] - ends[0] > i32::MAX.into())
    {
        return Err(exec_datafusion_err!(
            "a nested value is larger than the 2 GiB that the GPU holds. Run `SET cuda.mode = 'off'`"
        ));
    }
    Ok(LargeBinaryArray::try_new(
        OffsetBuffer::new(offsets.into()),
        out.into(),
        None,
    )?)
}

/// About the bytes that [`encode`] gives.
pub(in crate::column) fn encoded_bytes(array: &ArrayRef) -> usize {
    let parts = match (array.as_struct_opt(), elements_of(array)) {
        (Some(structs), _) => structs.columns().to_vec(),
        (_, Ok((elements, ends))) => vec![elements.slice(ends[0], ends[array.len()] - ends[0])],
        _ => Vec::new(),
    };
    WORD_BYTES * array.len() + parts.iter().map(upload_bytes).sum::<usize>()
}

/// The elements of an array of lists or maps, and where each row's start and the last end.
fn elements_of(array: &ArrayRef) -> Result<(ArrayRef, Vec<usize>)> {
    fn ends<O: OffsetSizeTrait>(offsets: &[O]) -> Vec<usize> {
        offsets.iter().map(|offset| offset.as_usize()).collect()
    }
    Ok(match array.data_type() {
        DataType::List(_) => (
            Arc::clone(array.as_list::<i32>().values()),
            ends(array.as_list::<i32>().offsets()),
        ),
        DataType::LargeList(_) => (
            Arc::clone(array.as_list::<i64>().values()),
            ends(array.as_list::<i64>().offsets()),
        ),
        DataType::Map(..) => (
            Arc::new(array.as_map().entries().clone()),
            ends(array.as_map().offsets()),
        ),
        DataType::FixedSizeList(_, size) => {
            let ends = (0..=array.len()).map(|row| row * *size as usize);
            (
                Arc::clone(array.as_fixed_size_list().values()),
                ends.collect(),
            )
        }
        other => return Err(internal_datafusion_err!("{other} has no elements")),
    })
}

/// The values that an array is to have. Those of a fixed width may lie in `pieces` of any size.
#[derive(Default)]
struct Found<'a> {
    pieces: Vec<&'a [u8]>,
    valid: Vec<bool>,
}

/// The array of `data_type` whose values have these `bytes`.
pub(in crate::column) fn decode(bytes: &BinaryViewArray, data_type: &DataType) -> Result<ArrayRef> {
    let rows = 0..bytes.len();
    let found = Found {
        pieces: rows.clone().map(|row| bytes.value(row)).collect(),
        valid: rows.map(|row| bytes.is_valid(row)).collect(),
    };
    found.into_array(data_type)
}

fn word_at(bytes: &[u8], at: usize) -> usize {
    let word = bytes.get(at..).and_then(<[u8]>::first_chunk);
    word.map_or(0, |word| u32::from_le_bytes(*word) as usize)
}

fn within(bytes: &[u8], range: Range<usize>) -> Result<&[u8]> {
    bytes
        .get(range)
        .ok_or_else(|| internal_datafusion_err!("a nested value on the GPU is cut short"))
}

impl<'a> Found<'a> {
    fn push_nulls(&mut self, count: usize, width: usize) {
        self.pieces
            .extend(std::iter::repeat_n(&ZEROS[..width], count));
        self.valid.extend(std::iter::repeat_n(false, count));
    }

    fn into_array(self, data_type: &DataType) -> Result<ArrayRef> {
        let rows = self.valid.len();
        let nulls = self
            .valid
            .contains(&false)
            .then(|| NullBuffer::from(&self.valid[..]));
        Ok(match data_type {
            DataType::Null => new_null_array(data_type, rows),
            DataType::Dictionary(_, values) => {
                datafusion::arrow::compute::cast(&self.into_array(values)?, data_type)?
            }
            DataType::Struct(fields) => Arc::new(StructArray::try_new(
                fields.clone(),
                self.fields(fields)?,
                nulls,
            )?),
            DataType::List(element) => Arc::new(self.lists::<i32>(data_type, element, nulls)?),
            DataType::LargeList(element) => Arc::new(self.lists::<i64>(data_type, element, nulls)?),
            DataType::FixedSizeList(element, size) => {
                let values = self.elements(data_type)?.0;
                Arc::new(FixedSizeListArray::try_new_with_length(
                    Arc::clone(element),
                    *size,
                    values,
                    nulls,
                    rows,
                )?)
            }
            DataType::Map(element, is_sorted) => {
                let (element, offsets, entries, nulls) =
                    self.lists::<i32>(data_type, element, nulls)?.into_parts();
                Arc::new(MapArray::try_new(
                    element,
                    offsets,
                    entries.as_struct().clone(),
                    nulls,
                    *is_sorted,
                )?)
            }
            DataType::Boolean => {
                let values = self.pieces.into_iter().flatten().map(|byte| *byte != 0);
                Arc::new(BooleanArray::new(BooleanBuffer::from_iter(values), nulls))
            }
            _ if width_of(data_type) == 0 => {
                let values = self.pieces.into_iter().zip(self.valid);
                convert(
                    values
                        .map(|(bytes, is_valid)| is_valid.then_some(bytes))
                        .collect(),
                    data_type,
                )?
            }
            _ => {
                let mut values = MutableBuffer::with_capacity(rows * width_of(data_type));
                self.pieces
                    .iter()
                    .for_each(|piece| values.extend_from_slice(piece));
                let data = ArrayData::builder(data_type.clone()).len(rows).nulls(nulls);
                make_array(data.add_buffer(values.into()).build()?)
            }
        })
    }

    fn fields(&self, fields: &Fields) -> Result<Vec<ArrayRef>> {
        let (slots, head_bytes) = slots_of(fields);
        let field = |(index, (field, slot)): (usize, (&FieldRef, Slot))| {
            let mut found = Self::default();
            for bytes in &self.pieces {
                if bytes.is_empty() {
                    found.push_nulls(1, slot.width);
                    continue;
                }
                let range = match slot.width {
                    0 => {
                        slot.previous.map_or(head_bytes, |at| word_at(bytes, at))
                            ..word_at(bytes, slot.start)
                    }
                    width => slot.start..slot.start + width,
                };
                found.pieces.push(within(bytes, range)?);
                found.valid.push(bytes[index / 8] >> (index % 8) & 1 == 1);
            }
            found.into_array(field.data_type())
        };
        fields.iter().zip(slots).enumerate().map(field).collect()
    }

    /// The elements of all these lists of `data_type`, and how many each has.
    fn elements(&self, data_type: &DataType) -> Result<(ArrayRef, Vec<usize>)> {
        let element = element_of(data_type).expect("it is a list").data_type();
        let (mut found, mut counts, width) = (Self::default(), Vec::new(), width_of(element));
        for (bytes, is_valid) in self.pieces.iter().zip(&self.valid) {
            let head = if *is_valid { word_at(bytes, 0) } else { 0 };
            let count = head / 2;
            counts.push(count);
            match data_type {
                DataType::FixedSizeList(_, size) if !is_valid => {
                    found.push_nulls(*size as usize, width)
                }
                _ if count == 0 => {}
                _ if width > 0 => found
                    .pieces
                    .push(within(bytes, WORD_BYTES..WORD_BYTES + count * width)?),
                _ => {
                    let mut end = WORD_BYTES * (1 + count);
                    for slot in 1..=count {
                        let start = std::mem::replace(&mut end, word_at(bytes, WORD_BYTES * slot));
                        found.pieces.push(within(bytes, start..end)?);
                    }
                }
            }
            match head % 2 {
                0 => found.valid.extend(std::iter::repeat_n(true, count)),
                _ => found
                    .valid
                    .extend(bytes[bytes.len() - count..].iter().map(|byte| *byte != 0)),
            }
        }
        Ok((found.into_array(element)?, counts))
    }

    fn lists<O: OffsetSizeTrait>(
        &self,
        data_type: &DataType,
        element: &FieldRef,
        nulls: Option<NullBuffer>,
    ) -> Result<GenericListArray<O>> {
        let (values, counts) = self.elements(data_type)?;
        Ok(GenericListArray::try_new(
            Arc::clone(element),
            OffsetBuffer::from_lengths(counts),
            values,
            nulls,
        )?)
    }
}
