//! What nodes tell each other through `NOTIFY`. A notice only saves time: each node also polls.

use std::time::Duration;

use sqlx::postgres::PgListener;
use uuid::Uuid;

use crate::context::Context;
use crate::error::Result;
use crate::postgres::{Server, within};
use crate::sql::sql;

/// Each node also has a channel whose name is its id.
const TO_ALL: &str = "embercell";
const LISTENING: Duration = Duration::from_secs(10);
/// A connection that is silent for this long may be dead, and a new one costs little.
const SILENCE: Duration = Duration::from_secs(60);

pub enum Notice {
    /// A task is queued, or a tenant with queued tasks has released a reservation.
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
    /// Returns `None` once notices may have been missed.
    pub async fn next(&mut self) -> Option<Notice> {
        let notice = within(SILENCE, &self.server.given_up, self.listener.try_recv()).await.ok()??;
        Some(match notice.payload() {
            "cancelled" => Notice::Cancelled,
            other => other.parse().map_or(Notice::Work, Notice::Claimed),
        })
    }
}

#[derive(Clone, Copy)]
pub struct NoticeRepository<'a> {
    pub(crate) context: &'a Context,
}

impl NoticeRepository<'_> {
    pub async fn listen(self) -> Result<Notices> {
        let server = self.context.server()?.clone();
        let listening = async {
            let mut listener = server.listener().await?;
            listener.listen_all([TO_ALL, &self.context.node]).await.map(|()| listener)
        };
        Ok(Notices { listener: within(LISTENING, &server.given_up, listening).await?, server })
    }

    pub async fn announce_cancels(self) -> Result<()> {
        self.context.database.write(&sql!("SELECT pg_notify($1, 'cancelled')", TO_ALL)).await.map(drop)
    }
}
