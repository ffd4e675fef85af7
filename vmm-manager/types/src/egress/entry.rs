//! One line of an allowlist: a name, a wildcard or a range of addresses, with ports.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;

use super::destination::{Destination, Host, Name, Problem, parse_port, split_port};
use crate::text::spelled_as_text;

pub const WEB_PORTS: [u16; 2] = [80, 443];

#[derive(Debug, Clone, PartialEq)]
pub struct Entry {
    pub hosts: Hosts,
    pub ports: Ports,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Hosts {
    Exactly(Name),
    Under(Name),
    Range(Range),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Range(pub IpNet);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Ports {
    /// Ports 80 and 443, the default for an entry that names no port.
    Web,
    Span(u16, u16),
}

impl Entry {
    /// Whether this entry allows everything that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let within =
            |(first, last): (u16, u16)| self.ports.spans().any(|(low, high)| low <= first && last <= high);
        self.hosts.covers(&other.hosts) && other.ports.spans().all(within)
    }

    /// Splits the entry into one for each span of ports, because different entries of a list may cover
    /// different spans.
    pub fn parts(&self) -> impl Iterator<Item = Self> {
        self.ports
            .spans()
            .map(|(first, last)| Self { hosts: self.hosts.clone(), ports: Ports::Span(first, last) })
    }
}

impl Hosts {
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Under(parent), Self::Exactly(name)) => name.is_under(parent),
            (Self::Under(parent), Self::Under(name)) => name == parent || name.is_under(parent),
            (Self::Range(Range(outer)), Self::Range(Range(inner))) => outer.contains(inner),
            _ => self == other,
        }
    }
}

impl Ports {
    pub fn spans(self) -> impl Iterator<Item = (u16, u16)> {
        let spans = match self {
            Self::Web => WEB_PORTS.map(|port| Some((port, port))),
            Self::Span(first, last) => [Some((first, last)), None],
        };
        spans.into_iter().flatten()
    }
}

impl From<&Host> for Hosts {
    fn from(host: &Host) -> Self {
        match host {
            Host::Name(name) => Self::Exactly(name.clone()),
            Host::Address(address) => Self::Range(Range((*address).into())),
        }
    }
}

impl From<&Destination> for Entry {
    fn from(Destination { host, port }: &Destination) -> Self {
        Self { hosts: host.into(), ports: Ports::Span(*port, *port) }
    }
}

impl FromStr for Range {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let malformed = "is not an address, or a range such as 203.0.113.0/24";
        let (address, prefix) =
            text.split_once('/').map_or((text, None), |(address, bits)| (address, Some(bits)));
        // Use the standard parser, because ipnet's accepts leading zeros, which other programs read as octal.
        let address: IpAddr = address.parse().map_err(|_| malformed)?;
        let range = match prefix {
            Some(bits) => {
                bits.parse().ok().and_then(|bits| IpNet::new(address, bits).ok()).ok_or(malformed)?
            }
            None => address.into(),
        };
        if range == range.trunc() {
            Ok(Self(range))
        } else {
            Err("does not start at its range's first address")
        }
    }
}

impl FromStr for Entry {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let (hosts, ports) = split_port(text)?;
        let is_range = hosts.split('/').next().is_some_and(|start| start.parse::<IpAddr>().is_ok());
        let hosts = match hosts.strip_prefix("*.") {
            _ if is_range => Hosts::Range(hosts.parse()?),
            _ if hosts == "*" => return Err("would be everything; that is allow_internet"),
            _ if hosts.contains('/') => return Err("has a path; egress is allowed by host and port"),
            Some(parent) if !parent.contains('*') => Hosts::Under(parent.parse()?),
            _ if hosts.contains('*') => {
                return Err("has a `*` that is not a whole first label, as in *.example.com");
            }
            _ => Hosts::Exactly(hosts.parse()?),
        };
        let ports = match ports {
            None => Ports::Web,
            Some("*") => Ports::Span(1, u16::MAX),
            Some(span) => {
                let (first, last) = span.split_once('-').unwrap_or((span, span));
                Ports::Span(parse_port(first)?, parse_port(last)?)
            }
        };
        match ports {
            Ports::Span(first, last) if first > last => Err("has its ports in descending order"),
            _ => Ok(Self { hosts, ports }),
        }
    }
}

