//! Recognises hash, sort-merge, nested-loop and cross joins.

use std::any::Any;
use std::sync::Arc;

use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{JoinSide, JoinType, NullEquality, Result};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::joins::utils::{ColumnIndex, JoinFilter, build_join_schema};
use datafusion::physical_plan::joins::{
    CrossJoinExec, HashJoinExec, NestedLoopJoinExec, SortMergeJoinExec,
};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::{ExecutionPlanProperties, PlanProperties};

use super::Found;
use super::fuse::{below_steps, without_arranging};
use crate::codegen::{Expr, Step};
use crate::operators::{Join, KeyFilter, LEFT, RIGHT};
use crate::pipeline::{Plan, list};
use crate::plan::{CudaScanExec, Scope, chain};
use crate::planner::needs::whole_properties;
use crate::planner::streaming::streams;
use crate::source::{MemorySource, estimated_rows, inputs_of};

/// What the kinds of stock join have in common.
#[derive(Clone, Copy)]
struct StockJoin<'a> {
    join_type: JoinType,
    on: &'a [(Expr, Expr)],
    filter: Option<&'a JoinFilter>,
    projection: Option<&'a [usize]>,
}

impl<'a> StockJoin<'a> {
    fn of(node: &'a Plan) -> Option<Self> {
        if let Some(join) = node.downcast_ref::<HashJoinExec>() {
            return Some(Self {
                join_type: join.join_type,
                on: join.on(),
                filter: join.filter(),
                projection: join.projection.as_deref(),
            });
        }
        if let Some(join) = node.downcast_ref::<SortMergeJoinExec>() {
            return Some(Self {
                join_type: join.join_type,
                on: join.on(),
                filter: join.filter.as_ref(),
                projection: None,
            });
        }
        if let Some(join) = node.downcast_ref::<NestedLoopJoinExec>() {
            return Some(Self {
                join_type: *join.join_type(),
                on: &[],
                filter: join.filter(),
                projection: join.projection().as_deref(),
            });
        }
        node.is::<CrossJoinExec>().then_some(Self {
            join_type: JoinType::Inner,
            on: &[],
            filter: None,
            projection: None,
        })
    }
}

/// The expressions that a join needs of one input.
struct Needed {
    input: SchemaRef,
    expressions: Vec<Expr>,
    fields: Vec<Field>,
}

impl Needed {
    /// The place of `expr` among them.
    fn place(&mut self, expr: &Expr) -> Result<usize> {
        let index = |expr: &Expr| expr.downcast_ref().map(Column::index);
        let is_same = |other: &Expr| index(other).is_some() && index(other) == index(expr);
        if let Some(place) = self.expressions.iter().position(is_same) {
            return Ok(place);
        }
        self.fields
            .push(Field::clone(&*expr.return_field(&self.input)?));
        self.expressions.push(Arc::clone(expr));
        Ok(self.expressions.len() - 1)
    }
}

/// The side and the place of `column`, unless it is a mark.
fn place(needed: &mut [Needed; 2], column: &ColumnIndex) -> Result<Option<(usize, usize)>> {
    let side = match column.side {
        JoinSide::Left => LEFT,
        JoinSide::Right => RIGHT,
        JoinSide::None => return Ok(None),
    };
    let expr: Expr = Arc::new(Column::new(
        needed[side].input.field(column.index).name(),
        column.index,
    ));
    Ok(Some((side, needed[side].place(&expr)?)))
}

fn is_in_memory(leaf: &Plan) -> bool {
    let source = leaf.downcast_ref().map(DataSourceExec::data_source);
    leaf.is::<CudaScanExec>()
        || source
            .is_some_and(|source| source.is::<MemorySourceConfig>() || source.is::<MemorySource>())
}

/// Whether stock reads all of a merge join's `input` before it gives a row.
fn is_gathered(input: &Plan) -> bool {
    let unsorted = without_arranging(input);
    chain(input)
        .take_while(|node| !Arc::ptr_eq(node, unsorted))
        .any(|node| node.is::<SortExec>() && !streams(node))
}

