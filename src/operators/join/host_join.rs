//! Finishes a join with DataFusion's own, when the device cannot hold the side that builds.

use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use datafusion::common::{JoinSide, NullEquality, Result};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::joins::utils::{JoinFilter, build_join_schema};
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec, PartitionMode};

use super::{BoundJoin, LEFT, RIGHT};
use crate::codegen::Expr;
use crate::pipeline::{HostStream, Plan, Query, Rows};
use crate::source::{execute, plan_of_streams, run_steps, with_schema};

impl BoundJoin {
    /// The columns that the join needs of the input `rows` of `side`, as the CPU computes them.
    pub(super) fn projected_on_host(
        &self,
        query: &Query,
        side: usize,
        rows: Rows,
    ) -> Vec<HostStream> {
        let input = &self.sides[side].input;
        let streams = rows
            .into_streams(query.parallelism(), 0)
            .into_iter()
            .enumerate();
        streams
            .map(|(index, rows)| run_steps(query.to_host(index, &input.schema, rows), &input.steps))
            .collect()
    }

    /// The join's rows, from the projected rows of each side.
    pub(super) fn join_on_host(
        &self,
        query: &Query,
        streams: [Vec<HostStream>; 2],
    ) -> Result<Rows> {
        query.count("strategy_host_join", 1);
        let (spec, schemas) = (
            &self.spec,
            self.sides.each_ref().map(|side| side.input.output_schema()),
        );
        let [left, right] = streams;
        let left = Arc::new(CoalescePartitionsExec::new(plan_of_streams(
            &schemas[LEFT],
            left,
        )?));
        let right = plan_of_streams(&schemas[RIGHT], right)?;
        let filter = spec.filter.clone().map(|filter| {
            let [left, right] = schemas
                .each_ref()
                .map(|schema| (0..schema.fields().len()).collect());
            let fields = schemas
                .iter()
                .flat_map(|schema| schema.fields().iter().cloned());
            JoinFilter::new(
                filter,
                JoinFilter::build_column_indices(left, right),
                Arc::new(Schema::new(Vec::from_iter(fields))),
            )
        });
        let (_, columns) = build_join_schema(&schemas[LEFT], &schemas[RIGHT], &spec.join_type);
        let columns = Vec::from_iter(columns.iter().map(|column| match column.side {
            JoinSide::Left => Some((LEFT, column.index)),
            JoinSide::Right => Some((RIGHT, column.index)),
            JoinSide::None => None,
        }));
        let projection = spec
            .output
            .iter()
            .map(|wanted| columns.iter().position(|column| column == wanted))
            .collect();
        let key = |side: usize, index: &usize| {
            Arc::new(Column::new(schemas[side].field(*index).name(), *index)) as Expr
        };
        let keys = spec.keys[LEFT].iter().zip(&spec.keys[RIGHT]);
        let on = Vec::from_iter(keys.map(|(left, right)| (key(LEFT, left), key(RIGHT, right))));
        let nulls = if spec.nulls_are_equal {
            NullEquality::NullEqualsNull
        } else {
            NullEquality::NullEqualsNothing
        };
        let plan: Plan = match on.is_empty() {
            true => Arc::new(NestedLoopJoinExec::try_new(
                left,
                right,
                filter,
                &spec.join_type,
                projection,
            )?),
            false => Arc::new(HashJoinExec::try_new(
                left,
                right,
                on,
                filter,
                &spec.join_type,
                projection,
                PartitionMode::CollectLeft,
                nulls,
                spec.is_null_aware,
            )?),
        };
        let partitions = (0..plan.output_partitioning().partition_count())
            .map(|partition| with_schema(execute(&plan, partition, &query.context), &spec.schema));
        Ok(Rows::on_host(partitions))
    }
}
