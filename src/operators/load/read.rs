//! Reads segments from their source into packed parts on the device.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, exec_err, internal_err};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

use super::store::{Part, pack};
use crate::cache::Reporter;
use crate::column::{StoredColumn, upload};
use crate::device::Stream;
use crate::pipeline::{Batch, Demand, Driver, Morsel, Query, SLACK, Sink, in_parallel};
use crate::source::{Read, Reader, Request};

/// The rows of one morsel, and its columns.
type Packed = (usize, Vec<StoredColumn>);

/// Uploads and packs the batches of one stream, and keeps them with what the device has decoded.
#[derive(Clone)]
struct Load {
    query: Query,
    schema: SchemaRef,
    reporter: Option<Arc<Reporter>>,
    packed: Vec<Packed>,
}

/// For each of `columns`, the parts that hold the rows of `segments`.
pub(super) async fn read(
    query: Query,
    reader: Arc<dyn Reader>,
    (segments, columns): (Vec<usize>, Arc<[usize]>),
    reporter: Option<Arc<Reporter>>,
) -> Result<Vec<Vec<Part>>> {
    let mut parts = vec![Vec::new(); columns.len()];
    let load = Load {
        schema: Arc::new(query.schema.project(&columns)?),
        query: query.clone(),
        reporter,
        packed: Vec::new(),
    };
    let request = Request {
        query,
        segments,
        columns,
        finish: pack,
        is_dynamic: false,
    };
    let streams = reader.read(request).into_iter().enumerate();
    let loads = streams.map(|(index, reads)| load.clone().all(index, reads));
    for (rows, columns) in in_parallel(loads).await?.into_iter().flatten() {
        for (parts, stored) in parts.iter_mut().zip(columns) {
            parts.push(Part {
                stored,
                rows: 0..rows,
            });
        }
    }
    Ok(parts)
}

impl Load {
    async fn all(
        self,
        index: usize,
        mut reads: BoxStream<'static, Result<Read>>,
    ) -> Result<Vec<Packed>> {
        let mut all = Vec::new();
        while let Some(read) = reads.try_next().await? {
            match read {
                Read::Device(rows, columns) => {
                    self.report(rows);
                    all.push((rows, columns));
                }
                Read::Host(rows, batches) => {
                    let batches = batches.map_ok(Batch::Host).boxed();
                    let driver = Driver::new(&self.query, index, batches, self.clone()).await?;
                    let packed = std::mem::take(&mut driver.drain().await?.sink().packed);
                    let found = packed.iter().map(|packed| packed.0).sum::<usize>();
                    if rows.is_some_and(|rows| rows != found) {
                        return exec_err!("a file has other rows than its footer counts");
                    }
                    all.extend(packed);
                }
            }
        }
        Ok(all)
    }

    fn report(&self, rows: usize) {
        self.reporter.iter().for_each(|reporter| reporter.add(rows));
    }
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
        self.query.keep_loaded(stream)?;
        self.report(packed.0);
        self.packed.push(packed);
        Ok(())
    }
}
