//! Pinned tables: copies in device memory, which planning uses in place of their sources.
//!
//! A pin is a cache. The catalog is untouched, and a pin that may be stale is dropped.

mod copy;
mod progress;
mod provider;
mod replace;
mod version;

use std::sync::{Arc, Weak};

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{
    ResolvedTableReference, Result, TableReference, plan_datafusion_err, plan_err,
};
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use parking_lot::Mutex;

use self::copy::PinnedColumn;
use self::replace::Request;
use self::version::Version;
use crate::column::Layout;
use crate::config::CudaOptions;
use crate::device::{Budget, LEAST_ROOM, Pinned, lost};
use crate::exec::Gpu;

pub use progress::PinProgress;
pub(crate) use progress::Watcher;
pub(crate) use provider::PinProvider;

/// A table that has a copy in device memory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PinnedTable {
    /// The name by which it was pinned.
    pub name: String,
    /// Its rows.
    pub rows: usize,
    /// The device memory that the copy takes.
    pub bytes: usize,
    /// The columns that were copied.
    pub columns: Vec<String>,
    /// The columns that were left out, because the device does not hold their type.
    pub skipped_columns: Vec<String>,
}

#[derive(Debug)]
pub(crate) struct Pin {
    table: PinnedTable,
    reference: ResolvedTableReference,
    /// The provider, unless the catalog makes a new one for each query, as for `'file.parquet'`.
    source: Option<Weak<dyn TableProvider>>,
    version: Version,
    schema: SchemaRef,
    gpu: Gpu,
    columns: Vec<Option<PinnedColumn>>,
    share: Pinned,
}

/// A session's pins, and the budget that they share with its queries.
#[derive(Debug, Default)]
pub(crate) struct Pins {
    pub budget: Arc<Budget>,
    pub watcher: Mutex<Option<Watcher>>,
    pins: Mutex<Vec<Arc<Pin>>>,
}

fn resolve(session: &dyn Session, table: TableReference) -> ResolvedTableReference {
    let catalog = &session.config_options().catalog;
    table.resolve(&catalog.default_catalog, &catalog.default_schema)
}

async fn look_up(
    session: &dyn Session,
    table: &ResolvedTableReference,
) -> Result<Option<Arc<dyn TableProvider>>> {
    match session
        .catalog_list()
        .catalog(&table.catalog)
        .and_then(|catalog| catalog.schema(&table.schema))
    {
        Some(schema) => schema.table(&table.table).await,
        None => Ok(None),
    }
}

/// The table that `name` stands for: in SQL's syntax, or else taken as it is, like a file's path.
async fn find(
    state: &SessionState,
    name: &str,
) -> Result<(ResolvedTableReference, Arc<dyn TableProvider>)> {
    let keeps_case = !state.config_options().sql_parser.enable_ident_normalization;
    for table in [
        TableReference::parse_str_normalized(name, keeps_case),
        TableReference::bare(name),
    ] {
        let table = resolve(state, table);
        if let Some(provider) = look_up(state, &table).await? {
            return Ok((table, provider));
        }
    }
    plan_err!("table {name:?} was not found. SHOW TABLES lists those that there are")
}

impl Pin {
    pub fn name(&self) -> &str {
        &self.table.name
    }

    /// Why no query on `gpu` can read it now, if none can.
    pub fn obstacle(&self, gpu: &Gpu) -> Option<String> {
        if self.gpu.ordinal != gpu.ordinal {
            return Some(format!(
                "it is on GPU {}, and cuda.device is {}",
                self.gpu.ordinal, gpu.ordinal
            ));
        }
        (self.share.room() < LEAST_ROOM)
            .then(|| "cuda.memory_limit leaves queries no room beside it".into())
    }
    /// Whether this is a copy of `provider`, which `table` names, though perhaps a stale one.
    fn is_of(&self, table: &ResolvedTableReference, provider: &Arc<dyn TableProvider>) -> bool {
        match &self.source {
            Some(source) => std::ptr::addr_eq(source.as_ptr(), Arc::as_ptr(provider)),
            None => self.reference == *table,
        }
    }

    async fn is_current(&self, session: &dyn Session, provider: &Arc<dyn TableProvider>) -> bool {
        let is_lasting = self.source.is_some();
        self.schema == provider.schema()
            && self.version.is_current(session, provider, is_lasting).await
    }
}

impl Pins {
    pub fn gpu(&self, session: &dyn Session) -> Gpu {
        CudaOptions::of(session.config_options()).gpu(&self.budget)
    }

    fn all(&self) -> Vec<Arc<Pin>> {
        self.pins.lock().clone()
    }

    pub fn is_empty(&self) -> bool {
        self.pins.lock().is_empty()
    }

    /// Drops the pins that `is_stale` picks, and says whether there were any.
    fn remove(&self, is_stale: impl Fn(&Arc<Pin>) -> bool) -> bool {
        let removed: Vec<_> = self
            .pins
            .lock()
            .extract_if(.., |pin| is_stale(pin))
            .collect();
        !removed.is_empty()
    }

