//! The routes that manage a host: keys, tenants, secrets, nodes, images, the audit log and egress checks.
//!
//! A server serves them over HTTP. With no server, the command line calls them in-process, through [`HostApi`].

mod audit;
mod egress;
mod images;
mod keys;
mod nodes;
mod secrets;
mod state;
mod tenants;

use std::sync::Arc;

use axum::body::{Body, HttpBody, to_bytes};
use axum::http::{Request, Response};
use axum::response::IntoResponse;
use axum::{BoxError, Extension, Router};
use bytes::Bytes;
use embercell_policy::Caller;
use embercell_policy::config::Config;
use embercell_store::Store;
use hyper::service::Service as _;
use hyper_util::service::TowerToHyperService;
use tracing::instrument::WithSubscriber;
use tracing::subscriber::NoSubscriber;

use super::routes::Routes;
use crate::Problem;
use crate::body::BodyLimits;

pub use self::state::Admin;

pub fn routes() -> Routes<Admin> {
    keys::routes()
        .merge(tenants::routes())
        .merge(secrets::routes())
        .merge(nodes::routes())
        .merge(images::routes())
        .merge(audit::routes())
        .merge(egress::routes())
}

/// The admin routes on this host's database. It asks for no key, so it must never be put on a socket.
#[derive(Clone)]
pub struct HostApi(Router);

impl HostApi {
    pub fn new(store: Store, config: Config) -> Self {
        let router = routes()
            .router()
            .fallback(async || Problem::no_route())
            .method_not_allowed_fallback(async || Problem::wrong_method())
            .layer(Extension(BodyLimits::new(config.http.idle())))
            .layer(Extension(Caller::host()));
        Self(router.with_state(Admin::Host { store, config: Arc::new(config) }))
    }

    /// Answers a request as the host's operator.
    pub async fn call<B>(self, request: Request<B>) -> anyhow::Result<Response<Bytes>>
    where
        B: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        // A server logs an internal error's cause. Here the operator gets it in the response, and only there.
        let respond = async { TowerToHyperService::new(self.0).call(request.map(Body::new)).await };
        let mut response = respond.with_subscriber(NoSubscriber::new()).await?;
        if let Some(Problem { status, code, cause: Some(cause), .. }) = response.extensions_mut().remove() {
            response = Problem::new(status, code, cause).into_response();
        }
        let (parts, body) = response.into_parts();
        // An admin response is one JSON value, which is in memory already.
        Ok(Response::from_parts(parts, to_bytes(body, usize::MAX).await?))
    }
}
