//! Nothing of one client's S3 store reaches the queries of the next.

use std::collections::BTreeSet;
use std::sync::Arc;

use ballista::prelude::SessionContextExt;
use ballista_core::object_store::{runtime_env_with_s3_support, session_config_with_s3_support};
use datafusion::arrow::array::{Int64Array, RecordBatch};
use datafusion::execution::SessionStateBuilder;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cuda::CudaExt;

use crate::loopback::Cluster;
use crate::s3::Server;
use crate::{Result, program, rows};

/// Each has a bucket and a key of its name. The last key is also the cluster's own.
const OWNERS: [&str; 3] = ["alice", "bob", "cluster"];

/// The rows of an owner's file. All the files have one size.
fn table(owner: usize) -> Result<RecordBatch> {
    let values = Int64Array::from_iter_values((0..100).map(|row| 1000 * owner as i64 + row));
    Ok(RecordBatch::try_from_iter([("v", Arc::new(values) as _)])?)
}

fn start_store() -> Result<Server> {
    let mut files = Vec::new();
    for (index, owner) in OWNERS.into_iter().enumerate() {
        let rows = table(index)?;
        let mut writer = ArrowWriter::try_new(Vec::new(), rows.schema(), None)?;
        writer.write(&rows)?;
        files.push((owner.to_owned(), writer.into_inner()?));
    }
    assert!(files.iter().all(|file| file.1.len() == files[0].1.len()));
    Ok(Server::start(files.into_iter().collect())?)
}

fn start_cluster(store: &Server, flags: &[&str]) -> Result<Cluster> {
    let environment = [
        ("AWS_ENDPOINT", &*store.endpoint),
        ("AWS_ALLOW_HTTP", "true"),
        ("AWS_ACCESS_KEY_ID", "cluster"),
        ("AWS_SECRET_ACCESS_KEY", "secret"),
    ];
    let environment = environment.map(|(name, value)| (name.into(), value.into()));
    let mut cluster = Cluster::start_with(&program(), flags, environment.into())?;
    cluster.add_executor(&[flags, &["--vcores=2"]].concat())?;
    Ok(cluster)
}

fn token_of(owner: &str) -> Option<String> {
    (owner == "alice").then(|| "token".into())
}

fn settings_of(owner: &str, store: &Server) -> Result<SessionConfig> {
    let mut config = session_config_with_s3_support();
    let options = config.options_mut();
    options.set("s3.endpoint", &store.endpoint)?;
    options.set("s3.allow_http", "true")?;
    options.set("s3.access_key_id", owner)?;
    options.set("s3.secret_access_key", "secret")?;
    if let Some(token) = token_of(owner) {
        options.set("s3.session_token", &token)?;
    }
    Ok(config)
}

/// A client that has its owner's file as `t`. The owner of the cluster's key sends no S3 settings.
async fn client_of(owner: &str, store: &Server, cluster: &Cluster) -> Result<SessionContext> {
    let own = settings_of(owner, store)?;
    let state = SessionStateBuilder::new_with_default_features()
        .with_runtime_env(runtime_env_with_s3_support(&own)?)
        .with_config(match owner {
            "cluster" => session_config_with_s3_support(),
            _ => own,
        });
    let client = SessionContext::remote_with_state(&cluster.url(), state.build()).await?;
    let client = client.with_cuda()?;
    rows(&client, "SET cuda.mode = 'always'").await?;
    let folder = format!("s3://{owner}/t/");
    client
        .register_parquet("t", folder, Default::default())
        .await?;
    Ok(client)
}

/// Has each owner in turn, twice, run `sql`, and checks its answer and the signatures of its requests.
async fn take_turns(sql: &str) -> Result {
    let store = start_store()?;
    for flags in [&[][..], &["--stock"]] {
        let cluster = start_cluster(&store, flags)?;
        for (index, owner) in [OWNERS; 2].iter().flat_map(|all| all.iter().enumerate()) {
            let (client, local) = (
                client_of(owner, &store, &cluster).await?,
                SessionContext::new(),
            );
            local.register_batch("t", table(index)?)?;
            store.take_signatures();
            assert_eq!(
                rows(&client, sql).await?,
                rows(&local, sql).await?,
                "{owner}"
            );
            let own = (owner.to_string(), owner.to_string(), token_of(owner));
            assert_eq!(store.take_signatures(), BTreeSet::from([own]));
        }
    }
    Ok(())
}

pub async fn each_client_signs_with_its_own_keys() -> Result {
    take_turns("SELECT sum(v % 7), sum(v * v) FROM t").await
}

/// The scheduler answers this from the file's footer.
pub async fn each_client_has_its_own_statistics() -> Result {
    take_turns("SELECT min(v), max(v) FROM t").await
}
