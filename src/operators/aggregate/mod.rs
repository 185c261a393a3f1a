//! Aggregates.

mod accumulation;
mod hashed;
mod overflow;
mod resident;
mod sorted;
mod table;

use std::any::Any;
use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_expr::expressions::Column;
use futures::FutureExt;
use futures::future::BoxFuture;

use self::table::Heaps;
use crate::codegen::{
    Aggregation, AggregationSpec, Entries, Expr, Input, InputLayout, Lowered, Materialize, Step,
    Unsupported,
};
use crate::column::DeviceBatch;
use crate::device::Stream;
use crate::pipeline::{
    BoundOperator, DeviceOperator, Morsel, Opened, Pipeline, Query, Rows, SLACK, list,
};

pub(super) use accumulation::Accumulation;

/// Partitioning takes an input whole if it has about so many times the size of its entries.
const MEMORY_FOR_SPEED: usize = 12;
/// Keys of so few bits are never partitioned.
const FEW_KEY_BITS: u32 = 10;

#[derive(Clone, Debug)]
pub(crate) struct Aggregate {
    pub aggregation: AggregationSpec,
    /// Whether each partition's rows come sorted by all the keys.
    pub is_sorted: bool,
    /// The work that is fused in above the aggregate.
    pub having: Vec<Step>,
}

#[derive(Debug)]
struct BoundAggregate {
    code: Arc<Aggregation>,
    having: Option<Materialize>,
    is_sorted: bool,
    spec: AggregationSpec,
    input: Input,
    columns: Arc<[usize]>,
    most_rows: Option<usize>,
    /// Whether some keys are read from the input once the groups are known.
    reads_keys_late: bool,
}

impl DeviceOperator for Aggregate {
    fn names(&self) -> (&'static str, &'static str) {
        ("CudaAggregateExec", "aggregate")
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        let AggregationSpec {
            group_by,
            calls,
            reads_state,
            writes_state,
            ..
        } = &self.aggregation;
        let mut parts = vec![
            ("gby", list(group_by.expr().iter().map(|key| &key.0))),
            ("aggr", list(calls.iter().map(|call| call.name()))),
        ];
        if !group_by.is_single() {
            parts.push(("grouping_sets", group_by.groups().len().to_string()));
        }
        match (reads_state, writes_state) {
            (false, false) => {}
            (false, true) => parts.push(("mode", "Partial".into())),
            (true, true) => parts.push(("mode", "PartialReduce".into())),
            (true, false) => parts.push(("mode", "Final".into())),
        }
        if self.is_sorted {
            parts.push(("ordering_mode", "Sorted".into()));
        }
        if !self.having.is_empty() {
            parts.push(("having", list(&self.having)));
        }
        parts
    }

    fn expressions(&self) -> Vec<(Expr, Option<Expr>)> {
        let having = self
            .having
            .iter()
            .flat_map(Step::computations)
            .map(|expr| (Arc::clone(expr), None));
        self.aggregation
            .expressions()
            .into_iter()
            .chain(having)
            .collect()
    }

    fn source_of(&self, column: usize) -> Option<(usize, usize, bool)> {
        let keys = Some(&self.aggregation.group_by).filter(|keys| keys.is_single())?;
        let key = keys.expr().get(Step::source_of(&self.having, column)?)?;
        Some((0, key.0.downcast_ref::<Column>()?.index(), true))
    }

    fn is_light(&self) -> Option<&'static str> {
        let aggregation = &self.aggregation;
        if self.is_sorted {
            return Some("its input is sorted");
        }
        (aggregation.group_by.is_true_no_grouping() && aggregation.can_stream(false))
            .then_some("it has no keys")
    }

    fn is_same(&self, other: &dyn DeviceOperator) -> bool {
        (other as &dyn Any)
            .downcast_ref::<Self>()
            .is_some_and(|other| {
                self.aggregation.is_same(&other.aggregation)
                    && (self.is_sorted, &self.having) == (other.is_sorted, &other.having)
            })
    }

    fn fuses(&self) -> bool {
        true
    }

    fn run(
        &self,
        pipeline: Pipeline,
        query: Query,
        mut inputs: Vec<Opened>,
    ) -> BoxFuture<'static, Result<Opened>> {
        resident::aggregate(self.clone(), pipeline, query, inputs.remove(0)).boxed()
    }

    fn bind(&self, inputs: &[Input]) -> Lowered<Arc<dyn BoundOperator>> {
        Ok(Arc::new(self.bound(&inputs[0], &[])?))
    }
}

