//! API keys. Only a hash of each is kept.

use embercell_images::digest;
use uuid::Uuid;

use super::{Result, Store, StoreError};
use crate::policy::Caller;
use crate::util::{now, random_bytes};

const PREFIX: &str = "ember_";

impl Store {
    /// Makes the tenant too if it is new. The key is returned this once.
    pub async fn create_key(&self, Caller { tenant, owner }: &Caller) -> Result<String> {
        check_name("tenant", tenant)?;
        check_name("owner", owner)?;
        let secret = hex::encode(random_bytes::<24>()?);
        let mut transaction = self.writer.begin().await?;
        sqlx::query("INSERT INTO tenants (name, created_at) VALUES ($1, $2) ON CONFLICT DO NOTHING")
            .bind(tenant)
            .bind(now().as_millisecond())
            .execute(&mut *transaction)
            .await?;
        sqlx::query(
            "INSERT INTO api_keys (id, tenant, owner, secret_sha256, created_at) VALUES ($1, $2, $3, $4, $5)",
        )
        .bind(Uuid::now_v7().to_string())
        .bind(tenant)
        .bind(owner)
        // The secret is random, so a slow hash would add nothing.
        .bind(digest::of_bytes(&secret))
        .bind(now().as_millisecond())
        .execute(&mut *transaction)
        .await?;
        transaction.commit().await?;
        Ok(format!("{PREFIX}{secret}"))
    }

    pub async fn authenticate(&self, key: &str) -> Result<Option<Caller>> {
        let Some(secret) = key.strip_prefix(PREFIX) else { return Ok(None) };
        let row = sqlx::query_as("SELECT tenant, owner FROM api_keys WHERE secret_sha256 = $1")
            .bind(digest::of_bytes(secret))
            .fetch_optional(&self.readers)
            .await?;
        Ok(row.map(|(tenant, owner)| Caller { tenant, owner }))
    }
}

fn check_name(kind: &'static str, name: &str) -> Result<()> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-@".contains(&byte);
    match (1..=64).contains(&name.len()) && name.bytes().all(is_plain) {
        true => Ok(()),
        false => Err(StoreError::Name { kind, name: name.to_owned() }),
    }
}
