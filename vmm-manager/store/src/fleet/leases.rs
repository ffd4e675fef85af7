//! A node's lease. `Context::fence` keeps a node without one from writing.

use std::time::Duration;

use embercell_types::node::{Peer, Report};

use crate::context::Context;
use crate::error::{Result, StoreError};
use crate::postgres::Server;
use crate::sql::sql;

pub struct Lease {
    context: Context,
    server: Server,
    milliseconds: u64,
}

impl Lease {
    /// Renews the lease, without retrying. Returns whether the node is drained.
    pub async fn renew(&self, report: &Report, warm: &[String]) -> Result<bool> {
        let renew = sql!(
            "UPDATE nodes SET seen_at = now_ms(), report = $4, warm = $5, \
             lease_until = CASE WHEN unfinished_starts > 1 THEN lease_until ELSE now_ms() + $3 END \
             WHERE id = $1 AND term = $2 AND is_down = 0 RETURNING is_drained",
            &self.context.node,
            self.context.term(),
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
            &self.context.node,
            self.context.term(),
            self.milliseconds,
        );
        self.context.database.write(&finish).await?.first().map(drop).ok_or(StoreError::Fenced)
    }

    /// Ends the lease of a node that has nothing left running. Other nodes take over at once.
    pub async fn surrender(&self) -> Result<()> {
        let end = sql!(
            "UPDATE nodes SET is_down = 1, lease_until = 0 WHERE id = $1 AND term = $2",
            &self.context.node,
            self.context.term()
        );
        self.server.once(&end).await.map(drop)
    }

    /// From now on every use of the store fails at once.
    pub fn give_up(&self) {
        self.server.given_up.cancel();
    }
}

#[derive(Clone, Copy)]
pub struct LeaseRepository<'a> {
    pub(crate) context: &'a Context,
}

impl LeaseRepository<'_> {
    /// Begins a new term. What the node had is still its own, unless others have taken it over.
    /// `length` is how long they wait after each renewal.
    pub async fn join(self, own: &Peer, boot: &str, length: Duration) -> Result<Lease> {
        let server = self.context.server()?.with_own_connection();
        let milliseconds = length.as_millis() as u64;
        let join = sql!(
            "INSERT INTO nodes (id, name, address, certificate, boot, term, seen_at, lease_until, is_down) \
             VALUES ($1, $2, $3, $4, $5, 1, now_ms(), now_ms() + $6, 0) ON CONFLICT (id) DO UPDATE \
             SET name = $2, address = $3, certificate = $4, boot = $5, term = nodes.term + 1, seen_at = now_ms(), \
             lease_until = CASE WHEN nodes.is_down = 0 AND nodes.unfinished_starts > 0 \
             THEN nodes.lease_until ELSE now_ms() + $6 END, \
             unfinished_starts = 1 + (1 - nodes.is_down) * nodes.unfinished_starts, is_down = 0, warm = '', report = '{}' \
             WHERE nodes.boot = $5 OR nodes.lease_until < now_ms() RETURNING term",
            &self.context.node,
            &own.name,
            own.address.to_string(),
            hex::encode(&own.certificate),
            boot,
            milliseconds,
        );
        let in_use = "this node's lease is held from another boot; unless state_dir is a copy of a running \
                      node's, try again when the lease has run out";
        let term = server.once(&join).await?.first().ok_or(StoreError::Misplaced(in_use))?.amount("term")?;
        self.context.set_term(term);
        Ok(Lease { context: self.context.clone(), server, milliseconds })
    }
}
