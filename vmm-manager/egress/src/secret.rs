//! A secret as the gateway holds it, and what makes one fit to be inserted.

use serde::{Deserialize, Serialize};

use crate::destination::{Destination, Problem};
use crate::entry::{Entry, Hosts};
use crate::rules::covering;

const MAX_VALUE_BYTES: usize = 8192;

/// These decide where a request goes or where it ends.
const FRAMING_HEADERS: [&str; 8] = [
    "host",
    "connection",
    "content-length",
    "transfer-encoding",
    "upgrade",
    "te",
    "trailer",
    "accept-encoding",
];

/// No `Debug`, so that it cannot reach a log.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Secret {
    pub name: String,
    pub hosts: Vec<Entry>,
    pub header: String,
    /// Marks where the value goes. It opens nothing by itself.
    pub placeholder: String,
    pub value: String,
}

impl Secret {
    pub fn is_bound_to(&self, destination: &Destination) -> bool {
        covering(&self.hosts, &destination.into()).is_some()
    }
}

pub fn check_host(entry: &Entry) -> Result<(), Problem> {
    match entry.hosts {
        Hosts::Range(_) => Err("is an address; a secret is bound to names, which a certificate proves"),
        _ => Ok(()),
    }
}

pub fn check_header(name: &str) -> Result<(), Problem> {
    if !(1..=128).contains(&name.len()) || !name.bytes().all(is_token) {
        Err("must be just a header's name, such as Authorization")
    } else if FRAMING_HEADERS.iter().any(|framing| framing.eq_ignore_ascii_case(name)) {
        Err("routes or frames a request, and cannot hold a secret")
    } else {
        Ok(())
    }
}

/// Whether HTTP allows it in a method or a header's name.
pub(crate) fn is_token(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte)
}

pub fn check_value(value: &str) -> Result<(), Problem> {
    if !(1..=MAX_VALUE_BYTES).contains(&value.len()) {
        Err("must have 1 to 8192 bytes")
    } else if value.contains(char::is_control) || value.trim() != value {
        Err("must be one line, with no control character and no space at either end")
    } else {
        Ok(())
    }
}
