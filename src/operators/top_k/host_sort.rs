//! Finishes a top-k with DataFusion's own sort, when the device cannot hold the rows that it keeps.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BooleanArray, RecordBatch, UInt64Array};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::row::{OwnedRow, RowConverter, Rows, SortField};
use datafusion::common::{Result, internal_datafusion_err};

use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::ExecutionPlan;

use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;

use futures::StreamExt;

use super::BoundTopK;
use crate::codegen::{PerGroup, RankingSpec, resolve};
use crate::pipeline::{HostStream, Query};
use crate::source::{plan_of_streams, run_steps};

impl BoundTopK {
    /// The node's rows, from `inputs` that hold all the input rows that may be among them.
    pub(super) fn sort_on_host(
        self: Arc<Self>,
        query: &Query,
        inputs: Vec<HostStream>,
    ) -> Result<HostStream> {
        query.count("strategy_host_sort", 1);
        let (RankingSpec { order, k, window }, schema) =
            (&self.spec.ranking, self.input.output_schema());
        let (k, window) = (*k, *window);
        let inputs = inputs
            .into_iter()
            .map(|input| run_steps(input, &self.input.steps));
        let rows = plan_of_streams(&schema, inputs.collect())?;
        let keys = order.iter().map(|key| {
            PhysicalSortExpr::new(resolve(&self.input.hoisted, &key.expr, None), key.options)
        });
        let keys = Vec::from_iter(keys);
        let order = LexOrdering::new(keys.clone())
            .ok_or_else(|| internal_datafusion_err!("a top-k has no order"))?;
        let fetch = window.is_none().then_some(k);
        let sort = SortExec::new(order.clone(), rows).with_preserve_partitioning(true);
        let merge = SortPreservingMergeExec::new(order, Arc::new(sort.with_fetch(fetch)));
        let sorted = merge
            .with_fetch(fetch)
            .execute(0, Arc::clone(&query.context))?;

        let Some(window) = window else {
            return Ok(sorted.map(move |rows| self.output(&rows?, None)).boxed());
        };
        let mut ranks = Ranks::new(&keys, window, &schema)?;
        let ranked = sorted.map(move |rows| {
            let rows = rows?;
            let ranks = ranks.of(&rows)?;
            let is_kept = BooleanArray::from_unary(&ranks, |rank| rank <= k as u64);
            let rows = self.output(&rows, Some(Arc::new(ranks)))?;
            Ok(filter_record_batch(&rows, &is_kept)?)
        });
        Ok(ranked.boxed())
    }
}

/// Tells where the values of some keys change, from batch to batch.
struct Changes {
    keys: Vec<PhysicalSortExpr>,
    converter: RowConverter,
    last: Option<OwnedRow>,
}

impl Changes {
    fn new(keys: &[PhysicalSortExpr], schema: &SchemaRef) -> Result<Self> {
        let fields = keys
            .iter()
            .map(|key| key.expr.data_type(schema).map(SortField::new));
        Ok(Self {
            keys: keys.to_vec(),
            converter: RowConverter::new(fields.collect::<Result<_>>()?)?,
            last: None,
        })
    }

    /// Whether each row differs from the one before.
    fn of(&mut self, batch: &RecordBatch) -> Result<Vec<bool>> {
        if self.keys.is_empty() || batch.num_rows() == 0 {
            return Ok(vec![false; batch.num_rows()]);
        }
        let columns = self
            .keys
            .iter()
            .map(|key| key.expr.evaluate(batch)?.into_array(batch.num_rows()));
        let rows: Rows = self
            .converter
            .convert_columns(&columns.collect::<Result<Vec<ArrayRef>>>()?)?;
        let last = self.last.replace(rows.row(rows.num_rows() - 1).owned());
        let before = std::iter::once(last.as_ref().map(OwnedRow::row)).chain(rows.iter().map(Some));
        Ok(rows
            .iter()
            .zip(before)
            .map(|(row, before)| Some(row) != before)
            .collect())
    }
}

/// Ranks sorted rows within their groups.
struct Ranks {
    groups: Changes,
    peers: Option<Changes>,
    rows_in_group: u64,
    rank: u64,
}

impl Ranks {
    fn new(keys: &[PhysicalSortExpr], window: PerGroup, schema: &SchemaRef) -> Result<Self> {
        Ok(Self {
            groups: Changes::new(&keys[..window.group_keys], schema)?,
            peers: window
                .keeps_ties
                .then(|| Changes::new(keys, schema))
                .transpose()?,
            rows_in_group: 0,
            rank: 0,
        })
    }

    fn of(&mut self, batch: &RecordBatch) -> Result<UInt64Array> {
        let peers = self
            .peers
            .as_mut()
            .map(|peers| peers.of(batch))
            .transpose()?;
        let ranks = self
            .groups
            .of(batch)?
            .into_iter()
            .enumerate()
            .map(|(row, is_new_group)| {
                self.rows_in_group = if is_new_group {
                    1
                } else {
                    self.rows_in_group + 1
                };
                if peers.as_ref().is_none_or(|differs| differs[row]) {
                    self.rank = self.rows_in_group;
                }
                self.rank
            });
        Ok(UInt64Array::from_iter_values(ranks))
    }
}
