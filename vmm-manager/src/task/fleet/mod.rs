//! The service's part for when its host is a node of a fleet. `docs/fleet.md` describes the whole.

mod dispatch;
mod files;
mod following;
mod joining;
mod losses;
mod membership;
mod outages;
mod routing;
mod sweeping;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use embercell_store::Notice;
use embercell_store::bucket::Bucket;
use tokio::net::TcpListener;
use tokio::sync::{Notify, broadcast};
use uuid::Uuid;

use self::membership::Membership;
use super::Service;
use crate::peers::Links;

pub use self::files::result_files;
pub use self::joining::check_bucket;

/// How often a node looks for what no notice has told it of.
const LOOK_EVERY: Duration = Duration::from_secs(1);

pub struct Fleet {
    pub id: Uuid,
    pub bucket: Bucket,
    /// From when it fails a task until it answers again.
    is_bucket_down: AtomicBool,
    pub links: Links,
    pub membership: Arc<Membership>,
    /// For other nodes, until the HTTP server takes it.
    listener: Mutex<Option<TcpListener>>,
    /// The queue, or what some tenant holds, has changed.
    work: Notify,
    /// This node may have a task that it is not yet running, or one to cancel.
    pub chores: Notify,
    claimed: broadcast::Sender<Uuid>,
}

impl Service {
    /// Never returns.
    pub(super) async fn keep_fleet(self: &Arc<Self>) {
        let Some(fleet) = &self.fleet else { return std::future::pending().await };
        tokio::join!(
            self.keep_listening(fleet),
            self.keep_reporting(fleet),
            self.keep_claiming(fleet),
            self.keep_taking_over(fleet),
            self.keep_asking_the_bucket(fleet),
            self.keep_mirroring(),
            self.keep_sweeping(fleet)
        );
    }

    async fn keep_listening(&self, fleet: &Fleet) {
        loop {
            if let Ok(mut notices) = self.store.notices().listen().await {
                fleet.work.notify_waiters();
                while let Some(notice) = notices.next().await {
                    match notice {
                        Notice::Work => fleet.work.notify_waiters(),
                        Notice::Cancelled => fleet.chores.notify_one(),
                        Notice::Claimed(task) => _ = fleet.claimed.send(task),
                    }
                }
            }
            tokio::time::sleep(LOOK_EVERY / 4).await;
        }
    }

    async fn keep_mirroring(&self) {
        for round in 0u64.. {
            tokio::time::sleep(2 * LOOK_EVERY).await;
            // Nothing tells of what `setup` has done on this host.
            let library = self.library();
            let outcome = if round % 30 == 29 {
                library.mirror_catalog().await
            } else {
                library.catch_up(|_| true).await
            };
            if let Err(error) = outcome {
                tracing::warn!(%error, "cannot bring the catalog up to date");
            }
        }
    }
}
