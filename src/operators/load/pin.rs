//! Loads a table for a pin: as any scan's rows, and then flagged in the cache.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use datafusion::common::{Result, internal_datafusion_err};
use datafusion::physical_plan::ExecutionPlanProperties;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

use super::scan::{Loading, Purpose};
use crate::cache::{Owner, PinnedColumn, Reporter, SegmentId};
use crate::column::{DeviceColumn, Layout, StoredColumn};
use crate::device::Stream;
use crate::pipeline::{Plan, Query, SLACK, is_store_error, stream_of};
use crate::source::{Read, Reader, Request, Scan, Surroundings, execute};

/// Any provider's scan. A segment is a partition, of which the cache knows nothing.
struct Partitions {
    plan: Plan,
    /// Each with the rows that it has given.
    segments: Vec<(usize, Arc<AtomicUsize>)>,
}

impl Reader for Partitions {
    fn rows(&self) -> Vec<usize> {
        self.segments
            .iter()
            .map(|(_, rows)| rows.load(Relaxed))
            .collect()
    }

    fn ids(&self, _: usize) -> Option<Vec<SegmentId>> {
        None
    }

    fn owners(&self, _: usize) -> Vec<Owner> {
        Vec::new()
    }

    fn part(self: Arc<Self>, segments: Range<usize>, _: &Query) -> Arc<dyn Reader> {
        Arc::new(Self {
            plan: Arc::clone(&self.plan),
            segments: self.segments[segments].to_vec(),
        })
    }

    fn read(self: Arc<Self>, request: Request) -> Vec<BoxStream<'static, Result<Read>>> {
        let read = |segment: &usize| {
            let ((partition, rows), columns) = (
                self.segments[*segment].clone(),
                Arc::clone(&request.columns),
            );
            let batches =
                execute(&self.plan, partition, &request.query.context).and_then(move |batch| {
                    rows.fetch_add(batch.num_rows(), Relaxed);
                    std::future::ready(batch.project(&columns).map_err(Into::into))
                });
            stream_of(vec![Read::Host(None, batches.boxed())])
        };
        request.segments.iter().map(read).collect()
    }
}

/// The plugin's own reader of `plan`, with the scan that it is, or else one of its partitions.
async fn reader_of(plan: &Plan, query: &Query) -> Result<(Option<Scan>, Arc<dyn Reader>)> {
    let surroundings = Surroundings {
        runtime: None,
        cache: None,
        may_cache: true,
    };
    if let Some(scan) = Scan::of(plan, &surroundings)
        .ok()
        .filter(|scan| scan.steps.is_empty())
    {
        match Arc::clone(&scan.table).open(query.clone()).await {
            Ok(reader) => return Ok((Some(scan), reader)),
            Err(error) if is_store_error(&error) => return Err(error),
            Err(error) => log::debug!("DataFusion reads a pin: {error}"),
        }
    }
    let partitions = 0..plan.output_partitioning().partition_count();
    let partitions = Partitions {
        plan: Arc::clone(plan),
        segments: partitions
            .map(|partition| (partition, Arc::default()))
            .collect(),
    };
    Ok((None, Arc::new(partitions)))
}

/// The number of the rows of `plan`, and all its columns on the device. They have the query's schema.
pub(crate) async fn load_pin(
    query: Query,
    plan: &Plan,
    reporter: Option<Reporter>,
) -> Result<(usize, Vec<Arc<PinnedColumn>>)> {
    let query = Query {
        is_pin: true,
        ..query
    };
    let (worker, (scan, reader)) = (
        query.measuring_worker().await?,
        reader_of(plan, &query).await?,
    );
    let purpose = Purpose::Pin(reporter.map(Arc::new));
    let loading = Loading::new(&query, scan.as_ref(), &reader, purpose).await?;
    let (rows, columns) = match loading.columns().await? {
        Some(all) => all,
        None => {
            let layouts = Layout::of_schema(&query.schema).into_iter().flatten();
            let empty = move |stream: &Stream| {
                let column = |layout| {
                    let column = DeviceColumn::concatenate(stream, &layout, &[])?;
                    Ok(StoredColumn {
                        column,
                        heaps: Vec::new(),
                    })
                };
                layouts.map(column).collect::<Result<Vec<_>>>()
            };
            if reader.rows().iter().any(|rows| *rows > 0) {
                return Err(internal_datafusion_err!("a pin's rows were not loaded"));
            }
            (0, worker.run(SLACK, empty).await?)
        }
    };
    let pinned = columns
        .into_iter()
        .enumerate()
        .map(|(column, stored)| loading.pin(column, stored));
    Ok((rows, pinned.collect()))
}
