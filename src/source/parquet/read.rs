//! Runs a scan: takes its row groups to the device a morsel at a time.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use datafusion::datasource::physical_plan::FileGroup;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::parquet::basic::Compression;
use futures::StreamExt;
use futures::stream::{self, BoxStream};

use super::Files;
use super::columns::{Column, NESTING_BYTES, decode_all};
use super::decode::Chunk;
use super::file::{File, Reading};
use super::open::Factory;
use super::pages::{excerpt_pages, is_inflated_on_host, pages, share_with_host};
use super::steering::with_one_group;
use crate::cache::{Owner, SegmentId};
use crate::column::{Kind, StoredColumn};
use crate::device::Stream;
use crate::pipeline::{Query, SLACK, Worker, blocking, if_room, is_store_error};
use crate::source::execute;
use crate::source::scan::{Read, Reader, Request, Table, shares};

/// A morsel takes no more row groups once it has so many rows, or holds so many bytes on the host. A launch lasts as
/// long as its longest page, and the driver overlaps only a few streams, so morsels of a third this size take twice as long.
const MORSEL_ROWS: usize = 1 << 22;
const MORSEL_BYTES: usize = 48 << 20;
/// Nor once it takes one part in so many of the device's room.
const ROOM_SHARE: usize = 32;
const LEAST_SHARE_BYTES: usize = 12 << 20;

struct Groups {
    table: Arc<Files>,
    files: Arc<[Arc<File>]>,
    /// What reads each file.
    factories: Arc<[Factory]>,
    /// The file and the row group of each segment, and its rows.
    segments: Vec<(usize, usize)>,
    rows: Vec<usize>,
}

/// One stream's segments.
struct Share {
    groups: Arc<Groups>,
    request: Request,
    index: usize,
    worker: Option<Worker>,
    left: VecDeque<usize>,
    /// How many of the first that are left have failed on the device.
    failed: usize,
}

pub(super) async fn open(table: Arc<Files>, query: Query) -> Result<Arc<dyn Reader>> {
    let opened = table.open_files(&query).await?.into_iter();
    let (files, factories): (Vec<_>, Vec<_>) = opened.map(|open| (open.file, open.factory)).unzip();
    let segments = files
        .iter()
        .enumerate()
        .flat_map(|(index, file)| file.groups.iter().map(move |group| (index, *group)));
    let segments = Vec::from_iter(segments);
    let rows = Vec::from_iter(
        segments
            .iter()
            .map(|(file, group)| files[*file].rows(*group)),
    );
    // A damaged footer may count anything.
    rows.iter()
        .try_fold(0_usize, |sum, rows| {
            sum.checked_add(*rows).filter(|sum| *sum < 1 << 48)
        })
        .ok_or_else(|| exec_datafusion_err!("a footer is damaged"))?;
    query.count("row_groups", segments.len());
    let skipped = files.iter().map(|file| file.skipped_rows());
    query.count(
        "rows_pruned_by_page_index",
        skipped.fold(0, usize::saturating_add),
    );
    Ok(Arc::new(Groups {
        table,
        files: files.into(),
        factories: factories.into(),
        segments,
        rows,
    }))
}

impl Groups {
    fn segment(&self, segment: usize) -> (&File, usize) {
        let (file, group) = self.segments[segment];
        (&self.files[file], group)
    }

    /// Those of `segments` that no dynamic filter rules out.
    fn left_of(
        &self,
        segments: impl ExactSizeIterator<Item = usize>,
        query: &Query,
    ) -> VecDeque<usize> {
        let before = segments.len();
        let left = VecDeque::from_iter(segments.filter(|segment| {
            let (file, group) = self.segment(*segment);
            !file.is_ruled_out(&self.table, group)
        }));
        query.count("row_groups_pruned_dynamically", before - left.len());
        left
    }

    /// About what `columns` of a segment take on the host, and on the device.
    fn bytes(&self, segment: usize, columns: &[usize]) -> [usize; 2] {
        let ((file, group), mut bytes) = (self.segment(segment), [0; 2]);
        for column in columns {
            let width = Kind::of(self.table.projection.schema.field(*column).data_type())
                .map_or(0, Kind::bytes);
            bytes[1] += 2 * width * self.rows[segment];
            for chunk in file.chunks(group, *column) {
                if let Reading::Nested(..) = file.columns[*column] {
                    bytes[1] += NESTING_BYTES * file.values(group, chunk);
                }
                let [stored, inflated] = [chunk.compressed_size(), chunk.uncompressed_size()]
                    .map(|bytes| bytes.clamp(0, 1 << 40) as usize);
                // Zstd's scratch is about as large as its output.
                let is_zstd = matches!(chunk.compression(), Compression::ZSTD(_));
                bytes = [
                    bytes[0] + stored + usize::from(is_inflated_on_host(chunk)) * inflated,
                    bytes[1] + stored + inflated + usize::from(is_zstd) * inflated,
                ];
            }
        }
        bytes
    }

