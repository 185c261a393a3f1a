//! Arrow arrays on the device.
//!
//! A column is an array of fixed-width values and, if it has nulls, a byte of validity a row. Text
//! is a 16-byte view that holds a short string, or points into a heap; `kernels/sql/text.cuh` has it.

mod batch;
mod dictionaries;
mod download;
mod download_text;
mod entries;
mod gather;
mod layout;
mod opaque;
mod order;
mod pack;
mod ranks;
mod recode;
mod text;
mod upload;
mod upload_text;

pub(crate) use batch::{DerivedColumns, DeviceBatch, DeviceColumn, StoredColumn};
pub(crate) use dictionaries::Dictionaries;
pub(crate) use download::{download, download_with};
pub(crate) use download_text::{copied_text_bytes, copies_text};
pub(crate) use entries::{EntryLayout, HostEntries};
pub(crate) use gather::{RowNumbers, gather_sources};
pub(crate) use layout::{Dictionary, Encoding, Kind, Layout, Range};
pub(crate) use opaque::to_opaque;
pub(crate) use order::{KeyBits, bounding_sources, run_sources, sort_sources};
pub(crate) use ranks::text_rank_sources;
pub(crate) use recode::{RECODE, Stretch};
pub(crate) use text::{relocate_sources, relocate_text, view_of};
pub(crate) use upload::{upload, upload_bytes, upload_sources};
