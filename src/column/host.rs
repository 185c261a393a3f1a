//! A column of the cache in page-locked host memory, with its dictionary.

use std::ops;
use std::sync::Arc;

use datafusion::common::{Result, internal_datafusion_err};

use super::{
    DeviceBatch, DeviceColumn, Dictionary, Encoding, HostRows, Kind, Layout, StoredColumn,
};
use crate::device::Stream;

#[derive(Debug)]
pub(crate) struct HostColumn {
    /// Its encoding is plain if it has a `dictionary`.
    pub layout: Layout,
    values: HostRows,
    dictionary: Option<HostRows>,
}

impl HostColumn {
    /// A copy of `stored`, which has so many `rows`.
    pub fn download(stream: &Stream, stored: StoredColumn, rows: usize) -> Result<Self> {
        let stored = stored.packed(stream, rows)?;
        let (mut layout, mut dictionary) = (stored.column.layout.clone(), None);
        if let Encoding::Dictionary(entries) = &layout.encoding {
            let plain = Layout::of(&layout.data_type, Kind::Text, false);
            let mut views = DeviceColumn::allocate(stream, &plain, entries.len)?;
            let bytes = views.values.len();
            stream.copy((&entries.views, 0), (&mut views.values, 0), bytes)?;
            let texts = DeviceBatch {
                heaps: stored.heaps.clone(),
                ..DeviceBatch::of(&Arc::new(views), entries.len)
            };
            dictionary = Some(HostRows::download(stream, &texts, false)?);
            layout.encoding = Encoding::Plain;
        }
        let batch = DeviceBatch::of_columns([Some(stored)], rows);
        Ok(Self {
            values: HostRows::download(stream, &batch, true)?,
            layout,
            dictionary,
        })
    }

    pub fn has_dictionary(&self) -> bool {
        self.dictionary.is_some()
    }

    pub fn bytes(&self) -> usize {
        self.values.bytes + self.dictionary.as_ref().map_or(0, |all| all.bytes)
    }

    /// About the device memory that the upload of so many `rows` takes.
    pub fn uploading_bytes(&self, rows: usize) -> usize {
        let unpacked = |all: &HostRows| all.bytes + all.rows * (self.layout.kind.bytes() + 9);
        let all = match self.layout.is_packed {
            true => self.values.bytes,
            false => unpacked(&self.values),
        };
        (all as f64 * rows as f64 / self.values.rows as f64) as usize
            + self.dictionary.as_ref().map_or(0, unpacked)
    }

    /// These `rows`, whose first is a multiple of [`super::ALIGNED_ROWS`].
    pub fn upload(&self, stream: &Stream, rows: ops::Range<usize>) -> Result<StoredColumn> {
        let unpacked = |layout: Layout, slice| -> Result<StoredColumn> {
            Ok(HostRows::upload(stream, &[layout], &[slice])?.into_column()?)
        };
        let (mut layout, mut heaps) = (self.layout.clone(), Vec::new());
        if !layout.is_packed {
            return unpacked(layout, (&self.values, rows));
        }
        if let Some(all) = &self.dictionary {
            let plain = Layout::of(&layout.data_type, Kind::Text, false);
            let texts = unpacked(plain, (all, 0..all.rows))?;
            let views = Arc::into_inner(texts.column);
            let views = views.ok_or_else(|| internal_datafusion_err!("a new column is shared"))?;
            heaps = texts.heaps;
            layout.encoding = Encoding::Dictionary(Arc::new(Dictionary {
                views: Arc::new(views.values),
                len: all.rows,
            }));
        }
        let column = Arc::new(self.values.upload_packed(stream, layout, &rows)?);
        Ok(StoredColumn { column, heaps })
    }
}
