//! Receipts, and the key that checks them.

use axum::extract::State;
use axum::{Extension, Json};
use embercell_vmm_manager::policy::Caller;
use embercell_vmm_manager::receipt::Envelope;
use embercell_vmm_manager::record::Page;
use schemars::JsonSchema;
use serde::Serialize;

use super::query::{Query, Target};
use super::{App, Problem};

#[derive(Serialize, JsonSchema)]
pub struct ReceiptKey {
    id: String,
    public_key_pem: String,
}

pub async fn show(
    State(service): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    query: Query,
) -> Result<Json<Envelope>, Problem> {
    query.finish()?;
    Ok(Json(service.receipt(&caller, target.id).await?))
}

/// A list, because each node of a fleet has its own.
pub async fn keys(State(service): App, mut query: Query) -> Result<Json<Page<ReceiptKey>>, Problem> {
    query.limit()?;
    query.finish()?;
    let key = service.receipt_key();
    Ok(Json(Page { items: vec![ReceiptKey { id: key.id(), public_key_pem: key.pem() }], next_cursor: None }))
}
