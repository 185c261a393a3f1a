//! Sets a session up as `datafusion-cli` has it, and adds the plugin.

use std::env;
use std::num::NonZero;
use std::sync::Arc;

use datafusion::execution::SessionStateBuilder;
use datafusion::execution::memory_pool::{
    FairSpillPool, GreedyMemoryPool, MemoryPool, TrackConsumersPool,
};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cli::catalog::DynamicObjectStoreCatalog;
use datafusion_cli::functions::{
    ListFilesCacheFunc, MetadataCacheFunc, ParquetMetadataFunc, StatisticsCacheFunc,
};
use datafusion_cli::object_storage::StdinCarriesCommands;
use datafusion_cli::object_storage::instrumented::InstrumentedObjectStoreRegistry;
use datafusion_cli::pool_type::PoolType;
use datafusion_cli::print_options::PrintOptions;
use datafusion_cuda::{CudaExt, CudaSessionExt};

use crate::card::AwaitsTable;
use crate::place::Work;
use crate::{Options, Result, files};

/// The settings whose defaults differ in a shell.
const DEFAULTS: [(&str, &str); 2] = [
    ("datafusion.explain.format", "tree"),
    ("datafusion.format.null", "NULL"),
];
/// How many consumers an error about memory names.
const NAMED_CONSUMERS: NonZero<usize> = NonZero::new(3).unwrap();

pub async fn start(
    options: &Options,
    awaits_table: bool,
) -> Result<(SessionContext, PrintOptions)> {
    let stores = Arc::new(InstrumentedObjectStoreRegistry::new());
    let mut runtime = RuntimeEnvBuilder::new().with_object_store_registry(stores.clone());
    if let Some(bytes) = options.memory_limit {
        runtime = runtime.with_memory_pool(pool(&options.mem_pool_type, bytes.try_into()?));
    }
    if let Some(bytes) = options.disk_limit {
        runtime = runtime.with_max_temp_directory_size(bytes);
    }
    let work = Arc::<Work>::default();
    let config = config(options)?
        .with_extension(Arc::clone(&work))
        .with_extension(Arc::new(AwaitsTable(awaits_table.into())));
    let state = SessionStateBuilder::new_with_default_features()
        .with_config(config)
        .with_runtime_env(runtime.build_arc()?);
    let ctx = SessionContext::from(state.with_cuda()?.build());
    ctx.cuda_watch_plans(move |plan| work.note_plan(plan))?;
    files::add_formats(&ctx)?;
    files::add_path_tables(&ctx);
    if let Some(mode) = &options.cuda_mode {
        ctx.state_ref()
            .write()
            .config_mut()
            .options_mut()
            .set("cuda.mode", mode)?;
    }
    ctx.refresh_catalogs().await?;
    let catalogs = Arc::clone(ctx.state().catalog_list());
    let catalogs = DynamicObjectStoreCatalog::new(catalogs, ctx.state_weak_ref());
    ctx.register_catalog_list(Arc::new(catalogs));
    add_functions(&ctx);
    let printing = PrintOptions {
        format: options.format,
        quiet: options.quiet,
        maxrows: options.maxrows,
        color: options.color,
        instrumented_registry: stores,
    };
    Ok((ctx, printing))
}

fn config(options: &Options) -> Result<SessionConfig> {
    let mut config = SessionConfig::from_env()?.with_information_schema(true);
    for (key, value) in DEFAULTS {
        if env::var_os(key.to_uppercase().replace('.', "_")).is_none() {
            config.options_mut().set(key, value)?;
        }
    }
    if let Some(rows) = options.batch_size {
        config = config.with_batch_size(rows.get());
    }
    if options.takes_sql_from_stdin() {
        config.set_extension(Arc::new(StdinCarriesCommands));
    }
    Ok(config)
}

fn pool(kind: &PoolType, bytes: usize) -> Arc<dyn MemoryPool> {
    fn tracked(pool: impl MemoryPool + 'static) -> Arc<dyn MemoryPool> {
        Arc::new(TrackConsumersPool::new(pool, NAMED_CONSUMERS))
    }
    match kind {
        PoolType::Greedy => tracked(GreedyMemoryPool::new(bytes)),
        PoolType::Fair => tracked(FairSpillPool::new(bytes)),
    }
}

fn add_functions(ctx: &SessionContext) {
    let caches = || Arc::clone(&ctx.runtime_env().cache_manager);
    ctx.register_udtf("parquet_metadata", Arc::new(ParquetMetadataFunc {}));
    ctx.register_udtf("metadata_cache", Arc::new(MetadataCacheFunc::new(caches())));
    ctx.register_udtf(
        "statistics_cache",
        Arc::new(StatisticsCacheFunc::new(caches())),
    );
    ctx.register_udtf(
        "list_files_cache",
        Arc::new(ListFilesCacheFunc::new(caches())),
    );
}
