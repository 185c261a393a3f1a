//! The table of a pattern that DataFusion does not match: one across folders, or in a URL. Each scan matches it anew.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::datasource::listing::{ListingTable, ListingTableConfig, ListingTableUrl};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::object_store::ObjectMeta;
use datafusion::physical_plan::ExecutionPlan;
use futures::{TryStreamExt, future};
use glob::{MatchOptions, Pattern};
use url::Url;

use super::paths::{listing_table, options_for};

#[derive(Debug)]
pub(super) struct PatternTable {
    matcher: Matcher,
    /// That of the first match. It has the schema and the options.
    pub first: ListingTable,
}

#[derive(Debug)]
struct Matcher {
    /// The last one above the first wildcard.
    folder: ListingTableUrl,
    pattern: Pattern,
}

impl Matcher {
    fn new(name: &str) -> Option<Self> {
        let is_url = name.contains("://");
        let wildcard = name.find(|it| it == '*' || (!is_url && "?[".contains(it)))?;
        let (folder, pattern) =
            name.split_at(name[..wildcard].rfind('/').map_or(0, |slash| slash + 1));
        let folder = if folder.is_empty() { "./" } else { folder };
        Some(Self {
            folder: ListingTableUrl::parse(folder)
                .ok()
                .filter(|_| is_url || pattern.contains('/'))?,
            pattern: Pattern::new(pattern).ok()?,
        })
    }

    async fn files(&self, session: &dyn Session) -> Result<Vec<ObjectMeta>> {
        let options = MatchOptions {
            require_literal_separator: true,
            require_literal_leading_dot: true,
            ..MatchOptions::new()
        };
        let matches = |file: &ObjectMeta| {
            let parts = Vec::from_iter(
                self.folder
                    .strip_prefix(&file.location)
                    .into_iter()
                    .flatten(),
            );
            future::ready(file.size > 0 && self.pattern.matches_with(&parts.join("/"), options))
        };
        let store = session.runtime_env().object_store(&self.folder)?;
        Ok(store
            .list(Some(self.folder.prefix()))
            .try_filter(matches)
            .try_collect()
            .await?)
    }

    /// The folder with the pattern's last part, if that lists just these `files`. Its table has their `key=value` columns.
    async fn as_folder(
        &self,
        session: &dyn Session,
        files: &[ObjectMeta],
    ) -> Result<Option<ListingTableUrl>> {
        let last = self.pattern.as_str().rsplit('/').next().unwrap_or_default();
        let (url, store) = (
            self.folder.clone().with_glob(last)?,
            session.runtime_env().object_store(&self.folder)?,
        );
        let listed: Vec<_> = url
            .list_all_files(session, &*store, "")
            .await?
            .try_collect()
            .await?;
        let names = |files: &[ObjectMeta]| {
            BTreeSet::from_iter(
                files
                    .iter()
                    .filter(|file| file.size > 0)
                    .map(|file| file.location.clone()),
            )
        };
        Ok((names(&listed) == names(files)).then_some(url))
    }

    fn urls(&self, files: &[ObjectMeta]) -> Result<Vec<ListingTableUrl>> {
        let url = |file: &ObjectMeta| {
            let mut url = Url::clone(self.folder.object_store().as_ref());
            url.path_segments_mut()
                .map_err(|()| plan_datafusion_err!("{} has no path", self.folder))?
                .clear()
                .extend(file.location.as_ref().split('/'));
            ListingTableUrl::try_new(url, None)
        };
        files.iter().map(url).collect()
    }
}

impl PatternTable {
    /// The table of `name`, if that is such a pattern and a file of a known format matches it.
    pub async fn new(state: &SessionState, name: &str) -> Result<Option<Self>> {
        let Some(matcher) = Matcher::new(name) else {
            return Ok(None);
        };
        let files = matcher.files(state).await?;
        let options = files
            .first()
            .map(|file| options_for(state, file.location.as_ref()));
        let Some(options) = options.transpose()?.flatten() else {
            return Ok(None);
        };
        let options = options.with_file_extension("");
        let first = match matcher.as_folder(state, &files).await? {
            Some(url) => listing_table(state, url, options).await?,
            None => {
                let store = state.runtime_env().object_store(&matcher.folder)?;
                let schema = options.format.infer_schema(state, &store, &files).await?;
                let config = ListingTableConfig::new_with_multi_paths(matcher.urls(&files)?);
                ListingTable::try_new(config.with_listing_options(options).with_schema(schema))?
            }
        };
        Ok(Some(Self { matcher, first }))
    }
}

#[async_trait]
impl TableProvider for PatternTable {
    fn schema(&self) -> SchemaRef {
        self.first.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        self.first.supports_filters_pushdown(filters)
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let (matcher, options) = (&self.matcher, self.first.options());
        let files = matcher.files(session).await?;
        if matcher.as_folder(session, &files).await?.as_ref() == self.first.table_paths().first() {
            return self.first.scan(session, projection, filters, limit).await;
        }
        if files.is_empty() || !options.table_partition_cols.is_empty() {
            return plan_err!(
                "The folders that match '{}' have changed. Name the pattern again",
                matcher.pattern
            );
        }
        let config = ListingTableConfig::new_with_multi_paths(matcher.urls(&files)?);
        let table = ListingTable::try_new(
            config
                .with_listing_options(options.clone())
                .with_schema(self.schema()),
        )?;
        table.scan(session, projection, filters, limit).await
    }
}
