//! Admission: one pure function from a request to what may run, or to the reason why nothing may.

mod access;
mod caller;
mod inputs;
mod job;
mod profile;
mod refusal;
mod shape;

pub use access::Access;
pub use caller::{Caller, Scope};
pub use inputs::{Content, InputFile, Inputs};
pub use job::Job;
pub use profile::{ImageFacts, Profile};
pub use refusal::Refusal;
use serde::{Deserialize, Serialize};
pub use shape::{DiskRate, Shape};
use uuid::Uuid;

use crate::config::Config;
use crate::request::TaskRequest;
use crate::tenancy::Role;

/// What is kept of an admitted request until its task is done.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Plan {
    pub profile: Profile,
    pub job: Job,
    pub access: Access,
    /// What it takes on disk until it is done: all that came in the request, and each upload.
    pub request_bytes: u64,
    pub uploads: Vec<(Uuid, u64)>,
}

/// The image that `request` needs looked up before it can be admitted.
pub fn image_name<'a>(request: &'a TaskRequest, config: &'a Config) -> &'a str {
    request.image.as_deref().unwrap_or(&config.defaults.image)
}

pub fn admit(
    request: TaskRequest,
    caller: &Caller,
    image: &ImageFacts,
    config: &Config,
) -> Result<(Plan, Inputs), Refusal> {
    caller.require_role(Role::User)?;
    let profile = Profile::resolve(&request, caller, image, config)?;
    let job = Job::resolve(&request, &profile, image, config)?;
    let access = Access::resolve(&request, caller, config)?;
    let inputs = Inputs::resolve(request, &job)?;
    let request_bytes =
        inputs.inline_bytes() + serde_json::to_vec(&(&job, &access)).map_or(0, |kept| kept.len() as u64);
    Ok((Plan { profile, job, access, request_bytes, uploads: Vec::new() }, inputs))
}

#[cfg(test)]
mod tests;
