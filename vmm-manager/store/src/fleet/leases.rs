//! A node's lease, and the fence that keeps a node without one from writing.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use embercell_types::node::{Peer, Report};

use crate::postgres::Server;
use crate::sql::{Sql, sql};
use crate::{Result, Store, StoreError};

pub struct Lease {
    store: Store,
    server: Server,
    milliseconds: u64,
}

impl Store {
    pub(super) fn term(&self) -> u64 {
        self.term.load(Relaxed)
    }

    /// Adds a condition that holds for as long as this process has its node's lease. Its bracket is left open.
    pub(super) fn push_lease<'a>(&self, statement: &'a mut Sql) -> &'a mut Sql {
        statement
            .bind("EXISTS (SELECT 1 FROM nodes WHERE is_down = 0 AND id = ", &self.node)
            .bind(" AND term = ", self.term())
    }

    /// For an update of a task or a sandbox, which only its node may make.
    pub(crate) fn fence<'a>(&self, update: &'a mut Sql) -> &'a mut Sql {
        if self.is_shared() {
            self.push_lease(update.bind(" AND ended_at IS NULL AND node = ", &self.node).push(" AND "))
                .push(")");
        }
        update
    }
}

impl Lease {
    /// One try. Returns whether the node is drained.
    pub async fn renew(&self, report: &Report, warm: &[String]) -> Result<bool> {
        let renew = sql!(
            "UPDATE nodes SET seen_at = now_ms(), report = $4, warm = $5, \
             lease_until = CASE WHEN unfinished_starts > 1 THEN lease_until ELSE now_ms() + $3 END \
             WHERE id = $1 AND term = $2 AND is_down = 0 RETURNING is_drained",
            &self.store.node,
            self.store.term(),
            self.milliseconds,
            serde_json::to_string(report)?,
            warm.join(" "),
        );
        self.server.once(&renew).await?.first().ok_or(StoreError::Fenced)?.flag("is_drained")
    }

    /// No sandbox may be adopted before this. Without it, a daemon that fails at each start would keep its work for ever.
    pub async fn finish_start(&self) -> Result<()> {
        let finish = sql!(
            "UPDATE nodes SET unfinished_starts = 0, lease_until = now_ms() + $3 \
             WHERE id = $1 AND term = $2 AND is_down = 0 RETURNING id",
            &self.store.node,
            self.store.term(),
            self.milliseconds,
        );
        self.store.database.write(&finish).await?.first().map(drop).ok_or(StoreError::Fenced)
    }

    /// For a node that has nothing left running. Others take over at once.
    pub async fn surrender(&self) -> Result<()> {
        let (node, term) = (&self.store.node, self.store.term());
        let end =
            sql!("UPDATE nodes SET is_down = 1, lease_until = 0 WHERE id = $1 AND term = $2", node, term);
        self.server.once(&end).await.map(drop)
    }

    /// From now on every use of the store fails at once.
    pub fn give_up(&self) {
        self.server.given_up.cancel();
    }
}

#[derive(Clone, Copy)]
pub struct LeaseRepository<'a>(pub(crate) &'a Store);

impl LeaseRepository<'_> {
    /// Begins a new term. What the node had is still its own, unless others have taken it over.
    /// `length` is how long they wait after each renewal.
    pub async fn join(self, own: &Peer, boot: &str, length: Duration) -> Result<Lease> {
        let (server, milliseconds) = (self.0.server()?.apart(), length.as_millis() as u64);
        let join = sql!(
            "INSERT INTO nodes (id, name, address, certificate, boot, term, seen_at, lease_until, is_down) \
             VALUES ($1, $2, $3, $4, $5, 1, now_ms(), now_ms() + $6, 0) ON CONFLICT (id) DO UPDATE \
             SET name = $2, address = $3, certificate = $4, boot = $5, term = nodes.term + 1, seen_at = now_ms(), \
             lease_until = CASE WHEN nodes.is_down = 0 AND nodes.unfinished_starts > 0 \
             THEN nodes.lease_until ELSE now_ms() + $6 END, \
             unfinished_starts = 1 + (1 - nodes.is_down) * nodes.unfinished_starts, is_down = 0, warm = '', report = '{}' \
             WHERE nodes.boot = $5 OR nodes.lease_until < now_ms() RETURNING term",
            &self.0.node,
            &own.name,
            own.address.to_string(),
            hex::encode(&own.certificate),
            boot,
            milliseconds,
        );
        let in_use = "this node's lease is held from another boot; unless state_dir is a copy of a running \
                      node's, try again when the lease has run out";
        let term = server.once(&join).await?.first().ok_or(StoreError::Misplaced(in_use))?.amount("term")?;
        self.0.term.store(term, Relaxed);
        Ok(Lease { store: self.0.clone(), server, milliseconds })
    }
}
