//! Gives stock DataFusion's dynamic filter the range of the table's keys, so that a scan on the CPU still prunes.

use std::sync::Arc;

use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{Result, ScalarValue};
use datafusion::functions_aggregate::min_max::{max_udaf, min_udaf};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::aggregate::AggregateExprBuilder;
use datafusion::physical_expr::conjunction;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, DynamicFilterPhysicalExpr, lit};
use futures::TryStreamExt;

use super::{BoundSide, Join, LEFT};
use crate::codegen::{AggregationSpec, Expr, Input};
use crate::column::DeviceBatch;
use crate::operators::Aggregate;
use crate::pipeline::{BoundOperator, DeviceOperator, Query, Rows};

/// A dynamic filter, and the right side's keys as it knows them.
#[derive(Clone, Debug)]
pub(crate) struct KeyFilter {
    pub filter: Arc<DynamicFilterPhysicalExpr>,
    pub keys: Vec<Expr>,
}

#[derive(Debug)]
pub(super) struct Bounds {
    filter: KeyFilter,
    /// Gives the least and the greatest of each of the filter's keys.
    aggregate: Arc<dyn BoundOperator>,
    schema: SchemaRef,
}

impl Bounds {
    /// There are none where nulls match, or count, or if all keys are floats, whose zeros match each other.
    pub fn new(join: &Join, filter: &KeyFilter, left: &BoundSide) -> Option<Self> {
        let schema = left.input.output_schema();
        let (mut keys, mut calls) = (Vec::new(), Vec::new());
        for (index, key) in join.keys[LEFT].iter().zip(&filter.keys) {
            if left.layouts[*index].kind.is_float() || join.nulls_are_equal || join.is_null_aware {
                continue;
            }
            keys.push(Arc::clone(key));
            for function in [min_udaf(), max_udaf()] {
                let call =
                    AggregateExprBuilder::new(function, vec![Arc::new(Column::new("key", *index))]);
                calls.push(Arc::new(
                    call.schema(Arc::clone(&schema))
                        .alias("bound")
                        .build()
                        .ok()?,
                ));
            }
        }
        let aggregation = AggregationSpec {
            group_by: Default::default(),
            filters: vec![None; calls.len()],
            reads_state: false,
            writes_state: false,
            repeatable_sums: false,
            schema: Arc::new(Schema::new(Vec::from_iter(
                calls.iter().map(|call| call.field()),
            ))),
            calls,
        };
        let input = Input::of_layouts(
            schema,
            left.layouts[..left.word()]
                .iter()
                .cloned()
                .map(Some)
                .collect(),
        );
        Some(Self {
            filter: KeyFilter {
                filter: Arc::clone(&filter.filter),
                keys,
            },
            schema: Arc::clone(&aggregation.schema),
            aggregate: Aggregate {
                aggregation,
                is_sorted: false,
                having: Vec::new(),
            }
            .bind(&[input])
            .ok()?,
        })
    }

    pub async fn publish(&self, query: &Query, rows: &DeviceBatch) -> Result<()> {
        let query = Query {
            schema: Arc::clone(&self.schema),
            feeds_device: false,
            ..query.clone()
        };
        let bounds = Arc::clone(&self.aggregate)
            .run(query.clone(), vec![Rows::Resident(rows.clone())])
            .await?;
        let Some(bounds) = query
            .to_host(0, &self.schema, bounds.into_stream())
            .try_next()
            .await?
        else {
            return Ok(());
        };
        let mut tests = Vec::new();
        for (key, bounds) in self.filter.keys.iter().zip(bounds.columns().chunks(2)) {
            for (bound, operator) in bounds.iter().zip([Operator::GtEq, Operator::LtEq]) {
                let bound = lit(ScalarValue::try_from_array(bound, 0)?);
                tests.push(Arc::new(BinaryExpr::new(Arc::clone(key), operator, bound)) as Expr);
            }
        }
        self.filter.filter.update(conjunction(tests))
    }
}
