//! Launches `kernels/common/assemble.cuh`.

use std::ffi::CStr;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Fields};

use super::slots_of;
use crate::column::gather::launch;
use crate::column::text::{lengths_before, view_of, views_of_ends};
use crate::column::{DeviceBatch, DeviceColumn, Encoding, Kind, Layout, RowNumbers, StoredColumn};
use crate::device::{Buffer, Error, Parameter, Result, Stream, Words};

pub(in crate::column) const ASSEMBLE: &str = "#include \"assemble.cuh\"\n";
const WORD: usize = size_of::<u64>();

/// Rows that each have some of the `elements`, which are the first column of their batch, and plain.
pub(crate) struct Runs<'a> {
    pub elements: &'a DeviceBatch,
    /// The first element of each. They ascend, and have 64 bits.
    pub starts: &'a RowNumbers,
    /// A flag for each row that has none after all.
    pub is_empty: Option<&'a Buffer>,
}

/// The fields of the kernels' `Part`, for the column at `index`.
fn part(stream: &Stream, batch: &DeviceBatch, index: usize) -> Result<[u64; 3]> {
    let layout = &batch.column(index)?.layout;
    assert!(layout.encoding == Encoding::Plain);
    let width = if layout.kind == Kind::Text {
        0
    } else {
        layout.kind.bytes()
    };
    batch.read_heaps_on(stream)?;
    Ok([
        batch.values(stream, index)?,
        batch.validity(stream, index)?,
        width as u64,
    ])
}

/// A column of so many `rows` of `data_type`. `run` gets a `Target` twice: to measure them, and then with a heap.
fn assembled(
    stream: &Stream,
    (data_type, rows, validity): (&DataType, usize, Option<Buffer>),
    run: impl Fn(&Words, bool) -> Result<()>,
) -> Result<StoredColumn> {
    let sizes = stream.zeroed(WORD * (rows + 1))?;
    let valid = validity.as_ref().map_or(0, Buffer::address);
    let target = |offsets, heap| Words(vec![rows as u64, valid, sizes.address(), offsets, heap]);
    run(&target(0, 0), false)?;
    // SAFETY: each row has a size.
    let (offsets, bytes) = unsafe { lengths_before(stream, (sizes.address(), 1), rows)? };
    if bytes > i32::MAX as usize && stream.download::<u64>(&sizes, WORD * rows, 1)?[0] != 0 {
        return Err(Error::OutOfMemory(
            "a value would be larger than 2 GiB".into(),
        ));
    }
    // Kernels load text by whole words.
    let mut heap = stream.allocate(bytes / WORD * WORD + WORD)?;
    stream.fill(&mut heap, bytes / WORD * WORD, WORD, 0)?;
    run(&target(offsets.address(), heap.address()), true)?;
    let column = DeviceColumn {
        layout: Layout::of(data_type, Kind::Text, validity.is_some()),
        // SAFETY: each row's end follows its start among the offsets.
        values: unsafe {
            views_of_ends(stream, (offsets.address() + WORD as u64, 0), &heap, rows)?
        },
        validity,
    };
    Ok(StoredColumn {
        column: Arc::new(column),
        heaps: vec![Arc::new(heap)],
    })
}

/// # Safety
/// As for [`Stream::launch`].
unsafe fn run(
    stream: &Stream,
    name: &'static CStr,
    threads: usize,
    arguments: &[&dyn Parameter],
) -> Result<()> {
    // SAFETY: the caller vouches for the arguments.
    unsafe { launch(stream, (ASSEMBLE, name), threads, arguments) }
}

