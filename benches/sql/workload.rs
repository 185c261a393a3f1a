//! Workload files: SQL statements that each end a line with `;`. One that starts with `/*name*/` is
//! a case, and the others make the tables.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use datafusion::common::{Result, exec_datafusion_err};
use datafusion::prelude::SessionContext;

use crate::tpch;

const FOLDER: &str = "benches/workloads";
pub const TPCH_SCALE_FACTOR: f64 = 10.0;

pub struct Case {
    pub name: String,
    pub sql: String,
}

pub struct Workload {
    setup: Vec<String>,
    pub cases: Vec<Case>,
}

/// The project's own workload files.
pub fn own_files() -> Vec<PathBuf> {
    let names = ["micro.sql", "lineitem.sql", "h2o.sql"];
    names.map(|name| Path::new(FOLDER).join(name)).into()
}

impl Workload {
    pub fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path)
            .map_err(|error| exec_datafusion_err!("cannot read {}: {error}", path.display()))?;
        Ok(Self::parse(&text))
    }

    pub fn parse(text: &str) -> Self {
        let lines = text.lines().map(str::trim);
        let lines = lines.filter(|line| !line.starts_with("--"));
        let code: String = lines.flat_map(|line| [line, "\n"]).collect();
        let (mut setup, mut cases) = (Vec::new(), Vec::new());
        for statement in code.split(";\n").map(str::trim) {
            match statement
                .strip_prefix("/*")
                .and_then(|s| s.split_once("*/"))
            {
                Some((name, sql)) => cases.push(Case {
                    name: name.trim().into(),
                    sql: sql.trim().into(),
                }),
                None if statement.is_empty() => {}
                None => setup.push(statement.into()),
            }
        }
        Self { setup, cases }
    }

    /// Makes the tables that the cases read, and returns their names. One that the file does not
    /// make comes from TPC-H. `scale` multiplies its scale factor, and the `n` of each `range(n)`.
    pub async fn load(&self, ctx: &SessionContext, scale: f64) -> Result<Vec<String>> {
        for statement in &self.setup {
            ctx.sql(&scaled(statement, scale)).await?.collect().await?;
        }
        let state = ctx.state();
        let mut tables = Vec::new();
        for case in &self.cases {
            let dialect = &state.config_options().sql_parser.dialect;
            let statement = state.sql_to_statement(&case.sql, dialect)?;
            let references = state.resolve_table_references(&statement)?;
            tables.extend(references.iter().map(ToString::to_string));
        }
        tables.retain(|name| !state.table_functions().contains_key(name));
        tables.sort();
        tables.dedup();
        for name in &tables {
            if !ctx.table_exist(name)? {
                let partitions = state.config().target_partitions();
                let table = tpch::table(name, TPCH_SCALE_FACTOR * scale, partitions)?;
                ctx.register_table(name, Arc::new(table))?;
            }
        }
        Ok(tables)
    }
}

fn scaled(statement: &str, scale: f64) -> String {
    let scale_rows = |after: &str| {
        let (rows, rest) = after.split_once(')')?;
        let rows = rows.parse::<u64>().ok()? as f64 * scale;
        Some(format!("{rows:.0}){rest}"))
    };
    let pieces = statement.split("range(");
    let pieces = pieces.map(|piece| scale_rows(piece).unwrap_or_else(|| piece.into()));
    pieces.collect::<Vec<_>>().join("range(")
}
