//! Top-k, of all rows or of each group.

mod groups;
mod host_sort;
mod kth_row;
mod streamed;

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::physical_expr::expressions::DynamicFilterPhysicalExpr;
use futures::FutureExt;
use futures::future::BoxFuture;

use self::groups::Groups;
use crate::codegen::{
    Bindings, Entries, Expr, Input, InputLayout, Lowered, Ranking, RankingSpec, Step,
};
use crate::column::DeviceBatch;
use crate::device::Stream;
use crate::pipeline::{BoundOperator, DeviceOperator, Query, Rows, SLACK, if_room, list};
use crate::primitives::{compact, select, sort};

/// Up to this k, stock DataFusion drops nearly every row with one comparison.
const LIGHT_K: usize = 256;
/// Sorting holds its candidates twice, and a window then ranks them.
const RANKED_COPIES: usize = 3;
/// A selection seldom has more candidates than this for each row that it keeps.
const CANDIDATES_A_ROW: usize = 16;

#[derive(Clone, Debug)]
pub(crate) struct TopK {
    pub ranking: RankingSpec,
    pub schema: SchemaRef,
    pub filter: Option<Arc<DynamicFilterPhysicalExpr>>,
}

#[derive(Debug)]
struct BoundTopK {
    spec: TopK,
    code: Ranking,
    /// Another way for a window, if the device can take all its columns.
    groups: Option<Arc<Groups>>,
    input: Input,
    columns: Arc<[usize]>,
}

/// What [`Ranking::gather`] writes for the best rows of `batch`.
pub(super) fn keep_best(
    stream: &Stream,
    code: &Ranking,
    k: usize,
    batch: &DeviceBatch,
) -> Result<DeviceBatch> {
    let (best, heaps) = code.keys.run(
        stream,
        batch,
        Bindings::default(),
        |keys, rows| match code.ranks {
            Some(_) => sort(stream, &code.order, keys, rows),
            None => select(stream, &code.order, keys, rows, k),
        },
    )?;
    let mut best = Entries::from(best);
    if let Some(ranks) = &code.ranks {
        let buffer = stream.allocate(best.count * 8 * Ranking::RANK_WORDS)?;
        let bindings = Bindings {
            entries: Some(&best),
            target: Some(&buffer),
            ..Bindings::default()
        };
        let (count, _) = ranks.run(
            stream,
            &DeviceBatch::of_heaps(heaps),
            bindings,
            |code, rows| compact(stream, code, rows),
        )?;
        best = Entries { buffer, count };
    }
    code.gather.run(stream, batch, Some(&best))
}

impl DeviceOperator for TopK {
    fn names(&self) -> (&'static str, &'static str) {
        ("CudaTopKExec", "top-k")
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        let RankingSpec { order, k, window } = &self.ranking;
        let Some(window) = window else {
            return vec![("k", k.to_string()), ("expr", list(order))];
        };
        let (group, order) = order.split_at(window.group_keys);
        vec![
            ("k", k.to_string()),
            (
                "function",
                if window.keeps_ties {
                    "rank"
                } else {
                    "row_number"
                }
                .into(),
            ),
            ("partition_by", list(group.iter().map(|key| &key.expr))),
            ("expr", list(order)),
        ]
    }

    fn expressions(&self) -> Vec<(Expr, Option<Expr>)> {
        self.ranking
            .order
            .iter()
            .map(|key| (Arc::clone(&key.expr), None))
            .collect()
    }

    fn fetch(&self) -> Option<usize> {
        self.ranking.window.is_none().then_some(self.ranking.k)
    }

    fn is_light(&self) -> Option<&'static str> {
        (self.ranking.window.is_none() && self.ranking.k <= LIGHT_K).then_some("it keeps few rows")
    }

    /// The filter's bound would hold for the last run's rows only.
    fn reset(&self) -> Option<Arc<dyn DeviceOperator>> {
        self.filter.as_ref().map(|_| {
            Arc::new(Self {
                filter: None,
                ..self.clone()
            }) as _
        })
    }

    fn bind(&self, inputs: &[Input]) -> Lowered<Arc<dyn BoundOperator>> {
        let mut bound = BoundTopK::new(self, inputs[0].clone())?;
        bound.groups = Groups::new(&bound).map(Arc::new);
        Ok(Arc::new(bound))
    }
}

