//! Uses a file's page index to read only part of a row group.
//!
//! DataFusion says which rows the index leaves. Each column then reads its dictionary and the pages that hold those rows.
//! Its pages need not end where another column's do, so it drops their other rows once they are decoded.

use std::collections::HashMap;
use std::ops::Range;

use datafusion::common::Result;
use datafusion::datasource::physical_plan::ParquetFileMetrics;
use datafusion::datasource::physical_plan::parquet::{
    PagePruningAccessPlanFilter, ParquetAccessPlan, RowGroupAccess,
};
use datafusion::parquet::arrow::async_reader::AsyncFileReader;
use datafusion::parquet::file::metadata::{
    PageIndexPolicy, ParquetMetaData, ParquetMetaDataReader,
};
use datafusion::parquet::file::page_index::column_index::ColumnIndexMetaData;
use datafusion::parquet::file::page_index::offset_index::PageLocation;

use super::Files;
use super::file::{File, Reading};

/// The part of a row group that the page index leaves.
#[derive(Default)]
pub(super) struct Selection {
    pub rows: Vec<Range<usize>>,
    /// For each of the scan's columns that the device decodes.
    pub excerpts: HashMap<usize, Excerpt>,
}

/// Some of a column chunk's pages. Joined, they make a chunk of so many `rows`, of which the `kept` ones are selected.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Excerpt {
    pub bytes: Vec<Range<u64>>,
    pub rows: usize,
    pub kept: Vec<Range<usize>>,
}

/// Adds `range` to `ranges`, as part of the last if it follows that.
pub(super) fn append<T: PartialEq>(ranges: &mut Vec<Range<T>>, range: Range<T>) {
    match ranges.last_mut() {
        _ if range.start == range.end => {}
        Some(last) if last.end == range.start => last.end = range.end,
        _ => ranges.push(range),
    }
}

/// The bytes and the rows of each data page, if the `locations` divide a `chunk` and its `rows` among them.
fn extents(
    locations: &[PageLocation],
    chunk: &Range<u64>,
    rows: usize,
) -> Option<Vec<(Range<u64>, Range<usize>)>> {
    let (mut end, mut extents) = ((chunk.end, rows), Vec::new());
    for page in locations.iter().rev() {
        let start = (
            u64::try_from(page.offset).ok()?,
            usize::try_from(page.first_row_index).ok()?,
        );
        let bytes = u64::try_from(page.compressed_page_size).ok()?;
        if start.0 + bytes != end.0 || bytes == 0 || start.1 >= end.1 {
            return None;
        }
        extents.push((start.0..end.0, start.1..end.1));
        end = start;
    }
    extents.reverse();
    (end.0 >= chunk.start && end.1 == 0).then_some(extents)
}

impl Excerpt {
    /// That of the `selected` rows of a `chunk`, whose data pages have these `extents`.
    fn new(
        chunk: &Range<u64>,
        extents: &[(Range<u64>, Range<usize>)],
        mut selected: &[Range<usize>],
    ) -> Self {
        let mut excerpt = Self::default();
        append(&mut excerpt.bytes, chunk.start..extents[0].0.start);
        for (bytes, rows) in extents {
            selected = &selected[selected.partition_point(|range| range.end <= rows.start)..];
            let here = &selected[..selected.partition_point(|range| range.start < rows.end)];
            if here.is_empty() {
                continue;
            }
            let place = |row: usize| excerpt.rows + row.clamp(rows.start, rows.end) - rows.start;
            for range in here {
                append(&mut excerpt.kept, place(range.start)..place(range.end));
            }
            append(&mut excerpt.bytes, bytes.clone());
            excerpt.rows += rows.len();
        }
        excerpt
    }
}

impl Selection {
    pub fn row_count(&self) -> usize {
        self.rows.iter().map(Range::len).sum()
    }

    /// That of `group`, unless all of it is to be read. It is number `place` of the `indexed` ones.
    fn new(
        (table, file, group): (&Files, &File, usize),
        (indexed, place): (&ParquetMetaData, usize),
        filter: &PagePruningAccessPlanFilter,
    ) -> Option<Self> {
        let offsets = indexed.offset_index()?.get(place)?;
        let (statistics, rows) = (indexed.column_index()?.get(place)?, file.rows(group));
        let mut chunks = Vec::new();
        for (column, reading) in file.columns.iter().enumerate() {
            let Reading::Pages(leaf, _) = reading else {
                continue;
            };
            let bytes = file.chunk_bytes(table, file.chunks(group, column).next()?)?;
            let extents = extents(offsets.get(*leaf)?.page_locations(), &bytes, rows)?;
            // A column may have no statistics. DataFusion panics if it has them for another number of pages.
            let described = statistics.get(*leaf)?;
            if *described != ColumnIndexMetaData::NONE
                && described.num_pages() != extents.len() as u64
            {
                return None;
            }
            chunks.push((column, bytes, extents));
        }
        let mut plan = ParquetAccessPlan::new_none(indexed.num_row_groups());
        plan.scan(place);
        let plan = filter.prune_plan_with_page_index(
            plan,
            &file.schema,
            indexed.file_metadata().schema_descr(),
            indexed,
            &ParquetFileMetrics::new(0, "", &Default::default()),
        );
        let (mut selection, mut first) = (Self::default(), 0_usize);
        let runs = match &plan.inner()[place] {
            RowGroupAccess::Skip => return Some(selection),
            RowGroupAccess::Scan => return None,
            RowGroupAccess::Selection(runs) => runs,
        };
        for run in runs.iter() {
            let end = first.checked_add(run.row_count)?;
            if !run.skip {
                append(&mut selection.rows, first..end);
            }
            first = end;
        }
        if first != rows || selection.row_count() == rows {
            return None;
        }
        for (column, bytes, extents) in chunks {
            let excerpt = Excerpt::new(&bytes, &extents, &selection.rows);
            selection.excerpts.insert(column, excerpt);
        }
        Some(selection)
    }
}

