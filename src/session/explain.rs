//! `cuda_explain`: plans a query, and reports the rule's decisions.

use std::sync::Arc;

use datafusion::common::{Result, plan_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{DdlStatement, LogicalPlan, WriteOp};
use datafusion::prelude::SQLOptions;

use super::pin::pins_of;
use super::rebuild::with_rule;
use crate::plan::ready;
use crate::planner::{Placement, Report};
use crate::settings::{CudaOptions, Mode};

/// The placements of `sql`: of `all` its operators and scans, or of the major operators.
pub(super) async fn explain(state: &SessionState, sql: &str, all: bool) -> Result<Vec<Placement>> {
    explain_plan(state, &state.create_logical_plan(sql).await?, all).await
}

pub(super) async fn explain_plan(
    state: &SessionState,
    plan: &LogicalPlan,
    all: bool,
) -> Result<Vec<Placement>> {
    let pins = pins_of(state)?;
    let plan = match plan {
        LogicalPlan::Copy(copy) => &copy.input,
        LogicalPlan::Dml(write) if matches!(write.op, WriteOp::Insert(_)) => &write.input,
        LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(table)) => &table.input,
        other => other,
    };
    // Planning a DELETE can already delete.
    let queries_only = SQLOptions::new()
        .with_allow_ddl(false)
        .with_allow_dml(false)
        .with_allow_statements(false);
    if let Err(error) = queries_only.verify_plan(plan) {
        return plan_err!(
            "cuda_explain takes queries, COPY, INSERT and CREATE TABLE AS only ({})",
            error.message()
        );
    }
    if CudaOptions::of(state.config_options()).mode != Mode::Off {
        // The rule then knows whether the card can be used, and the query will find it as it is now.
        let _ = ready(&pins.gpu(state)).await;
    }
    let report = Arc::new(Report::default());
    let state = with_rule(state, |rule| rule.reporting_to(&report))?;
    state.create_physical_plan(plan).await?;
    let mut placements = report.take_placements();
    placements.retain(|placement| all || placement.is_major());
    Ok(placements)
}