impl BoundOperator for BoundTopK {
    fn columns(&self, _: usize) -> &[usize] {
        &self.columns
    }

    fn keeps_host_rows(&self) -> bool {
        true
    }

    fn output_layout(&self) -> Option<InputLayout> {
        let RankingSpec { k, window, .. } = self.spec.ranking;
        let all = self.input.layout.most_rows;
        let most_rows = window.map_or(Some(k.min(all.unwrap_or(k))), |_| all);
        let layout = || InputLayout::resident(self.code.gather.layouts(), most_rows);
        self.input.layout.is_resident.then(layout)
    }

    fn run(
        self: Arc<Self>,
        query: Query,
        mut inputs: Vec<Rows>,
    ) -> BoxFuture<'static, Result<Rows>> {
        let input = inputs.remove(0);
        async move {
            let reads_all = query.partition.is_none() || query.input_partitions == 1;
            let filter = self.spec.filter.clone().filter(|_| reads_all);
            let rows = match (input, self.groups.clone()) {
                (all @ Rows::Resident(_), Some(groups)) => groups.rank(query, all).await?,
                (Rows::Resident(all), None) => self.of_resident(query, all).await?,
                (streams, _) => self.of_streams(query, streams).await?,
            };
            filter.iter().for_each(|filter| filter.mark_complete());
            Ok(rows)
        }
        .boxed()
    }
}

impl BoundTopK {
    fn new(spec: &TopK, input: Input) -> Lowered<Self> {
        let code = Ranking::new(&spec.ranking, &input)?;
        let columns = BTreeSet::from_iter(code.keys.columns())
            .into_iter()
            .collect();
        Ok(Self {
            spec: spec.clone(),
            code,
            groups: None,
            input,
            columns,
        })
    }

    /// The device memory that ranking one row takes.
    fn row_bytes(&self) -> usize {
        RANKED_COPIES * 8 * self.code.order.words.max(Ranking::RANK_WORDS)
    }

    /// Ranks `all` in one turn. If that lacks the memory, the rows go by way of the host.
    async fn of_resident(self: Arc<Self>, query: Query, all: DeviceBatch) -> Result<Rows> {
        let RankingSpec { k, window, .. } = self.spec.ranking;
        let candidates = window.map_or(k.saturating_mul(CANDIDATES_A_ROW), |_| usize::MAX);
        let bytes = candidates.min(all.rows()).saturating_mul(self.row_bytes()) + 8 * SLACK;
        let (this, own_query, rows) = (Arc::clone(&self), query.clone(), all.clone());
        let work = move |stream: &Stream| {
            own_query.deliver(stream, keep_best(stream, &this.code, k, &rows)?)
        };
        if let Some(rows) = if_room(query.worker(0).await?.run(bytes, work).await)? {
            return Ok(rows);
        }
        let input = Input {
            layout: InputLayout::on_host(&self.input.schema),
            ..self.input.clone()
        };
        Arc::new(Self::new(&self.spec, input)?)
            .of_streams(query, Rows::Resident(all))
            .await
    }

    fn project(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let mut projections = self
            .input
            .steps
            .iter()
            .filter(|step| matches!(step, Step::Project(..)));
        projections.try_fold(rows.clone(), |rows, step| step.run_on_host(&rows))
    }

    /// The node's columns, from `rows` that have been through its steps.
    fn output(&self, rows: &RecordBatch, ranks: Option<ArrayRef>) -> Result<RecordBatch> {
        let mut columns = rows.columns().to_vec();
        columns.truncate(columns.len() - self.input.hoisted.len());
        columns.extend(ranks);
        let options = RecordBatchOptions::new().with_row_count(Some(rows.num_rows()));
        Ok(RecordBatch::try_new_with_options(
            Arc::clone(&self.spec.schema),
            columns,
            &options,
        )?)
    }
}
