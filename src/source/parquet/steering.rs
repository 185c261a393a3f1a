//! What a provider may add to its scan: an expression adapter, and for each file an access plan or a row selection.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{Result, ScalarValue, exec_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::FileSource;
use datafusion::datasource::physical_plan::parquet::{
    ParquetAccessPlan, ParquetRowSelection, RowGroupAccess,
};
use datafusion::parquet::arrow::arrow_reader::RowSelection;
use datafusion::parquet::file::metadata::ParquetMetaData;
use datafusion::physical_expr::expressions::{CastExpr, Column, Literal};
use datafusion::physical_expr::simplifier::PhysicalExprSimplifier;
use datafusion::physical_expr_adapter::{
    DefaultPhysicalExprAdapterFactory, PhysicalExprAdapter, PhysicalExprAdapterFactory,
    replace_columns_with_literals,
};

use super::Files;
use super::index::Selection;
use crate::codegen::Expr;

/// Puts expressions of a table in the terms of one of its files.
pub(super) struct Adapter<'a> {
    own: Arc<dyn PhysicalExprAdapter>,
    schema: SchemaRef,
    constants: &'a HashMap<String, ScalarValue>,
}

/// What a provider's adapter makes of one of the table's columns.
pub(super) enum Origin {
    /// The file's column of that name.
    Column(String),
    Constant(ScalarValue),
    /// Anything else, which may depend on more than the file.
    Computed,
}

impl<'a> Adapter<'a> {
    /// That of a file with this `schema`, in which some columns are `constants`.
    pub fn new(
        table: &Files,
        schema: &SchemaRef,
        constants: &'a HashMap<String, ScalarValue>,
    ) -> Result<Self> {
        let (config, source) = table.parts();
        let with_numbers = |schema: &SchemaRef| match &source.table_schema().virtual_columns()[..] {
            [] => Arc::clone(schema),
            numbers => Arc::new(Schema::new([&schema.fields()[..], numbers].concat())),
        };
        let (logical, schema) = (with_numbers(config.file_schema()), with_numbers(schema));
        let factory = config
            .expr_adapter_factory
            .as_deref()
            .unwrap_or(&DefaultPhysicalExprAdapterFactory);
        Ok(Self {
            own: PhysicalExprAdapterFactory::create(factory, logical, Arc::clone(&schema))?,
            schema,
            constants,
        })
    }

    pub fn adapted(&self, expr: &Expr) -> Result<Expr> {
        let expr = replace_columns_with_literals(Arc::clone(expr), self.constants)?;
        PhysicalExprSimplifier::new(&self.schema).simplify(self.own.rewrite(expr)?)
    }

    /// That of the table's column with this `name` and `index`.
    pub fn origin(&self, name: &str, index: usize) -> Result<Origin> {
        let mut expr = self.adapted(&(Arc::new(Column::new(name, index)) as Expr))?;
        // A field that differs only in its metadata, or in whether it may be null, is cast to its own type.
        if let Some(cast) = expr.downcast_ref::<CastExpr>()
            && cast.expr().data_type(&self.schema)? == *cast.cast_type()
        {
            expr = Arc::clone(cast.expr());
        }
        Ok(
            match (
                expr.downcast_ref::<Column>(),
                expr.downcast_ref::<Literal>(),
            ) {
                (Some(column), _) => Origin::Column(column.name().into()),
                (_, Some(literal)) => Origin::Constant(literal.value().clone()),
                _ => Origin::Computed,
            },
        )
    }
}

/// The row groups of `file` that its provider wants, and the rows of those that it wants in part.
pub(super) fn access(
    file: &PartitionedFile,
    footer: &ParquetMetaData,
) -> Result<(ParquetAccessPlan, HashMap<usize, Selection>)> {
    let groups = footer.row_groups();
    let plan = match (
        file.extension::<ParquetAccessPlan>(),
        file.extension::<ParquetRowSelection>(),
    ) {
        (None, None) => return Ok((ParquetAccessPlan::new_all(groups.len()), HashMap::new())),
        (Some(plan), None) if plan.len() == groups.len() => plan.clone(),
        (None, Some(rows)) => {
            ParquetAccessPlan::try_new_from_overall_row_selection(rows.selection().clone(), groups)?
        }
        _ => return exec_err!("a file's access plan does not fit it"),
    };
    // This checks the length of each selection.
    plan.clone().into_overall_row_selection(groups)?;
    let selections = plan
        .inner()
        .iter()
        .enumerate()
        .filter_map(|(group, access)| {
            let RowGroupAccess::Selection(selection) = access else {
                return None;
            };
            let (mut rows, mut first) = (Vec::new(), 0);
            for run in selection.iter() {
                rows.extend(
                    (!run.skip && run.row_count > 0).then_some(first..first + run.row_count),
                );
                first += run.row_count;
            }
            Some((
                group,
                Selection {
                    rows,
                    excerpts: HashMap::new(),
                },
            ))
        });
    let selections = selections.collect();
    Ok((plan, selections))
}

/// `file`, of which only one `group` is to be read, or the `selection` of that.
pub(super) fn with_one_group(
    file: &PartitionedFile,
    footer: &ParquetMetaData,
    group: usize,
    selection: Option<&Selection>,
) -> PartitionedFile {
    let (mut file, sizes) = (
        file.clone(),
        footer
            .row_groups()
            .iter()
            .map(|group| group.num_rows() as usize),
    );
    let all = 0..footer.row_group(group).num_rows() as usize;
    let ranges = selection
        .map_or(std::slice::from_ref(&all), |selection| &selection.rows)
        .iter();
    file.range = None;
    // A file may not have both kinds.
    if file.extensions.contains::<ParquetRowSelection>() {
        let first: usize = sizes.clone().take(group).sum();
        let ranges = ranges.map(|rows| first + rows.start..first + rows.end);
        return file.with_extension(ParquetRowSelection::new(
            RowSelection::from_consecutive_ranges(ranges, sizes.sum()),
        ));
    }
    let mut only = ParquetAccessPlan::new_none(footer.num_row_groups());
    only.scan(group);
    if selection.is_some() {
        only.scan_selection(
            group,
            RowSelection::from_consecutive_ranges(ranges.cloned(), all.end),
        );
    }
    file.with_extension(only)
}
