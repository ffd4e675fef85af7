//! One gateway serves all of a daemon's sandboxes. Whoever finds it dead starts the next.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;

use crate::config::Config;
use crate::runtime::{GatewayProcess, Sites};

/// So that a gateway which dies as it starts is not started in a tight loop.
const RESTART_EVERY: Duration = Duration::from_secs(1);

pub struct Gateway {
    pub(super) config: Config,
    sites: Arc<Sites>,
    current: Mutex<Option<Arc<GatewayProcess>>>,
}

impl Gateway {
    pub fn new(config: &Config, sites: Arc<Sites>) -> Arc<Self> {
        Arc::new(Self { config: config.clone(), sites, current: Mutex::default() })
    }

    pub async fn running(&self) -> io::Result<Arc<GatewayProcess>> {
        let mut current = self.current.lock().await;
        let process = match current.take().filter(|process| process.is_alive()) {
            Some(process) => process,
            None => Arc::new(GatewayProcess::start(&self.config, &self.sites).await?),
        };
        Ok(Arc::clone(current.insert(process)))
    }

    /// Never returns.
    pub async fn keep_running(&self) {
        let mut starts = tokio::time::interval(RESTART_EVERY);
        starts.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            starts.tick().await;
            match self.running().await {
                Ok(process) => {
                    let cause = process.death().await;
                    tracing::warn!(%cause, "the egress gateway died, and is being started again");
                }
                Err(error) => tracing::error!(%error, "sandboxes have no network"),
            }
        }
    }

    /// For once no sandbox is left.
    pub async fn stop(&self) {
        self.current.lock().await.take();
    }
}