    /// What there is to decode for each of `columns`, from the `stored` bytes of `segments`, whose files nest alike.
    fn columns(
        &self,
        segments: &[usize],
        columns: &[usize],
        stored: Vec<Bytes>,
    ) -> Result<Option<Vec<Column>>> {
        let (first, mut stored) = (self.segment(segments[0]).0, stored.into_iter());
        let empty = |column: &usize| {
            Column::new(
                &self.table.projection.schema.fields()[*column],
                &first.columns[*column],
            )
        };
        let mut all = Vec::from_iter(columns.iter().map(empty));
        for segment in segments {
            let ((file, group), rows) = (self.segment(*segment), self.rows[*segment]);
            let in_file = |error: DataFusionError| {
                error.context(format!("reading {}", self.table.listed(&file.place).path()))
            };
            for (column, Column { leaves, .. }) in columns.iter().zip(&mut all) {
                let formats = match &file.columns[*column] {
                    Reading::Constant(value) => {
                        leaves[0].1.push(Chunk::Constant(value.clone(), rows));
                        continue;
                    }
                    Reading::RowNumbers => {
                        let earlier = file.footer.row_groups()[..group].iter();
                        let first =
                            earlier.fold(0_i64, |sum, group| sum.wrapping_add(group.num_rows()));
                        leaves[0].1.push(Chunk::Counting(first, rows));
                        continue;
                    }
                    Reading::Pages(_, format) => vec![*format],
                    Reading::Nested(_, leaves) => leaves.iter().map(|leaf| leaf.format).collect(),
                    Reading::Stock => return Ok(None),
                };
                let mut chunks = file.chunks(group, *column);
                for (format, (_, target)) in formats.into_iter().zip(leaves) {
                    let Some(chunk) = chunks.next() else {
                        return Ok(None);
                    };
                    let pages = match file.excerpt(group, *column) {
                        Some(excerpt) => excerpt_pages(&mut stored, chunk, format, excerpt),
                        None => pages(
                            &stored.next().unwrap_or_default(),
                            chunk,
                            format,
                            file.values(group, chunk),
                        ),
                    };
                    let Some(pages) = pages.map_err(in_file)? else {
                        return Ok(None);
                    };
                    target.push(Chunk::Pages(format, pages));
                }
            }
        }
        share_with_host(all.iter_mut().flat_map(Column::pages));
        Ok(Some(all))
    }
}

impl Reader for Groups {
    fn rows(&self) -> Vec<usize> {
        self.rows.clone()
    }

    fn ids(&self, column: usize) -> Option<Vec<SegmentId>> {
        self.segments
            .iter()
            .map(|(file, group)| self.files[*file].id(*group, column))
            .collect()
    }

    fn owners(&self, _: usize) -> Vec<Owner> {
        let versions = self
            .segments
            .iter()
            .filter_map(|(file, _)| self.files[*file].cached_as.as_ref());
        versions
            .map(|(version, _)| Owner::File(Arc::clone(version)))
            .collect()
    }

    fn part(self: Arc<Self>, segments: Range<usize>, query: &Query) -> Arc<dyn Reader> {
        let left = self.left_of(segments, query).into_iter();
        let (segments, rows) = left
            .map(|segment| (self.segments[segment], self.rows[segment]))
            .unzip();
        Arc::new(Self {
            table: Arc::clone(&self.table),
            files: Arc::clone(&self.files),
            factories: Arc::clone(&self.factories),
            segments,
            rows,
        })
    }

    fn read(self: Arc<Self>, request: Request) -> Vec<BoxStream<'static, Result<Read>>> {
        let weight = |segment| self.bytes(segment, &request.columns)[0] + self.rows[segment];
        let shares = shares(
            &request.segments,
            request.query.parallelism(),
            LEAST_SHARE_BYTES,
            weight,
        );
        let read = |(index, segments): (usize, Vec<usize>)| {
            let request = Request {
                segments: Vec::new(),
                columns: Arc::clone(&request.columns),
                query: request.query.clone(),
                ..request
            };
            let share = Share {
                groups: Arc::clone(&self),
                request,
                index,
                worker: None,
                left: segments.into(),
                failed: 0,
            };
            stream::try_unfold(share, |mut share| async {
                Ok(share.next().await?.map(|read| (read, share)))
            })
            .boxed()
        };
        shares.into_iter().enumerate().map(read).collect()
    }
}

