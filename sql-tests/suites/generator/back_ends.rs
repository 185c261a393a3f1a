//! Holds the back ends against each other.

use super::query::Query;
use crate::harness::compare::{self, Agreement};
use crate::harness::{Result, Run, Session, ensure};

const BACK_ENDS: [&str; 3] = ["interpreted", "compiled", "alternating"];
/// Their sums depend on the order in which threads come, under any back end.
const STATISTICS: [&str; 5] = ["var(", "var_", "stddev", "corr(", "regr_"];
/// The metrics of work that the CPU did, in an order of its own.
const ON_HOST: [&str; 3] = [
    "strategy_stock",
    "strategy_host_aggregate",
    "strategy_host_window",
];

/// Says what the comparison came to.
pub async fn compare(session: &Session, query: &Query) -> Result<&'static str> {
    session.set("cuda.repeatable_sums", true)?;
    let mut runs = Vec::new();
    for back_end in BACK_ENDS {
        session.set("cuda.back_end", back_end)?;
        runs.extend(session.run(&query.sql).await);
    }
    if runs.is_empty() {
        return Ok("back ends: all fail");
    }
    ensure!(runs.len() == BACK_ENDS.len(), "only some back ends fail");
    let mut others = runs.iter().zip(BACK_ENDS).skip(1);
    let Err(difference) = others.try_for_each(|(run, back_end)| {
        compare::bit_for_bit(&runs[0], run)
            .map_err(|error| format!("interpreted (as `stock`) against {back_end}: {error}\n{run}"))
    }) else {
        return Ok("back ends: the same bits");
    };
    // Where the answer is open, each must still be one that stock could give.
    let (stock, expected) = (
        session.stock_state(),
        session.run_stock(&query.for_stock()).await?,
    );
    let is_on_host = |run: &Run| ON_HOST.iter().any(|name| run.metric(name) > 0);
    let mut is_open = STATISTICS.iter().any(|name| query.sql.contains(name))
        || (runs.iter().any(is_on_host) && compare::has_float_sums(&expected));
    for run in &runs {
        is_open |= compare::answers(&stock, &expected, run).await? == Agreement::Ties;
    }
    ensure!(is_open, "{difference}");
    Ok("back ends: differ by ties or the order of a sum")
}
