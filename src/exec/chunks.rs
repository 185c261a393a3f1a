//! Gathers an input's batches into chunks that are worth a copy and a launch.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::coop::make_cooperative;
use futures::stream::Fuse;
use futures::{FutureExt, StreamExt};

use super::Plan;
use super::sieve::Sieve;
use crate::column::upload_bytes;

/// On an H100, chunks of half this size upload a tenth slower, and larger ones gain little.
const MAX_ROWS: usize = 1 << 21;
const MAX_BYTES: usize = 64 << 20;
const GROWTH: usize = 8;

pub(crate) struct Chunks {
    input: Fuse<SendableRecordBatchStream>,
    columns: Arc<[usize]>,
    rows: usize,
    sieve: Option<Sieve>,
    /// An unbounded input may pause for ever, so what it has given must not wait for more.
    is_unbounded: bool,
}

impl Chunks {
    /// The chunks of one partition of `plan`, of which `columns` go to the device.
    pub fn new(
        plan: &Plan,
        partition: usize,
        context: &Arc<TaskContext>,
        columns: &Arc<[usize]>,
    ) -> Result<Self> {
        Ok(Self {
            input: make_cooperative(plan.execute(partition, Arc::clone(context))?).fuse(),
            columns: Arc::clone(columns),
            rows: MAX_ROWS,
            sieve: None,
            is_unbounded: plan.boundedness().is_unbounded(),
        })
    }

    pub(super) fn through(self, sieve: Option<Sieve>) -> Self {
        Self { sieve, ..self }
    }

    /// Starts with one batch and grows from there, for an operator whose early results matter.
    pub fn starting_small(self) -> Self {
        Self { rows: 1, ..self }
    }

    /// The next chunk, which has `least_rows` rows or more unless it is the last.
    pub async fn next(&mut self, least_rows: usize) -> Result<Option<Vec<RecordBatch>>> {
        let (mut batches, mut rows, mut bytes) = (Vec::new(), 0, 0);
        while rows < least_rows || (rows < self.rows && bytes < MAX_BYTES) {
            let next = match self.is_unbounded && rows > 0 {
                true => self.input.next().now_or_never().flatten(),
                false => self.input.next().await,
            };
            let Some(mut batch) = next.transpose()? else {
                break;
            };
            if let Some(sieve) = &mut self.sieve {
                batch = sieve.apply(batch)?;
            }
            if batch.num_rows() > 0 {
                rows += batch.num_rows();
                bytes += self
                    .columns
                    .iter()
                    .filter_map(|index| batch.columns().get(*index))
                    .map(upload_bytes)
                    .sum::<usize>();
                batches.push(batch);
            }
        }
        self.rows = self.rows.max(rows.saturating_mul(GROWTH)).min(MAX_ROWS);
        Ok((rows > 0).then_some(batches))
    }
}
