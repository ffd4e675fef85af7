//! The names of tenants' images.

use std::collections::BTreeSet;

use embercell_images::digest::Digest;
use sqlx::{QueryBuilder, Sqlite};

use super::{Result, Store};
use crate::audit::Event;
use crate::catalog::Lookup;
use crate::image::NamedImage;

impl Store {
    /// Returns false, and changes nothing, if the name no longer leads to `old`.
    pub async fn put_image(&self, new: &NamedImage, old: Option<&NamedImage>, event: Event) -> Result<bool> {
        let put = sqlx::query(
            "INSERT INTO images (tenant, name, digest, stored_bytes, record) VALUES ($1, $2, $3, $4, $5) \
             ON CONFLICT (tenant, name) DO UPDATE \
             SET digest = excluded.digest, stored_bytes = excluded.stored_bytes, record = excluded.record \
             WHERE images.digest = $6",
        )
        .bind(&new.tenant)
        .bind(&new.name)
        .bind(new.digest.to_string())
        .bind(new.stored_bytes.cast_signed())
        .bind(serde_json::to_string(new)?)
        .bind(old.map(|old| old.digest.to_string()));
        let mut transaction = self.writer.begin().await?;
        let put = put.execute(&mut *transaction).await?;
        self.commit_if_changed(transaction, put, event).await
    }

    /// A name that has moved meanwhile stays.
    pub async fn delete_image(&self, named: &NamedImage, event: Event) -> Result<()> {
        let mut transaction = self.writer.begin().await?;
        let delete = sqlx::query("DELETE FROM images WHERE tenant = $1 AND name = $2 AND digest = $3");
        let deleted = delete
            .bind(&named.tenant)
            .bind(&named.name)
            .bind(named.digest.to_string())
            .execute(&mut *transaction)
            .await?;
        self.commit_if_changed(transaction, deleted, event).await.map(drop)
    }

    /// In every tenant.
    pub async fn delete_names_of(&self, digest: &Digest) -> Result<()> {
        let delete = sqlx::query("DELETE FROM images WHERE digest = $1").bind(digest.to_string());
        Ok(delete.execute(&self.writer).await.map(drop)?)
    }

    pub async fn image(&self, tenant: &str, lookup: &Lookup) -> Result<Option<NamedImage>> {
        let mut query = QueryBuilder::new("SELECT record FROM images WHERE tenant = ");
        query.push_bind(tenant);
        match lookup {
            Lookup::Name(name) => query.push(" AND name = ").push_bind(name),
            Lookup::Digest(digest) => query.push(" AND digest = ").push_bind(digest.to_string()),
        };
        Ok(self.fetch_images(query, 1).await?.pop())
    }

    pub async fn names_of_image(&self, tenant: &str, digest: &Digest) -> Result<Vec<NamedImage>> {
        let mut query = QueryBuilder::new("SELECT record FROM images WHERE tenant = ");
        query.push_bind(tenant).push(" AND digest = ").push_bind(digest.to_string());
        self.fetch_images(query, u32::MAX).await
    }

    /// In order of tenant and name, from after that pair.
    pub async fn images(
        &self,
        tenant: Option<&str>,
        after: (&str, &str),
        limit: u32,
    ) -> Result<Vec<NamedImage>> {
        let mut query = QueryBuilder::new("SELECT record FROM images WHERE (tenant, name) > (");
        query.push_bind(after.0).push(", ").push_bind(after.1).push(")");
        if let Some(tenant) = tenant {
            query.push(" AND tenant = ").push_bind(tenant);
        }
        self.fetch_images(query, limit).await
    }

    async fn fetch_images(&self, mut query: QueryBuilder<Sqlite>, limit: u32) -> Result<Vec<NamedImage>> {
        query.push(" ORDER BY tenant, name LIMIT ").push_bind(i64::from(limit));
        let records: Vec<String> = query.build_query_scalar().fetch_all(&self.readers).await?;
        records.iter().map(|record| Ok(serde_json::from_str(record)?)).collect()
    }

    pub async fn count_images(&self, tenant: &str) -> Result<i64> {
        let count = sqlx::query_scalar("SELECT COUNT(*) FROM images WHERE tenant = $1");
        Ok(count.bind(tenant).fetch_one(&self.readers).await?)
    }

    pub async fn image_digests(&self) -> Result<BTreeSet<Digest>> {
        let digests: Vec<String> =
            sqlx::query_scalar("SELECT DISTINCT digest FROM images").fetch_all(&self.readers).await?;
        digests
            .into_iter()
            .map(|digest| Ok(digest.parse().map_err(|why: &str| sqlx::Error::Decode(why.into()))?))
            .collect()
    }
}
