//! Takes a scan of files apart: the plain columns that it reads, and the steps that DataFusion has moved into it.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::datasource::physical_plan::FileSource;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;

use super::scan::check_types;
use crate::codegen::{Expr, Lowered, Step, Unsupported, check};

pub(super) struct Projection {
    /// Their numbers in the table, in order.
    pub columns: Vec<usize>,
    pub schema: SchemaRef,
    pub steps: Vec<Step>,
}

impl Projection {
    /// That of a `source` whose rows pass `filters`, and have the schema `output`.
    pub fn of(source: &dyn FileSource, filters: &[Expr], output: SchemaRef) -> Lowered<Self> {
        let table = source.table_schema();
        if !table.virtual_columns().is_empty() {
            return Err(Unsupported("it reads the rows' numbers".into()));
        }
        let Some(items) = source.projection() else {
            return Err(Unsupported("it does not say what it reads".into()));
        };
        let items = Vec::from_iter(items.iter().map(|item| Arc::clone(&item.expr)));
        let used = items.iter().chain(filters).flat_map(collect_columns);
        let columns = Vec::from_iter(BTreeSet::from_iter(used.map(|column| column.index())));
        let schema = table.table_schema().project(&columns);
        let schema = Arc::new(schema.map_err(|error| Unsupported(error.to_string()))?);
        check_types(&schema)?;
        let renumber = |part: Expr| {
            let place = part.downcast_ref::<Column>().map(|column| {
                let index = columns.partition_point(|index| *index < column.index());
                Arc::new(Column::new(column.name(), index)) as Expr
            });
            Ok(place.map_or(Transformed::no(part), Transformed::yes))
        };
        let renumbered = |expr: &Expr| -> Lowered<Expr> {
            let expr = Arc::clone(expr).transform_up(renumber).data()?;
            match expr.is::<Column>() || check(&expr, &schema).is_ok() {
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
        if output != schema || !indices.eq((0..columns.len()).map(Some)) {
            steps.push(Step::Project(items, output));
        }
        Ok(Self {
            columns,
            schema,
            steps,
        })
    }
}
