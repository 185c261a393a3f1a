//! Operators, and their binding to the layouts of their input.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use datafusion::common::Result;
use futures::future::BoxFuture;

use super::{Opened, Query, Rows};
use crate::codegen::{Expr, Input, Lowered, Supply};
use crate::device::Device;

/// What a node computes, whatever its input's layouts.
pub(crate) trait DeviceOperator: Any + Debug + Send + Sync {
    /// Its names in a plan, and in `cuda_explain`.
    fn names(&self) -> (&'static str, &'static str);

    /// What `EXPLAIN` shows.
    fn describe(&self) -> Vec<(&'static str, String)>;

    /// The expressions that it evaluates, each with the filter that guards it.
    fn expressions(&self) -> Vec<(Expr, Option<Expr>)>;

    /// Why the CPU does this work about as fast as it could copy the input, if it does.
    fn is_light(&self) -> Option<&'static str>;

    /// The operator for a plan that runs again, if that is another.
    fn reset(&self) -> Option<Arc<dyn DeviceOperator>> {
        None
    }

    fn bind(&self, input: &Input) -> Lowered<Arc<dyn BoundOperator>>;
}

/// An operator with its row programs.
pub(crate) trait BoundOperator: Debug + Send + Sync {
    /// The input columns that its kernels read.
    fn columns(&self) -> &[usize];

    /// Whether it needs the other columns of rows on the host too.
    fn keeps_host_rows(&self) -> bool {
        false
    }

    /// The sources of the kernels that it may launch.
    fn programs(&self, device: Device) -> Vec<String>;

    /// About the time that its kernels take to compile, beyond what any take.
    fn compile_seconds(&self) -> f64;

    /// How its rows lie, if a parent can take them on the device.
    fn supply(&self) -> Option<Supply> {
        None
    }

    fn run(self: Arc<Self>, query: Query, input: Rows) -> BoxFuture<'static, Result<Rows>>;
}

/// An operator, bound to an input and the steps that are fused in below it.
#[derive(Clone, Debug)]
pub(crate) struct Pipeline {
    pub operator: Arc<dyn DeviceOperator>,
    pub input: Input,
    pub bound: Arc<dyn BoundOperator>,
}

impl Pipeline {
    pub fn bind(operator: Arc<dyn DeviceOperator>, input: Input) -> Lowered<Self> {
        Ok(Self {
            bound: operator.bind(&input)?,
            operator,
            input,
        })
    }

    /// The pipeline for rows that lie as `supply`. Code is generated only if that is news.
    pub fn over(&self, supply: Supply) -> Lowered<Self> {
        match supply == self.input.supply {
            true => Ok(self.clone()),
            false => Self::bind(
                Arc::clone(&self.operator),
                Input {
                    supply,
                    ..self.input.clone()
                },
            ),
        }
    }

    pub async fn run(self, query: Query, input: Opened) -> Result<Opened> {
        let bound = self.over(input.supply)?.bound;
        let mut supply = bound
            .supply()
            .unwrap_or_else(|| Supply::on_host(&query.schema));
        let rows = bound.run(query, input.rows).await?;
        supply.is_resident = matches!(rows, Rows::Resident(_));
        Ok(Opened { supply, rows })
    }
}

/// Items in the form that plans show lists in.
pub(crate) fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let items = Vec::from_iter(items.into_iter().map(|item| item.to_string()));
    format!("[{}]", items.join(", "))
}
