//! Keeps the page that lists what runs on the device true, by running each of its examples.

use datafusion_cuda::CudaSessionExt;
use sqllogictest::harness::Trial;

use crate::harness::{Result, Route, Session, ensure, trial};

const PAGE: &str = "docs/supported.md";

/// Where the examples of a section run.
#[derive(Clone, Copy)]
enum Claim {
    Device,
    ComputedBelow,
    Cpu,
}

const SECTIONS: [(&str, Claim); 9] = [
    ("Types", Claim::Device),
    ("Nested columns", Claim::Device),
    ("Aggregates", Claim::Device),
    ("Sorts and top-k", Claim::Device),
    ("Windows", Claim::Device),
    ("Joins", Claim::Device),
    ("Fused expressions", Claim::Device),
    ("Expressions that the CPU computes", Claim::ComputedBelow),
    ("What stays on the CPU", Claim::Cpu),
];

pub fn trials() -> Vec<Trial> {
    let test = |(title, claim): (&'static str, Claim)| {
        let name = format!(
            "supported::{}",
            title.to_lowercase().replace([' ', '-'], "_")
        );
        trial(name, async move || check(title, claim).await)
    };
    SECTIONS.map(test).into()
}

async fn check(title: &str, claim: Claim) -> Result {
    let page = std::fs::read_to_string(PAGE)?;
    let table = page
        .split("```sql")
        .nth(1)
        .and_then(|rest| rest.split("```").next());
    let session = Session::with(&[table.ok_or("the page has no table")?]).await?;
    session.set("cuda.mode", "always")?;

    let examples = |text: &str| -> Vec<String> {
        let code = text
            .split('`')
            .filter(|code| code.starts_with("SELECT") && code.contains(" FROM "));
        code.map(|sql| sql.replace("\\|", "|")).collect()
    };
    let mut own = Vec::new();
    for section in page.split("\n## ").skip(1) {
        let heading = section.lines().next().unwrap_or_default();
        let known = SECTIONS.iter().any(|(title, _)| *title == heading);
        ensure!(
            known || examples(section).is_empty(),
            "nothing tests {heading}"
        );
        if heading == title {
            own = examples(section);
            let rows = section.lines().filter(|line| line.starts_with('|')).count();
            ensure!(own.len() + 2 == rows, "a row of {title} lacks its example");
        }
    }
    ensure!(!own.is_empty(), "{PAGE} has no section {title}");

    let mut failures = Vec::new();
    for sql in own {
        if let Err(error) = holds(&session, &sql, claim).await {
            failures.push(format!("{sql}\n{error}"));
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n\n"));
    Ok(())
}

async fn holds(session: &Session, sql: &str, claim: Claim) -> Result {
    let placements = session.ctx.cuda_explain_all(sql).await?;
    match claim {
        Claim::Device => {
            session.same_by(Route::Streamed, sql).await?;
            session.ensure_fused(sql).await?;
        }
        Claim::ComputedBelow => {
            session.same_by(Route::Streamed, sql).await?;
            let below = placements.iter().any(|p| !p.cpu_expressions.is_empty());
            ensure!(below, "every expression was fused");
        }
        Claim::Cpu => {
            let stays = placements
                .iter()
                .any(|p| !p.on_device && !p.reason.is_empty());
            ensure!(stays, "it runs on the device");
            session.run(sql).await?;
        }
    }
    Ok(())
}