pub(super) fn join(node: &Plan) -> Result<Option<Found>> {
    let (Some(stock), [left, right]) = (StockJoin::of(node), &node.children()[..]) else {
        return Ok(None);
    };
    let merge = node.downcast_ref::<SortMergeJoinExec>();
    let streams_input = merge.is_some() && !(is_gathered(left) && is_gathered(right));
    let [left, right] =
        [*left, *right].map(|input| merge.map_or(input, |_| without_arranging(input)));
    let mut needed = [left, right].map(|input| Needed {
        input: input.schema(),
        expressions: Vec::new(),
        fields: Vec::new(),
    });
    let mut keys = [Vec::new(), Vec::new()];
    for (left, right) in stock.on {
        keys[LEFT].push(needed[LEFT].place(left)?);
        keys[RIGHT].push(needed[RIGHT].place(right)?);
    }
    let (_, all) = build_join_schema(&left.schema(), &right.schema(), &stock.join_type);
    let projection = stock
        .projection
        .map_or_else(|| (0..all.len()).collect(), Vec::from);
    let output = projection
        .iter()
        .map(|index| place(&mut needed, &all[*index]))
        .collect::<Result<_>>()?;
    let filtered = stock
        .filter
        .iter()
        .flat_map(|filter| filter.column_indices());
    let filtered = filtered
        .map(|column| place(&mut needed, column))
        .collect::<Result<Vec<_>>>()?;
    let renumber = |expr: Expr| {
        let column = expr.downcast_ref::<Column>();
        Ok(
            match column.and_then(|column| Some((column.name(), filtered[column.index()]?))) {
                Some((name, (side, place))) => Transformed::yes(Arc::new(Column::new(
                    name,
                    side * needed[LEFT].fields.len() + place,
                )) as Expr),
                None => Transformed::no(expr),
            },
        )
    };
    let filter = stock.filter.map(|filter| {
        Arc::clone(filter.expression())
            .transform_up(renumber)
            .data()
    });
    let filter = filter.transpose()?;

    let hash = node.downcast_ref::<HashJoinExec>();
    let null_equality = hash
        .map(|join| join.null_equality)
        .or(merge.map(|join| join.null_equality));
    let nulls_are_equal = null_equality == Some(NullEquality::NullEqualsNull);
    let is_null_aware = hash.is_some_and(|join| join.null_aware);
    let may_prune = right.exists(|node| Ok(node.children().is_empty() && !is_in_memory(node)))?;
    let key_filter = node
        .dynamic_expressions_produced()
        .pop()
        .filter(|_| may_prune);
    let key_filter =
        key_filter.and_then(|filter| (filter as Arc<dyn Any + Send + Sync>).downcast().ok());
    let mut description = vec![
        ("join_type", format!("{:?}", stock.join_type)),
        (
            "on",
            list(
                stock
                    .on
                    .iter()
                    .map(|(left, right)| format!("({left}, {right})")),
            ),
        ),
    ];
    description.extend(
        stock
            .filter
            .map(|filter| ("filter", filter.expression().to_string())),
    );
    for (name, is_so) in [
        ("nulls_are_equal", nulls_are_equal),
        ("null_aware", is_null_aware),
    ] {
        description.extend(is_so.then(|| (name, "true".into())));
    }
    let is_scan = [left, right].map(|input| inputs_of(below_steps(input)).is_empty());
    let join = Join {
        join_type: stock.join_type,
        projections: needed
            .map(|needed| Step::Project(needed.expressions, Arc::new(Schema::new(needed.fields)))),
        key_filter: key_filter.map(|filter| KeyFilter {
            filter,
            keys: stock.on.iter().map(|key| Arc::clone(&key.1)).collect(),
        }),
        schema: node.schema(),
        is_scan,
        left_rows: is_scan[LEFT].then(|| estimated_rows(left)).flatten(),
        keys,
        filter,
        output,
        nulls_are_equal,
        is_null_aware,
        description,
    };
    let properties = PlanProperties::clone(&whole_properties(node, &[]));
    Ok(Some(Found {
        operator: Arc::new(join),
        node: Arc::clone(node),
        stock: Arc::clone(node),
        inputs: vec![Arc::clone(left), Arc::clone(right)],
        scope: Scope::Whole,
        properties: Arc::new(properties.with_emission_type(node.pipeline_behavior())),
        is_sorted: false,
        stops_early: streams_input.then_some("an input is in order already, so the CPU streams"),
    }))
}
