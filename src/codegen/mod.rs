//! Turns typed expressions and accumulators into row programs, the part of a kernel that is not
//! written by hand.
//!
//! Planning runs this code too: what it accepts runs, and what it refuses has a reason.

mod aggregate;
mod band;
mod builder;
mod derived;
mod expression;
mod fused;
mod join;
mod materialize;
mod packing;
mod program;
mod rank;
mod replay;
mod sort;
mod step;
mod unnest;
mod value;
mod window;

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::common::DataFusionError;
use datafusion::physical_expr::PhysicalExpr;

use datafusion::physical_expr_common::physical_expr::is_volatile;

use crate::column::{Encoding, Layout, nested};

pub(crate) use aggregate::{Aggregation, AggregationSpec, Collector, TableCode, sums_floats};

pub(crate) use band::{Band, Compared};
pub(crate) use derived::fixed_sources;
pub(crate) use fused::{FusedProbe, Sample};
pub(crate) use join::{JoinKeys, Keep, fit_in_a_word, join_input};
pub(crate) use materialize::{Decode, Materialize};
pub(crate) use program::{Bindings, Entries, Program};
pub(crate) use rank::{PerGroup, Ranking, RankingSpec};
pub(crate) use sort::{SortSpec, Sorting};
pub(crate) use step::Step;
pub(crate) use unnest::{UnnestSpec, Unnesting};
pub(crate) use window::{WindowColumn, WindowFunction, WindowSpec};

pub(crate) type Expr = Arc<dyn PhysicalExpr>;

/// Why the device cannot run something, in words for the user.
#[derive(Clone, Debug)]
pub(crate) struct Unsupported(pub String);

pub(crate) type Lowered<T> = Result<T, Unsupported>;

impl Unsupported {
    pub fn of_type(data_type: &DataType) -> Self {
        Self(format!(
            "the device does not hold the type {}",
            described(data_type)
        ))
    }
}

/// A type that the device does not hold, in words that name the cause.
pub(crate) fn described(data_type: &DataType) -> String {
    match nested::is_held(data_type, usize::MAX) {
        true => format!("nested over {} deep", nested::MOST_DEPTH),
        false => data_type.to_string(),
    }
}

fn refuse<T>(what: impl fmt::Display) -> Lowered<T> {
    Err(Unsupported(format!("the device lacks {what}")))
}

impl From<DataFusionError> for Unsupported {
    fn from(error: DataFusionError) -> Self {
        Self(error.strip_backtrace())
    }
}

impl From<Unsupported> for DataFusionError {
    fn from(reason: Unsupported) -> Self {
        Self::NotImplemented(reason.0)
    }
}

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// How some rows lie on the device.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct InputLayout {
    /// One for each field, unless the device cannot hold its type.
    pub layouts: Vec<Option<Layout>>,
    /// The most rows that there can be in all, if that is known.
    pub most_rows: Option<usize>,
    /// Whether they are all there at once.
    pub is_resident: bool,
    /// The join that gives them, if a row program is to make its probes. The layouts are those that it would write.
    pub fused: Option<Arc<FusedProbe>>,
}

impl InputLayout {
    pub fn resident(layouts: Vec<Option<Layout>>, most_rows: Option<usize>) -> Self {
        Self {
            layouts,
            most_rows,
            is_resident: true,
            fused: None,
        }
    }

    /// That of the same rows, once any fused join has written them.
    pub fn unfused(&self) -> Self {
        match self.fused {
            Some(_) => Self::resident(self.layouts.clone(), None),
            None => self.clone(),
        }
    }

    /// The same rows in streams, where every column is plain.
    pub fn streamed(mut self) -> Self {
        for layout in self.layouts.iter_mut().flatten() {
            layout.encoding = Encoding::Plain;
        }
        Self {
            is_resident: false,
            ..self
        }
    }
    /// Batches of `schema` that are uploaded as they come.
    pub fn on_host(schema: &Schema) -> Self {
        Self::resident(Layout::of_schema(schema), None).streamed()
    }
}

/// The rows that an operator sees: columns on the device, then filters and projections.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Input {
    pub schema: SchemaRef,
    pub layout: InputLayout,
    pub steps: Vec<Step>,
    pub hoisted: Vec<Hoisted>,
}

/// An operator's expression that a stock node has computed, on the rows that pass `filter`.
#[derive(Clone, Debug)]
pub(crate) struct Hoisted {
    pub expr: Expr,
    pub filter: Option<Expr>,
    pub column: Expr,
}

impl PartialEq for Hoisted {
    fn eq(&self, other: &Self) -> bool {
        self.holds(&other.expr, other.filter.as_ref()) && self.column.eq(&other.column)
    }
}

impl Input {
    pub fn on_host(schema: SchemaRef, steps: Vec<Step>) -> Self {
        Self {
            layout: InputLayout::on_host(&schema),
            schema,
            steps,
            hoisted: Vec::new(),
        }
    }

    /// Resident columns, with no steps.
    pub fn of_layouts(schema: SchemaRef, layouts: Vec<Option<Layout>>) -> Self {
        Self::of_layout(schema, InputLayout::resident(layouts, None))
    }

    pub fn of_layout(schema: SchemaRef, layout: InputLayout) -> Self {
        Self {
            schema,
            layout,
            steps: Vec::new(),
            hoisted: Vec::new(),
        }
    }

    /// The schema after the steps.
    pub fn output_schema(&self) -> SchemaRef {
        Step::schema_after(&self.steps, &self.schema)
    }
}

impl Hoisted {
    /// Whether this holds `expr`, under `filter`. Each mention of a volatile function has its own values.
    pub fn holds(&self, expr: &Expr, filter: Option<&Expr>) -> bool {
        let is_same = |a: &Expr, b: &Expr| Arc::ptr_eq(a, b) || (a == b && !is_volatile(a));
        is_same(&self.expr, expr)
            && match (&self.filter, filter) {
                (Some(own), Some(filter)) => is_same(own, filter),
                (own, filter) => own.is_none() && filter.is_none(),
            }
    }
}

/// The column that holds `expr` if it was hoisted, and else `expr`.
pub(crate) fn resolve(hoisted: &[Hoisted], expr: &Expr, filter: Option<&Expr>) -> Expr {
    let found = hoisted.iter().find(|other| other.holds(expr, filter));
    Arc::clone(found.map_or(expr, |found| &found.column))
}

/// What a row program needs for an expression, beside itself.
pub(crate) struct Support {
    /// The passes that derive columns for it.
    pub passes: usize,
    /// The parts of it that stock DataFusion evaluates.
    pub by_stock: Vec<String>,
}

/// Whether a row program can have `expr`, from columns of `schema`. One that `may_draw` can have `random()`.
pub(crate) fn check(expr: &Expr, schema: &SchemaRef, may_draw: bool) -> Lowered<Support> {
    let new = if may_draw {
        builder::Builder::drawing
    } else {
        builder::Builder::new
    };
    let mut builder = new(&Input::on_host(Arc::clone(schema), Vec::new()))?;
    let value = builder.carry(expr, None)?;
    let by_stock = std::mem::take(&mut builder.by_stock);
    let passes = Materialize::plain(builder, &[value])?.passes();
    Ok(Support { passes, by_stock })
}
