//! Makes a join's rows of the matches of one morsel, and of the table's rows at the end.
//!
//! Nothing here changes anything but flags that only ever become true, so it may run again.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use datafusion::common::Result;

use super::build::Built;
use super::{LEFT, RIGHT, Singles};
use crate::codegen::Keep;
use crate::column::{DeviceBatch, DeviceColumn, RowNumbers};
use crate::device::Stream;
use crate::pipeline::Morsel;
use crate::primitives::Matches;

/// The rows of a morsel that count, each with what the table has for its key.
pub(super) struct Probed {
    rows: DeviceBatch,
    /// Their matches, if the join must list them.
    matches: Option<Matches>,
}

/// How far a morsel's pairs have been given.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    pair: usize,
    /// The probe row of that pair, and whether an earlier pair of that row has matched.
    row: usize,
    has_matched: bool,
}

/// Where one side's columns of some output rows come from.
#[derive(Clone, Copy)]
enum Columns<'a> {
    Nulls,
    All(&'a DeviceBatch),
    At(&'a DeviceBatch, &'a RowNumbers),
}

impl Probed {
    pub fn pairs(&self) -> usize {
        self.matches.as_ref().map_or(0, |matches| matches.count)
    }
}

impl Built {
    /// The probe rows that count. Where a word settles the join's question, they are its answer.
    fn keep(&self) -> Keep {
        let spec = &self.join.spec;
        match spec.singles(1 - self.side) {
            Singles::Unmatched if !spec.gives_pairs() && self.join.condition.is_none() => {
                Keep::Unmatched
            }
            _ if spec.needs_unmatched(1 - self.side) || spec.is_null_aware => Keep::All,
            _ => Keep::Matched,
        }
    }

    pub(super) fn look_up(&self, stream: &Stream, morsel: &Morsel) -> Result<Probed> {
        let (join, keep) = (&self.join, self.keep());
        let mut rows = join.read(stream, 1 - self.side, morsel, Some(&self.index), keep)?;
        if let Some((sorted, bands)) = self.sorted.as_ref().zip(join.bands.as_ref()) {
            sorted.narrow(stream, &bands[self.side], &mut rows)?;
        }
        let word = join.sides[1 - self.side].word();
        if join.spec.is_null_aware {
            self.has_probe_row.fetch_or(rows.rows() > 0, Relaxed);
            let has_null = keyless(stream, &rows, word)?.is_some_and(|rows| rows.count > 0);
            self.has_probe_null.fetch_or(has_null, Relaxed);
        }
        let lists = join.spec.gives_pairs() || join.condition.is_some() || self.flags.is_some();
        let words = rows.values(stream, word)?;
        // SAFETY: the program wrote this index's word for each row, and the result holds the rows.
        let matches = lists.then(|| unsafe {
            self.index
                .matches(stream, words, rows.rows(), keep == Keep::Matched)
        });
        Ok(Probed {
            matches: matches.transpose()?,
            rows,
        })
    }

    /// The join's rows for at most `most_pairs` pairs from `from` on, and for the probe rows that they
    /// finish. If pairs are left, it says where those start.
    pub(super) fn rows_of(
        &self,
        stream: &Stream,
        probed: &Probed,
        from: Cursor,
        most_pairs: usize,
    ) -> Result<(Vec<DeviceBatch>, Option<Cursor>)> {
        let (join, side, rows) = (&self.join, 1 - self.side, &probed.rows);
        let (singles, end) = (
            join.spec.singles(side),
            probed.pairs().min(from.pair + most_pairs),
        );
        let (mut parts, mut flags, mut next) = (Vec::new(), None, None);
        if let Some(matches) = &probed.matches {
            let count = end - from.pair;
            // SAFETY: a pair is a row of the morsel, and a value of the index, which is a row of the table.
            let mut pairs = self
                .index
                .pairs(stream, matches, from.pair..end)?
                .map(|numbers| unsafe { RowNumbers::new(numbers, count) });
            if join.condition.is_some() {
                pairs = self.passing(stream, rows, pairs)?;
            }
            let [own, built] = &pairs;
            if let Some(flags) = &self.flags {
                built.flag(stream, flags, 0)?;
            }
            if join.spec.gives_pairs() {
                let slice = rows.slice(from.pair, count);
                let is_all = matches.is_one_each() && join.condition.is_none() && from.pair == 0;
                let own = if is_all {
                    Columns::All(&slice)
                } else {
                    Columns::At(rows, own)
                };
                parts.push(self.output(
                    stream,
                    [own, Columns::At(&self.rows, built)],
                    side,
                    built.count,
                )?);
            }
            if singles != Singles::None && join.condition.is_some() {
                let mut own_flags = DeviceColumn::flags(stream, rows.rows())?;
                if let Some(flags) = Arc::get_mut(&mut own_flags).filter(|_| from.has_matched) {
                    stream.fill(&mut flags.values, from.row, 1, 1)?;
                }
                own.flag(stream, flags.insert(own_flags), 0)?;
            }
            if end < matches.count {
                let row =
                    stream.read::<usize>(&self.index.pairs(stream, matches, end..end + 1)?[0])?;
                let flag = flags
                    .as_ref()
                    .map(|flags| stream.download::<u8>(&flags.values, row, 1));
                next = Some(Cursor {
                    pair: end,
                    row,
                    has_matched: flag.transpose()?.is_some_and(|flag| flag[0] != 0),
                });
            }
        }
        if singles != Singles::None && probed.matches.is_none() && self.keep() != Keep::All {
            parts.push(self.output(
                stream,
                [Columns::All(rows), Columns::Nulls],
                side,
                rows.rows(),
            )?);
        } else if singles != Singles::None {
            let mut flagged = rows.clone();
            let word = join.sides[side].word();
            flagged.columns[word] =
                Some(flags.map_or_else(|| DeviceColumn::nonzero(stream, rows, word), Ok)?);
            flagged.range = from.row..next.map_or(rows.rows(), |next| next.row);
            parts.push(self.singles(stream, side, &flagged)?);
        }
        Ok((parts, next))
    }

