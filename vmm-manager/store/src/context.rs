//! What every repository works with: the database, and the identity and lease of the node that writes to it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::audit::Event;
use crate::database::Database;
use crate::error::{Result, StoreError};
use crate::postgres::Server;
use crate::sql::Sql;
use crate::step::Step;

#[derive(Clone)]
pub struct Context {
    pub database: Database,
    pub node: String,
    term: Arc<AtomicU64>,
}

impl Context {
    pub fn new(database: Database, node: String) -> Self {
        Self { database, node, term: Arc::default() }
    }

    /// Whether the database is a fleet's.
    pub fn is_shared(&self) -> bool {
        matches!(self.database, Database::Postgres(_))
    }

    pub fn server(&self) -> Result<&Server> {
        match &self.database {
            Database::Postgres(server) => Ok(server),
            Database::Sqlite { .. } => Err(StoreError::Misplaced("this host is in no fleet")),
        }
    }

    /// The term of this process's lease. Zero until it has joined a fleet.
    pub fn term(&self) -> u64 {
        self.term.load(Relaxed)
    }

    pub fn set_term(&self, term: u64) {
        self.term.store(term, Relaxed);
    }

    /// Adds a condition that holds for as long as this process has its node's lease. The caller closes its bracket.
    pub fn push_lease<'a>(&self, statement: &'a mut Sql) -> &'a mut Sql {
        statement
            .bind("EXISTS (SELECT 1 FROM nodes WHERE is_down = 0 AND id = ", &self.node)
            .bind(" AND term = ", self.term())
    }

    /// In a fleet, limits an update to unfinished tasks or sandboxes of this node, and to while it has its lease.
    pub fn fence<'a>(&self, update: &'a mut Sql) -> &'a mut Sql {
        if self.is_shared() {
            self.push_lease(update.bind(" AND ended_at IS NULL AND node = ", &self.node).push(" AND "))
                .push(")");
        }
        update
    }

    /// The step that appends `event` to this node's audit chain.
    pub fn audit(&self, event: Event) -> Step {
        Step::Audit { node: self.node.clone(), event }
    }

    /// Commits one change with its audit entry. Returns false, and stores nothing, if it changes no row.
    pub async fn change(&self, change: Sql, event: Event) -> Result<bool> {
        self.database.begin().await?.commit_if_changed(change, vec![self.audit(event)]).await
    }
}
