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
    pub async fn task_made_with(&self, scope: Scope<'_>, key: &str) -> Result<Option<(Uuid, String)>> {
        self.made_with("SELECT id, request_sha256 FROM tasks", scope, key).await
    }

    pub async fn sandbox_made_with(&self, scope: Scope<'_>, key: &str) -> Result<Option<(Uuid, String)>> {
        self.made_with("SELECT id, request_sha256 FROM sandboxes", scope, key).await
    }

    pub(super) async fn made_with(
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
