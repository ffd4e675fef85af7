//! Explains an egress decision.

use axum::extract::State;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_vmm_manager::egress::check::Explanation;

use crate::query::Query;
use crate::{App, Payload, Problem};

pub async fn check(
    State(service): App,
    Extension(caller): Extension<Caller>,
    query: Query,
    body: Payload,
) -> Result<Json<Explanation>, Problem> {
    query.finish()?;
    Ok(Json(service.check_egress(&caller, body.json().await?).await?))
}
