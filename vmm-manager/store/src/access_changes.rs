//! The counter and the log that tell a daemon which tenants have had a key revoked, or a setting or a secret changed.

use std::collections::BTreeSet;

use crate::database::{Database, Transaction};
use crate::error::Result;
use crate::sql::sql;
use crate::step::Step;

/// How many of the latest changes the log keeps.
pub const LOG_LENGTH: u32 = 1000;

#[derive(Debug, PartialEq)]
pub enum Changed {
    Tenants(BTreeSet<String>),
    /// The log lacks some of the changes, so any tenant may have changed.
    All,
}

/// Begins a transaction that counts as a change to `tenant` if it commits. It holds the counter's row, so such
/// transactions run one at a time, and commit in the order of their numbers.
pub async fn begin(database: &Database, tenant: &str) -> Result<Transaction> {
    let statements = [
        sql!("UPDATE access_changes SET count = count + 1"),
        sql!("INSERT INTO access_change_log (number, tenant) SELECT count, $1 FROM access_changes", tenant),
        sql!(
            "DELETE FROM access_change_log WHERE number <= (SELECT count FROM access_changes) - $1",
            LOG_LENGTH
        ),
    ];
    let mut transaction = database.begin().await?;
    transaction.run_steps(statements.map(Step::Run).into()).await?;
    Ok(transaction)
}

pub async fn since(database: &Database, seen: u64) -> Result<(u64, Changed)> {
    // One statement, so that the counter and the log are read at the same moment.
    let query =
        sql!("SELECT count, tenant FROM access_changes LEFT JOIN access_change_log ON number > $1", seen);
    let rows = database.rows(&query).await?;
    let count = rows.first().map_or(Ok(0), |row| row.amount("count"))?;
    let mut tenants = Vec::new();
    for row in &rows {
        tenants.extend(row.get::<Option<String>>("tenant")?);
    }
    let is_complete = count.checked_sub(seen) == Some(tenants.len() as u64);
    Ok((count, if is_complete { Changed::Tenants(tenants.into_iter().collect()) } else { Changed::All }))
}
