//! Arrow arrays on the device.
//!
//! A column is an array of fixed-width values and, if it has nulls, a byte of validity a row. Text
//! is a 16-byte view that holds a short string, or points into a heap; `kernels/sql/text.cuh` has it. [Nested values](nested) are held as text is.

mod batch;
mod bits;
mod dictionaries;
mod download;
mod download_text;
mod entries;
mod entry_bits;
mod gather;
mod host;
mod host_rows;
mod layout;
pub(crate) mod nested;
mod order;
mod pack;
mod ranks;
mod recode;
mod tensors;
mod text;
mod upload;
mod upload_text;

pub(crate) use batch::{DerivedColumns, DeviceBatch, DeviceColumn, ProbedTable, StoredColumn};
pub(crate) use bits::ALIGNED_ROWS;
pub(crate) use dictionaries::Dictionaries;
pub(crate) use download::{download, download_with};
pub(crate) use download_text::{copied_text_bytes, copies_text};
pub(crate) use entries::{EntryLayout, HostEntries};
pub(crate) use entry_bits::EntryPacking;
pub(crate) use gather::{RowNumbers, launch};
pub(crate) use host::HostColumn;
pub(crate) use host_rows::HostRows;
pub(crate) use layout::{Dictionary, Encoding, Kind, Layout, Range};
pub(crate) use order::KeyBits;
pub(crate) use recode::Stretch;
pub use tensors::Tensor;
pub(crate) use tensors::{Exported, check_exported, export};
pub(crate) use text::{lengths_before, relocate_text, view_of};
pub(crate) use upload::{upload, upload_bytes};

/// The sources of all the kernels that this layer launches.
pub(crate) fn fixed_sources() -> Vec<String> {
    [
        [
            pack::UNPACK,
            recode::RECODE,
            entry_bits::ENTRY_BITS,
            nested::ASSEMBLE,
            tensors::TENSORS,
        ]
        .map(String::from)
        .into(),
        gather::fixed_sources(),
        order::fixed_sources(),
        ranks::fixed_sources(),
        text::fixed_sources(),
    ]
    .concat()
}
