//! The tables in which several owners of a tenant can have one name: secrets, images and snapshots.
//!
//! Their column `name` is unique within a tenant, so it holds a key: `NAME` or `NAME,OWNER`. Only a shared row is
//! given the first form, which is the only one that a node of a release without owners can find.

use embercell_policy::Scope;
use embercell_types::visibility::Owned;

use crate::database::{Database, Transaction};
use crate::error::Result;
use crate::sql::{Row, Sql, sql};

const PAGE: u32 = 200;

pub trait NamedRow: Owned + Sized {
    const TABLE: &'static str;
    /// The columns that `read` needs, besides `name`.
    const COLUMNS: &'static str;

    fn read(row: &Row) -> Result<Self>;

    /// Whether it is still what was read as `earlier`.
    fn is_unchanged_from(&self, earlier: &Self) -> bool;
}

pub fn name_in(key: &str) -> &str {
    key.split_once(',').map_or(key, |(name, _)| name)
}

fn select<T: NamedRow>() -> Sql {
    sql!("SELECT name, ").push(T::COLUMNS).push(" FROM ").push(T::TABLE).clone()
}

/// A comma sorts before every character of a name, and a hyphen is the next.
fn select_named<T: NamedRow>(tenant: &str, name: &str) -> Sql {
    let mut query = select::<T>();
    query
        .bind(" WHERE tenant = ", tenant)
        .bind(" AND name >= ", name)
        .bind(" AND name < ", format!("{name}-"));
    query
}

fn with_keys<T: NamedRow>(rows: &[Row], name: &str) -> Result<Vec<(String, T)>> {
    let mut found = rows.iter().map(keyed).collect::<Result<Vec<(String, T)>>>()?;
    found.retain(|(key, _)| name_in(key) == name);
    Ok(found)
}

fn keyed<T: NamedRow>(row: &Row) -> Result<(String, T)> {
    Ok((row.get("name")?, T::read(row)?))
}

/// The rows that have one name, locked against other writers until the transaction ends.
pub struct LockedName<'a, T> {
    tenant: &'a str,
    name: &'a str,
    rows: Vec<(String, T)>,
}

impl<'a, T: NamedRow> LockedName<'a, T> {
    pub async fn lock(transaction: &mut Transaction, tenant: &'a str, name: &'a str) -> Result<Self> {
        transaction.lock(&format!("{} {tenant} {name}", T::TABLE)).await?;
        let rows = transaction.rows(&select_named::<T>(tenant, name)).await?;
        Ok(Self { tenant, name, rows: with_keys(&rows, name)? })
    }

    /// Removes `earlier` from this list, and returns its key. Returns `None` if it has changed or gone.
    pub fn take(&mut self, earlier: &T) -> Option<String> {
        let is_it = |(_, row): &(String, T)| row.owner() == earlier.owner() && row.is_unchanged_from(earlier);
        self.rows.iter().position(is_it).map(|position| self.rows.remove(position).0)
    }

    /// Returns false if `earlier` has changed or gone.
    pub async fn delete(&mut self, transaction: &mut Transaction, earlier: &T) -> Result<bool> {
        let Some(key) = self.take(earlier) else { return Ok(false) };
        let mut delete = sql!("DELETE FROM ");
        transaction
            .run(delete.push(T::TABLE).bind(" WHERE tenant = ", self.tenant).bind(" AND name = ", key))
            .await
    }

    /// Returns the key to store `new` under, or `None` if the name is taken.
    pub fn key_for(&self, new: &T) -> Option<String> {
        if self.rows.iter().any(|(_, row)| row.clashes_with(new)) {
            return None;
        }
        let is_bare = new.is_shared() && self.rows.iter().all(|(key, _)| key != self.name);
        Some(if is_bare { self.name.to_owned() } else { format!("{},{}", self.name, new.owner()) })
    }

    /// Deletes `replaced`, and returns the key for `new`. Returns `None` if one of them has changed, or the name is taken.
    pub async fn replace(
        mut self,
        transaction: &mut Transaction,
        replaced: &[T],
        new: &T,
    ) -> Result<Option<String>> {
        for earlier in replaced {
            if !self.delete(transaction, earlier).await? {
                return Ok(None);
            }
        }
        Ok(self.key_for(new))
    }
}

/// The rows with this name, of all owners.
pub async fn all_named<T: NamedRow>(database: &Database, tenant: &str, name: &str) -> Result<Vec<T>> {
    let rows = database.rows(&select_named::<T>(tenant, name)).await?;
    Ok(with_keys(&rows, name)?.into_iter().map(|(_, row)| row).collect())
}

/// The rows visible in `scope`, in order of tenant and name, each with its cursor, which is `TENANT/KEY`.
pub async fn shown_in<T: NamedRow>(
    database: &Database,
    scope: Scope<'_>,
    cursor: &str,
    limit: u32,
) -> Result<Vec<(String, T)>> {
    let mut shown = Vec::new();
    let mut cursor = cursor.to_owned();
    loop {
        let (tenant, key) = cursor.split_once('/').unwrap_or_default();
        let mut query = select::<T>();
        query.bind(" WHERE (tenant, name) > (", tenant).bind(", ", key).push(")");
        query.bind_some(" AND tenant = ", scope.tenant).bind(" ORDER BY tenant, name LIMIT ", PAGE);
        let page = database.all(&query, keyed::<T>).await?;
        let is_last = page.len() < PAGE as usize;
        for (key, row) in page {
            cursor = format!("{}/{key}", row.tenant());
            shown.extend(scope.shows(&row).then(|| (cursor.clone(), row)));
        }
        if is_last || shown.len() >= limit as usize {
            shown.truncate(limit as usize);
            return Ok(shown);
        }
    }
}