impl Runs<'_> {
    /// Them as lists or maps of `data_type`. `validity` must be new on the stream.
    pub fn lists(
        &self,
        stream: &Stream,
        data_type: &DataType,
        validity: Option<Buffer>,
    ) -> Result<StoredColumn> {
        self.assembled(stream, data_type, validity, [0; 3])
    }

    /// Their strings that are not null, with a `separator` between them. A row with none is null. A null must be empty.
    pub fn joined(
        &self,
        stream: &Stream,
        data_type: &DataType,
        separator: &[u8],
    ) -> Result<StoredColumn> {
        let (bytes, validity) = (
            stream.upload(separator)?,
            stream.allocate(self.starts.count)?,
        );
        let [head, tail] = view_of(separator, || Result::Ok(bytes.address()))?;
        self.assembled(stream, data_type, Some(validity), [1, head, tail])
    }

    fn assembled(
        &self,
        stream: &Stream,
        data_type: &DataType,
        validity: Option<Buffer>,
        joining: [u64; 3],
    ) -> Result<StoredColumn> {
        assert_eq!(self.starts.bytes(), WORD);
        let (elements, rows) = (self.elements.rows(), self.starts.count);
        let part @ [values, valid, width] = part(stream, self.elements, 0)?;
        // SAFETY: the column has a view for each element, if they are strings, and a flag, if it has any.
        let (bytes, nulls) = unsafe {
            let nulls = (valid != 0).then(|| {
                let nulls = stream.allocate(WORD * elements)?;
                run(
                    stream,
                    c"count_nulls",
                    elements,
                    &[&valid, &elements, &nulls.address()],
                )?;
                lengths_before(stream, (nulls.address(), 1), elements)
            });
            let bytes = (width == 0).then(|| lengths_before(stream, (values, 2), elements));
            (bytes.transpose()?, nulls.transpose()?)
        };
        let is_empty = self.is_empty.map_or(Ok(0), |flags| flags.read_on(stream))?;
        let mut runs = Words(
            [
                &part[..],
                &[elements as u64, self.starts.address(stream)?, is_empty],
            ]
            .concat(),
        );
        runs.0
            .extend([&bytes, &nulls].map(|sums| sums.as_ref().map_or(0, |sums| sums.0.address())));
        runs.0.extend(joining);
        // SAFETY: these are the fields of `Runs`, and the maker of the starts vouches for them.
        assembled(
            stream,
            (data_type, rows, validity),
            |target, has_heap| unsafe {
                match has_heap && rows > 0 {
                    true => run(stream, c"write_runs", elements.max(rows), &[&runs, target]),
                    false => run(stream, c"measure_runs", rows, &[&runs, target]),
                }
            },
        )
    }
}

/// The plain columns of `batch`, as structs of these `fields`. `validity` must be new on the stream.
pub(crate) fn structs(
    stream: &Stream,
    batch: &DeviceBatch,
    fields: &Fields,
    validity: Option<Buffer>,
) -> Result<StoredColumn> {
    let parts = (0..fields.len()).map(|index| part(stream, batch, index));
    let parts = stream.upload(&parts.collect::<Result<Vec<_>>>()?)?;
    let (data_type, head_bytes) = (DataType::Struct(fields.clone()), slots_of(fields).1);
    // SAFETY: each field has a `Part`, whose column has these rows.
    assembled(
        stream,
        (&data_type, batch.rows(), validity),
        |target, _| unsafe {
            run(
                stream,
                c"make_structs",
                batch.rows(),
                &[&parts.address(), &fields.len(), &head_bytes, target],
            )
        },
    )
}

/// An entry for each element, with its place in its row and that row, where the column at `index` of `batch` has each row's
/// count as a `u64`. Their number comes too. There are no entries if that is over `most`.
pub(crate) fn number_elements(
    stream: &Stream,
    (batch, index): (&DeviceBatch, usize),
    most: usize,
) -> Result<Option<(Buffer, usize)>> {
    assert_eq!(batch.column(index)?.layout.stored(), Kind::U64);
    // SAFETY: each row has a count.
    let (offsets, count) =
        unsafe { lengths_before(stream, (batch.values(stream, index)?, 1), batch.rows())? };
    if count > most {
        return Ok(None);
    }
    let entries = stream.allocate(2 * WORD * count)?;
    // SAFETY: each row has an offset, and each element an entry.
    unsafe {
        run(
            stream,
            c"number_elements",
            count,
            &[
                &offsets.address(),
                &batch.rows(),
                &count,
                &entries.address(),
            ],
        )?
    };
    Ok(Some((entries, count)))
}
