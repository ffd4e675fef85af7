//! Reading the audit log.

use axum::extract::State;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_store::audit::{Entry, Selection};
use embercell_types::record::Page;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use super::state::Admin;
use crate::Problem;
use crate::native::parameters::{Paging, Time};
use crate::native::routes::Routes;
use crate::query::Query;

pub fn routes() -> Routes<Admin> {
    Routes::new().get("/v1/audit", list).named("list_audit_entries", "Read the audit log, newest first")
}

#[derive(Deserialize, JsonSchema)]
struct AuditFilters {
    tenant: Option<String>,
    action: Option<String>,
    node: Option<Uuid>,
    since: Option<Time>,
    #[serde(default)]
    oldest_first: bool,
}

// An entry exactly as it was hashed, with any fields that this version does not know.
#[derive(Serialize, JsonSchema)]
#[serde(transparent)]
#[schemars(inline, rename = "AuditEntry")]
struct StoredEntry(#[schemars(with = "Entry")] Value);

async fn list(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    Query(AuditFilters { tenant, action, node, since, oldest_first }): Query<AuditFilters>,
    Query(Paging { cursor, limit }): Query<Paging<u64>>,
) -> Result<Json<Page<StoredEntry>>, Problem> {
    let node = node.map(|node| node.to_string());
    let selection = Selection { node, tenant, action, since: since.map(|time| time.0), oldest_first };
    let Page { items, next_cursor } = admin.accounts().audit(&caller, selection, cursor, limit).await?;
    Ok(Json(Page { items: items.into_iter().map(StoredEntry).collect(), next_cursor }))
}
