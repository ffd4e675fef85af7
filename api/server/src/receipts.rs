//! Receipts, and the key that checks them.

use axum::extract::State;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_types::receipt::Envelope;
use embercell_types::record::Page;
use schemars::JsonSchema;
use serde::Serialize;

use crate::query::{Query, Target};
use crate::{App, Problem};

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
    let (cursor, limit) = (query.take::<String>("cursor")?, query.limit()?);
    query.finish()?;
    let Page { items, next_cursor } = service.receipt_keys(cursor.as_deref(), limit).await?;
    let items = items.into_iter().map(|(id, public_key_pem)| ReceiptKey { id, public_key_pem }).collect();
    Ok(Json(Page { items, next_cursor }))
}
