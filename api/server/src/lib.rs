//! The HTTP API. `docs/api.md` describes it.

mod access_log;
mod audit;
mod auth;
mod body;
mod connection;
mod e2b;
mod egress;
mod events;
mod front;
mod health;
mod hops;
mod images;
pub mod json_bounds;
mod keys;
mod nodes;
mod openapi;
mod operation;
mod output;
mod peers;
mod permit;
mod ports;
mod problem;
mod query;
mod receipts;
mod relay;
mod routes;
mod sandboxes;
mod secrets;
mod server;
mod status_page;
mod tasks;
mod tenants;
pub mod tls;
mod uploads;

use std::sync::Arc;

use axum::extract::State;
use axum::routing::get;
use axum::{Extension, Json, Router, middleware};
use embercell_vmm_manager::task::Service;

use crate::body::{Arriving, Payload};
use crate::operation::Operation;
use crate::problem::Problem;

pub use self::server::serve;

type App = State<Arc<Service>>;

fn router(service: Arc<Service>, arriving: Arriving) -> Router {
    let route_all = |operations: Vec<Operation>| {
        operations.into_iter().fold(Router::new(), |router, one| router.route(one.route, one.handler))
    };
    // The layers cover the fallbacks too, so a caller with no key gets the same answer everywhere.
    let guarded = route_all(routes::guarded())
        .fallback(async || Problem::no_route())
        .method_not_allowed_fallback(async || Problem::wrong_method())
        .layer(Extension(arriving))
        .layer(middleware::from_fn_with_state(Arc::clone(&service), auth::require_key))
        .layer(middleware::from_fn_with_state(Arc::clone(&service), audit::note_refusals));
    route_all(routes::open())
        .route("/openapi.json", get(async || Json(&*openapi::DOCUMENT)))
        .merge(status_page::router())
        .method_not_allowed_fallback(async || Problem::wrong_method())
        .merge(guarded)
        .with_state(service)
}
