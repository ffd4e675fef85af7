//! Whether the service is up, and what it is doing.

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_vmm_manager::task::Status;
use schemars::JsonSchema;
use serde::Serialize;

use crate::operation::METRICS_TYPE;
use crate::query::Query;
use crate::{App, Problem};

#[derive(Serialize, JsonSchema)]
pub struct Health {
    status: &'static str,
}

pub async fn up() -> Json<Health> {
    Json(Health { status: "ok" })
}

pub async fn ready(State(service): App) -> Result<Json<Health>, Problem> {
    service.check_ready().await?;
    Ok(up().await)
}

pub async fn status(
    State(service): App,
    Extension(caller): Extension<Caller>,
    query: Query,
) -> Result<Json<Status>, Problem> {
    query.finish()?;
    Ok(Json(service.status(&caller).await?))
}

pub async fn metrics(
    State(service): App,
    Extension(caller): Extension<Caller>,
    query: Query,
) -> Result<impl IntoResponse, Problem> {
    query.finish()?;
    let kind = format!("{METRICS_TYPE}; version=1.0.0; charset=utf-8");
    Ok(([(CONTENT_TYPE, kind)], service.scrape(&caller).await?))
}
