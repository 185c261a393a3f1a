//! Makes a pin, and keeps the table's earlier one until that has succeeded.

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::{DataFusionError, ResolvedTableReference, Result, human_readable_size};
use datafusion::execution::SessionState;

use super::copy::{PinnedColumn, copy, needed_bytes};
use super::version::Version;
use super::{Pin, PinnedTable, Pins, look_up};

/// What is to be pinned.
#[derive(Clone)]
pub(super) struct Request<'a> {
    pub name: &'a str,
    pub reference: ResolvedTableReference,
    pub provider: Arc<dyn TableProvider>,
    /// The columns to copy, and those that were asked for and that the device does not hold.
    pub held: Vec<usize>,
    pub skipped: Vec<usize>,
}

impl Pins {
    pub(super) async fn replace(
        &self,
        state: &SessionState,
        request: &Request<'_>,
    ) -> Result<PinnedTable> {
        let Request {
            reference,
            provider,
            held,
            ..
        } = request;
        self.drop_stale(state).await;
        let mut earlier = self
            .all()
            .into_iter()
            .find(|pin| pin.is_of(reference, provider));
        if let Some(pin) = &earlier
            && !self.keep_if_current(state, pin, provider).await
        {
            earlier = None;
        }
        let refusal = match self.add(state, request).await {
            Err(DataFusionError::ResourcesExhausted(refusal)) => refusal,
            outcome => return outcome,
        };
        let needed = needed_bytes(state, provider, held).await?;
        let explained = |refusal| {
            let needed = human_readable_size(needed);
            DataFusionError::ResourcesExhausted(format!(
                "copying it takes about {needed}. {refusal}"
            ))
        };
        // The earlier pin gives way only to one that should then fit.
        let gives_way = |pin: &Arc<Pin>| {
            held.iter().all(|index| pin.columns[*index].is_some())
                || needed <= pin.share.room() + pin.table.bytes
        };
        let Some(earlier) = earlier.filter(gives_way) else {
            return Err(explained(refusal));
        };
        self.remove(|pin| Arc::ptr_eq(pin, &earlier));
        let (name, skipped) = (
            earlier.table.name.clone(),
            earlier.table.skipped_columns.iter(),
        );
        let again = Request {
            name: &name,
            held: (0..earlier.columns.len())
                .filter(|index| earlier.columns[*index].is_some())
                .collect(),
            skipped: skipped
                .flat_map(|name| earlier.schema.index_of(name))
                .collect(),
            ..request.clone()
        };
        drop(earlier);
        let outcome = self.add(state, request).await;
        if outcome.is_err()
            && let Err(error) = self.add(state, &again).await
        {
            log::warn!("the earlier pin of {name:?} is gone too: {error}");
        }
        outcome.map_err(|error| match error {
            DataFusionError::ResourcesExhausted(refusal) => explained(refusal),
            error => error,
        })
    }

    /// Copies the table, and only then drops its earlier pin.
    async fn add(&self, state: &SessionState, request: &Request<'_>) -> Result<PinnedTable> {
        let Request {
            name,
            reference,
            provider,
            held,
            skipped,
        } = request;
        let (gpu, schema) = (self.gpu(state), provider.schema());
        let account = gpu.account(gpu.open().await?);
        let again = look_up(state, reference).await?;
        let is_lasting = again.is_some_and(|again| Arc::ptr_eq(&again, provider));
        // A change during the copy shows as a newer version.
        let version = Version::of(state, provider, is_lasting).await?;
        if version == Version::Unknown {
            log::warn!(
                "queries will not read the pin of {name:?}: its catalog makes a new provider for each lookup, and nothing shows when its rows change"
            );
        }
        let watcher = self.watcher.lock().clone();
        let (rows, copied) = copy(state, &gpu, (name, provider), held, watcher).await?;

        let names = |indices: &[usize]| {
            indices
                .iter()
                .map(|index| schema.field(*index).name().clone())
                .collect()
        };
        let bytes = copied.iter().map(PinnedColumn::bytes).sum();
        let table = PinnedTable {
            name: (*name).to_owned(),
            rows,
            bytes,
            columns: names(held),
            skipped_columns: names(skipped),
        };
        let mut columns = vec![None; schema.fields().len()];
        for (index, column) in held.iter().zip(copied) {
            columns[*index] = Some(column);
        }
        let mut pins = self.pins.lock();
        pins.retain(|pin| !pin.is_of(reference, provider));
        pins.push(Arc::new(Pin {
            table: table.clone(),
            reference: reference.clone(),
            source: is_lasting.then(|| Arc::downgrade(provider)),
            version,
            schema,
            gpu,
            columns,
            share: account.pin(bytes),
        }));
        Ok(table)
    }
}
