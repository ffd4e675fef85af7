//! What every handler of one sandbox begins with.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use embercell_policy::Caller;
use embercell_vmm_manager::task::{CommandName, CommandView, Service, Session};
use uuid::Uuid;

use crate::Problem;
use crate::query::Target;

pub struct Call {
    pub service: Arc<Service>,
    pub caller: Caller,
    pub id: Uuid,
    /// The command or the grant that the route names.
    pub part: String,
}

impl FromRequestParts<Arc<Service>> for Call {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, service: &Arc<Service>) -> Result<Self, Problem> {
        let Target { id, path: part } = Target::from_request_parts(parts, service).await?;
        let caller = parts.extensions.get::<Caller>().ok_or_else(Problem::no_route)?.clone();
        Ok(Self { service: Arc::clone(service), caller, id, part })
    }
}

impl Call {
    pub async fn session(&self) -> Result<Session, Problem> {
        Ok(self.service.session(&self.caller, self.id).await?)
    }

    pub fn command_name(&self) -> Result<CommandName, Problem> {
        Ok(self.part.parse()?)
    }

    pub async fn command(&self) -> Result<CommandView, Problem> {
        Ok(self.service.command(&self.caller, self.id, self.command_name()?).await?)
    }
}
