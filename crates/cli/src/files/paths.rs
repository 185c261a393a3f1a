//! Makes a table of the file, folder or pattern that a query names, as in `FROM 'trips.tsv.gz'`.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use datafusion::catalog::{DynamicFileCatalog, TableProvider, UrlTableFactory};
use datafusion::common::{DataFusionError, GetExt, Result, plan_datafusion_err, plan_err};
use datafusion::datasource::listing::{
    ListingOptions, ListingTable, ListingTableConfig, ListingTableUrl,
};
use datafusion::execution::SessionState;
use datafusion::prelude::SessionContext;
use datafusion_cli::catalog::substitute_tilde;
use futures::TryStreamExt;
use parking_lot::RwLock;
use url::Url;

use super::pattern::PatternTable;
use super::text::compression_of;

/// The extensions that are not their format's name.
const FORMATS: [(&str, &str); 4] = [
    ("tsv", "csv"),
    ("psv", "csv"),
    ("jsonl", "json"),
    ("ndjson", "json"),
];

struct PathTables(Weak<RwLock<SessionState>>);

/// Lets the queries of `ctx` name files, where its catalog has no such table.
pub fn add_path_tables(ctx: &SessionContext) {
    let (catalogs, tables) = (
        Arc::clone(ctx.state().catalog_list()),
        PathTables(ctx.state_weak_ref()),
    );
    ctx.register_catalog_list(Arc::new(DynamicFileCatalog::new(
        catalogs,
        Arc::new(tables),
    )));
}

/// How the files that are named like `path` are read, if its extension says so.
pub(super) fn options_for(state: &SessionState, path: &str) -> Result<Option<ListingOptions>> {
    let (compression, stem) = compression_of(path);
    let Some((name, extension)) = stem.rsplit_once('.') else {
        return Ok(None);
    };
    let other = FORMATS
        .iter()
        .find(|format| format.0.eq_ignore_ascii_case(extension));
    let Some(factory) = state.get_file_format_factory(other.map_or(extension, |format| format.1))
    else {
        return Ok(None);
    };
    let stated = compression.is_compressed().then(|| {
        (
            "format.compression".into(),
            compression.get_ext()[1..].into(),
        )
    });
    let format = factory.create(state, &HashMap::from_iter(stated))?;
    Ok(Some(
        ListingOptions::new(format).with_file_extension(&path[name.len()..]),
    ))
}

/// The table of the files at `url`, with a column for each of their folders that is named `key=value`.
pub(super) async fn listing_table(
    state: &SessionState,
    url: ListingTableUrl,
    options: ListingOptions,
) -> Result<ListingTable> {
    let config = ListingTableConfig::new(url).with_listing_options(options);
    ListingTable::try_new(
        config
            .infer_partitions_from_path(state)
            .await?
            .infer_schema(state)
            .await?,
    )
}

async fn table(state: &SessionState, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
    // A name may have brackets, and be no pattern.
    let file = Path::new(name)
        .is_file()
        .then(|| Url::from_file_path(std::path::absolute(name).ok()?).ok());
    let mut url = match file.flatten() {
        Some(file) => ListingTableUrl::try_new(file, None)?,
        None => match (
            PatternTable::new(state, name).await?,
            ListingTableUrl::parse(name),
        ) {
            (Some(table), _) => return Ok(Some(Arc::new(table))),
            (None, Ok(url)) => url,
            (None, Err(_)) => return Ok(None),
        },
    };
    let store = state.runtime_env().object_store(&url)?;
    let (mut files, mut found) = (url.list_all_files(state, &*store, "").await?, None);
    while found.is_none()
        && let Some(file) = files.try_next().await?
    {
        let is_named = file.location == *url.prefix();
        found = options_for(state, file.location.as_ref())?;
        if is_named && found.is_none() && name.contains('.') {
            return plan_err!(
                "The extension of '{name}' names no format. Use CREATE EXTERNAL TABLE ... STORED AS"
            );
        } else if is_named && found.is_some() && file.size == 0 {
            return plan_err!("The file '{name}' is empty");
        } else if !name.contains('/') {
            // It may be the name of a new table, and only by chance that of a folder.
            break;
        }
    }
    drop(files);
    let Some(mut options) = found else {
        return Ok(None);
    };
    if url.is_collection() && url.get_glob().is_none() {
        let any_case = options
            .file_extension
            .drain(..)
            .map(|it| format!("[{}{}]", it.to_lowercase(), it.to_uppercase()));
        url = url.with_glob(&format!("*{}", String::from_iter(any_case)))?;
    }
    Ok(Some(Arc::new(listing_table(state, url, options).await?)))
}

#[async_trait]
impl UrlTableFactory for PathTables {
    /// A statement that creates a table looks its name up too, so one that names no file is no error.
    async fn try_new(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        let state = self.0.upgrade().map(|state| state.read().clone());
        let state = state.ok_or_else(|| plan_datafusion_err!("the session has ended"))?;
        match table(&state, &substitute_tilde(name.into())).await {
            Err(DataFusionError::ObjectStore(_)) if !name.contains(['/', '.']) => Ok(None),
            outcome => outcome,
        }
    }
}

impl fmt::Debug for PathTables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PathTables")
    }
}