    pub async fn pin(
        &self,
        state: &SessionState,
        name: &str,
        columns: &[&str],
    ) -> Result<PinnedTable> {
        let (reference, provider) = find(state, name).await?;
        if let Some(view) = provider.get_logical_plan() {
            return plan_err!(
                "{name:?} is a view, which cannot be pinned. Pin its tables: {}",
                tables_of(&view)?
            );
        }
        let schema = provider.schema();
        let index = |column: &&str| {
            let names = Vec::from_iter(schema.fields().iter().map(|field| field.name().as_str()));
            let found = schema
                .index_of(column)
                .or_else(|_| schema.index_of(&column.to_lowercase()));
            found.map_err(|_| {
                plan_datafusion_err!(
                    "table {name:?} has no column {column:?}. It has {}",
                    names.join(", ")
                )
            })
        };
        let chosen = columns.iter().map(index).collect::<Result<Vec<_>>>()?;
        let chosen =
            (0..schema.fields().len()).filter(|index| columns.is_empty() || chosen.contains(index));
        let (held, skipped): (Vec<usize>, Vec<usize>) =
            chosen.partition(|index| Layout::plain(schema.field(*index)).is_some());

        if let (None, Some(index)) = (held.first(), skipped.first()) {
            let field = schema.field(*index);
            return plan_err!(
                "the GPU holds none of the columns of {name:?}: {:?} has the type {}",
                field.name(),
                field.data_type()
            );
        }

        let request = Request {
            name,
            reference,
            provider,
            held,
            skipped,
        };
        let pinned = self.replace(state, &request).await;
        pinned.map_err(|error| error.context(format!("table {name:?} was not pinned")))
    }

    pub async fn unpin(&self, state: &SessionState, name: &str) -> Result<bool> {
        let gpu = self.gpu(state);
        let was_pinned = match find(state, name).await {
            Ok((reference, provider)) => self.remove(|pin| pin.is_of(&reference, &provider)),
            // The file may be gone, and its pin not.
            Err(_) if self.remove(|pin| pin.table.name == name) => true,
            Err(error) => return Err(error),
        };
        if was_pinned {
            gpu.trim().await?;
        }
        Ok(was_pinned)
    }

    pub async fn list(&self, session: &dyn Session) -> Vec<PinnedTable> {
        self.forget_dropped();
        for pin in self.all() {
            match look_up(session, &pin.reference).await {
                Ok(Some(provider))
                    if pin.is_of(&pin.reference, &provider)
                        && pin.is_current(session, &provider).await => {}
                _ => drop(self.remove(|other| Arc::ptr_eq(other, &pin))),
            }
        }
        self.all().iter().map(|pin| pin.table.clone()).collect()
    }

    /// Drops the pins of providers that no longer exist, and all if the GPU is lost.
    pub fn forget_dropped(&self) {
        let is_gone = |source: &Weak<dyn TableProvider>| source.strong_count() == 0;
        self.remove(|pin| lost().is_some() || pin.source.as_ref().is_some_and(is_gone));
    }

    /// Drops the pins of tables that have left the catalog, or been replaced.
    pub async fn drop_stale(&self, session: &dyn Session) {
        self.forget_dropped();
        for pin in self.all().into_iter().filter(|pin| pin.source.is_some()) {
            if !matches!(look_up(session, &pin.reference).await, Ok(Some(provider)) if pin.is_of(&pin.reference, &provider))
            {
                self.remove(|other| Arc::ptr_eq(other, &pin));
            }
        }
    }

    /// Drops the pin of a table that is about to be written.
    pub fn drop_written(
        &self,
        session: &dyn Session,
        table: &TableReference,
        provider: &Arc<dyn TableProvider>,
    ) {
        let table = resolve(session, table.clone());
        self.remove(|pin| pin.is_of(&table, provider));
    }

    /// The copy of `provider`. It may be stale: see [`Self::keep_if_current`].
    pub fn get(
        &self,
        session: &dyn Session,
        table: &TableReference,
        provider: &Arc<dyn TableProvider>,
    ) -> Option<Arc<Pin>> {
        let table = resolve(session, table.clone());
        self.all()
            .into_iter()
            .find(|pin| pin.is_of(&table, provider))
    }

    /// Says whether `pin` holds the present rows of `provider`, and drops it if not.
    pub async fn keep_if_current(
        &self,
        session: &dyn Session,
        pin: &Arc<Pin>,
        provider: &Arc<dyn TableProvider>,
    ) -> bool {
        let is_current = pin.is_current(session, provider).await;
        if !is_current {
            self.remove(|other| Arc::ptr_eq(other, pin));
        }
        is_current
    }
}

fn tables_of(view: &LogicalPlan) -> Result<String> {
    let mut tables = std::collections::BTreeSet::new();
    view.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node {
            tables.insert(scan.table_name.to_string());
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(Vec::from_iter(tables).join(", "))
}
