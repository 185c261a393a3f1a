//! Finishes a join with DataFusion's own, when the device cannot hold the side that builds, or a row that probes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use datafusion::arrow::array::{AsArray, RecordBatch, UInt64Array};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt64Type};
use datafusion::common::{JoinSide, JoinType, NullEquality, Result};
use datafusion::physical_expr::expressions::{Column, is_not_null};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::joins::utils::{JoinFilter, build_join_schema};
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec, PartitionMode};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlanProperties, Partitioning};

use futures::{StreamExt, TryStreamExt};

use super::build::Built;
use super::{BoundJoin, Join, LEFT, RIGHT, Singles};
use crate::codegen::{Expr, Step};
use crate::column::RowNumbers;
use crate::device::Stream;
use crate::pipeline::{Batch, BatchStream, HostStream, Plan, Query, Rows, SLACK};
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
        mut streams: [Vec<HostStream>; 2],
    ) -> Result<Rows> {
        let schemas = self.sides.each_ref().map(|side| side.input.output_schema());
        if self.has_right_row() {
            let has_key = [Step::Filter(is_not_null(Arc::new(Column::new(
                "key",
                self.spec.keys[LEFT][0],
            )))?)];
            streams[LEFT] = streams[LEFT]
                .drain(..)
                .map(|rows| run_steps(rows, &has_key))
                .collect();
        }
        // The parts of a split run side by side already.
        let is_shared = self.whole.is_none() && !query.is_eager && !self.spec.is_null_aware;
        let partitions = if is_shared { query.parallelism() } else { 1 };
        self.spec.on_host(query, &schemas, streams, partitions)
    }
}

impl Join {
    /// Its rows by DataFusion's own join, from the rows of each side, which have these `schemas`. It builds so many
    /// `tables` at once, if it has keys.
    fn on_host(
        &self,
        query: &Query,
        schemas: &[SchemaRef; 2],
        streams: [Vec<HostStream>; 2],
        tables: usize,
    ) -> Result<Rows> {
        query.count("strategy_host_join", 1);
        let key = |side: usize, index: &usize| {
            Arc::new(Column::new(schemas[side].field(*index).name(), *index)) as Expr
        };
        let keys = [LEFT, RIGHT]
            .map(|side| Vec::from_iter(self.keys[side].iter().map(|index| key(side, index))));
        let is_shared = tables > 1 && !keys[LEFT].is_empty();
        let input = |side: usize, streams| -> Result<Plan> {
            let rows = plan_of_streams(&schemas[side], streams)?;
            Ok(match side {
                _ if is_shared => Arc::new(RepartitionExec::try_new(
                    rows,
                    Partitioning::Hash(keys[side].clone(), tables),
                )?),
                LEFT => Arc::new(CoalescePartitionsExec::new(rows)),
                _ => rows,
            })
        };
        let [left, right] = streams;
        let (left, right) = (input(LEFT, left)?, input(RIGHT, right)?);
        let filter = self.filter.clone().map(|filter| {
            // The rows that build may have their numbers as a last column, which the filter does not know.
            let projected = self
                .projections
                .each_ref()
                .map(|step| Step::schema_after(std::slice::from_ref(step), &self.schema));
            let [left, right] = projected
                .each_ref()
                .map(|schema| (0..schema.fields().len()).collect());
            let fields = projected
                .iter()
                .flat_map(|schema| schema.fields().iter().cloned());
            JoinFilter::new(
                filter,
                JoinFilter::build_column_indices(left, right),
                Arc::new(Schema::new(Vec::from_iter(fields))),
            )
        });
        let (_, columns) = build_join_schema(&schemas[LEFT], &schemas[RIGHT], &self.join_type);
        let columns = Vec::from_iter(columns.iter().map(|column| match column.side {
            JoinSide::Left => Some((LEFT, column.index)),
            JoinSide::Right => Some((RIGHT, column.index)),
            JoinSide::None => None,
        }));
        let projection = self
            .output
            .iter()
            .map(|wanted| columns.iter().position(|column| column == wanted))
            .collect();
        let on = Vec::from_iter(keys[LEFT].iter().cloned().zip(keys[RIGHT].iter().cloned()));
        let nulls = if self.nulls_are_equal {
            NullEquality::NullEqualsNull
        } else {
            NullEquality::NullEqualsNothing
        };
        let plan: Plan = match on.is_empty() {
            true => Arc::new(NestedLoopJoinExec::try_new(
                left,
                right,
                filter,
                &self.join_type,
                projection,
            )?),
            false => Arc::new(HashJoinExec::try_new(
                left,
                right,
                on,
                filter,
                &self.join_type,
                projection,
                if is_shared {
                    PartitionMode::Partitioned
                } else {
                    PartitionMode::CollectLeft
                },
                nulls,
                self.is_null_aware,
            )?),
        };
        let partitions = (0..plan.output_partitioning().partition_count())
            .map(|partition| with_schema(execute(&plan, partition, &query.context), &self.schema));
        Ok(Rows::on_host(partitions))
    }
}

