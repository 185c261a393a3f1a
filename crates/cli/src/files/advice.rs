//! DataFusion calls it a bug of its own when `sum` is given text. One bad cell of a file is the usual cause.

use std::collections::BTreeSet;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DataFusionError, plan_datafusion_err};
use datafusion::datasource::listing::ListingTable;
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::DFParser;

use super::format::CheckedFormat;

/// A plainer error, if the `message` that `sql` has failed with is that one.
pub async fn text_error(ctx: &SessionContext, sql: &str, message: &str) -> Option<DataFusionError> {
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
