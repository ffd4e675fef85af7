//! What a sandbox reached and what it was refused, as a result shows it.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The limit on rows in each list. Further destinations are summed in one row with the host [`OTHERS`].
pub const MAX_ROWS: usize = 128;
pub const OTHERS: &str = "*";
const MAX_TEXT_CHARS: usize = 253;
const MAX_SECRETS_IN_A_ROW: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    NotRequested,
    BeyondCeiling,
    PrivateAddress,
    MetadataAddress,
    SpecialAddress,
    HostAddress,
    DeniedRange,
    InvalidName,
    NameMismatch,
    ProtocolNotAllowed,
    SpoofedSource,
    ConnectionLimit,
    ServerAway,
}

impl Reason {
    pub fn explanation(self) -> &'static str {
        match self {
            Self::NotRequested => "the task did not ask for it",
            Self::BeyondCeiling => "the operator does not allow it",
            Self::PrivateAddress => {
                "its address is private, and is not in allow_private for both the host and the tenant"
            }
            Self::MetadataAddress => "it is a cloud's metadata service, which no setting opens",
            Self::SpecialAddress => "its address is loopback, link-local, multicast or reserved",
            Self::HostAddress => "it is the host that the sandbox runs on",
            Self::DeniedRange => "its address is in a range that the operator denies",
            Self::InvalidName => "it is not a host name",
            Self::NameMismatch => "it was named in a connection to another host",
            Self::ProtocolNotAllowed => "only TCP passes, and on ports 80 and 443 only TLS, HTTP/1 and SSH",
            Self::SpoofedSource => "the packet's source was not the sandbox's address",
            Self::ConnectionLimit => "the sandbox had too many connections open (limits.egress_connections)",
            Self::ServerAway => "the server was not running",
        }
    }
}

/// Why an allowed connection failed.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Failure {
    NameNotFound,
    LookupFailed,
    ConnectionRefused,
    TimedOut,
    Unreachable,
    ProxyFailed,
    CertificateInvalid,
    TlsFailed,
    HttpInvalid,
    /// A secret's host answered in a form in which an echo of the secret could not be masked.
    ReplyUnreadable,
    /// The sandbox ended before all that it sent had been passed on.
    CutShort,
}

/// What was refused: a connection, a datagram, a lookup, or another packet.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    Tcp,
    Udp,
    Dns,
    Other,
}

macro_rules! shown_as_in_json {
    ($($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                self.serialize(formatter)
            }
        }
    )*};
}

shown_as_in_json!(Reason, Failure, Protocol);

/// Reasons and errors are text here, so that a client can read those of a later release.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Ledger {
    pub allowed: Vec<Allowed>,
    pub denied: Vec<Denied>,
    /// There were more destinations than are named.
    pub truncated: bool,
    /// The gateway or the daemon died, and took some of the record with it.
    pub incomplete: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(rename = "AllowedDestination")]
pub struct Allowed {
    pub host: String,
    pub port: Option<u16>,
    pub count: u64,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    /// How many of the connections failed, and the last one's [`Failure`].
    pub failed: u64,
    pub error: Option<String>,
    /// The names of those that were inserted.
    pub secrets: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(rename = "DeniedDestination")]
pub struct Denied {
    pub host: String,
    pub protocol: String,
    pub port: Option<u16>,
    pub count: u64,
    pub reason: String,
    /// The entry that the task could have asked for.
    pub allow: Option<String>,
}

impl Ledger {
    pub fn allowed(&mut self, host: &str, port: Option<u16>) -> &mut Allowed {
        let is_it = |row: &Allowed, host: &str, port| row.host == host && row.port == port;
        let new = |host, port| Allowed { host, port, ..Allowed::default() };
        row(&mut self.allowed, &mut self.truncated, (host, port), is_it, new)
    }

