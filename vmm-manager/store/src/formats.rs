//! Brings a database to the newest format.

use crate::database::Transaction;
use crate::error::{Result, StoreError};
use crate::sql::{Sql, sql};

/// A database at format `n` has had the first `n` of `scripts`. Never change one that was released.
///
/// Nodes of the previous release keep running while a fleet is upgraded. So a script may only add, and no
/// statement says `*`.
pub struct Formats {
    table: &'static str,
    scripts: &'static [&'static str],
}

pub const COMMON: Formats = Formats {
    table: "migrations",
    scripts: &[
        include_str!("migrations/0001.sql"),
        include_str!("migrations/0002.sql"),
        include_str!("migrations/0003.sql"),
        include_str!("migrations/0004.sql"),
    ],
};

/// The further tables that only PostgreSQL has.
pub const OF_FLEET: Formats = Formats {
    table: "fleet_migrations",
    scripts: &[include_str!("migrations/fleet-0001.sql"), include_str!("migrations/fleet-0002.sql")],
};

impl Formats {
    pub async fn apply(&self, transaction: &mut Transaction) -> Result<()> {
        let on_table = |mut start: Sql, end| start.push(self.table).push(end).clone();
        transaction.lock("migrations").await?;
        transaction
            .run(&on_table(sql!("CREATE TABLE IF NOT EXISTS "), " (format BIGINT PRIMARY KEY)"))
            .await?;
        let found = transaction.rows(&on_table(sql!("SELECT MAX(format) AS format FROM "), "")).await?;
        let format = found.first().map_or(Ok(0), |row| row.amount("format"))?;
        let newer = StoreError::Newer { format, known: self.scripts.len() };
        for (number, script) in (format + 1..).zip(self.scripts.get(format as usize..).ok_or(newer)?) {
            transaction.migrate(script).await?;
            transaction.run(&on_table(sql!("INSERT INTO ", number), " VALUES ($1)")).await?;
        }
        Ok(())
    }
}
