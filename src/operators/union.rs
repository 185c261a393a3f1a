//! `UNION ALL` between device operators.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use futures::FutureExt;
use futures::future::{self, BoxFuture};

use crate::codegen::{Bindings, Expr, Input, InputLayout, Lowered, Materialize};
use crate::column::DeviceBatch;
use crate::device::Stream;
use crate::pipeline::{
    Batch, BatchStream, BoundOperator, Demand, DeviceOperator, Morsel, Query, Rows, Sink, output_of,
};
use crate::source::{run_steps, with_schema};

/// A morsel of rows on the device takes one part in so many of the device's room.
const ROOM_SHARE: usize = 16;
/// Resident rows that go to the host make several streams, of at least so many rows.
const LEAST_STREAM_ROWS: usize = 1 << 20;

#[derive(Debug)]
pub(crate) struct Union {
    pub schema: SchemaRef,
}

#[derive(Debug)]
struct BoundUnion {
    branches: Vec<Arc<Branch>>,
    layout: InputLayout,
}

#[derive(Debug)]
struct Branch {
    input: Input,
    columns: Arc<[usize]>,
    /// Runs the input's steps, and writes plain columns.
    program: Materialize,
}

impl DeviceOperator for Union {
    fn names(&self) -> (&'static str, &'static str) {
        ("CudaUnionExec", "union")
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        vec![("columns", self.schema.fields().len().to_string())]
    }

    fn expressions(&self) -> Vec<(Expr, Option<Expr>)> {
        Vec::new()
    }

    fn is_optional(&self) -> bool {
        true
    }

    fn bind(&self, inputs: &[Input]) -> Lowered<Arc<dyn BoundOperator>> {
        let branch = |input: &Input| {
            let program = Materialize::drawn(input, self.schema.fields().len())?;
            let columns = BTreeSet::from_iter(program.columns_read())
                .into_iter()
                .collect();
            Ok(Arc::new(Branch {
                input: input.clone(),
                columns,
                program,
            }))
        };
        let branches = inputs.iter().map(branch).collect::<Lowered<_>>()?;
        Ok(Arc::new(BoundUnion {
            branches,
            layout: InputLayout::on_host(&self.schema),
        }))
    }
}

impl BoundOperator for BoundUnion {
    fn columns(&self, input: usize) -> &[usize] {
        &self.branches[input].columns
    }

    fn output_layout(&self) -> Option<InputLayout> {
        Some(self.layout.clone())
    }

    fn run(self: Arc<Self>, query: Query, inputs: Vec<Rows>) -> BoxFuture<'static, Result<Rows>> {
        let streams = if query.feeds_device {
            1
        } else {
            query.parallelism()
        };
        let inputs = self.branches.iter().zip(inputs).flat_map(|(branch, rows)| {
            rows.into_streams(streams, LEAST_STREAM_ROWS)
                .into_iter()
                .map(move |input| (branch, input))
        });
        let streams = inputs.enumerate().map(|(index, (branch, input))| {
            let sink = Pass {
                branch: Arc::clone(branch),
                query: query.clone(),
                ready: Vec::new(),
            };
            output_of(query.clone(), index, input, sink)
        });
        future::ok(Rows::Streams(streams.collect())).boxed()
    }
}

/// Passes on one stream of one branch.
struct Pass {
    branch: Arc<Branch>,
    query: Query,
    ready: Vec<Batch>,
}

impl Sink for Pass {
    type Prepared = DeviceBatch;

    fn demand(&self, room: usize) -> Demand {
        let layouts = self.branch.program.layouts().into_iter().flatten();
        let row_bytes = layouts
            .map(|layout| layout.kind.bytes() + 1)
            .sum::<usize>()
            .max(1);
        Demand {
            columns: Arc::clone(&self.branch.columns),
            most_device_rows: Some(room / ROOM_SHARE / row_bytes),
            row_bytes,
            ..Demand::default()
        }
    }

    fn prepare(&self, stream: &Stream, morsel: &Morsel) -> Result<DeviceBatch> {
        let Branch {
            input,
            columns,
            program,
        } = &*self.branch;
        let bindings = Bindings {
            seed: RandomState::new().hash_one(()),
            ..Bindings::default()
        };
        program.run_with(
            stream,
            &morsel.on_device(stream, &input.schema, columns)?,
            bindings,
        )
    }

    fn commit(&mut self, stream: &Stream, rows: DeviceBatch) -> Result<()> {
        self.query.pass_on(stream, vec![rows], &mut self.ready)
    }

    fn output(&mut self) -> Option<&mut Vec<Batch>> {
        Some(&mut self.ready)
    }

    fn hand_over(&mut self, rest: BatchStream) -> Option<Result<BatchStream>> {
        let Input { schema, steps, .. } = &self.branch.input;
        let rows = run_steps(self.query.to_host(0, schema, rest), steps);
        Some(Ok(
            Rows::on_host([with_schema(rows, &self.query.schema)]).into_stream()
        ))
    }
}
