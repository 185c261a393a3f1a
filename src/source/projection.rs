//! Takes a scan of files apart: the columns that it reads, and the steps that DataFusion has moved into it.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, ScalarValue, internal_datafusion_err};
use datafusion::datasource::physical_plan::FileSource;
use datafusion::functions::core::getfield::GetFieldFunc;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{Column, Literal};
use datafusion::physical_expr::projection::{ProjectionExpr, ProjectionExprs};

use super::scan::check_types;
use crate::codegen::{Expr, Lowered, Step, Unsupported, check};

/// A column of a table, or what constant keys pick from its structs.
#[derive(Clone, Debug)]
pub(super) struct Leaf {
    /// The number of that column.
    pub root: usize,
    pub keys: Vec<ScalarValue>,
    expr: Expr,
}

#[derive(Debug)]
pub(super) struct Projection {
    /// In the order of the table.
    pub leaves: Vec<Leaf>,
    pub schema: SchemaRef,
}

impl Leaf {
    fn of(expr: &Expr, table: &Schema) -> Option<Self> {
        let (root, keys) = match expr.downcast_ref::<Column>() {
            Some(column) => (column.index(), Vec::new()),
            None => {
                let call = ScalarFunctionExpr::try_downcast_func::<GetFieldFunc>(expr.as_ref())?;
                let (whole, keys) = call.args().split_first()?;
                let Self {
                    root, keys: outer, ..
                } = Self::of(whole, table)?;
                let name = |key: &Expr| {
                    Some(
                        key.downcast_ref::<Literal>()?
                            .value()
                            .try_as_str()??
                            .to_owned(),
                    )
                };
                keys.iter()
                    .try_fold(whole.data_type(table).ok()?, |outer, key| match outer {
                        DataType::Struct(fields) => {
                            Some(fields.find(&name(key)?)?.1.data_type().clone())
                        }
                        _ => None,
                    })?;
                let keys = keys
                    .iter()
                    .map(|key| key.downcast_ref().map(Literal::value).cloned());
                (
                    root,
                    outer
                        .into_iter()
                        .map(Some)
                        .chain(keys)
                        .collect::<Option<_>>()?,
                )
            }
        };
        let expr = Arc::clone(expr);
        Some(Self { root, keys, expr })
    }

    fn is(&self, other: &Self) -> bool {
        (self.root, &self.keys) == (other.root, &other.keys)
    }

    fn field(&self, table: &Schema) -> Result<Field> {
        let keys = String::from_iter(self.keys.iter().map(|key| format!("['{key}']")));
        let field = Field::clone(&*self.expr.return_field(table)?);
        Ok(field.with_name(format!("{}{keys}", table.field(self.root).name())))
    }
}

impl Projection {
    /// That of a `source` whose rows pass `filters` and have the schema `output`, and the steps that make those of it.
    pub fn of(
        source: &dyn FileSource,
        filters: &[Expr],
        output: SchemaRef,
    ) -> Lowered<(Self, Vec<Step>)> {
        let table = source.table_schema();
        let Some(items) = source.projection() else {
            return Err(Unsupported("it does not say what it reads".into()));
        };
        let table = table.table_schema();
        let (items, mut leaves) = (
            Vec::from_iter(items.iter().map(|item| Arc::clone(&item.expr))),
            Vec::<Leaf>::new(),
        );
        for expr in items.iter().chain(filters) {
            expr.apply(|part| {
                let Some(leaf) = Leaf::of(part, table) else {
                    return Ok(TreeNodeRecursion::Continue);
                };
                let place = leaves.partition_point(|known| known.root <= leaf.root);
                if !leaves[..place]
                    .iter()
                    .rev()
                    .take_while(|known| known.root == leaf.root)
                    .any(|known| known.is(&leaf))
                {
                    leaves.insert(place, leaf);
                }
                Ok(TreeNodeRecursion::Jump)
            })?;
        }
        let fields = leaves
            .iter()
            .map(|leaf| leaf.field(table))
            .collect::<Result<Vec<_>>>()?;
        let schema = Arc::new(Schema::new_with_metadata(fields, table.metadata().clone()));
        check_types(&schema)?;
        let renumber = |part: Expr| {
            let index = Leaf::of(&part, table)
                .and_then(|leaf| leaves.iter().position(|known| known.is(&leaf)));
            Ok(match index {
                Some(index) => {
                    let column = Arc::new(Column::new(schema.field(index).name(), index));
                    Transformed::new(column as Expr, true, TreeNodeRecursion::Jump)
                }
                None => Transformed::no(part),
            })
        };
        let renumbered = |expr: &Expr| -> Lowered<Expr> {
            let expr = Arc::clone(expr).transform_down(renumber).data()?;
            match expr.is::<Column>() || check(&expr, &schema, false).is_ok() {
                true => Ok(expr),
                false => Err(Unsupported(format!("the CPU computes {expr} in it"))),
            }
        };
        let steps = filters
            .iter()
            .map(|term| renumbered(term).map(Step::Filter));
        let mut steps = steps.collect::<Lowered<Vec<_>>>()?;
        let items = items.iter().map(renumbered).collect::<Lowered<Vec<_>>>()?;
        let indices = items
            .iter()
            .map(|expr| expr.downcast_ref().map(Column::index));
        if output != schema || !indices.eq((0..leaves.len()).map(Some)) {
            steps.push(Step::Project(items, output));
        }
        Ok((Self { leaves, schema }, steps))
    }

    /// `source`, which has no projection yet, with one of these `columns`.
    pub fn apply(&self, source: &dyn FileSource, columns: &[usize]) -> Result<Arc<dyn FileSource>> {
        let items = columns.iter().map(|column| {
            ProjectionExpr::new(
                Arc::clone(&self.leaves[*column].expr),
                self.schema.field(*column).name(),
            )
        });
        let projected = source.try_pushdown_projection(&ProjectionExprs::new(items))?;
        projected.ok_or_else(|| internal_datafusion_err!("a scan takes no projection"))
    }
}
