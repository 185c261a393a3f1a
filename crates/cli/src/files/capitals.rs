//! Lets SQL name a column of CSV or JSON without quotes, though its header has capitals.
//!
//! Only a statement that DataFusion refuses is planned again, with the columns that it missed in lower case.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::catalog::{
    CatalogProviderList, MemoryCatalogProvider, MemoryCatalogProviderList, MemorySchemaProvider,
    TableProvider,
};
use datafusion::common::{DataFusionError, Result, SchemaError};
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::prelude::{SessionContext, ident};

use super::named::{Named, inferring_format, tables_of};

/// A state in which `sql` can be planned, if it has failed with `message` only for a header's capitals.
pub async fn without_capitals(
    ctx: &SessionContext,
    sql: &str,
    message: &str,
) -> Option<SessionState> {
    if !message.contains("No field named") {
        return None;
    }
    let (tables, mut missed) = (tables_of(ctx, sql).await, BTreeSet::new());
    loop {
        let state = state_with(ctx, &tables, &missed).ok()?;
        let error = match state.create_logical_plan(sql).await {
            // A view takes no rows.
            Ok(LogicalPlan::Dml(write)) if write.target.get_logical_plan().is_some() => {
                return None;
            }
            Ok(_) => return (!missed.is_empty()).then_some(state),
            Err(error) => error,
        };
        let DataFusionError::SchemaError(error, _) = error.find_root() else {
            return None;
        };
        match &**error {
            SchemaError::FieldNotFound { field, .. } if missed.insert(field.name.clone()) => {}
            _ => return None,
        }
    }
}

/// That of `ctx`, with a catalog of only these `tables`.
fn state_with(
    ctx: &SessionContext,
    tables: &[Named],
    missed: &BTreeSet<String>,
) -> Result<SessionState> {
    let (own, catalogs) = (
        SessionContext::new_with_state(ctx.state()),
        MemoryCatalogProviderList::new(),
    );
    let defaults = ctx.copied_config().options().catalog.clone();
    for (name, table) in tables {
        let name = name
            .clone()
            .resolve(&defaults.default_catalog, &defaults.default_schema);
        let catalog = catalogs
            .catalog(&name.catalog)
            .unwrap_or_else(|| Arc::new(MemoryCatalogProvider::new()));
        let schema = catalog
            .schema(&name.schema)
            .unwrap_or_else(|| Arc::new(MemorySchemaProvider::new()));
        schema.deregister_table(&name.table)?;
        schema.register_table(name.table.to_string(), renamed(ctx, table, missed)?)?;
        catalog.register_schema(&name.schema, schema)?;
        catalogs.register_catalog(name.catalog.to_string(), catalog);
    }
    own.register_catalog_list(Arc::new(catalogs));
    Ok(own.state())
}

/// It fails if two columns would get one name.
fn renamed(
    ctx: &SessionContext,
    table: &Arc<dyn TableProvider>,
    missed: &BTreeSet<String>,
) -> Result<Arc<dyn TableProvider>> {
    let schema = table.schema();
    let names = schema.fields().iter().map(|field| field.name());
    let new_name = |name: &String| {
        missed
            .get(&name.to_ascii_lowercase())
            .filter(|new| *new != name)
    };
    if inferring_format(&**table).is_none() || names.clone().all(|name| new_name(name).is_none()) {
        return Ok(Arc::clone(table));
    }
    let columns = names.map(|name| ident(name).alias(new_name(name).unwrap_or(name)));
    Ok(ctx
        .read_table(Arc::clone(table))?
        .select(columns)?
        .into_view())
}
