//! Admission: one pure function from a request to what may run, or to the reason why nothing may.

mod inputs;
mod job;
mod profile;
mod refusal;

pub use inputs::{Content, InputFile, Inputs};
pub use job::Job;
pub use profile::{ImageFacts, Profile};
pub use refusal::Refusal;
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::request::TaskRequest;

/// Who is asking. All that a caller makes belongs to this tenant and owner.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Caller {
    pub tenant: String,
    pub owner: String,
}

/// What is kept of an admitted request for as long as its task is.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Plan {
    pub profile: Profile,
    pub job: Job,
}

/// The image that `request` needs looked up before it can be admitted.
pub fn image_name<'a>(request: &'a TaskRequest, config: &'a Config) -> &'a str {
    request.image.as_deref().unwrap_or(&config.defaults.image)
}

pub fn admit(request: TaskRequest, image: &ImageFacts, config: &Config) -> Result<(Plan, Inputs), Refusal> {
    let profile = Profile::resolve(&request, image, config)?;
    let job = Job::resolve(&request, &profile, image, config)?;
    let inputs = Inputs::resolve(request, &job)?;
    Ok((Plan { profile, job }, inputs))
}

#[cfg(test)]
mod tests;
