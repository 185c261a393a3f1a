//! `LIMIT` and `OFFSET` between device operators.

use std::sync::Arc;

use datafusion::common::{DataFusionError, Result};
use datafusion::physical_plan::limit::GlobalLimitExec;
use futures::FutureExt;
use futures::future::BoxFuture;

use crate::codegen::{Expr, Input, InputLayout, Lowered, SortSpec, Sorting};
use crate::column::DeviceBatch;
use crate::device::Stream;
use crate::pipeline::{BoundOperator, DeviceOperator, Plan, Query, Rows, SLACK};
use crate::source::{execute, plan_of_streams, run_steps};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limit {
    pub skip: usize,
    pub fetch: Option<usize>,
}

#[derive(Debug)]
struct BoundLimit {
    limit: Limit,
    /// With no keys, it only runs the steps.
    steps: Sorting,
    input: Input,
    columns: Arc<[usize]>,
}

impl DeviceOperator for Limit {
    fn names(&self) -> (&'static str, &'static str) {
        ("CudaLimitExec", "limit")
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        let fetch = self.fetch.map(|fetch| ("fetch", fetch.to_string()));
        [("skip", self.skip.to_string())]
            .into_iter()
            .chain(fetch)
            .collect()
    }

    fn expressions(&self) -> Vec<(Expr, Option<Expr>)> {
        Vec::new()
    }

    fn fetch(&self) -> Option<usize> {
        self.fetch
    }

    fn is_optional(&self) -> bool {
        true
    }

    fn bind(&self, inputs: &[Input]) -> Lowered<Arc<dyn BoundOperator>> {
        let steps = Sorting::new(&SortSpec::default(), &[], &inputs[0])?;
        Ok(Arc::new(BoundLimit {
            limit: *self,
            columns: steps.columns(),
            input: inputs[0].clone(),
            steps,
        }))
    }
}

impl BoundOperator for BoundLimit {
    fn columns(&self, _: usize) -> &[usize] {
        &self.columns
    }

    fn output_layout(&self) -> Option<InputLayout> {
        let layout = self.steps.rows.layout.clone();
        Some(InputLayout {
            most_rows: self.limit.fetch.into_iter().chain(layout.most_rows).min(),
            ..layout
        })
    }

    fn run(
        self: Arc<Self>,
        query: Query,
        mut inputs: Vec<Rows>,
    ) -> BoxFuture<'static, Result<Rows>> {
        let (input, Limit { skip, fetch }) = (inputs.remove(0), self.limit);
        async move {
            if let Rows::Resident(all) = &input {
                let (this, own_query, all) = (Arc::clone(&self), query.clone(), all.clone());
                let work = move |stream: &Stream| {
                    let rows = this
                        .steps
                        .collect(stream, &all)?
                        .slice(skip, fetch.unwrap_or(usize::MAX));
                    let rows = DeviceBatch::concatenate(stream, &this.steps.layouts(), &[rows])?;
                    own_query.deliver(stream, rows)
                };
                // A row that fails may lie beyond the limit, where DataFusion's own would not reach it.
                match query.worker(0).await?.run(SLACK, work).await {
                    Err(error) if !matches!(error, DataFusionError::External(_)) => {}
                    outcome => return outcome,
                }
            }
            let rows = run_steps(
                query.to_host(0, &self.input.schema, input.into_stream()),
                &self.input.steps,
            );
            let rows = plan_of_streams(&self.input.output_schema(), vec![rows])?;
            let limit: Plan = Arc::new(GlobalLimitExec::new(rows, skip, fetch));
            Ok(Rows::on_host([execute(&limit, 0, &query.context)]))
        }
        .boxed()
    }
}