/// The footer of just some `groups` of a file, with their page index.
async fn indexed(
    file: &File,
    groups: &[usize],
    reader: &mut Box<dyn AsyncFileReader>,
) -> Result<ParquetMetaData> {
    let groups = groups.iter().map(|group| file.footer.row_group(*group));
    let footer = ParquetMetaData::new(
        file.footer.file_metadata().clone(),
        groups.cloned().collect(),
    );
    let mut loader = ParquetMetaDataReader::new_with_metadata(footer)
        .with_page_index_policy(PageIndexPolicy::Optional);
    loader.load_page_index(reader).await?;
    Ok(loader.finish()?)
}

/// The selection of each row group of `file` that the scan's predicate leaves only part of, or nothing.
pub(super) async fn selections(
    table: &Files,
    file: &File,
    mut reader: Box<dyn AsyncFileReader>,
) -> Result<HashMap<usize, Selection>> {
    let (mut selections, groups) = (HashMap::new(), &file.groups);
    // Only whole chunks of those columns are decoded.
    if !file.selections.is_empty()
        || file
            .columns
            .iter()
            .any(|reading| matches!(reading, Reading::Nested(..) | Reading::RowNumbers))
    {
        return Ok(selections);
    }
    let has_index = |group: &usize| {
        let mut chunks = file.footer.row_group(*group).columns().iter();
        chunks.any(|chunk| chunk.column_index_offset().is_some())
    };
    let is_enabled = table
        .parts()
        .1
        .table_parquet_options()
        .global
        .enable_page_index;
    let (Some(predicate), true) = (&table.predicate, is_enabled && groups.iter().any(has_index))
    else {
        return Ok(selections);
    };
    let filter =
        PagePruningAccessPlanFilter::new(&file.adapted(table, predicate)?, file.schema.clone());
    if filter.filter_number() == 0 {
        return Ok(selections);
    }
    // Most predicates rule out no page, and testing each group would delay the scan. A range of sorted rows ends in the
    // first and the last, and the middle one speaks for the others.
    let middle = groups[groups.len() / 2];
    let sampled = [groups[0], middle, groups[groups.len() - 1]];
    let (sampled, others) = groups.iter().partition(|group| sampled.contains(group));
    for groups in <[Vec<usize>; 2]>::from((sampled, others)) {
        let indexed = indexed(file, &groups, &mut reader).await?;
        for (place, group) in groups.into_iter().enumerate() {
            let selection = Selection::new((table, file, group), (&indexed, place), &filter);
            selections.extend(selection.map(|selection| (group, selection)));
        }
        let left = selections.get(&middle).map(Selection::row_count);
        if left.is_none_or(|left| left > file.rows(middle) / 2) {
            break;
        }
    }
    Ok(selections)
}

#[cfg(test)]
mod tests {
    use super::{Excerpt, PageLocation, extents};

    fn locations(pages: &[(i64, i32, i64)]) -> Vec<PageLocation> {
        let location = |&(offset, compressed_page_size, first_row_index)| PageLocation {
            offset,
            compressed_page_size,
            first_row_index,
        };
        pages.iter().map(location).collect()
    }

    #[test]
    fn an_excerpt_has_the_dictionary_and_the_pages_of_its_rows() {
        let pages = locations(&[(20, 10, 0), (30, 10, 100), (40, 10, 200), (50, 10, 300)]);
        let extents = extents(&pages, &(4..60), 350).unwrap();
        assert_eq!(
            Excerpt::new(&(4..60), &extents, &[10..20, 90..100, 250..310]),
            Excerpt {
                bytes: vec![4..30, 40..60],
                rows: 250,
                kept: vec![10..20, 90..100, 150..210],
            }
        );
    }

    #[test]
    fn locations_must_divide_the_chunk() {
        let wrong: [&[_]; 7] = [
            &[],
            &[(20, 10, 0), (30, 20, 100)],
            &[(20, 5, 0), (30, 30, 100)],
            &[(0, 30, 0), (30, 30, 100)],
            &[(20, 10, 1), (30, 30, 100)],
            &[(20, 10, 0), (30, 30, 350)],
            &[(70, -10, 0)],
        ];
        for pages in wrong {
            assert_eq!(extents(&locations(pages), &(4..60), 350), None, "{pages:?}");
        }
    }
}