impl Share {
    async fn next(&mut self) -> Result<Option<Read>> {
        let (
            groups,
            Request {
                query,
                columns,
                is_dynamic,
                ..
            },
        ) = (Arc::clone(&self.groups), self.request.clone());
        if is_dynamic && self.failed == 0 {
            self.left = groups.left_of(self.left.iter().copied(), &query);
        }
        if self.left.is_empty() {
            return Ok(None);
        }
        if self.failed == 0 {
            let worker = match &self.worker {
                Some(worker) => worker.clone(),
                None => self.worker.insert(query.worker(self.index).await?).clone(),
            };
            let (mut segments, mut sizes) = (Vec::new(), [0; 3]);
            for segment in self.left.iter().copied() {
                let ((file, group), [on_host, on_device]) =
                    (groups.segment(segment), groups.bytes(segment, &columns));
                let is_full = sizes[0] + groups.rows[segment] > MORSEL_ROWS
                    || !file.nests_like(groups.segment(self.left[0]).0)
                    || sizes[1] >= MORSEL_BYTES
                    || sizes[2] + on_device > worker.account().room() / ROOM_SHARE;
                if (is_full && !segments.is_empty())
                    || file.ranges(&groups.table, group, &columns).is_none()
                {
                    break;
                }
                sizes = [
                    sizes[0] + groups.rows[segment],
                    sizes[1] + on_host,
                    sizes[2] + on_device,
                ];
                segments.push(segment);
            }
            let memory =
                MemoryConsumer::new("CudaParquetExec").register(query.context.memory_pool());
            let (count, may_fit) = (
                segments.len(),
                sizes[2] / 2 <= worker.account().room() && memory.try_grow(sizes[1]).is_ok(),
            );
            if count > 0
                && may_fit
                && let Some(columns) = self.decoded(&worker, segments, sizes[0]).await?
            {
                self.left.drain(..count);
                query.count("row_groups_decoded", count);
                return Ok(Some(Read::Device(sizes[0], columns)));
            }
            self.failed = count.max(1);
        }
        self.failed -= 1;
        query.count("row_groups_on_host", 1);
        self.left
            .pop_front()
            .map(|segment| self.by_stock(segment))
            .transpose()
    }

    /// The columns of `segments`, which have so many `rows`, unless they cannot be read or held.
    async fn decoded(
        &self,
        worker: &Worker,
        segments: Vec<usize>,
        rows: usize,
    ) -> Result<Option<Vec<StoredColumn>>> {
        let (groups, columns, finish) = (
            Arc::clone(&self.groups),
            Arc::clone(&self.request.columns),
            self.request.finish,
        );
        let (table, mut stored) = (&groups.table, Vec::new());
        for of_file in segments.chunk_by(|a, b| groups.segments[*a].0 == groups.segments[*b].0) {
            let file = groups.segment(of_file[0]).0;
            let ranges = of_file
                .iter()
                .filter_map(|segment| file.ranges(table, groups.segments[*segment].1, &columns));
            let ranges = Vec::from_iter(ranges.flatten());
            let mut reader = table.reader(
                &groups.factories[groups.segments[of_file[0]].0],
                &file.place,
            )?;
            match reader
                .get_byte_ranges(ranges)
                .await
                .map_err(DataFusionError::from)
            {
                Ok(bytes) => stored.extend(bytes),
                Err(error) if is_store_error(&error) => return Err(error),
                Err(_) => return Ok(None),
            }
        }
        let sizes = Vec::from_iter(segments.iter().map(|segment| groups.rows[*segment]));
        let Some(mut columns) =
            blocking(move || groups.columns(&segments, &columns, stored)).await?
        else {
            return Ok(None);
        };
        let pages = columns.iter_mut().flat_map(Column::pages);
        let on_host = pages.filter(|pages| pages.is_inflated_on_host()).count();
        self.request.query.count("chunks_inflated_on_host", on_host);
        let bytes = columns.iter().map(Column::device_bytes).sum::<usize>() + 8 * SLACK;
        let query = self.request.query.clone();
        let work = move |stream: &Stream| {
            let Some(plain) = decode_all(stream, &columns, &sizes)? else {
                return Ok(None);
            };
            let columns = finish(stream, plain, rows)?;
            query.keep_loaded(stream).map(|()| Some(columns))
        };
        Ok(if_room(worker.run(bytes, work).await)?.flatten())
    }

    /// The rows of one segment, or its error, from DataFusion's reader.
    fn by_stock(&self, segment: usize) -> Result<Read> {
        let ((file, group), table) = (self.groups.segment(segment), &self.groups.table);
        let listed = with_one_group(
            table.listed(&file.place),
            &file.footer,
            group,
            file.selections.get(&group),
        );
        // A stream need not have the rows that the footer counts, so it skips the pages that stock's scan would.
        let predicate = table.predicate().filter(|_| self.request.is_dynamic);
        let factory = &self.groups.factories[self.groups.segments[segment].0];
        let scan = table.stock_scan(
            vec![FileGroup::new(vec![listed])],
            &self.request.columns,
            predicate,
            Some(factory),
        )?;
        Ok(Read::Host(
            Some(self.groups.rows[segment]),
            execute(&scan, 0, &self.request.query.context),
        ))
    }
}
