//! The fleet's catalog.

use std::collections::BTreeMap;

use embercell_types::digest::Digest;
use embercell_types::image::NamedImage;

use crate::audit::Event;
use crate::context::Context;
use crate::error::Result;
use crate::sql::{Row, sql};

#[derive(Clone, Copy)]
pub struct CatalogRepository<'a> {
    pub(crate) context: &'a Context,
}

impl CatalogRepository<'_> {
    /// A number that rises with each change to the catalog.
    pub async fn revision(self) -> Result<u64> {
        self.context
            .database
            .amount(&sql!("SELECT CAST(SUM(revision) AS BIGINT) AS amount FROM catalog"))
            .await
    }

    /// A name that was removed has no image.
    pub async fn all(self) -> Result<BTreeMap<String, Option<NamedImage>>> {
        let read = |row: &Row| {
            Ok((row.get("name")?, row.get::<Option<&str>>("record")?.map(serde_json::from_str).transpose()?))
        };
        self.context
            .database
            .rows(&sql!("SELECT name, record FROM catalog"))
            .await?
            .iter()
            .map(read)
            .collect()
    }

    /// Whether the catalog or any tenant has a name for the image.
    pub async fn is_image_named(self, digest: &Digest) -> Result<bool> {
        let query = sql!(
            "SELECT name FROM catalog WHERE digest = $1 UNION ALL SELECT name FROM images WHERE digest = $1 LIMIT 1",
            digest.to_string()
        );
        Ok(!self.context.database.rows(&query).await?.is_empty())
    }

    pub async fn put(self, name: &str, named: Option<&NamedImage>, event: Event) -> Result<()> {
        let put = sql!(
            "INSERT INTO catalog VALUES ($1, $2, $3, 1) \
             ON CONFLICT (name) DO UPDATE SET record = $2, digest = $3, revision = catalog.revision + 1",
            name,
            named.map(serde_json::to_string).transpose()?,
            named.map(|named| named.digest.to_string()),
        );
        self.context.change(put, event).await.map(drop)
    }
}
