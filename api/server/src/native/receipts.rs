//! Receipts, and the key that checks them.

use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_types::receipt::Envelope;
use embercell_types::record::Page;
use embercell_vmm_manager::daemon::Daemon;
use schemars::JsonSchema;
use serde::Serialize;

use super::parameters::Paging;
use super::routes::Routes;
use crate::query::{Query, Target};
use crate::{App, Problem};

pub fn routes() -> Routes<Arc<Daemon>> {
    Routes::new()
        .get("/v1/tasks/{id}/receipt", show)
        .named("get_receipt", "Fetch a task's signed receipt")
        .get("/v1/receipt-keys", keys)
        .named("list_receipt_keys", "List the public keys that check receipts")
}

#[derive(Serialize, JsonSchema)]
struct ReceiptKey {
    id: String,
    public_key_pem: String,
}

async fn show(
    State(daemon): App,
    Extension(caller): Extension<Caller>,
    target: Target,
) -> Result<Json<Envelope>, Problem> {
    Ok(Json(daemon.tasks.receipt(&caller, target.id).await?))
}

/// Returns a list, because each node of a fleet has its own key.
async fn keys(
    State(daemon): App,
    Query(Paging { cursor, limit }): Query<Paging<String>>,
) -> Result<Json<Page<ReceiptKey>>, Problem> {
    let Page { items, next_cursor } = daemon.cluster.receipt_keys(cursor.as_deref(), limit).await?;
    let items = items.into_iter().map(|(id, public_key_pem)| ReceiptKey { id, public_key_pem }).collect();
    Ok(Json(Page { items, next_cursor }))
}
