//! `unnest`, between device operators.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::common::{Result, resources_err};
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use futures::FutureExt;
use futures::future::{self, BoxFuture};

use crate::codegen::{Expr, Input, InputLayout, Lowered, UnnestSpec, Unnesting};
use crate::column::DeviceBatch;
use crate::column::nested::number_elements;
use crate::device::Stream;
use crate::pipeline::{
    Batch, BatchStream, BoundOperator, Demand, DeviceOperator, Morsel, Plan, Query, Rows, Sink,
    list, output_of,
};
use crate::source::{execute, plan_of_streams, run_steps, with_schema};

/// The rows that a morsel gives take at most one part in so many of the device's room.
const ROOM_SHARE: usize = 16;
/// A morsel is sized for so many elements a row. If it has far more, it is halved.
const EXPECTED_ELEMENTS: usize = 4;

#[derive(Clone, Debug)]
pub(crate) struct Unnest {
    pub spec: UnnestSpec,
    /// DataFusion's node, for a list that the device has no room for.
    pub stock: Plan,
}

#[derive(Debug)]
struct BoundUnnest {
    operator: Unnest,
    input: Input,
    columns: Arc<[usize]>,
    code: Unnesting,
    /// The device memory that one of its rows takes.
    row_bytes: usize,
}

impl DeviceOperator for Unnest {
    fn names(&self) -> (&'static str, &'static str) {
        ("CudaUnnestExec", "unnest")
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        let (schema, UnnestSpec { lists, structs, .. }) =
            (self.stock.children()[0].schema(), &self.spec);
        let columns = BTreeSet::from_iter(lists.iter().chain(structs)).into_iter();
        vec![(
            "columns",
            list(columns.map(|index| schema.field(*index).name())),
        )]
    }

    fn expressions(&self) -> Vec<(Expr, Option<Expr>)> {
        Vec::new()
    }

    fn is_optional(&self) -> bool {
        true
    }

    fn bind(&self, inputs: &[Input]) -> Lowered<Arc<dyn BoundOperator>> {
        let code = Unnesting::new(&self.spec, &inputs[0])?;
        let widths = code
            .expand
            .layouts()
            .into_iter()
            .flatten()
            .map(|layout| layout.kind.bytes() + 1);
        Ok(Arc::new(BoundUnnest {
            operator: self.clone(),
            input: inputs[0].clone(),
            columns: BTreeSet::from_iter(code.count.columns_read())
                .into_iter()
                .collect(),
            row_bytes: size_of::<u64>() * Unnesting::ENTRY_WORDS + widths.sum::<usize>(),
            code,
        }))
    }
}

impl BoundOperator for BoundUnnest {
    fn columns(&self, _: usize) -> &[usize] {
        &self.columns
    }

    fn output_layout(&self) -> Option<InputLayout> {
        Some(InputLayout::on_host(&self.operator.spec.schema))
    }

    fn run(self: Arc<Self>, query: Query, inputs: Vec<Rows>) -> BoxFuture<'static, Result<Rows>> {
        let inputs = inputs.into_iter().flat_map(|rows| rows.into_streams(1, 0));
        let streams = inputs.enumerate().map(|(index, input)| {
            let sink = Expand {
                unnest: Arc::clone(&self),
                query: query.clone(),
                ready: Vec::new(),
            };
            output_of(query.clone(), index, input, sink)
        });
        future::ok(Rows::Streams(streams.collect())).boxed()
    }
}

struct Expand {
    unnest: Arc<BoundUnnest>,
    query: Query,
    ready: Vec<Batch>,
}

impl Sink for Expand {
    type Prepared = DeviceBatch;

    fn demand(&self, room: usize) -> Demand {
        let row_bytes = (1 + EXPECTED_ELEMENTS) * self.unnest.row_bytes;
        Demand {
            columns: Arc::clone(&self.unnest.columns),
            most_device_rows: Some(room / ROOM_SHARE / row_bytes),
            row_bytes,
            ..Demand::default()
        }
    }

    fn prepare(&self, stream: &Stream, morsel: &Morsel) -> Result<DeviceBatch> {
        let BoundUnnest {
            input,
            columns,
            code,
            row_bytes,
            ..
        } = &*self.unnest;
        let rows = code.count.run(
            stream,
            &morsel.on_device(stream, &input.schema, columns)?,
            None,
        )?;
        let most = match morsel.rows() {
            1 => usize::MAX,
            _ => stream.account().room() / ROOM_SHARE / row_bytes,
        };
        match number_elements(stream, (&rows, rows.columns.len() - 1), most)? {
            Some(entries) => code.expand.run(stream, &rows, Some(&entries.into())),
            None => resources_err!("a morsel has over {most} elements"),
        }
    }

    fn commit(&mut self, stream: &Stream, rows: DeviceBatch) -> Result<()> {
        self.query.pass_on(stream, vec![rows], &mut self.ready)
    }

    fn output(&mut self) -> Option<&mut Vec<Batch>> {
        Some(&mut self.ready)
    }

    fn hand_over(&mut self, rest: BatchStream) -> Option<Result<BatchStream>> {
        let (Input { schema, steps, .. }, stock) =
            (&self.unnest.input, &self.unnest.operator.stock);
        let (rows, schema) = (
            run_steps(self.query.to_host(0, schema, rest), steps),
            stock.children()[0].schema(),
        );
        let plan = plan_of_streams(&schema, vec![with_schema(rows, &schema)])
            .and_then(|input| replace_children_if_necessary(Arc::clone(stock), vec![input]));
        Some(plan.map(|plan| Rows::on_host([execute(&plan, 0, &self.query.context)]).into_stream()))
    }
}
