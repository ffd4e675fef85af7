//! Finds what an earlier request with the same idempotency key made: its id, and the hash of that request.

use embercell_policy::Scope;
use uuid::Uuid;

use crate::conditions::within;
use crate::{Result, Store};

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Idempotency {
    pub key: String,
    pub request_sha256: String,
}

impl Store {
    pub(super) async fn find_made_with(
        &self,
        start: &'static str,
        scope: Scope<'_>,
        key: &str,
    ) -> Result<Option<(Uuid, String)>> {
        let mut query = within(start, scope);
        query.bind(" AND idempotency_key = ", key);
        self.database.first(&query, |row| Ok((row.parsed("id")?, row.get("request_sha256")?))).await
    }
}