    pub fn deny(
        &mut self,
        host: &str,
        protocol: impl ToString,
        port: Option<u16>,
        reason: impl ToString,
        count: u64,
    ) -> &mut Denied {
        let kind = (sanitize(&protocol.to_string()), sanitize(&reason.to_string()));
        let is_it = |row: &Denied, host: &str, port| {
            row.host == host
                && row.port == port
                && (host == OTHERS || (&row.protocol, &row.reason) == (&kind.0, &kind.1))
        };
        let new = |host: String, port| {
            let (protocol, reason) =
                if host == OTHERS { (OTHERS.into(), OTHERS.into()) } else { kind.clone() };
            Denied { host, protocol, port, reason, ..Denied::default() }
        };
        let row = row(&mut self.denied, &mut self.truncated, (host, port), is_it, new);
        row.count = row.count.saturating_add(count);
        row
    }

    /// Merges `other` into this ledger. The result stays bounded and printable, whatever `other` holds.
    pub fn add(&mut self, other: Self) {
        for more in other.allowed {
            let row = self.allowed(&more.host, more.port);
            for (sum, part) in [
                (&mut row.count, more.count),
                (&mut row.bytes_sent, more.bytes_sent),
                (&mut row.bytes_received, more.bytes_received),
                (&mut row.failed, more.failed),
            ] {
                *sum = sum.saturating_add(part);
            }
            row.error = more.error.as_deref().map(sanitize).or(row.error.take());
            more.secrets.iter().for_each(|name| row.note_secret(name));
        }
        for more in other.denied {
            let row = self.deny(&more.host, more.protocol, more.port, more.reason, more.count);
            row.allow = more.allow.as_deref().map(sanitize).filter(|_| row.host != OTHERS);
        }
        self.truncated |= other.truncated;
        self.incomplete |= other.incomplete;
    }

    /// An estimate of the ledger's stored size.
    pub fn stored_bytes(&self) -> u64 {
        let hosts = self.allowed.iter().map(|row| &row.host).chain(self.denied.iter().map(|row| &row.host));
        hosts.map(|host| host.len() as u64 + 100).sum()
    }
}

impl Allowed {
    pub fn fail(&mut self, failure: Failure) {
        self.failed += 1;
        self.error = Some(failure.to_string());
    }

    pub fn note_secret(&mut self, name: &str) {
        let name = sanitize(name);
        if self.secrets.len() < MAX_SECRETS_IN_A_ROW && !self.secrets.contains(&name) {
            self.secrets.push(name);
        }
    }
}

fn row<'a, Row>(
    rows: &'a mut Vec<Row>,
    truncated: &mut bool,
    (host, port): (&str, Option<u16>),
    is_it: impl Fn(&Row, &str, Option<u16>) -> bool,
    new: impl FnOnce(String, Option<u16>) -> Row,
) -> &'a mut Row {
    let find = |host: &str, port| rows.iter().position(|row| is_it(row, host, port));
    let mut host = sanitize(host);
    let mut port = port;
    let mut found = find(&host, port);
    if found.is_none() && (rows.len() >= MAX_ROWS || host == OTHERS) {
        host = OTHERS.into();
        port = None;
        found = find(OTHERS, None);
        *truncated = true;
    }
    let index = found.unwrap_or_else(|| {
        rows.push(new(host, port));
        rows.len() - 1
    });
    &mut rows[index]
}

fn sanitize(text: &str) -> String {
    text.chars()
        .take(MAX_TEXT_CHARS)
        .map(|character| if character.is_ascii_graphic() { character } else { '?' })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_destinations_is_bounded_and_still_adds_up() {
        let mut sum = Ledger::default();
        for round in 0..3 {
            let mut part = Ledger::default();
            for number in 0..1000 {
                let host = format!("{round}-{number}\x1b{}", "x".repeat(999));
                part.allowed(&host, Some(443)).bytes_sent += 7;
                part.deny(&host, Protocol::Dns, None, format_args!("reason {number}"), 2);
            }
            sum.add(part);
        }
        assert_eq!((sum.allowed.len(), sum.denied.len(), sum.truncated), (MAX_ROWS + 1, MAX_ROWS + 1, true));
        assert_eq!(sum.allowed.iter().map(|row| row.bytes_sent).sum::<u64>(), 21_000);
        assert_eq!(sum.denied.iter().map(|row| row.count).sum::<u64>(), 6000);
        assert!(sum.allowed[0].host.starts_with("0-0?x") && sum.allowed[0].host.len() == MAX_TEXT_CHARS);
    }
}
