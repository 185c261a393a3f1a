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

/// Ordinary text is settled after so many rounds. Every other round after them has pivots.
const PLAIN_ROUNDS: usize = 3;

fn unsettled() -> RowCode {
    RowCode::new(format!("{KERNELS}typedef UnsettledRows Rows;"), 32)
}

pub(super) fn fixed_sources() -> Vec<String> {
    vec![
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
        let ranking = |rows: u64, has_pivots: bool| {
            vec![
                texts,
                ranks.values.address(),
                leaders.address(),
                depths.address(),
                rows,
                has_pivots.into(),
            ]
        };
        let (mut rows, mut round) = (None::<RowNumbers>, 0);
        // SAFETY: each launch gets the fields of `Ranking`, whose arrays have an element for each row
        // or rank, and then those that its own struct or kernel adds. All hold `count` elements.
        unsafe {
            while count > 0 {
                round += 1;
                let has_pivots = round > PLAIN_ROUNDS && round % 2 == 0;
                let listed = rows.as_ref().map(|rows| rows.address(stream));
                let mut arguments = ranking(listed.transpose()?.unwrap_or(0), has_pivots);
                let names = [
                    Some(c"elect"),
                    has_pivots.then_some(c"draw_pivots"),
                    Some(c"find_depths"),
                ];
                for name in names.into_iter().flatten() {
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
                let arguments = ranking(sorted.address(stream)?, has_pivots);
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