/// `schema` with the rows' numbers as a last column.
fn with_numbers(schema: &Schema) -> SchemaRef {
    let number = Arc::new(Field::new("row", DataType::UInt64, true));
    Arc::new(Schema::new(Vec::from_iter(
        schema.fields().iter().cloned().chain([number]),
    )))
}

impl Built {
    /// The join's rows for the `rest` of one stream that probes. The table stays for the other streams, so its rows
    /// that match here are flagged on the device, and its tail comes from there.
    pub(super) fn probe_on_host(
        self: Arc<Self>,
        query: Query,
        rest: BatchStream,
    ) -> Result<BatchStream> {
        let (join, side, spec) = (&self.join, self.side, &self.join.spec);
        let mut schemas = join.sides.each_ref().map(|side| side.input.output_schema());
        let mut table = self.rows.clone();
        table.columns.pop();
        let table = query.to_host(0, &schemas[side], Rows::Resident(table).into_stream());
        schemas[side] = with_numbers(&schemas[side]);
        let (numbered, mut next) = (Arc::clone(&schemas[side]), 0);
        let table = table.map(move |rows| {
            let (_, mut columns, rows) = rows?.into_parts();
            columns.push(Arc::new(UInt64Array::from_iter_values(
                next..next + rows as u64,
            )));
            next += rows as u64;
            Ok(RecordBatch::try_new(Arc::clone(&numbered), columns)?)
        });
        let mut probe = join
            .projected_on_host(&query, 1 - side, Rows::Streams(vec![rest]))
            .remove(0);
        if spec.is_null_aware {
            let (this, key) = (Arc::clone(&self), spec.keys[1 - side][0]);
            let note = move |rows: &RecordBatch| {
                this.has_probe_row.fetch_or(rows.num_rows() > 0, Relaxed);
                this.has_probe_null
                    .fetch_or(rows.column(key).logical_null_count() > 0, Relaxed);
            };
            probe = probe.inspect_ok(note).boxed();
        }
        let mut streams = [vec![table.boxed()], vec![probe]];
        streams.rotate_left(side);
        if self.flags.is_none() {
            return Ok(spec.on_host(&query, &schemas, streams, 1)?.into_stream());
        }
        let (gives_pairs, mut flagging) = (spec.gives_pairs(), spec.clone());
        flagging.is_null_aware = false;
        flagging.join_type = match (gives_pairs, spec.singles(1 - side)) {
            (true, Singles::None) => JoinType::Inner,
            (true, _) => [JoinType::Right, JoinType::Left][side],
            (false, _) => [JoinType::LeftSemi, JoinType::RightSemi][side],
        };
        if !gives_pairs {
            (flagging.output, flagging.schema) = (Vec::new(), Arc::new(Schema::empty()));
        }
        flagging.output.push(Some((side, join.sides[side].word())));
        flagging.schema = with_numbers(&flagging.schema);
        let rows = flagging
            .on_host(&query, &schemas, streams, 1)?
            .into_stream();
        let (rows, schema) = (
            query.to_host(0, &flagging.schema, rows),
            Arc::clone(&spec.schema),
        );
        let flagged = rows.and_then(move |rows| Arc::clone(&self).flag(query.clone(), rows));
        let pairs = flagged
            .try_filter(move |_| std::future::ready(gives_pairs))
            .boxed();
        Ok(with_schema(pairs, &schema).map_ok(Batch::Host).boxed())
    }

    /// Flags the table's rows whose numbers are the last column of `rows`.
    async fn flag(self: Arc<Self>, query: Query, rows: RecordBatch) -> Result<RecordBatch> {
        let numbers = rows
            .column(rows.num_columns() - 1)
            .as_primitive::<UInt64Type>();
        let numbers = Vec::from_iter(numbers.iter().flatten());
        let bytes = SLACK + size_of_val(&numbers[..]);
        let work = move |stream: &Stream| {
            // SAFETY: these are numbers of the table's rows, each of which has a flag.
            let numbers = unsafe { RowNumbers::new(stream.upload(&numbers)?, numbers.len()) };
            self.flags
                .iter()
                .try_for_each(|flags| Ok(numbers.flag(stream, flags, 0)?))
        };
        query.worker(0).await?.run(bytes, work).await.map(|()| rows)
    }
}
