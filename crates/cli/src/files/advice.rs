//! Rewords the errors of DataFusion's that hide a cause in the user's files.

use std::collections::BTreeSet;
use std::path::Path;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DataFusionError, exec_datafusion_err, plan_datafusion_err};
use datafusion::prelude::SessionContext;

use super::named::{inferring_format, tables_of};
use super::paths::options_for;

/// A plainer error than the `message` that `sql` has failed with, if there is one.
pub async fn plainer_error(
    ctx: &SessionContext,
    sql: &str,
    message: &str,
) -> Option<DataFusionError> {
    match missing_file(ctx, message) {
        None if message.contains("Cannot cast string")
            || message.contains("Error parsing timestamp") =>
        {
            cast_error(ctx, sql, message).await
        }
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

/// DataFusion calls it a bug of its own when `sum` is given text. One bad cell is the usual cause, as for arithmetic on text.
async fn text_error(ctx: &SessionContext, sql: &str, message: &str) -> Option<DataFusionError> {
    let function = message
        .split_once("Internal error: Function '")
        .and_then(|(_, rest)| rest.split_once("' failed to match any signature"))
        .filter(|(_, rest)| rest.contains("received String"));
    let is_arithmetic = message.contains("Cannot coerce arithmetic") && message.contains("Utf8");
    let subject = match function {
        Some((function, _)) => format!("Function '{function}'"),
        None => is_arithmetic.then_some("Arithmetic")?.into(),
    };
    let causes = text_columns(ctx, sql).await;
    (function.is_some() || !causes.is_empty()).then(|| {
        plan_datafusion_err!(
            "{subject} does not take text.{} TRY_CAST(... AS DOUBLE) gives a number, or else a null",
            String::from_iter(causes)
        )
    })
}

/// A cast from text names only the value that it failed on, as with a date in JSON that is not ISO's.
async fn cast_error(ctx: &SessionContext, sql: &str, message: &str) -> Option<DataFusionError> {
    let (mut causes, value) = (text_columns(ctx, sql).await, message.split('\'').nth(1)?);
    if causes.iter().any(|cause| cause.contains(value)) {
        causes.retain(|cause| cause.contains(value));
    }
    (!causes.is_empty()).then(|| {
        exec_datafusion_err!(
            "{message}.{} TRY_CAST gives a null for such text, and to_date and to_timestamp take a format",
            String::from_iter(causes)
        )
    })
}

/// A sentence for each column that `sql` names and that was inferred as text, with a place that made it so.
async fn text_columns(ctx: &SessionContext, sql: &str) -> BTreeSet<String> {
    let (words, mut causes) = (sql.to_lowercase(), BTreeSet::new());
    for (_, table) in tables_of(ctx, sql).await {
        if let Some(format) = inferring_format(&*table)
            && let Some(inferred) = &*format.inferred.lock()
        {
            let cells = inferred
                .cells
                .iter()
                .filter(|(_, cells)| cells.data_type() == Some(DataType::Utf8));
            let cells = cells.filter_map(|(column, cells)| Some((column, cells.witness.as_ref()?)));
            let meant = cells
                .chain(&inferred.texts)
                .filter(|(column, _)| words.contains(&column.to_lowercase()));
            causes.extend(
                meant.map(|(column, witness)| format!(" Column '{column}' is text, as {witness}.")),
            );
        }
    }
    causes
}
