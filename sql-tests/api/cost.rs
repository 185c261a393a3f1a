//! Host memory grows no faster than the query needs.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch, StringViewBuilder};
use datafusion::arrow::buffer::Buffer;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use futures::{StreamExt, stream};
use parking_lot::Mutex;

use crate::harness::{Result, Route, Session, trials};

trials![wide_rows_do_not_pile_up_on_the_host,];

const BATCH_ROWS: usize = 2000;
const BATCH_BYTES: usize = 1500 * BATCH_ROWS;

/// A hundred batches of long text, which note how many of them are held at once.
#[derive(Debug)]
struct Wide {
    schema: SchemaRef,
    /// The text of those that may still be held, and the most that were.
    held: Arc<Mutex<(Vec<Buffer>, usize)>>,
}

fn wide_batch(number: usize) -> (RecordBatch, Buffer) {
    let mut bodies = StringViewBuilder::new().with_fixed_block_size(BATCH_BYTES as u32);
    let body = "abc"[number % 3..][..1].repeat(1500);
    (0..BATCH_ROWS).for_each(|_| bodies.append_value(&body));
    let bodies = bodies.finish();
    let text = bodies.data_buffers()[0].clone();
    let ids =
        Int64Array::from_iter_values((0..BATCH_ROWS).map(|row| (number * BATCH_ROWS + row) as i64));
    let columns: [(_, ArrayRef); 2] = [("id", Arc::new(ids)), ("body", Arc::new(bodies))];
    (
        RecordBatch::try_from_iter(columns).expect("the columns are equally long"),
        text,
    )
}

impl PartitionStream for Wide {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let held = self.held.clone();
        let batches = stream::iter(0..100).map(move |number| {
            let ((batch, text), (texts, most)) = (wide_batch(number), &mut *held.lock());
            texts.retain(|text| text.strong_count() > 1);
            texts.push(text);
            *most = texts.len().max(*most);
            Ok(batch)
        });
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches))
    }
}

async fn wide_rows_do_not_pile_up_on_the_host() -> Result {
    let session = Session::new("strict")?;
    session.set_partitions(1)?;
    for (sql, most_bytes) in [
        (
            "SELECT ascii(body) + floor(random()), count(*) FROM t GROUP BY 1",
            2 * BATCH_BYTES,
        ),
        (
            "SELECT id % 3, max(ascii(body) + random()) FROM t GROUP BY 1",
            2 * BATCH_BYTES,
        ),
        // These need the text: for a function, to give it, and behind short views of it.
        ("SELECT ascii(body), count(*) FROM t GROUP BY 1", 75 << 20),
        (
            "SELECT id, body FROM t QUALIFY rank() OVER (PARTITION BY id % 2 ORDER BY id) = 1",
            75 << 20,
        ),
        (
            "SELECT s, count(*) FROM (SELECT substr(body, 1, 20) s, ascii(body) a FROM t) WHERE a > 0 GROUP BY s",
            75 << 20,
        ),
    ] {
        let (schema, held) = (wide_batch(0).0.schema(), Arc::new(Mutex::default()));
        let wide = Arc::new(Wide {
            schema: schema.clone(),
            held: held.clone(),
        });
        session.register("t", StreamingTable::try_new(schema, vec![wide])?)?;
        session.run(sql).await?.ensure_on_device(Route::Streamed)?;
        let batches = held.lock().1;
        assert!(
            batches * BATCH_BYTES <= most_bytes,
            "{batches} batches: {sql}"
        );
    }
    Ok(())
}
