//! Tells a repeated request from another one with the same key.

use embercell_store::Idempotency;
use embercell_types::digest;
use serde::Serialize;

use crate::error::Error;

pub(super) fn idempotency_of(key: String, request: &impl Serialize) -> Idempotency {
    Idempotency { request_sha256: digest::of_bytes([key.as_bytes(), &canonical(request)].concat()), key }
}

/// `earlier` is what was made with the same key, and the hash of its request.
pub(super) fn same_request<T>(
    earlier: Option<(T, String)>,
    idempotency: &Idempotency,
) -> Result<Option<T>, Error> {
    match earlier {
        Some((_, request_sha256)) if request_sha256 != idempotency.request_sha256 => {
            Err(Error::IdempotencyKeyReused)
        }
        found => Ok(found.map(|(made, _)| made)),
    }
}

/// The same for requests that mean the same, in this release and in one that has more fields.
fn canonical(request: &impl Serialize) -> Vec<u8> {
    fn drop_nulls(value: &mut serde_json::Value) {
        if let Some(fields) = value.as_object_mut() {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        } else if let Some(items) = value.as_array_mut() {
            items.iter_mut().for_each(drop_nulls);
        }
    }
    let mut value = serde_json::json!(request);
    drop_nulls(&mut value);
    value.to_string().into_bytes()
}
