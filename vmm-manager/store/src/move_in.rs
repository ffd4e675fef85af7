//! Copies a host's own database into a fleet's.

use std::io;
use std::path::Path;

use embercell_policy::config::Config;
use embercell_sys::error::IoContext;
use embercell_sys::files::sync;

use crate::error::{Result, StoreError};
use crate::sql::{Row, Sql, sql};
use crate::store::{FILE, Store};

/// A table comes after those that it refers to.
const TABLES: [&str; 13] = [
    "nodes",
    "tenants",
    "api_keys",
    "secrets",
    "tasks",
    "task_labels",
    "uploads",
    "images",
    "usage",
    "sandboxes",
    "sandbox_labels",
    "snapshots",
    "audit",
];

impl Store {
    /// Opens the fleet's database under the node id of this host's own database.
    pub async fn open_fleet_of(&self, config: &Config) -> Result<Self> {
        let fleet = Self::in_fleet(config, &self.context.node).await?;
        match fleet.context.node == self.context.node {
            true => Ok(fleet),
            false => {
                Err(StoreError::Misplaced("state_dir has the database of one node, and the id of another"))
            }
        }
    }

    /// Whether `own` has been copied into this fleet. It fails if `own` has been used since, or if the node joined
    /// without it, because the two cannot be merged.
    pub async fn has_copy_of(&self, own: &Self) -> Result<bool> {
        let Some((node, _)) = self.nodes().list(self.context.node.parse().ok(), None, 1).await?.pop() else {
            return Ok(false);
        };
        let newest = sql!("SELECT sha256 FROM audit WHERE node = $1 ORDER BY number DESC LIMIT 1", node.id);
        let hash = |row: &Row| row.get::<String>("sha256");
        match own.context.database.first(&newest, hash).await?
            == self.context.database.first(&newest, hash).await?
        {
            true => Ok(true),
            false => Err(StoreError::Misplaced(
                "this host is in the fleet already, and its own database has gone another way since; \
                 nothing was moved, so take embercell.db out of state_dir",
            )),
        }
    }

    /// Copies all of `own`'s records in one transaction.
    pub async fn copy_from(&self, own: &Self) -> Result<()> {
        let mut transaction = self.context.database.begin().await?;
        for table in TABLES {
            let mut after = Some(0);
            while let Some(rowid) = after {
                let mut page = sql!("SELECT rowid, * FROM ");
                page.push(table).bind(" WHERE rowid > ", rowid).push(" ORDER BY rowid LIMIT 100");
                let page = own.context.database.rows(&page).await?;
                after = page.last().map(|row| row.get::<i64>("rowid")).transpose()?;
                for row in page {
                    transaction.run(&Sql::copying(&row, table)?).await?;
                }
            }
        }
        transaction.commit().await
    }

    /// Closes the database, and renames its file.
    pub async fn set_aside(self, state_dir: &Path) -> Result<()> {
        self.context.database.rows(&sql!("PRAGMA wal_checkpoint(TRUNCATE)")).await?;
        self.close().await;
        let path = state_dir.join(FILE);
        let renamed: io::Result<()> =
            std::fs::rename(&path, path.with_extension("db.moved")).at("rename", &path);
        Ok(renamed.and_then(|()| sync(state_dir))?)
    }
}
