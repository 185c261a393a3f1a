//! The comparison with stock DataFusion, which most tests trust, refuses wrong answers.

use super::SMALL;
use crate::harness::compare::{self, Agreement};
use crate::harness::{Result, Run, Session, trials};

trials![refuses_wrong_answers, allows_what_sql_leaves_open];

/// The verdict on the rows of `other`, passed off as the answer to `query`.
async fn verdict(query: &str, other: &str) -> Result<Option<Agreement>> {
    let session = Session::new("off")?;
    session.run(SMALL).await?;
    let forged = Run {
        logical: session.run(query).await?.logical,
        ..session.run(other).await?
    };
    Ok(compare::with_stock(&session.stock_state(), &forged)
        .await
        .ok())
}

async fn refuses_wrong_answers() -> Result {
    let top = "SELECT k, v FROM t ORDER BY k LIMIT 2";
    for (query, other) in [
        ("SELECT v FROM t", "SELECT v FROM t WHERE v > 0"),
        ("SELECT v FROM t", "SELECT v / 2 * 2 AS v FROM t"),
        ("SELECT v FROM t", "SELECT CAST(v AS INT) AS v FROM t"),
        ("SELECT v FROM t", "SELECT nullif(v, -1) AS v FROM t"),
        (
            "SELECT v FROM t ORDER BY v",
            "SELECT v FROM t ORDER BY v DESC",
        ),
        ("SELECT 0.0 AS f", "SELECT -0.0 AS f"),
        ("SELECT 1.0 AS f", "SELECT 1.000000000000001 AS f"),
        (
            "SELECT avg(v) AS f FROM t",
            "SELECT avg(v) + 1e-6 AS f FROM t",
        ),
        (top, "SELECT k, v FROM t ORDER BY v LIMIT 2"),
        (top, "SELECT k, v * 0 AS v FROM t ORDER BY k LIMIT 2"),
    ] {
        assert_eq!(verdict(query, other).await?, None, "{other}");
    }
    Ok(())
}

async fn allows_what_sql_leaves_open() -> Result {
    let (sum, close) = (
        "SELECT avg(v) AS f FROM t",
        "SELECT avg(v) + 1e-12 AS f FROM t",
    );
    assert_eq!(verdict(sum, close).await?, Some(Agreement::RowByRow));
    let reversed = verdict("SELECT v FROM t", "SELECT v FROM t ORDER BY v DESC");
    assert_eq!(reversed.await?, Some(Agreement::OpenOrder));
    let other_ties = verdict(
        "SELECT v FROM t ORDER BY k LIMIT 4 OFFSET 32",
        "SELECT v FROM t ORDER BY k, v % 7, v DESC LIMIT 4 OFFSET 32",
    );
    assert_eq!(other_ties.await?, Some(Agreement::Ties));
    Ok(())
}
