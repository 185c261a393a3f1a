//! Runs sqllogictest records in a session, and keeps what each did.

use std::future::{Ready, ready};
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::error::DataFusionError;
use datafusion::logical_expr::LogicalPlan;
use parking_lot::Mutex;
use sqllogictest::{
    AsyncDB, DBOutput, DefaultColumnType, MakeConnection, Runner, default_normalizer,
    default_validator, strict_column_validator,
};

use super::{Result, Run, Session, cells};

pub type Record = sqllogictest::Record<DefaultColumnType>;

/// What one statement did.
pub struct Outcome {
    pub sql: String,
    pub run: std::result::Result<Run, String>,
}

pub struct Script {
    runner: Runner<Database, Database>,
    last: Arc<Mutex<Option<Outcome>>>,
}

/// The records of a file, up to any `halt`.
pub fn parse(path: &Path) -> Result<Vec<Record>> {
    let records = sqllogictest::parse_file(path)?.into_iter();
    let records = records.take_while(|record| !matches!(record, Record::Halt { .. }));
    Ok(records.collect())
}

/// The place and the SQL of a statement or a query.
pub fn located_sql(record: &Record) -> Option<(String, &str)> {
    let (Record::Statement { loc, sql, .. } | Record::Query { loc, sql, .. }) = record else {
        return None;
    };
    let file = Path::new(loc.file()).file_name()?.display();
    Some((format!("{file}:{}", loc.line()), sql))
}

/// Whether a plan only reads, and returns rows of data.
pub fn is_query(plan: &LogicalPlan) -> bool {
    use LogicalPlan::{Analyze, Copy, DescribeTable, Dml, Explain};
    !plan.schema().fields().is_empty()
        && !matches!(
            plan,
            Analyze(_) | Copy(_) | DescribeTable(_) | Dml(_) | Explain(_)
        )
}

impl Script {
    /// `label` is what `skipif` and `onlyif` test.
    pub fn new(session: &Session, label: &str) -> Self {
        let last = Arc::default();
        let mut runner = Runner::new(Database {
            session: session.clone(),
            last: Arc::clone(&last),
        });
        runner.add_label(label);
        Self { runner, last }
    }

    /// Whether the record got what it expects, and what its SQL did, if any ran.
    pub async fn run(&mut self, record: Record) -> (Result, Option<Outcome>) {
        let verdict = self.runner.run_async(record).await;
        let verdict = verdict.map(drop).map_err(|e| e.kind().to_string().into());
        (verdict, self.last.lock().take())
    }

    /// Rewrites the file, with the results that this session gives.
    pub async fn complete(mut self, path: &Path) -> Result {
        let (rows, cells, types) = (
            default_validator,
            default_normalizer,
            strict_column_validator,
        );
        let done = self.runner.update_test_file(path, " ", rows, cells, types);
        Ok(done.await.map_err(|error| error.to_string())?)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("DataFusion error: {0}")]
struct Failure(#[from] DataFusionError);

#[derive(Clone)]
struct Database {
    session: Session,
    last: Arc<Mutex<Option<Outcome>>>,
}

impl MakeConnection for Database {
    type Conn = Self;
    type MakeFuture = Ready<std::result::Result<Self, Failure>>;

    fn make(&mut self) -> Self::MakeFuture {
        ready(Ok(self.clone()))
    }
}

#[async_trait]
impl AsyncDB for Database {
    type Error = Failure;
    type ColumnType = DefaultColumnType;

    async fn run(
        &mut self,
        sql: &str,
    ) -> std::result::Result<DBOutput<DefaultColumnType>, Failure> {
        let run = self.session.run(sql).await;
        *self.last.lock() = Some(Outcome {
            sql: sql.into(),
            run: run.as_ref().cloned().map_err(ToString::to_string),
        });
        let run = run?;
        let schema = run.plan.schema();
        let rows = cells::rows(&run.batches).map_err(DataFusionError::from)?;
        if rows.is_empty() && schema.fields().is_empty() {
            return Ok(DBOutput::StatementComplete(0));
        }
        let types = schema.fields().iter().map(|field| match field.data_type() {
            kind if kind.is_integer() => DefaultColumnType::Integer,
            kind if kind.is_numeric() => DefaultColumnType::FloatingPoint,
            _ => DefaultColumnType::Text,
        });
        let types = types.collect();
        Ok(DBOutput::Rows { types, rows })
    }

    async fn shutdown(&mut self) {}
}
