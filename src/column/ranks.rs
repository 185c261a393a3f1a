//! Launches `kernels/sql/text_ranks.cuh`, which lets text sort as a number.

use std::sync::Arc;

use super::gather::launch;
use super::{DeviceBatch, DeviceColumn, Kind, RowNumbers};
use crate::device::{Result, Stream, Words};
use crate::primitives::{RowCode, Rows, Scan, compact, compact_source};

const KERNELS: &str = "#include \"text_ranks.cuh\"\n";
const STARTS: Scan = Scan {
    source: "#include \"text_ranks.cuh\"\ntypedef StartRows Rows;",
    value: "Starts",
    value_bytes: 8,
    operator: "Starts",
    in_flight: 2,
};

fn unsettled() -> RowCode {
    RowCode {
        source: format!("{KERNELS}typedef UnsettledRows Rows;"),
        row_bytes: 32,
    }
}

/// The kernels of [`DeviceBatch::text_ranks`], beside those that sort words.
pub(crate) fn text_rank_sources() -> [String; 3] {
    [
        KERNELS.into(),
        compact_source(&unsettled()),
        STARTS.program(),
    ]
}

impl DeviceBatch {
    /// For each row, how many have text that sorts before its own in the plain column at `index`.
    pub fn text_ranks(&self, stream: &Stream, index: usize) -> Result<Arc<DeviceColumn>> {
        assert_eq!(self.column(index)?.layout.stored(), Kind::Text);
        self.read_heaps_on(stream)?;
        let mut count = self.rows();
        let ranks = DeviceColumn::of_words(Kind::U32, stream.zeroed(4 * count)?);
        let (leaders, depths) = (stream.allocate(4 * count)?, stream.allocate(4 * count)?);
        let (texts, all_ranks) = (self.values(stream, index)?, Self::of(&ranks, count));
        let ranking = |rows: u64| {
            vec![
                texts,
                ranks.values.address(),
                leaders.address(),
                depths.address(),
                rows,
            ]
        };
        let mut rows = None::<RowNumbers>;
        // SAFETY: each launch gets the fields of `Ranking`, whose arrays have an element for each row
        // or rank, and then those that its own struct or kernel adds. All hold `count` elements.
        unsafe {
            while count > 0 {
                let listed = rows.as_ref().map(|rows| rows.address(stream));
                let mut arguments = ranking(listed.transpose()?.unwrap_or(0));
                for name in [c"elect", c"find_depths"] {
                    launch(
                        stream,
                        (KERNELS, name),
                        count,
                        &[&Words(arguments.clone()), &count],
                    )?;
                }
                let (kept, keys) = (stream.allocate(4 * count)?, stream.allocate(8 * count)?);
                arguments.extend([kept.address(), keys.address()]);
                count = compact(stream, &unsettled(), &Rows::new(arguments, count))?;

                let kept = RowNumbers::of_column(DeviceColumn::of_words(Kind::U32, kept), count);
                let keys = Self::of(&DeviceColumn::of_words(Kind::U64, keys), count);
                let (mut sorted, _) = keys.sort_word(stream, 0, Some(&kept))?;
                drop((keys, kept));
                if rows.is_some() {
                    let keys = Self::of(&sorted.take(stream, &all_ranks, 0)?, count);
                    (sorted, _) = keys.sort_word(stream, 0, Some(&sorted))?;
                }
                let arguments = ranking(sorted.address(stream)?);
                let starts = STARTS.run(stream, &Rows::new(arguments.clone(), count), true)?;
                launch(
                    stream,
                    (KERNELS, c"refine"),
                    count,
                    &[&Words(arguments), &count, &starts.address()],
                )?;
                rows = Some(sorted);
            }
        }
        Ok(ranks)
    }
}
