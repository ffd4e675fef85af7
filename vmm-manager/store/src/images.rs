//! The names of tenants' images.

use std::collections::BTreeSet;

use embercell_policy::Scope;
use embercell_types::digest::Digest;
use embercell_types::image::{Lookup, NamedImage};
use embercell_types::visibility::{Owned, Visibility};
use serde::Deserialize;

use crate::audit::Event;
use crate::names::{NamedRow, Namesakes};
use crate::sql::{Row, record, sql};
use crate::{Result, Store};

#[derive(Deserialize)]
struct StatedVisibility {
    visibility: Option<Visibility>,
}

impl NamedRow for NamedImage {
    const TABLE: &'static str = "images";
    const COLUMNS: &'static str = "record";

    /// A record from before state format 3 may state no visibility. It is then shared only as its registry served it.
    fn read(row: &Row) -> Result<Self> {
        let named: Self = record(row)?;
        let usual = if named.is_as_served() { Visibility::Tenant } else { Visibility::Owner };
        Ok(Self { visibility: record::<StatedVisibility>(row)?.visibility.unwrap_or(usual), ..named })
    }

    fn is_unchanged_from(&self, earlier: &Self) -> bool {
        self.digest == earlier.digest && self.visibility == earlier.visibility
    }
}

#[derive(Clone, Copy)]
pub struct ImageRepository<'a>(pub(crate) &'a Store);

impl ImageRepository<'_> {
    /// Returns false, and changes nothing, if the name is taken or one of `old` has changed.
    pub async fn put(self, new: &NamedImage, old: &[NamedImage], event: Event) -> Result<bool> {
        let mut transaction = self.0.database.begin().await?;
        let namesakes = Namesakes::lock(&mut transaction, new.tenant(), &new.name).await?;
        let Some(key) = namesakes.replace(&mut transaction, old, new).await? else { return Ok(false) };
        let insert = sql!(
            "INSERT INTO images (tenant, name, digest, stored_bytes, record) VALUES ($1, $2, $3, $4, $5)",
            new.tenant(),
            key,
            new.digest.to_string(),
            new.stored_bytes,
            serde_json::to_string(new)?,
        );
        self.0.commit_if_changed(transaction, &insert, event).await
    }

    /// A name that has moved meanwhile stays.
    pub async fn delete(self, named: &NamedImage, event: Event) -> Result<()> {
        let mut transaction = self.0.database.begin().await?;
        let mut namesakes = Namesakes::lock(&mut transaction, named.tenant(), &named.name).await?;
        match namesakes.delete(&mut transaction, named).await? {
            true => self.0.commit_with(transaction, event).await,
            false => Ok(()),
        }
    }

    /// In every tenant.
    pub async fn delete_names_of(self, digest: &Digest) -> Result<()> {
        self.0
            .database
            .write(&sql!("DELETE FROM images WHERE digest = $1", digest.to_string()))
            .await
            .map(drop)
    }

    /// Of all owners.
    pub async fn named(self, tenant: &str, lookup: &Lookup) -> Result<Vec<NamedImage>> {
        match lookup {
            Lookup::Name(name) => self.0.all_named(tenant, name).await,
            Lookup::Digest(digest) => self.0.images().names_of(tenant, digest).await,
        }
    }

    /// Of all owners.
    pub async fn names_of(self, tenant: &str, digest: &Digest) -> Result<Vec<NamedImage>> {
        let query = sql!(
            "SELECT record FROM images WHERE tenant = $1 AND digest = $2 ORDER BY name",
            tenant,
            digest.to_string()
        );
        self.0.database.all(&query, NamedImage::read).await
    }

    /// Those that `scope` shows, each with its cursor.
    pub async fn list(self, scope: Scope<'_>, cursor: &str, limit: u32) -> Result<Vec<(String, NamedImage)>> {
        self.0.shown_in(scope, cursor, limit).await
    }

    pub async fn count(self, tenant: &str) -> Result<u64> {
        self.0.database.amount(&sql!("SELECT COUNT(*) AS amount FROM images WHERE tenant = $1", tenant)).await
    }

    pub async fn digests(self) -> Result<BTreeSet<Digest>> {
        let query = sql!("SELECT DISTINCT digest FROM images");
        self.0.database.rows(&query).await?.iter().map(|row| row.parsed("digest")).collect()
    }
}
