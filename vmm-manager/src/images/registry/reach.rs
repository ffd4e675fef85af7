//! Which addresses an import may connect to. It judges every hop, after the name has been looked up.

use std::net::IpAddr;

use embercell_policy::config::{Config, Mirror};
use embercell_types::egress::address::{Class, behind_nat64, classify};
use embercell_types::egress::destination::{Destination, Host};
use embercell_types::egress::entry::{Entry, Range};

pub struct Reach {
    is_operators: bool,
    allow_private: Vec<Entry>,
    deny: Vec<Range>,
    pub plain_http: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Verdict {
    Open,
    /// By an exception in `registries.allow_private`.
    Listed,
    Closed,
}

impl Reach {
    pub fn new(config: &Config, registry: &str, is_operators: bool) -> Self {
        Self {
            is_operators,
            allow_private: config.registries.allow_private.clone(),
            deny: config.egress.deny.clone(),
            plain_http: config.registries.hosts.get(registry).is_some_and(|host| host.plain_http),
        }
    }

    /// The operator has named the mirror, so it is as if `registries.allow_private` had it.
    pub fn for_mirror(config: &Config, mirror: &Mirror, host: &str, is_operators: bool) -> Self {
        let mut reach = Self::new(config, host, is_operators);
        reach.allow_private.extend(host.parse());
        reach.plain_http |= mirror.plain_http;
        reach
    }

    pub fn judge(&self, destination: &Destination, address: IpAddr, is_the_hosts: bool) -> Verdict {
        let by_address = Destination { host: Host::Address(address), port: destination.port };
        let covers =
            |entry: &Entry| [destination, &by_address].into_iter().any(|form| entry.covers(&form.into()));
        // The kernel would take an IPv4 address in IPv6's clothes for the one inside.
        let forms = [address, address.to_canonical(), behind_nat64(address).unwrap_or(address)];
        let is_denied = self.deny.iter().any(|Range(range)| forms.iter().any(|form| range.contains(form)));
        match classify(address) {
            _ if forms.into_iter().any(|form| classify(form) == Class::Metadata) => Verdict::Closed,
            _ if self.is_operators => Verdict::Open,
            _ if self.allow_private.iter().any(covers) => Verdict::Listed,
            Class::Public if !is_the_hosts && !is_denied => Verdict::Open,
            _ => Verdict::Closed,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_reaches_what_is_public_or_listed_and_nobody_reaches_metadata() {
        let config =
            "registries.allow_private = ['own.test:5000', '10.1.0.0/16']\negress.deny = ['203.0.113.66']";
        let config = Config::parse(config).unwrap();
        let judge = |is_operators, destination: &str, address: &str, is_the_hosts| {
            Reach::new(&config, "", is_operators).judge(
                &destination.parse().unwrap(),
                address.parse().unwrap(),
                is_the_hosts,
            )
        };
        for (destination, address, verdict) in [
            ("r.test:443", "203.0.113.10", Verdict::Open),
            ("r.test:443", "203.0.113.66", Verdict::Closed),
            ("r.test:443", "127.0.0.1", Verdict::Closed),
            ("r.test:443", "::ffff:10.2.0.1", Verdict::Closed),
            ("r.test:443", "10.1.0.1", Verdict::Listed),
            ("r.test:22", "10.1.0.1", Verdict::Closed),
            ("own.test:5000", "192.168.0.1", Verdict::Listed),
            ("own.test:5001", "192.168.0.1", Verdict::Closed),
        ] {
            assert_eq!(judge(false, destination, address, false), verdict, "{destination} {address}");
            assert_eq!(judge(true, destination, address, false), Verdict::Open);
        }
        assert_eq!(judge(false, "r.test:443", "203.0.113.10", true), Verdict::Closed);
        for address in ["169.254.169.254", "::ffff:169.254.169.254", "64:ff9b::a9fe:a9fe"] {
            assert_eq!(
                [true, false].map(|who| judge(who, "own.test:5000", address, false)),
                [Verdict::Closed; 2]
            );
        }
    }
}
