//! The HTTP API. `docs/api.md` describes it.

mod auth;
mod body;
mod egress;
mod events;
mod images;
mod keys;
mod output;
mod problem;
mod query;
mod receipts;
mod secrets;
mod server;
mod tasks;
mod tenants;
pub mod tls;
mod uploads;

use std::sync::Arc;

use self::query::Query;
use axum::extract::State;
use axum::routing::{delete, get, post};
use axum::{Extension, Json, Router, middleware};
use embercell_vmm_manager::policy::Caller;
use embercell_vmm_manager::task::{Service, Status};
use serde_json::{Value, json};

use self::problem::Problem;
pub use self::server::serve;

type App = State<Arc<Service>>;

fn router(service: Arc<Service>) -> Router {
    // The layer covers the fallbacks too, so a caller with no key learns nothing, not even the routes.
    let guarded = Router::new()
        .route("/v1/tasks", post(tasks::create).get(tasks::list))
        .route("/v1/tasks/cancel", post(tasks::cancel_matching))
        .route("/v1/tasks/{id}", get(tasks::show).delete(tasks::forget))
        .route("/v1/tasks/{id}/cancel", post(tasks::cancel))
        .route("/v1/tasks/{id}/stdin", post(tasks::write_stdin))
        .route("/v1/tasks/{id}/stdout", get(output::stdout))
        .route("/v1/tasks/{id}/stderr", get(output::stderr))
        .route("/v1/tasks/{id}/artifacts/{*path}", get(output::artifact))
        .route("/v1/tasks/{id}/events", get(events::follow))
        .route("/v1/tasks/{id}/receipt", get(receipts::show))
        .route("/v1/receipt-keys", get(receipts::keys))
        .route("/v1/uploads", post(uploads::create).get(uploads::list))
        .route("/v1/uploads/{id}", delete(uploads::remove))
        .route("/v1/images", post(images::import).get(images::list))
        .route("/v1/images/{*name}", get(images::show).delete(images::remove).post(images::prune))
        .route("/v1/imports", get(images::list_imports))
        .route("/v1/imports/{id}", get(images::show_import))
        .route("/v1/imports/{id}/cancel", post(images::cancel_import))
        .route("/v1/keys", post(keys::create).get(keys::list))
        .route("/v1/keys/{id}", get(keys::show).delete(keys::revoke))
        .route("/v1/tenants", post(tenants::create).get(tenants::list))
        .route("/v1/tenants/{name}", get(tenants::show).patch(tenants::update).delete(tenants::remove))
        .route("/v1/secrets", post(secrets::create).get(secrets::list))
        .route("/v1/secrets/{name}", get(secrets::show).put(secrets::replace).delete(secrets::remove))
        .route("/v1/egress/check", post(egress::check))
        .route("/v1/status", get(status))
        .fallback(async || Problem::no_route())
        .method_not_allowed_fallback(async || Problem::wrong_method())
        .layer(middleware::from_fn_with_state(Arc::clone(&service), auth::require_key));
    Router::new()
        .route("/healthz", get(async || Json(json!({"status": "ok"}))))
        .route("/readyz", get(ready))
        .method_not_allowed_fallback(async || Problem::wrong_method())
        .merge(guarded)
        .with_state(service)
}

async fn ready(State(service): App) -> Result<Json<Value>, Problem> {
    service.check_ready().await?;
    Ok(Json(json!({"status": "ok"})))
}

async fn status(
    State(service): App,
    Extension(caller): Extension<Caller>,
    query: Query,
) -> Result<Json<Status>, Problem> {
    query.finish()?;
    Ok(Json(service.status(&caller)))
}
