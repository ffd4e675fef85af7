//! Where one connection goes.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use crate::text::spelled_as_text;

/// A parse error, worded to follow the text that failed, as in `"a..b" is not a host name`.
pub type Problem = &'static str;

/// A host name in lower case, with no final dot. No parser can take it for an address.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Name(String);

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether this name is a subdomain of `parent`, at any depth. A name is not under itself.
    pub fn is_under(&self, parent: &Self) -> bool {
        self.0.strip_suffix(&parent.0).is_some_and(|rest| rest.ends_with('.'))
    }
}

impl FromStr for Name {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        let is_label = |label: &str| (1..=63).contains(&label.len()) && label.bytes().all(is_plain);
        let last = name.rsplit('.').next().unwrap_or_default();
        if !name.is_ascii() {
            Err("is not ASCII; write an international name in its xn-- form")
        } else if name.len() > 253 || !name.split('.').all(is_label) {
            Err("is not a host name: that has only letters, digits, `-` and `_` between its dots")
        } else if last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit()) {
            Err("is neither a host name nor an address of four decimal numbers")
        } else {
            Ok(Self(name))
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Host {
    Name(Name),
    Address(IpAddr),
}

impl FromStr for Host {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        text.parse().map(Self::Address).or_else(|_| text.parse().map(Self::Name))
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
}

impl FromStr for Destination {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let (host, port) = split_port(text)?;
        Ok(Self { host: host.parse()?, port: parse_port(port.ok_or("has no port; write HOST:PORT")?)? })
    }
}

/// Splits `HOST:PORT`. An IPv6 host needs brackets to have a port.
pub fn split_port(text: &str) -> Result<(&str, Option<&str>), Problem> {
    if text.contains("://") {
        return Err("is a URL; write just its host, and `:PORT` if that is not 80 or 443");
    }
    if let Some((host, rest)) = text.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        return match rest.strip_prefix(':') {
            None if !rest.is_empty() => Err("has something other than a port after its `]`"),
            port => Ok((host, port)),
        };
    }
    Ok(match text.split_once(':') {
        Some((host, port)) if !port.contains(':') => (host, Some(port)),
        _ => (text, None),
    })
}

pub fn parse_port(text: &str) -> Result<u16, Problem> {
    let port = text.parse().ok().filter(|port| *port > 0 && !text.starts_with('+'));
    port.ok_or("has a port that is not a number from 1 to 65535")
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(formatter),
            Self::Address(address) => address.fmt(formatter),
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.host {
            Host::Name(name) => write!(formatter, "{name}:{}", self.port),
            Host::Address(address) => SocketAddr::new(*address, self.port).fmt(formatter),
        }
    }
}

spelled_as_text!(Name, Destination);
