//! The names of tenants' images.

use std::collections::BTreeSet;

use embercell_images::digest::Digest;

use super::sql::{Sql, record, sql};
use super::{Result, Store};
use crate::audit::Event;
use crate::catalog::Lookup;
use crate::image::NamedImage;

impl Store {
    /// Returns false, and changes nothing, if the name no longer leads to `old`.
    pub async fn put_image(&self, new: &NamedImage, old: Option<&NamedImage>, event: Event) -> Result<bool> {
        let put = sql!(
            "INSERT INTO images (tenant, name, digest, stored_bytes, record) VALUES ($1, $2, $3, $4, $5) \
             ON CONFLICT (tenant, name) DO UPDATE \
             SET digest = excluded.digest, stored_bytes = excluded.stored_bytes, record = excluded.record \
             WHERE images.digest = $6",
            new.tenant.as_ref(),
            &new.name,
            new.digest.to_string(),
            new.stored_bytes,
            serde_json::to_string(new)?,
            old.map(|old| old.digest.to_string()),
        );
        self.change(&put, event).await
    }

    /// A name that has moved meanwhile stays.
    pub async fn delete_image(&self, named: &NamedImage, event: Event) -> Result<()> {
        let (tenant, digest) = (named.tenant.as_ref(), named.digest.to_string());
        let delete = sql!(
            "DELETE FROM images WHERE tenant = $1 AND name = $2 AND digest = $3",
            tenant,
            &named.name,
            digest
        );
        self.change(&delete, event).await.map(drop)
    }

    /// In every tenant.
    pub async fn delete_names_of(&self, digest: &Digest) -> Result<()> {
        self.database.write(&sql!("DELETE FROM images WHERE digest = $1", digest.to_string())).await.map(drop)
    }

    pub async fn image(&self, tenant: &str, lookup: &Lookup) -> Result<Option<NamedImage>> {
        let mut query = sql!("SELECT record FROM images WHERE tenant = $1", tenant);
        match lookup {
            Lookup::Name(name) => query.bind(" AND name = ", name),
            Lookup::Digest(digest) => query.bind(" AND digest = ", digest.to_string()),
        };
        Ok(self.fetch_images(query, 1).await?.pop())
    }

    pub async fn names_of_image(&self, tenant: &str, digest: &Digest) -> Result<Vec<NamedImage>> {
        let query =
            sql!("SELECT record FROM images WHERE tenant = $1 AND digest = $2", tenant, digest.to_string());
        self.fetch_images(query, u32::MAX).await
    }

    /// In order of tenant and name, from after that pair.
    pub async fn images(
        &self,
        tenant: Option<&str>,
        after: (&str, &str),
        limit: u32,
    ) -> Result<Vec<NamedImage>> {
        let mut query = sql!("SELECT record FROM images WHERE (tenant, name) > ($1, $2)", after.0, after.1);
        query.bind_some(" AND tenant = ", tenant);
        self.fetch_images(query, limit).await
    }

    async fn fetch_images(&self, mut query: Sql, limit: u32) -> Result<Vec<NamedImage>> {
        self.database.all(query.bind(" ORDER BY tenant, name LIMIT ", limit), record).await
    }

    pub async fn count_images(&self, tenant: &str) -> Result<u64> {
        self.database.amount(&sql!("SELECT COUNT(*) AS amount FROM images WHERE tenant = $1", tenant)).await
    }

    pub async fn image_digests(&self) -> Result<BTreeSet<Digest>> {
        let query = sql!("SELECT DISTINCT digest FROM images");
        self.database.rows(&query).await?.iter().map(|row| row.parsed("digest")).collect()
    }
}
