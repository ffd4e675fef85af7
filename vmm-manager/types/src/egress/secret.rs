//! A secret as the gateway holds it, and the validation of its hosts, header and value.

use serde::{Deserialize, Serialize};

use super::destination::{Destination, Problem};
use super::entry::{Entry, Hosts};
use super::rules::covering;

/// A shorter value would turn up in replies by chance, and masking it would damage them.
const MIN_VALUE_BYTES: usize = 8;
const MAX_VALUE_BYTES: usize = 8192;

/// The headers that route or frame a request, and so cannot hold a secret.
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
    /// The text that the sandbox sends in place of the value. It grants no access by itself.
    pub placeholder: String,
    pub value: String,
    /// The sandbox's owner chose the value.
    pub is_personal: bool,
}

impl Secret {
    pub fn is_bound_to(&self, destination: &Destination) -> bool {
        covering(&self.hosts, &destination.into()).is_some()
    }

    /// Validates the secret again, because it may have been stored under looser rules. The error names the
    /// field.
    pub fn check(&self) -> Result<(), String> {
        check_value(&self.value).map_err(|problem| format!("its value {problem}"))?;
        self.hosts.iter().try_for_each(|host| check_host(host).map_err(|problem| format!("{host} {problem}")))
    }
}

pub fn check_host(entry: &Entry) -> Result<(), Problem> {
    match &entry.hosts {
        Hosts::Range(_) => Err("is an address; a secret is bound to names, which a certificate proves"),
        Hosts::Under(name) if is_public_suffix(&name.to_string()) => {
            Err("is a public suffix, under which anyone can have a name; list the hosts themselves")
        }
        _ => Ok(()),
    }
}

/// Whether the subdomains of `name` belong to different owners. Some domains, such as `za`, are listed only
/// by their second level.
fn is_public_suffix(name: &str) -> bool {
    [format!("any-name.{name}"), format!("any-name.co.{name}")].iter().any(|below| {
        psl::suffix(below.as_bytes())
            .is_some_and(|suffix| suffix.is_known() && suffix.as_bytes().len() >= name.len())
    })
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

/// Whether HTTP allows `byte` in a method or a header's name.
pub fn is_token(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte)
}

pub fn check_value(value: &str) -> Result<(), Problem> {
    if !(MIN_VALUE_BYTES..=MAX_VALUE_BYTES).contains(&value.len()) {
        Err("must have 8 to 8192 bytes; a shorter one could not be masked in replies")
    } else if value.contains(char::is_control) || value.trim() != value {
        Err("must be one line, with no control character and no space at either end")
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_under_which_strangers_have_names_is_refused() {
        let is_fit = |text: &str| check_host(&text.parse().unwrap()).is_ok();
        for text in
            ["*.com", "*.za", "*.CO.UK.", "*.github.io:443", "*.s3.amazonaws.com", "*.compute.amazonaws.com"]
        {
            assert!(!is_fit(text), "{text}");
        }
        for text in ["*.example.com", "*.example.co.uk", "me.github.io", "github.io", "*.internal"] {
            assert!(is_fit(text), "{text}");
        }
    }
}
