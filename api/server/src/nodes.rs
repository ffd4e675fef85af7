//! A fleet's nodes.

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_types::node::Node;
use embercell_types::record::Page;

use crate::query::{Query, Target};
use crate::{App, Problem};

pub async fn list(
    State(service): App,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Json<Page<Node>>, Problem> {
    let (cursor, limit) = (query.take("cursor")?, query.limit()?);
    query.finish()?;
    Ok(Json(service.nodes().list(&caller, cursor, limit).await?))
}

pub async fn show(
    State(service): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    query: Query,
) -> Result<Json<Node>, Problem> {
    query.finish()?;
    Ok(Json(service.nodes().get(&caller, target.id).await?))
}

pub async fn drain(
    State(service): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    query: Query,
) -> Result<Json<Node>, Problem> {
    query.finish()?;
    Ok(Json(service.nodes().set_drained(&caller, target.id, true).await?))
}

pub async fn resume(
    State(service): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    query: Query,
) -> Result<Json<Node>, Problem> {
    query.finish()?;
    Ok(Json(service.nodes().set_drained(&caller, target.id, false).await?))
}

pub async fn remove(
    State(service): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    query: Query,
) -> Result<StatusCode, Problem> {
    query.finish()?;
    service.nodes().remove(&caller, target.id).await?;
    Ok(StatusCode::NO_CONTENT)
}
