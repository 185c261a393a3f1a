//! Pinned tables, which planning uses in place of their sources.
//!
//! The catalog is untouched, and a pin that may be stale is dropped.

use std::sync::{Arc, Weak};

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{ResolvedTableReference, Result, TableReference, plan_err};
use datafusion::execution::SessionState;
use parking_lot::Mutex;

use super::plans::Plans;
use super::{CacheUser, PinnedColumn, Planned, Version, Watcher};
use crate::device::{Budget, LEAST_ROOM, Pinned, lost};
use crate::pipeline::Gpu;
use crate::settings::CudaOptions;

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
    /// Whether a change from outside the session drops the pin. It does if the table's scan reads files or batches.
    pub notices_changes: bool,
}

#[derive(Debug)]
pub(crate) struct Pin {
    pub table: PinnedTable,
    pub reference: ResolvedTableReference,
    /// The provider, unless the catalog makes a new one for each query, as for `'file.parquet'`.
    pub source: Option<Weak<dyn TableProvider>>,
    pub version: Version,
    pub schema: SchemaRef,
    pub gpu: Gpu,
    pub columns: Vec<Option<Arc<PinnedColumn>>>,
    /// Those of the table's own scan, and whether that can be split into more. DataFusion's plan depends on them.
    pub partitions: usize,
    pub can_split: bool,
    pub _share: Pinned,
}

/// A session's pins, and the budget that they share with its queries.
#[derive(Debug, Default)]
pub(crate) struct Pins {
    pub budget: Arc<Budget>,
    pub watcher: Mutex<Option<Watcher>>,
    pub plans: Plans,
    pub planned: Planned,
    pins: Mutex<Vec<Arc<Pin>>>,
    _cache: CacheUser,
}

fn resolve(session: &dyn Session, table: TableReference) -> ResolvedTableReference {
    let catalog = &session.config_options().catalog;
    table.resolve(&catalog.default_catalog, &catalog.default_schema)
}

pub(crate) async fn look_up(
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
pub(crate) async fn find(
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
        (gpu.room() < LEAST_ROOM)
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
        Gpu::apply(&CudaOptions::of(session.config_options()), &self.budget)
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

    /// Adds the copy of `provider`, in place of any earlier one.
    pub fn insert(&self, pin: Pin, provider: &Arc<dyn TableProvider>) {
        let mut pins = self.pins.lock();
        pins.retain(|other| !other.is_of(&pin.reference, provider));
        pins.push(Arc::new(pin));
    }

    pub fn forget(&self, pin: &Arc<Pin>) {
        self.remove(|other| Arc::ptr_eq(other, pin));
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
                _ => self.forget(&pin),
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
                self.forget(&pin);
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
            self.forget(pin);
        }
        is_current
    }
}
