//! What nodes tell each other through `NOTIFY`. A notice only saves time: each node also looks by itself.

use std::time::Duration;

use sqlx::postgres::PgListener;
use uuid::Uuid;

use crate::postgres::{Server, within};
use crate::sql::sql;
use crate::{Result, Store};

/// Each node also has a channel whose name is its id.
const TO_ALL: &str = "embercell";
const LISTENING: Duration = Duration::from_secs(10);
/// A connection that is silent for this long may be dead, and a new one costs little.
const SILENCE: Duration = Duration::from_secs(60);

pub enum Notice {
    /// A task is queued, or a tenant with queued tasks holds less than it did.
    Work,
    Cancelled,
    /// A task that this node had queued has a node now.
    Claimed(Uuid),
}

pub struct Notices {
    listener: PgListener,
    server: Server,
}

impl Notices {
    /// Absent once notices may have been missed.
    pub async fn next(&mut self) -> Option<Notice> {
        let notice = within(SILENCE, &self.server.given_up, self.listener.try_recv()).await.ok()??;
        Some(match notice.payload() {
            "cancelled" => Notice::Cancelled,
            other => other.parse().map_or(Notice::Work, Notice::Claimed),
        })
    }
}

#[derive(Clone, Copy)]
pub struct NoticeRepository<'a>(pub(crate) &'a Store);

impl NoticeRepository<'_> {
    pub async fn listen(self) -> Result<Notices> {
        let server = self.0.server()?.clone();
        let listening = async {
            let mut listener = server.listener().await?;
            listener.listen_all([TO_ALL, &self.0.node]).await.map(|()| listener)
        };
        Ok(Notices { listener: within(LISTENING, &server.given_up, listening).await?, server })
    }

    pub async fn announce_cancels(self) -> Result<()> {
        self.0.database.write(&sql!("SELECT pg_notify($1, 'cancelled')", TO_ALL)).await.map(drop)
    }
}
