//! Why a request was not admitted.

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("{field}: {problem}")]
    Invalid { field: String, problem: String },
    #[error("image: there is no image named {name:?}; this host has: {}", known.join(", "))]
    UnknownImage { name: String, known: Vec<String> },
    #[error("resources: no size is that large; this host offers: {offered}")]
    TooLarge { offered: String },
    #[error("tier: this key may use only `untrusted`")]
    TierNotAllowed,
    #[error("user: sandboxes run without root or its group; leave `user` out, or name an ordinary one")]
    RootNotAllowed,
    #[error("egress: {entry} is not allowed; sandboxes on this host have no network")]
    EgressNotAllowed { entry: String },
    #[error("secrets: there is no secret named {name:?}")]
    UnknownSecret { name: String },
}

impl Refusal {
    pub fn invalid(field: impl ToString, problem: impl ToString) -> Self {
        Self::Invalid { field: field.to_string(), problem: problem.to_string() }
    }

    /// The request field to change.
    pub fn field(&self) -> &str {
        match self {
            Self::Invalid { field, .. } => field,
            Self::UnknownImage { .. } => "image",
            Self::TooLarge { .. } => "resources",
            Self::TierNotAllowed => "tier",
            Self::RootNotAllowed => "user",
            Self::EgressNotAllowed { .. } => "egress",
            Self::UnknownSecret { .. } => "secrets",
        }
    }
}

/// Refuses `field` with `problem` unless the condition holds.
pub(super) fn require(holds: bool, field: impl ToString, problem: impl ToString) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(Refusal::invalid(field, problem)) }
}