    /// Those of `pairs`, each a row of `probe` and one of the table, that meet the condition.
    fn passing(
        &self,
        stream: &Stream,
        probe: &DeviceBatch,
        pairs: [RowNumbers; 2],
    ) -> Result<[RowNumbers; 2]> {
        let Some(condition) = &self.join.condition else {
            return Ok(pairs);
        };
        let mut sides = [(probe, &pairs[0]), (&self.rows, &pairs[1])];
        sides.rotate_left(1 - self.side);
        let widths = self.join.sides.each_ref().map(|side| side.word());
        let mut columns = vec![None; widths[LEFT] + widths[RIGHT]];
        for index in condition
            .columns_read()
            .filter(|index| *index < widths[LEFT] + widths[RIGHT])
        {
            let side = usize::from(index >= widths[LEFT]);
            columns[index] = Some(sides[side].1.take(
                stream,
                sides[side].0,
                index - side * widths[LEFT],
            )?);
        }
        columns.extend(pairs.iter().map(|numbers| Some(numbers.column())));
        let heaps = [&probe.heaps[..], &self.rows.heaps].concat();
        let passed = condition.run(
            stream,
            &DeviceBatch {
                columns,
                range: 0..pairs[0].count,
                ..DeviceBatch::of_heaps(heaps)
            },
            None,
        )?;
        let numbers = |index: usize| {
            passed.columns[index]
                .clone()
                .unwrap_or_else(|| pairs[index].column())
        };
        // SAFETY: the program copied some of the numbers that it was given.
        Ok([0, 1].map(|index| unsafe { RowNumbers::of_column(numbers(index), passed.rows()) }))
    }

    /// The table's rows, with their flags after their words.
    pub(super) fn flagged_rows(&self) -> DeviceBatch {
        let mut rows = self.rows.clone();
        rows.columns.push(self.flags.clone());
        rows
    }

    /// The join's rows for some of [`Self::flagged_rows`], once all probes are done.
    pub(super) fn tail(&self, stream: &Stream, rows: &DeviceBatch) -> Result<DeviceBatch> {
        if self.has_probe_null.load(Relaxed) {
            return self.singles(stream, self.side, &rows.slice(0, 0));
        }
        let word = self.join.sides[self.side].word();
        // With a row on the right, it is unknown whether a null is among them, so that counts as a match.
        if let Some(flags) = self
            .flags
            .as_ref()
            .filter(|_| self.has_probe_row.load(Relaxed))
            && let Some(keyless) = keyless(stream, rows, word)?
        {
            keyless.flag(stream, flags, rows.range.start)?;
        }
        self.singles(stream, self.side, rows)
    }

    /// The join's rows for `rows` of `side`, whose last column says whether each has matched.
    fn singles(&self, stream: &Stream, side: usize, rows: &DeviceBatch) -> Result<DeviceBatch> {
        let singles = self.join.spec.singles(side);
        if singles == Singles::Marked {
            return self.output(
                stream,
                [Columns::All(rows), Columns::Nulls],
                side,
                rows.rows(),
            );
        }
        let flags = rows.values(stream, rows.columns.len() - 1)?;
        // SAFETY: the flags are a column of the batch.
        let numbers = unsafe {
            RowNumbers::flagged(stream, flags, rows.rows(), singles == Singles::Matched)?
        };
        self.output(
            stream,
            [Columns::At(rows, &numbers), Columns::Nulls],
            side,
            numbers.count,
        )
    }

    /// `count` rows of the join, from the columns of `side` and then those of the other. A mark is the
    /// last column of the first.
    fn output(
        &self,
        stream: &Stream,
        sources: [Columns; 2],
        side: usize,
        count: usize,
    ) -> Result<DeviceBatch> {
        let join = &self.join;
        let column = |(column, layout): (&Option<(usize, usize)>, _)| {
            let source = sources[usize::from(column.is_some_and(|column| column.0 != side))];
            let index =
                |batch: &DeviceBatch| column.map_or(batch.columns.len() - 1, |column| column.1);
            Ok(match source {
                Columns::Nulls => Some(DeviceColumn::nulls(stream, layout, count)?),
                Columns::All(batch) => batch.columns[index(batch)].clone(),
                Columns::At(batch, numbers) => Some(numbers.take(stream, batch, index(batch))?),
            })
        };
        let (mut first, mut heaps) = (0, Vec::new());
        for source in sources {
            if let Columns::All(batch) | Columns::At(batch, _) = source {
                heaps.extend_from_slice(&batch.heaps);
            }
            // Such a batch starts at row 0 wherever the other side gives columns too.
            if let Columns::All(batch) = source {
                first = batch.range.start;
            }
        }
        let columns = join
            .spec
            .output
            .iter()
            .zip(&join.layouts)
            .map(column)
            .collect::<Result<_>>()?;
        Ok(DeviceBatch {
            columns,
            range: first..first + count,
            ..DeviceBatch::of_heaps(heaps)
        })
    }
}

/// Those of `rows` whose `word` is null, if any can be.
pub(super) fn keyless(
    stream: &Stream,
    rows: &DeviceBatch,
    word: usize,
) -> Result<Option<RowNumbers>> {
    match rows.validity(stream, word)? {
        0 => Ok(None),
        // SAFETY: a column's validity has a boolean for each row.
        valid => Ok(Some(unsafe {
            RowNumbers::flagged(stream, valid, rows.rows(), false)?
        })),
    }
}
