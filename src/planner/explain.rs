//! `cuda_explain`: plans a query, and reports the rule's decisions.

use std::sync::Arc;

use datafusion::common::{Result, plan_err};
use datafusion::execution::SessionState;
use datafusion::prelude::SQLOptions;

use super::Placement;
use crate::config::{CudaOptions, Mode};
use crate::pin::Pins;

pub(crate) async fn explain(
    state: &SessionState,
    pins: &Pins,
    sql: &str,
) -> Result<Vec<Placement>> {
    let plan = state.create_logical_plan(sql).await?;
    // Planning a DELETE can already delete.
    let queries_only = SQLOptions::new()
        .with_allow_ddl(false)
        .with_allow_dml(false)
        .with_allow_statements(false);
    if let Err(error) = queries_only.verify_plan(&plan) {
        return plan_err!("cuda_explain takes queries only ({})", error.message());
    }
    let mut options = CudaOptions::of(state.config_options());
    if options.mode != Mode::Off {
        // Whether the card can be used is then known to the rule, which gives it as a reason.
        let _ = pins.gpu(state).open().await;
    }
    let report = Arc::clone(options.report.insert(Arc::default()));
    let mut state = state.clone();
    state.config_mut().options_mut().extensions.insert(options);
    state.create_physical_plan(&plan).await?;
    Ok(std::mem::take(&mut *report.placements.lock()))
}
