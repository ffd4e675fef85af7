//! One gateway serves all of a daemon's sandboxes. Whoever finds it dead starts the next.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use embercell_policy::config::{Config, Current};
use embercell_runtime::machines::{GatewayProcess, HostAllocator};
use tokio::sync::Mutex;

use crate::metrics::Metrics;

/// So that a gateway which dies as it starts is not started in a tight loop.
const RESTART_EVERY: Duration = Duration::from_secs(1);

pub struct Gateway {
    pub(super) config: Current,
    pub(super) metrics: Arc<Metrics>,
    allocator: Arc<HostAllocator>,
    current: Mutex<Option<Arc<GatewayProcess>>>,
    failed_to_start: AtomicBool,
}

impl Gateway {
    pub fn new(config: &Current, allocator: Arc<HostAllocator>, metrics: Arc<Metrics>) -> Arc<Self> {
        let (current, failed_to_start) = Default::default();
        Arc::new(Self { config: config.clone(), metrics, allocator, current, failed_to_start })
    }

    pub async fn running(&self) -> io::Result<Arc<GatewayProcess>> {
        let mut current = self.current.lock().await;
        let process = match current.take().filter(|process| process.is_alive()) {
            Some(process) => process,
            None => {
                let started = GatewayProcess::start(&self.config.get(), &self.allocator).await;
                self.failed_to_start.store(started.is_err(), Relaxed);
                Arc::new(started?)
            }
        };
        Ok(Arc::clone(current.insert(process)))
    }

    /// Whether the last start failed. A gateway that has only died is not down: connections wait for the next one.
    pub fn is_down(&self) -> bool {
        self.failed_to_start.load(Relaxed)
    }

    /// Starts one for `config`, unless the one that runs will do.
    pub async fn successor_for(&self, config: &Config) -> io::Result<Option<GatewayProcess>> {
        if self.current.lock().await.as_ref().is_some_and(|process| process.suits(config)) {
            return Ok(None);
        }
        GatewayProcess::start(config, &self.allocator).await.map(Some)
    }

    /// The connections of the one before are reset, since they went a way that the operator has withdrawn.
    pub async fn hand_over_to(&self, successor: GatewayProcess) {
        let before = self.current.lock().await.replace(Arc::new(successor));
        if let Some(Err(error)) = before.map(|process| process.kill()) {
            tracing::error!(%error, "cannot end the earlier egress gateway");
        }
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
                    if process.suits(&self.config.get()) {
                        self.metrics.gateway_deaths.inc();
                        tracing::warn!(%cause, "the egress gateway died, and is being started again");
                    }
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
