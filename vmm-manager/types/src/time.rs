//! Timestamps as records and schemas have them.

use jiff::{SignedDuration, Timestamp};

/// The time, to the millisecond that the store keeps.
pub fn now() -> Timestamp {
    let now = Timestamp::now();
    Timestamp::from_millisecond(now.as_millisecond()).unwrap_or(now)
}

pub fn seconds_from_now(seconds: u32) -> Timestamp {
    now() + SignedDuration::from_secs(seconds.into())
}

/// Stands for a [`Timestamp`] in a schema. schemars does not know this version of jiff.
#[derive(schemars::JsonSchema)]
#[schemars(inline, description = "", extend("format" = "date-time"))]
pub struct DateTime(pub String);