impl Aggregate {
    /// See [`Aggregation::without_keys`].
    fn bound(&self, input: &Input, determined: &[Option<usize>]) -> Lowered<BoundAggregate> {
        let code = Arc::new(Aggregation::without_keys(
            &self.aggregation,
            input,
            determined,
        )?);
        if self.is_sorted && (!code.collectors.is_empty() || code.grouping_ids.len() > 1) {
            return Err(Unsupported(
                "DISTINCT, percentiles, lists and grouping sets do not stream on the device".into(),
            ));
        }
        let having = (!self.having.is_empty()).then(|| {
            let groups =
                Input::of_layouts(Arc::clone(&self.aggregation.schema), code.finish.layouts());
            let groups = Input {
                steps: self.having.clone(),
                ..groups
            };
            Materialize::columns(&groups, 0..groups.output_schema().fields().len())
        });
        let sets = code.grouping_ids.len();
        Ok(BoundAggregate {
            having: having.transpose()?,
            is_sorted: self.is_sorted,
            columns: BTreeSet::from_iter(code.columns()).into_iter().collect(),
            most_rows: input
                .layout
                .most_rows
                .map(|rows| rows.max(1).saturating_mul(sets)),
            spec: self.aggregation.clone(),
            input: input.clone(),
            reads_keys_late: !determined.is_empty(),
            code,
        })
    }
}

impl BoundOperator for BoundAggregate {
    fn columns(&self, _: usize) -> &[usize] {
        &self.columns
    }

    fn output_layout(&self) -> Option<InputLayout> {
        let layouts = self.having.as_ref().unwrap_or(&self.code.finish).layouts();
        Some(InputLayout::resident(layouts, self.most_rows))
    }

    fn run(
        self: Arc<Self>,
        query: Query,
        mut inputs: Vec<Rows>,
    ) -> BoxFuture<'static, Result<Rows>> {
        let input = inputs.remove(0);
        match self.is_sorted {
            true => sorted::aggregate(self, query, input).boxed(),
            false => hashed::aggregate(self, query, input).boxed(),
        }
    }
}

impl BoundAggregate {
    fn on_device(&self, stream: &Stream, morsel: &Morsel) -> Result<DeviceBatch> {
        let batch = morsel.on_device(stream, &self.input.schema, &self.columns)?;
        self.code.derive(stream, batch)
    }

    /// About the device memory that a row takes if it is a group of its own.
    fn row_bytes(&self) -> usize {
        /// A table's index, and the room that it has to spare.
        const TABLE_BYTES: usize = 48;
        let tables = self
            .code
            .collectors
            .iter()
            .map(|collector| &collector.pairs)
            .chain([&self.code.table]);
        let bytes = tables.map(|table| 2 * 8 * table.entry_words() + TABLE_BYTES);
        bytes.sum::<usize>() * self.code.grouping_ids.len()
    }

    /// The node's rows, for some of its groups.
    fn columns_of(&self, stream: &Stream, groups: &Entries, heaps: &Heaps) -> Result<DeviceBatch> {
        self.finish(stream, groups, &DeviceBatch::of_heaps(heaps.0.clone()))
    }

    /// The same, where `batch` has their heaps, and the input's columns if those are read again.
    fn finish(
        &self,
        stream: &Stream,
        groups: &Entries,
        batch: &DeviceBatch,
    ) -> Result<DeviceBatch> {
        let groups = self.code.finish.run(stream, batch, Some(groups))?;
        match &self.having {
            Some(having) => having.run(stream, &groups, None),
            None => Ok(groups),
        }
    }

    /// The device memory with which input on the device is aggregated fastest.
    fn reservation(&self, rows: usize) -> usize {
        let table = &self.code.table;
        let has_few_keys = table.group.key_words == 0
            || table
                .group
                .key_bits
                .is_some_and(|bits| bits <= FEW_KEY_BITS);
        let tables = self
            .code
            .collectors
            .iter()
            .map(|collector| &collector.pairs)
            .chain((!has_few_keys).then_some(table));
        let row_bytes: usize = tables
            .map(|table| 8 * table.entry_words() * MEMORY_FOR_SPEED)
            .sum();
        (rows * self.code.grouping_ids.len())
            .saturating_mul(row_bytes)
            .saturating_add(8 * SLACK)
    }
}
