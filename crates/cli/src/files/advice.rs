//! Rewords the errors of DataFusion's that hide a cause in the user's files.

use std::collections::BTreeSet;
use std::path::Path;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DataFusionError, plan_datafusion_err};
use datafusion::datasource::listing::ListingTable;
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::DFParser;

use super::format::CheckedFormat;
use super::paths::options_for;

/// A plainer error than the `message` that `sql` has failed with, if there is one.
pub async fn plainer_error(
    ctx: &SessionContext,
    sql: &str,
    message: &str,
) -> Option<DataFusionError> {
    match missing_file(ctx, message) {
        None => text_error(ctx, sql, message).await,
        missing => missing,
    }
}

fn missing_file(ctx: &SessionContext, message: &str) -> Option<DataFusionError> {
    let (_, name) = message
        .split_once("table '")?
        .1
        .split_once("' not found")?
        .0
        .split_once('.')?;
    let (_, path) = name.split_once('.')?;
    let is_path = path.contains('/') || options_for(&ctx.state(), path).ok()?.is_some();
    (is_path && !Path::new(path).is_file()).then(|| {
        plan_datafusion_err!("table '{path}' not found: no file of a known format is at that path")
    })
}

/// DataFusion calls it a bug of its own when `sum` is given text. One bad cell is the usual cause.
async fn text_error(ctx: &SessionContext, sql: &str, message: &str) -> Option<DataFusionError> {
    let (_, rest) = message.split_once("Internal error: Function '")?;
    let (function, rest) = rest.split_once("' failed to match any signature")?;
    if !rest.contains("received String") {
        return None;
    }
    let (state, words, mut causes) = (ctx.state(), sql.to_lowercase(), BTreeSet::new());
    let statements = DFParser::parse_sql(sql).unwrap_or_default();
    let names = statements
        .iter()
        .flat_map(|statement| state.resolve_table_references(statement));
    for name in Vec::from_iter(names.flatten()) {
        if let Ok(table) = ctx.table_provider(name).await
            && let Some(table) = table.downcast_ref::<ListingTable>()
            && let Some(format) = table.options().format.downcast_ref::<CheckedFormat>()
            && let Some(inferred) = &*format.inferred.lock()
        {
            causes.extend(inferred.cells.iter().filter_map(|(column, cells)| {
                let is_meant = cells.data_type() == Some(DataType::Utf8)
                    && words.contains(&column.to_lowercase());
                let witness = cells.witness.as_ref().filter(|_| is_meant)?;
                Some(format!(" Column '{column}' is text, as {witness}."))
            }));
        }
    }
    Some(plan_datafusion_err!(
        "Function '{function}' does not take text.{} TRY_CAST(... AS DOUBLE) gives a number, or else a null",
        String::from_iter(causes)
    ))
}
