//! Full sorts.
//!
//! 1. The rows that pass the fused filters are collected on the device. Resident columns are read where they lie.
//! 2. A row program packs the keys into order-preserving words, with only the bits that a column's range or sorted
//!    dictionary needs.
//! 3. Text with no dictionary becomes a rank. It is sorted by its first bytes, and later passes refine the rows
//!    that still tie.
//! 4. The radix sort orders the row numbers by each word, from the last to the first, and the columns are gathered
//!    in that order.
//!
//! In `auto`, up to 2,048 rows that go to the host anyway are sorted there. `external.rs` sorts what does not fit.

mod external;
mod sorter;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::sorts::sort::sort_batch;
use futures::FutureExt;
use futures::future::BoxFuture;

use crate::codegen::{Expr, Input, InputLayout, Lowered, SortSpec, Sorting};
use crate::column::DeviceBatch;
use crate::device::Stream;
use crate::pipeline::{BoundOperator, DeviceOperator, Query, Rows, list, stream_of};

pub(super) use external::Runs;
pub(super) use sorter::{Collected, Sorted, Sorter};

/// The host should sort so many rows in about the time that the device's launches and waits take. It is not tuned.
const FEW_ROWS: usize = 2048;

#[derive(Clone, Debug)]
pub(crate) struct Sort {
    pub order: Vec<PhysicalSortExpr>,
    /// Whether few rows that are on their way to the host are sorted there.
    pub spares_few_rows: bool,
}

#[derive(Debug)]
struct BoundSort {
    sorter: Arc<Sorter>,
    /// The order, if the host may sort few rows.
    of_few_rows: Option<LexOrdering>,
}

impl DeviceOperator for Sort {
    fn names(&self) -> (&'static str, &'static str) {
        ("CudaSortExec", "sort")
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        vec![("expr", list(&self.order))]
    }

    fn expressions(&self) -> Vec<(Expr, Option<Expr>)> {
        self.order
            .iter()
            .map(|key| (Arc::clone(&key.expr), None))
            .collect()
    }

    fn holds_input(&self) -> bool {
        true
    }

    fn bind(&self, inputs: &[Input]) -> Lowered<Arc<dyn BoundOperator>> {
        let spec = SortSpec {
            order: self.order.clone(),
            ..SortSpec::default()
        };
        let code = Sorting::new(&spec, &[], &inputs[0])?;
        let is_spared = self.spares_few_rows && inputs[0].hoisted.is_empty();
        Ok(Arc::new(BoundSort {
            of_few_rows: LexOrdering::new(self.order.clone()).filter(|_| is_spared),
            sorter: Sorter::new(spec, code, &inputs[0]),
        }))
    }
}

impl BoundSort {
    fn sort(&self, query: &Query, stream: &Stream, rows: DeviceBatch) -> Result<Rows> {
        let is_few = !query.feeds_device && rows.rows() <= FEW_ROWS;
        if let Some(order) = self.of_few_rows.as_ref().filter(|_| is_few)
            && let [all] = &query.download_batches(stream, self.sorter.output(rows.clone()))?[..]
        {
            return Ok(Rows::on_host([stream_of(vec![sort_batch(
                all, order, None,
            )?])]));
        }
        query.deliver(stream, self.sorter.sorted(stream, rows)?)
    }
}

impl BoundOperator for BoundSort {
    fn columns(&self, _: usize) -> &[usize] {
        &self.sorter.columns
    }

    fn output_layout(&self) -> Option<InputLayout> {
        Some(self.sorter.output_layout())
    }

    fn run(
        self: Arc<Self>,
        query: Query,
        mut inputs: Vec<Rows>,
    ) -> BoxFuture<'static, Result<Rows>> {
        let (sorter, own_query) = (Arc::clone(&self.sorter), query.clone());
        let work = move |stream: &Stream, rows| self.sort(&own_query, stream, rows);
        async move {
            Ok(match sorter.run(&query, inputs.remove(0), 0, work).await? {
                Sorted::OnDevice(rows) => rows,
                Sorted::InRuns(runs) => Rows::Streams(vec![runs.merged(query).await?]),
            })
        }
        .boxed()
    }
}
