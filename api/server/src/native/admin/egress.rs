//! Explains an egress decision.

use axum::extract::State;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_vmm_manager::tenants::egress_check::{CheckRequest, Explanation};

use super::state::Admin;
use crate::Problem;
use crate::body::JsonBody;
use crate::native::routes::Routes;

pub fn routes() -> Routes<Admin> {
    Routes::new()
        .post("/v1/egress/check", check)
        .named("check_egress", "Explain what would become of a connection")
}

async fn check(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    JsonBody(request): JsonBody<CheckRequest>,
) -> Result<Json<Explanation>, Problem> {
    Ok(Json(admin.check_egress(&caller, request).await?))
}