impl fmt::Display for Range {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let is_single = self.0.prefix_len() == self.0.max_prefix_len();
        if is_single { self.0.addr().fmt(formatter) } else { self.0.fmt(formatter) }
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.hosts {
            Hosts::Exactly(name) => write!(formatter, "{name}"),
            Hosts::Under(parent) => write!(formatter, "*.{parent}"),
            Hosts::Range(range @ Range(IpNet::V6(_))) => write!(formatter, "[{range}]"),
            Hosts::Range(range) => write!(formatter, "{range}"),
        }?;
        match self.ports {
            Ports::Web => Ok(()),
            Ports::Span(1, u16::MAX) => write!(formatter, ":*"),
            Ports::Span(first, last) if first == last => write!(formatter, ":{first}"),
            Ports::Span(first, last) => write!(formatter, ":{first}-{last}"),
        }
    }
}

spelled_as_text!(Entry, Range);

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn entry(text: &str) -> Entry {
        text.parse().unwrap()
    }

    #[test]
    fn an_entry_is_read_as_people_write_it() {
        for (written, kept) in [
            ("API.Example.COM.", "api.example.com"),
            ("*.example.org:443", "*.example.org:443"),
            ("203.0.113.0/24:5432", "203.0.113.0/24:5432"),
            ("203.0.113.7/32:8000-8100", "203.0.113.7:8000-8100"),
            ("db_1:1-65535", "db_1:*"),
            ("fd12::/64", "[fd12::/64]"),
            ("[fd12::1]:22", "[fd12::1]:22"),
        ] {
            assert_eq!(entry(written).to_string(), kept);
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (written, problem) in [
            ("https://example.com", "URL"),
            ("example.com/simple", "path"),
            ("*", "allow_internet"),
            ("*example.com", "first label"),
            ("*.*.com", "first label"),
            ("bücher.example", "xn--"),
            ("", "host name"),
            (" example.com", "host name"),
            ("a..b", "host name"),
            ("ok.test\0.bad.test", "host name"),
            ("127.1", "four decimal"),
            ("0x7f000001", "four decimal"),
            ("010.0.0.1", "four decimal"),
            ("203.0.113.7/24", "first address"),
            ("203.0.113.0/33", "range"),
            ("example.com:", "port"),
            ("example.com:0", "port"),
            ("example.com:65536", "port"),
            ("example.com:9-1", "descending"),
        ] {
            assert!(written.parse::<Entry>().unwrap_err().contains(problem), "{written}");
        }
    }

    #[test]
    fn an_entry_covers_only_what_lies_within_it() {
        for (outer, inner, covers) in [
            ("*.ok.test", "a.ok.test", true),
            ("*.ok.test", "a.b.ok.test:443", true),
            ("*.ok.test", "*.b.ok.test", true),
            ("*.ok.test", "ok.test", false),
            ("*.ok.test", "notok.test", false),
            ("*.ok.test", "a.ok.test.bad.test", false),
            ("*.ok.test", "*.test", false),
            ("ok.test", "*.ok.test", false),
            ("ok.test", "ok.test:81", false),
            ("ok.test", "ok.test:80-443", false),
            ("ok.test:443", "ok.test", false),
            ("ok.test:*", "ok.test", true),
            ("203.0.113.0/24", "203.0.113.128/25", true),
            ("203.0.113.0/24", "203.0.112.0/23", false),
        ] {
            assert_eq!(entry(outer).covers(&entry(inner)), covers, "{outer} {inner}");
        }
    }

    proptest! {
        #[test]
        fn whatever_parses_is_stored_and_read_back_the_same(text in r"(\*\.|\[)?[a-fx0-9.:/\-\]]{0,14}|\PC{0,8}") {
            if let Ok(parsed) = text.parse::<Entry>() {
                prop_assert_eq!(entry(&parsed.to_string()), parsed);
            }
        }
    }
}
