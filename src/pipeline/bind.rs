//! Operators, and their binding to the layouts of their input.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use datafusion::common::Result;
use futures::FutureExt;
use futures::future::{BoxFuture, try_join_all};

use super::{Opened, Opening, Query, Rows, Twins};
use crate::codegen::{Expr, Input, InputLayout, Lowered, Step};

/// What a node computes, whatever its input's layouts.
pub(crate) trait DeviceOperator: Any + Debug + Send + Sync {
    /// Its names in a plan, and in `cuda_explain`.
    fn names(&self) -> (&'static str, &'static str);

    /// What `EXPLAIN` shows.
    fn describe(&self) -> Vec<(&'static str, String)>;

    /// The expressions that it evaluates, each with the filter that guards it.
    fn expressions(&self) -> Vec<(Expr, Option<Expr>)>;

    /// Why the CPU does this work about as fast as it could copy the input, if it does.
    fn is_light(&self) -> Option<&'static str> {
        None
    }

    /// Whether it holds all the rows of its input, or of all but the largest if it has several.
    fn holds_input(&self) -> bool {
        false
    }

    /// Whether its steps may call `random()`, as it computes each row once.
    fn may_draw(&self) -> bool {
        false
    }

    /// The most rows that it gives, if it takes the place of a node with a `fetch`.
    fn fetch(&self) -> Option<usize> {
        None
    }

    /// Whether mode `strict` allows it on the CPU, as it only spares other operators' rows a trip to the host.
    fn is_optional(&self) -> bool {
        false
    }

    /// The input and its column that one of its own columns copies, if rows can be dropped there by its value with no
    /// effect on the others. It also says whether it holds that input's rows.
    fn source_of(&self, _column: usize) -> Option<(usize, usize, bool)> {
        None
    }

    /// The operator for a plan that runs again, if that is another.
    fn reset(&self) -> Option<Arc<dyn DeviceOperator>> {
        None
    }

    /// Whether it is sure to make of any rows what `other` does.
    fn is_same(&self, _other: &dyn DeviceOperator) -> bool {
        false
    }

    /// Whether its [run](Self::run) has a use for inputs that are fused.
    fn fuses(&self) -> bool {
        false
    }

    /// Its rows, as the operator of `pipeline`.
    fn run(
        &self,
        pipeline: Pipeline,
        query: Query,
        inputs: Vec<Opened>,
    ) -> BoxFuture<'static, Result<Opened>> {
        pipeline.run_written(query, inputs).boxed()
    }

    fn bind(&self, inputs: &[Input]) -> Lowered<Arc<dyn BoundOperator>>;
}

/// An operator with its row programs.
pub(crate) trait BoundOperator: Any + Debug + Send + Sync {
    /// The columns that its kernels read of one input.
    fn columns(&self, input: usize) -> &[usize];

    /// Whether it needs the other columns of rows on the host too.
    fn keeps_host_rows(&self) -> bool {
        false
    }

    /// How its rows lie, if a parent can take them on the device.
    fn output_layout(&self) -> Option<InputLayout> {
        None
    }

    /// Opens its inputs, but none that the stock node would never poll.
    fn open(
        self: Arc<Self>,
        _: Query,
        inputs: Vec<Opening>,
    ) -> BoxFuture<'static, Result<Vec<Opened>>> {
        try_join_all(inputs.into_iter().map(|input| (input.open)(None))).boxed()
    }

    fn run(self: Arc<Self>, query: Query, inputs: Vec<Rows>) -> BoxFuture<'static, Result<Rows>>;
}

/// An operator, bound to its inputs and the steps that are fused in below it.
#[derive(Clone, Debug)]
pub(crate) struct Pipeline {
    pub operator: Arc<dyn DeviceOperator>,
    pub inputs: Vec<Input>,
    pub bound: Arc<dyn BoundOperator>,
}

impl Pipeline {
    pub fn bind(operator: Arc<dyn DeviceOperator>, inputs: Vec<Input>) -> Lowered<Self> {
        Ok(Self {
            bound: operator.bind(&inputs)?,
            operator,
            inputs,
        })
    }

    /// The pipeline for inputs that lie as `input_layouts`. Code is generated only if that is news.
    pub fn over(&self, input_layouts: Vec<InputLayout>) -> Lowered<Self> {
        if input_layouts
            .iter()
            .eq(self.inputs.iter().map(|input| &input.layout))
        {
            return Ok(self.clone());
        }
        let inputs = self
            .inputs
            .iter()
            .zip(input_layouts)
            .map(|(input, layout)| Input {
                layout,
                ..input.clone()
            });
        Self::bind(Arc::clone(&self.operator), inputs.collect())
    }

    /// The expressions that it evaluates, those of its steps among them.
    pub fn expressions(&self) -> Vec<Expr> {
        let steps = self.inputs.iter().flat_map(|input| &input.steps);
        let own = self.operator.expressions().into_iter().map(|own| own.0);
        steps
            .flat_map(Step::computations)
            .cloned()
            .chain(own)
            .collect()
    }

    pub async fn run(
        self,
        query: Query,
        inputs: Vec<Opening>,
        twins: Option<Arc<Twins>>,
    ) -> Result<Opened> {
        let inputs = Arc::clone(&self.bound).open(query.clone(), inputs).await?;
        match twins {
            Some(twins) => twins.run(self, query, inputs).await,
            None => self.run_on(query, inputs).await,
        }
    }

    pub(super) fn run_on(
        self,
        query: Query,
        inputs: Vec<Opened>,
    ) -> BoxFuture<'static, Result<Opened>> {
        Arc::clone(&self.operator).run(self, query, inputs)
    }

    /// Runs the bound operator, once any fused inputs are written.
    pub async fn run_written(self, query: Query, inputs: Vec<Opened>) -> Result<Opened> {
        let inputs = try_join_all(inputs.into_iter().map(Opened::written)).await?;
        let (input_layouts, inputs) = inputs
            .into_iter()
            .map(|input| (input.layout, input.rows))
            .unzip();
        let bound = self.over(input_layouts)?.bound;
        let rows = Arc::clone(&bound).run(query.clone(), inputs).await?;
        Ok(Self::opened(&*bound, &query, rows))
    }

    /// The `rows` that `bound` has made in `query`.
    pub fn opened(bound: &dyn BoundOperator, query: &Query, rows: Rows) -> Opened {
        let layout = match (&rows, bound.output_layout()) {
            (_, None) => InputLayout::on_host(&query.schema),
            (Rows::Streams(_), Some(layout)) => layout.streamed(),
            (Rows::Resident(all), Some(mut layout)) => {
                // Rows that were expected to stream were expected to be plain.
                for (layout, column) in layout
                    .layouts
                    .iter_mut()
                    .flatten()
                    .zip(all.columns.iter().flatten())
                {
                    layout.encoding = column.layout.encoding.clone();
                }
                InputLayout {
                    is_resident: true,
                    ..layout
                }
            }
        };
        Opened::new(layout, rows)
    }
}

/// Items in the form that plans show lists in.
pub(crate) fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let items = Vec::from_iter(items.into_iter().map(|item| item.to_string()));
    format!("[{}]", items.join(", "))
}
