//! The tables that a statement names, for a second look after it has failed.

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::TableReference;
use datafusion::datasource::listing::ListingTable;
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::DFParser;

use super::format::CheckedFormat;
use super::pattern::PatternTable;

pub(super) type Named = (TableReference, Arc<dyn TableProvider>);

/// Those of `sql` that there are.
pub(super) async fn tables_of(ctx: &SessionContext, sql: &str) -> Vec<Named> {
    let (state, mut tables) = (ctx.state(), Vec::new());
    let statements = DFParser::parse_sql(sql).unwrap_or_default();
    let names = statements
        .iter()
        .flat_map(|statement| state.resolve_table_references(statement));
    for name in Vec::from_iter(names.flatten()) {
        if let Ok(table) = ctx.table_provider(name.clone()).await {
            tables.push((name, table));
        }
    }
    tables
}

/// The format of `table`, if it has inferred the schema of its CSV or JSON files.
pub(super) fn inferring_format(table: &dyn TableProvider) -> Option<&CheckedFormat> {
    let files = match table.downcast_ref::<PatternTable>() {
        Some(pattern) => &pattern.first,
        None => table.downcast_ref::<ListingTable>()?,
    };
    let format = files.options().format.downcast_ref::<CheckedFormat>()?;
    format.inferred.lock().is_some().then_some(format)
}
