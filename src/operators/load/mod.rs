//! The sink that makes a pin: it uploads a table, and then stores each column as narrowly as it can.

mod encode;

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, internal_err};

use self::encode::{Piece, only_column, store, storing_bytes};
use crate::cache::{PinnedColumn, Reporter};
use crate::column::{Range, range_of, upload};
use crate::device::Stream;
use crate::pipeline::{Demand, Driver, Morsel, Query, Rows, Sink, in_parallel};

struct Load {
    schema: SchemaRef,
    reporter: Arc<Option<Reporter>>,
    /// The rows of each morsel, and its columns.
    uploaded: Vec<(usize, Vec<Piece>)>,
}

/// The number of the `input`'s rows, and all its columns on the device. They have the query's schema.
pub(crate) async fn load(
    query: Query,
    input: Rows,
    reporter: Option<Reporter>,
) -> Result<(usize, Vec<PinnedColumn>)> {
    let (worker, reporter) = (query.measuring_worker().await?, Arc::new(reporter));
    let drive = |(index, input)| {
        let query = query.clone();
        let sink = Load {
            schema: Arc::clone(&query.schema),
            reporter: Arc::clone(&reporter),
            uploaded: Vec::new(),
        };
        async move {
            let driver = Driver::new(&query, index, input, sink)
                .await?
                .drain()
                .await?;
            Ok(std::mem::take(&mut driver.sink().uploaded))
        }
    };
    let uploaded = in_parallel(input.into_streams(1, 0).into_iter().enumerate().map(drive)).await?;
    let fields = query.schema.fields();
    let (mut rows, mut pieces) = (0, Vec::from_iter(fields.iter().map(|_| Vec::new())));
    for (more_rows, columns) in uploaded.into_iter().flatten() {
        rows += more_rows;
        pieces
            .iter_mut()
            .zip(columns)
            .for_each(|(column, piece)| column.push(piece));
    }
    let mut pinned = Vec::new();
    for (field, pieces) in fields.iter().cloned().zip(pieces) {
        let reservation = storing_bytes(&field, &pieces, rows);
        let store = move |stream: &Stream| kept(stream, store(stream, &field, pieces, rows)?);
        pinned.push(worker.run(reservation, store).await?);
    }
    Ok((rows, pinned))
}

/// `memory`, if it leaves queries the room that they need.
fn kept<T>(stream: &Stream, memory: T) -> Result<T> {
    Ok(stream.account().keep_for_pin().map(|()| memory)?)
}

impl Sink for Load {
    type Prepared = (usize, Vec<Piece>);

    fn demand(&self, _: usize) -> Demand {
        Demand {
            columns: (0..self.schema.fields().len()).collect(),
            ..Demand::default()
        }
    }

    fn prepare(&self, stream: &Stream, morsel: &Morsel) -> Result<Self::Prepared> {
        let (Morsel::Host(batches), rows) = (morsel, morsel.rows()) else {
            return internal_err!("a pin is made of rows on the host");
        };
        let pieces = (0..self.schema.fields().len()).map(|index| {
            let ranges = batches.iter().map(|batch| range_of(batch.column(index)));
            Ok(Piece {
                pinned: only_column(upload(stream, &self.schema, batches, &[index])?)?,
                range: ranges
                    .collect::<Result<Vec<_>>>()?
                    .into_iter()
                    .flatten()
                    .reduce(Range::union),
                rows,
            })
        });
        Ok((rows, pieces.collect::<Result<_>>()?))
    }

    fn commit(&mut self, stream: &Stream, (rows, pieces): Self::Prepared) -> Result<()> {
        self.uploaded.push(kept(stream, (rows, pieces))?);
        self.reporter.iter().for_each(|reporter| reporter.add(rows));
        Ok(())
    }
}
