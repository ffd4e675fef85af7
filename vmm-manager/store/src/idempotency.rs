//! Finds what an earlier request with the same idempotency key made: its id, and the hash of that request.

use embercell_policy::Scope;
use uuid::Uuid;

use crate::conditions::within;
use crate::database::Database;
use crate::error::Result;

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Idempotency {
    pub key: String,
    pub request_sha256: String,
}

pub async fn find(
    database: &Database,
    start: &'static str,
    scope: Scope<'_>,
    key: &str,
) -> Result<Option<(Uuid, String)>> {
    let mut query = within(start, scope);
    query.bind(" AND idempotency_key = ", key);
    database.first(&query, |row| Ok((row.parsed("id")?, row.get("request_sha256")?))).await
}
