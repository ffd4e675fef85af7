//! Embercell's own HTTP API. `docs/api.md` describes it.

mod admin;
mod content;
mod events;
mod health;
mod imports;
mod openapi;
mod output;
mod parameters;
mod receipts;
mod routes;
mod sandboxes;
mod tasks;
mod uploads;

use std::sync::{Arc, LazyLock};

use axum::middleware::from_fn_with_state;
use axum::routing::get;
use axum::{Extension, Json, Router};
use embercell_vmm_manager::daemon::Daemon;
use serde_json::Value;

use self::admin::Admin;
use self::routes::Routes;
use crate::body::BodyLimits;
use crate::{Problem, auth, refusals, relay};

pub use self::admin::HostApi;

static DOCUMENT: LazyLock<Value> = LazyLock::new(|| {
    openapi::document(
        health::open_routes().descriptions(),
        daemon_routes().merge(sandboxes::routes()).descriptions().chain(admin::routes().descriptions()),
    )
});

/// The routes that need a running daemon, unlike the admin routes. The sandboxes' routes are kept apart.
fn daemon_routes() -> Routes<Arc<Daemon>> {
    tasks::routes()
        .merge(output::routes())
        .merge(events::routes())
        .merge(receipts::routes())
        .merge(uploads::routes())
        .merge(imports::routes())
        .merge(health::routes())
}

/// `pages` are served beside the API, and need no key.
pub fn router(daemon: Arc<Daemon>, limits: BodyLimits, pages: Router<Arc<Daemon>>) -> Router {
    // The layers cover the fallbacks too, so a caller with no key gets the same answer everywhere.
    let guarded = daemon_routes()
        .router()
        .merge(
            sandboxes::routes()
                .router()
                .route_layer(from_fn_with_state(Arc::clone(&daemon), relay::to_node_of_sandbox)),
        )
        .merge(admin::routes().router().with_state(Admin::Server(Arc::clone(&daemon))))
        .fallback(async || Problem::no_route())
        .method_not_allowed_fallback(async || Problem::wrong_method())
        .layer(Extension(limits))
        .layer(from_fn_with_state(Arc::clone(&daemon), auth::require_key))
        .layer(from_fn_with_state(Arc::clone(&daemon), refusals::note_refusals));
    health::open_routes()
        .lenient_router()
        .route("/openapi.json", get(async || Json(&*DOCUMENT)))
        .merge(pages)
        .method_not_allowed_fallback(async || Problem::wrong_method())
        .merge(guarded)
        .with_state(daemon)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_committed_document_is_the_one_that_is_served() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/openapi.json");
        let served = format!("{:#}\n", *DOCUMENT);
        if std::env::var_os("WRITE_OPENAPI").is_some() {
            std::fs::write(path, &served).unwrap();
        }
        assert!(std::fs::read_to_string(path).unwrap() == served, "it has drifted: run `make openapi`");
    }
}
