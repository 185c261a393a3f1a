//! The top-k of each group, with all the rows on the device at once.
//!
//! With k up to 16 and partition keys of up to 24 bits, k passes find each group's bound, and only the rows within
//! it are sorted (`strategy_bounded_ranks`). Streamed rows are ranked a morsel at a time, unless that keeps over an
//! eighth of them.

use std::sync::Arc;

use datafusion::common::Result;
use futures::FutureExt;
use futures::future::BoxFuture;

use super::{BoundTopK, TopK, keep_best};
use crate::codegen::{Input, Ranking, SortSpec, Sorting};
use crate::column::DeviceBatch;
use crate::device::Stream;
use crate::operators::sort::{Collected, Sorter};
use crate::pipeline::{Query, Rows};

#[derive(Debug)]
pub(super) struct Groups {
    spec: TopK,
    sorter: Arc<Sorter>,
    /// Ranks the sorter's rows.
    code: Ranking,
    /// Whether passes over the keys find each group's bound first, so that few rows are sorted.
    is_bounded: bool,
    row_bytes: usize,
}

impl Groups {
    /// There is none unless it could be faster than `top_k`'s own code.
    pub fn new(top_k: &BoundTopK) -> Option<Self> {
        let (ranking, input) = (&top_k.spec.ranking, &top_k.input);
        let window = ranking.window.filter(|_| input.hoisted.is_empty())?;
        let spec = SortSpec {
            order: ranking.order.clone(),
            partition_keys: window.group_keys,
            peer_keys: ranking.order.len(),
        };
        let sorter = Sorter::new(spec.clone(), Sorting::new(&spec, &[], input).ok()?, input);
        let rows = Input {
            layout: sorter.output_layout(),
            ..Input::on_host(input.output_schema(), Vec::new())
        };
        let code = Ranking::new(ranking, &rows).ok()?;
        let is_bounded = sorter.code.bits.can_bound(ranking.k) && !sorter.code.ranks_text();
        let is_alike = code.gather.layouts() == top_k.code.gather.layouts();
        (!input.layout.is_resident || (is_bounded && is_alike)).then(|| Self {
            spec: top_k.spec.clone(),
            sorter,
            code,
            is_bounded,
            row_bytes: top_k.row_bytes(),
        })
    }

    /// The node's rows. If the device cannot hold the input, it ranks a morsel at a time.
    pub fn rank(self: Arc<Self>, query: Query, input: Rows) -> BoxFuture<'static, Result<Rows>> {
        let (this, own_query) = (Arc::clone(&self), query.clone());
        let work = move |stream: &Stream, rows| own_query.deliver(stream, this.best(stream, rows)?);
        async move {
            match self
                .sorter
                .gather(&query, input, self.row_bytes, work)
                .await?
            {
                Collected::Whole(rows) => Ok(rows),
                Collected::TooMany(rows) => {
                    let input = Input::on_host(self.sorter.input.output_schema(), Vec::new());
                    let streamed = Arc::new(BoundTopK::new(&self.spec, input)?);
                    let rows = self.sorter.on_host(&query, rows);
                    streamed.of_streams(query, rows).await
                }
            }
        }
        .boxed()
    }

    fn best(&self, stream: &Stream, rows: DeviceBatch) -> Result<DeviceBatch> {
        let (keys, k) = (&self.sorter.code, self.spec.ranking.k);
        // Each possible group has a bound, so those must not outnumber the rows.
        let leading = match self.is_bounded && rows.rows() >> keys.bits.partition > 0 {
            true => keys
                .words(stream, &rows)?
                .leading_rows(stream, &keys.bits, k)?,
            false => None,
        };
        let mut rows = self.sorter.output(rows);
        if let Some(leading) = leading {
            rows = leading.take_all(stream, &rows)?;
        }
        keep_best(stream, &self.code, k, &rows)
    }
}
