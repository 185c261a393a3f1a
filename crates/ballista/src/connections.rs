//! Keeps connections to other executors open. Ballista lends its own pool to no other engine.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use ballista_core::client::BallistaClient;
use ballista_core::client_pool::{BallistaClientPool, PooledClient};
use ballista_core::error::Result;
use ballista_core::extension::BallistaConfigGrpcEndpoint;
use ballista_core::utils::GrpcClientConfig;
use parking_lot::Mutex;

type Peer = (String, u16, GrpcClientConfig);
/// Each with the time of its last use.
type Clients = Vec<(BallistaClient, Instant)>;

pub struct Connections {
    lifetime: Duration,
    idle: Arc<Mutex<HashMap<Peer, Clients>>>,
}

impl Connections {
    /// A connection that has been idle for `lifetime` is closed.
    pub fn new(lifetime: Duration) -> Self {
        Self {
            lifetime,
            idle: Arc::default(),
        }
    }
}

impl std::fmt::Debug for Connections {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Connections")
    }
}

#[async_trait]
impl BallistaClientPool for Connections {
    async fn acquire(
        &self,
        host: &str,
        port: u16,
        config: &GrpcClientConfig,
        endpoint: Option<Arc<BallistaConfigGrpcEndpoint>>,
    ) -> Result<PooledClient> {
        self.evict_idle().await;
        let (peer, idle) = (
            (host.to_owned(), port, config.clone()),
            Arc::clone(&self.idle),
        );
        let kept = idle.lock().get_mut(&peer).and_then(Vec::pop);
        let client = match kept {
            Some((client, _)) => client,
            None => {
                BallistaClient::try_new(
                    host,
                    port,
                    config.max_message_size,
                    config.use_tls,
                    endpoint,
                    config.io_retries_times,
                    config.io_retry_wait_time_ms,
                    config.initial_connection_window_size,
                    config.initial_stream_window_size,
                )
                .await?
            }
        };
        let keep = move |client| {
            let mut idle = idle.lock();
            idle.entry(peer).or_default().push((client, Instant::now()));
        };
        Ok(PooledClient::new(client, Box::new(keep)))
    }

    async fn evict_idle(&self) {
        self.idle.lock().retain(|_, clients| {
            clients.retain(|(_, used)| used.elapsed() < self.lifetime);
            !clients.is_empty()
        });
    }
}
