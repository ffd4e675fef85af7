//! The names of tenants' images.

use std::collections::BTreeSet;

use embercell_policy::Scope;
use embercell_types::digest::Digest;
use embercell_types::image::{Lookup, NamedImage};
use embercell_types::visibility::{Owned, Visibility};
use serde::Deserialize;

use crate::audit::Event;
use crate::context::Context;
use crate::error::Result;
use crate::names::{self, LockedName, NamedRow};
use crate::sql::{Row, record, sql};

#[derive(Deserialize)]
struct StatedVisibility {
    visibility: Option<Visibility>,
}

impl NamedRow for NamedImage {
    const TABLE: &'static str = "images";
    const COLUMNS: &'static str = "record";

    /// A record from before state format 3 may state no visibility. It is then shared only if it is as its registry served it.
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
pub struct ImageRepository<'a> {
    pub(crate) context: &'a Context,
}

impl ImageRepository<'_> {
    /// Returns false, and changes nothing, if the name is taken or one of `old` has changed.
    pub async fn put(self, new: &NamedImage, old: &[NamedImage], event: Event) -> Result<bool> {
        let mut transaction = self.context.database.begin().await?;
        let locked = LockedName::lock(&mut transaction, new.tenant(), &new.name).await?;
        let Some(key) = locked.replace(&mut transaction, old, new).await? else {
            return transaction.roll_back(false).await;
        };
        let insert = sql!(
            "INSERT INTO images (tenant, name, digest, stored_bytes, record) VALUES ($1, $2, $3, $4, $5)",
            new.tenant(),
            key,
            new.digest.to_string(),
            new.stored_bytes,
            serde_json::to_string(new)?,
        );
        transaction.commit_if_changed(insert, vec![self.context.audit(event)]).await
    }

    /// Deletes a name, unless it has been changed since `named` was read.
    pub async fn delete(self, named: &NamedImage, event: Event) -> Result<()> {
        let mut transaction = self.context.database.begin().await?;
        let mut locked = LockedName::lock(&mut transaction, named.tenant(), &named.name).await?;
        match locked.delete(&mut transaction, named).await? {
            true => transaction.commit_with(vec![self.context.audit(event)]).await,
            false => transaction.roll_back(()).await,
        }
    }

    /// Deletes the image's names in every tenant.
    pub async fn delete_names_of(self, digest: &Digest) -> Result<()> {
        self.context
            .database
            .write(&sql!("DELETE FROM images WHERE digest = $1", digest.to_string()))
            .await
            .map(drop)
    }

    /// The images that match `lookup`, of all owners.
    pub async fn named(self, tenant: &str, lookup: &Lookup) -> Result<Vec<NamedImage>> {
        match lookup {
            Lookup::Name(name) => names::all_named(&self.context.database, tenant, name).await,
            Lookup::Digest(digest) => self.names_of(tenant, digest).await,
        }
    }

    /// The image's names in a tenant, of all owners.
    pub async fn names_of(self, tenant: &str, digest: &Digest) -> Result<Vec<NamedImage>> {
        let query = sql!(
            "SELECT record FROM images WHERE tenant = $1 AND digest = $2 ORDER BY name",
            tenant,
            digest.to_string()
        );
        self.context.database.all(&query, NamedImage::read).await
    }

    /// The images that are visible in `scope`, each with its cursor.
    pub async fn list(self, scope: Scope<'_>, cursor: &str, limit: u32) -> Result<Vec<(String, NamedImage)>> {
        names::shown_in(&self.context.database, scope, cursor, limit).await
    }

    pub async fn count(self, tenant: &str) -> Result<u64> {
        self.context
            .database
            .amount(&sql!("SELECT COUNT(*) AS amount FROM images WHERE tenant = $1", tenant))
            .await
    }

    pub async fn digests(self) -> Result<BTreeSet<Digest>> {
        let query = sql!("SELECT DISTINCT digest FROM images");
        self.context.database.rows(&query).await?.iter().map(|row| row.parsed("digest")).collect()
    }
}
