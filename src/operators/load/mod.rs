//! Makes rows resident, for a pin or for a scan: each morsel is packed as it comes, and each column then merged.

mod scan;
mod store;
mod tiers;

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, internal_err, resources_err};

use self::store::{MANY_CODES, Part, Shape, merge, merging_bytes, pack};
use crate::cache::Reporter;
use crate::column::{DeviceColumn, Layout, StoredColumn, upload};
use crate::device::Stream;
use crate::pipeline::{BatchStream, Demand, Driver, Morsel, Query, Rows, SLACK, Sink, in_parallel};

pub(crate) use scan::load_scan;

/// The rows of one morsel, and its columns.
type Packed = (usize, Vec<StoredColumn>);

/// Uploads and packs batches.
struct Load {
    schema: SchemaRef,
    /// There is one if it is for a pin.
    reporter: Option<Arc<Option<Reporter>>>,
    packed: Vec<Packed>,
}

/// Lets what a turn holds outlast it, if that leaves queries the room that they need.
fn keep(stream: &Stream, is_for_pin: bool) -> Result<()> {
    match is_for_pin {
        true => Ok(stream.account().keep_for_pin()?),
        false if stream.account().try_keep() => Ok(()),
        false => resources_err!("a scan's rows cannot all stay on the GPU"),
    }
}

impl Load {
    async fn all(self, query: &Query, index: usize, input: BatchStream) -> Result<Vec<Packed>> {
        let driver = Driver::new(query, index, input, self)
            .await?
            .drain()
            .await?;
        Ok(std::mem::take(&mut driver.sink().packed))
    }
}

/// For each of so many `columns`, its parts.
fn by_column(packed: impl IntoIterator<Item = Packed>, columns: usize) -> Vec<Vec<Part>> {
    let mut parts = vec![Vec::new(); columns];
    for (rows, columns) in packed {
        for (parts, stored) in parts.iter_mut().zip(columns) {
            parts.push(Part {
                stored,
                rows: 0..rows,
            });
        }
    }
    parts
}

/// The number of the `input`'s rows, and all its columns on the device. They have the query's schema.
pub(crate) async fn load_pin(
    query: Query,
    input: Rows,
    reporter: Option<Reporter>,
) -> Result<(usize, Vec<StoredColumn>)> {
    let (worker, reporter) = (query.measuring_worker().await?, Arc::new(reporter));
    let drive = |(index, input)| {
        let query = query.clone();
        let sink = Load {
            schema: Arc::clone(&query.schema),
            reporter: Some(Arc::clone(&reporter)),
            packed: Vec::new(),
        };
        async move { sink.all(&query, index, input).await }
    };
    let packed = in_parallel(input.into_streams(1, 0).into_iter().enumerate().map(drive)).await?;
    let rows = packed.iter().flatten().map(|packed| packed.0).sum();
    let (layouts, mut pinned) = (Layout::of_schema(&query.schema), Vec::new());
    for (parts, layout) in by_column(packed.into_iter().flatten(), layouts.len())
        .into_iter()
        .zip(layouts.into_iter().flatten())
    {
        let shape = Shape {
            range: None,
            most_codes: MANY_CODES,
            is_packed: false,
        };
        let bytes = merging_bytes(&parts, shape);
        let store = move |stream: &Stream| {
            let stored = match parts.is_empty() {
                true => StoredColumn {
                    column: DeviceColumn::concatenate(stream, &layout, &[])?,
                    heaps: Vec::new(),
                },
                false => merge(stream, &parts, shape)?,
            };
            drop(parts);
            keep(stream, true).map(|()| stored)
        };
        pinned.push(worker.run(bytes, store).await?);
    }
    Ok((rows, pinned))
}

impl Sink for Load {
    type Prepared = Packed;

    fn demand(&self, _: usize) -> Demand {
        Demand {
            columns: (0..self.schema.fields().len()).collect(),
            ..Demand::default()
        }
    }

    fn reservation(&self, _: usize, room: usize) -> usize {
        (8 * SLACK).min(room / 8)
    }

    fn prepare(&self, stream: &Stream, morsel: &Morsel) -> Result<Packed> {
        let (Morsel::Host(batches), rows) = (morsel, morsel.rows()) else {
            return internal_err!("a load takes rows on the host");
        };
        let plain = (0..self.schema.fields().len())
            .map(|index| Ok(upload(stream, &self.schema, batches, &[index])?.into_column()?));
        Ok((rows, pack(stream, plain.collect::<Result<_>>()?, rows)?))
    }

    fn commit(&mut self, stream: &Stream, packed: Packed) -> Result<()> {
        keep(stream, self.reporter.is_some())?;
        if let Some(Some(reporter)) = self.reporter.as_deref() {
            reporter.add(packed.0);
        }
        self.packed.push(packed);
        Ok(())
    }
}
