//! The units by which the cache knows a column's rows: a file's row groups or stretches of text, or the arrays of a table in memory.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Weak};

use datafusion::arrow::array::{Array, ArrayRef};

use super::FileVersion;

/// One segment of one column. It stands for the same values for as long as an entry has its owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum SegmentId {
    Array(usize),
    RowGroup {
        file: u64,
        variant: u32,
        group: u32,
    },
    Stretch {
        file: u64,
        variant: u32,
        number: u32,
    },
}

#[derive(Clone)]
pub(crate) enum Owner {
    Array(Weak<dyn Array>),
    File(Arc<FileVersion>),
}

/// Some segments of a column, in order.
#[derive(Clone)]
pub(crate) struct Segments {
    pub ids: Vec<SegmentId>,
    pub rows: Vec<usize>,
    pub owners: Vec<Owner>,
}

impl SegmentId {
    /// Names some segments of a column from one query to the next, even if a table grows.
    pub fn key(ids: &[Self]) -> u64 {
        let mut hasher = DefaultHasher::new();
        ids.first().hash(&mut hasher);
        hasher.finish()
    }

    pub fn of_array(array: &ArrayRef) -> Self {
        Self::Array(Arc::as_ptr(array).addr())
    }

    pub fn of_row_group(file: &FileVersion, variant: u32, group: usize) -> Self {
        Self::RowGroup {
            file: file.serial,
            variant,
            group: group as u32,
        }
    }

    pub fn of_stretch(file: &FileVersion, variant: u32, number: u32) -> Self {
        Self::Stretch {
            file: file.serial,
            variant,
            number,
        }
    }
}

impl Segments {
    /// Those of these that have rows.
    pub fn new(ids: &[SegmentId], rows: &[usize], owners: Vec<Owner>) -> Self {
        let all = ids.iter().copied().zip(rows.iter().copied()).zip(owners);
        let ((ids, rows), owners) = all.filter(|((_, rows), _)| *rows > 0).unzip();
        Self { ids, rows, owners }
    }
}

impl Owner {
    pub(super) fn is_alive(&self) -> bool {
        match self {
            Self::Array(array) => array.strong_count() > 0,
            Self::File(file) => !file.is_stale(),
        }
    }
}
