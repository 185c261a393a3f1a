//! What a parser must say of a CSV file before the device reads it.

use std::fmt::Debug;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::common::Result;
use datafusion::object_store::{ObjectMeta, ObjectStore};

/// An ordinary file: UTF-8, with doubled quotes for a quote, no comments, and as many fields in each row.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct CsvLayout {
    pub delimiter: u8,
    pub quote: u8,
    pub has_header: bool,
    /// Whether a range of bytes has the lines that start in it. If not, the first range has all.
    pub can_split: bool,
    /// The place in a row of each of the table's columns, unless its values are spelt in a way of their own.
    pub positions: Vec<Option<usize>>,
    /// The words of up to 8 bytes, in any case, that stand for a null in a column that is not text.
    pub missing: &'static [&'static str],
}

/// The files of a parser, which gets each segment that is not as its layout says.
#[doc(hidden)]
#[async_trait]
pub trait CsvFiles: Debug + Send + Sync {
    async fn layout(
        &self,
        store: &Arc<dyn ObjectStore>,
        file: &ObjectMeta,
    ) -> Result<Option<CsvLayout>>;

    /// Whether this `row` means the same at a file's end as anywhere else.
    fn may_end_with(&self, _layout: &CsvLayout, _row: &[u8]) -> bool {
        true
    }
}

#[async_trait]
impl CsvFiles for CsvLayout {
    async fn layout(&self, _: &Arc<dyn ObjectStore>, _: &ObjectMeta) -> Result<Option<Self>> {
        Ok(Some(self.clone()))
    }
}

impl CsvLayout {
    /// Whether the kernels can tell its delimiter, its quote and the ends of lines apart.
    pub(super) fn has_plain_marks(&self) -> bool {
        let is_plain = |byte: u8| byte.is_ascii() && !b"\0\r\n".contains(&byte);
        is_plain(self.delimiter) && is_plain(self.quote) && self.delimiter != self.quote
    }
}
