//! Whether the daemon is up, and what it is doing.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_vmm_manager::daemon::{Daemon, Status};
use schemars::JsonSchema;
use serde::Serialize;

use super::routes::Routes;
use crate::{App, Problem};

const METRICS_TYPE: &str = "application/openmetrics-text";

/// The routes that need no key.
pub fn open_routes() -> Routes<Arc<Daemon>> {
    Routes::new()
        .get("/healthz", up)
        .named("check_health", "Check that the process is up")
        .get("/readyz", ready)
        .named("check_readiness", "Check that it can take tasks")
}

pub fn routes() -> Routes<Arc<Daemon>> {
    Routes::new()
        .get("/v1/status", status)
        .named("get_status", "Show the tiers, the pools and the queue")
        .get("/metrics", metrics)
        .named("get_metrics", "Read the metrics, for Prometheus")
        .responds(200, Some(METRICS_TYPE))
}

#[derive(Serialize, JsonSchema)]
struct Health {
    status: &'static str,
}

async fn up() -> Json<Health> {
    Json(Health { status: "ok" })
}

async fn ready(State(daemon): App) -> Result<Json<Health>, Problem> {
    daemon.health.check_ready().await?;
    Ok(up().await)
}

async fn status(State(daemon): App, Extension(caller): Extension<Caller>) -> Result<Json<Status>, Problem> {
    Ok(Json(daemon.health.status(&caller).await?))
}

async fn metrics(State(daemon): App, Extension(caller): Extension<Caller>) -> Result<Response, Problem> {
    let kind = format!("{METRICS_TYPE}; version=1.0.0; charset=utf-8");
    Ok(([(CONTENT_TYPE, kind)], daemon.health.scrape(&caller).await?).into_response())
}
