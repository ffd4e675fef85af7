//! Refuses the parts of E2B's API that Embercell lacks.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::Problem;

pub fn unsupported(what: impl std::fmt::Display) -> Problem {
    Problem::new(StatusCode::NOT_IMPLEMENTED, "not_supported", format!("Embercell does not support {what}"))
}

/// Refuses unknown fields, because one of them may be a restriction.
pub fn refuse_others(others: &BTreeMap<String, Value>, prefix: &str) -> Result<(), Problem> {
    let is_empty = |value: &Value| value.is_null() || *value == json!([]) || *value == json!({});
    others
        .iter()
        .find(|(_, value)| !is_empty(value))
        .map_or(Ok(()), |(name, _)| Err(unsupported(format_args!("`{prefix}{name}`"))))
}
