//! The egress rules. They are pure functions, shared by admission, the gateway and `egress check`.

use std::net::IpAddr;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::address::{self, Class};
use super::destination::{Destination, Host};
use super::entry::{Entry, Hosts, Ports, Range};
use super::ledger::Reason;

/// The most that a task may ask for.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Ceiling {
    pub allow: Vec<Entry>,
    pub allow_internet: bool,
    /// Exceptions to the ban on private addresses: names that may resolve to one, and private ranges.
    pub allow_private: Vec<Entry>,
    pub deny: Vec<Range>,
}

/// What a task asked for.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RequestedEgress {
    pub allow: Vec<Entry>,
    pub allow_internet: bool,
}

/// The host's ceiling, the tenant's ceiling and the task's request. A connection must pass all three.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Rules {
    pub host: Ceiling,
    pub tenant: Ceiling,
    pub asked: RequestedEgress,
}

pub fn covering<'a>(entries: &'a [Entry], entry: &Entry) -> Option<&'a Entry> {
    entries.iter().find(|outer| outer.covers(entry))
}

/// Returns whether the class is private, or an error for the classes that no setting can allow.
fn is_private(class: Class) -> Result<bool, Reason> {
    match class {
        Class::Metadata => Err(Reason::MetadataAddress),
        Class::Special => Err(Reason::SpecialAddress),
        class => Ok(class == Class::Private),
    }
}

fn require(holds: bool, reason: Reason) -> Result<(), Reason> {
    if holds { Ok(()) } else { Err(reason) }
}

impl Ceiling {
    /// Checks that a task may ask for `entry`. Admitting a wide range does not open the blocked addresses
    /// inside it.
    pub fn admits(&self, entry: &Entry) -> Result<(), Reason> {
        let mut private = false;
        if let Hosts::Range(Range(range)) = entry.hosts {
            private = is_private(address::classify_range(range))?;
            require(!self.denies(range), Reason::DeniedRange)?;
        }
        entry.parts().try_for_each(|part| match covering(&self.allow_private, &part) {
            Some(_) => Ok(()),
            None if private => Err(Reason::PrivateAddress),
            None => {
                require(self.allow_internet || covering(&self.allow, &part).is_some(), Reason::BeyondCeiling)
            }
        })
    }

    fn denies(&self, range: IpNet) -> bool {
        self.deny.iter().any(|Range(denied)| denied.contains(&range))
    }

    fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.allow.iter().chain(&self.allow_private)
    }

    /// Entries that could never do what they say, each with its list's name.
    pub fn mistakes(&self) -> impl Iterator<Item = (&'static str, String)> {
        let lists = [("allow", &self.allow, false), ("allow_private", &self.allow_private, true)];
        lists.into_iter().flat_map(|(list, entries, for_private)| {
            entries.iter().filter_map(move |entry| {
                let Hosts::Range(Range(range)) = entry.hosts else { return None };
                let problem = match is_private(address::classify_range(range)) {
                    Err(reason) => format!("can never be reached: {}", reason.explanation()),
                    Ok(true) if !for_private => "is private; list it under allow_private".into(),
                    Ok(false) if for_private => {
                        "does not lie within a private range; list it under allow".into()
                    }
                    Ok(false) if range.addr().is_ipv6() => {
                        "is IPv6, which sandboxes reach by name only".into()
                    }
                    Ok(_) => return None,
                };
                Some((list, format!("{entry} {problem}")))
            })
        })
    }
}

impl Rules {
    fn ceilings(&self) -> [&Ceiling; 2] {
        [&self.host, &self.tenant]
    }

    pub fn admits(&self, entry: &Entry) -> Result<(), Reason> {
        self.ceilings().iter().try_for_each(|ceiling| ceiling.admits(entry))
    }

    /// Checks that a name may be looked up, which it may if it is reachable on some port.
    pub fn check_lookup(&self, host: &Host) -> Result<(), Reason> {
        let hosts = Hosts::from(host);
        let names = |entry: &Entry| entry.hosts.covers(&hosts);
        let is_open = |ceiling: &&Ceiling| ceiling.allow_internet || ceiling.entries().any(names);
        require(self.ceilings().iter().all(is_open), Reason::BeyondCeiling)?;
        require(self.asked.allow_internet || self.asked.allow.iter().any(names), Reason::NotRequested)
    }

    /// Checks everything that can be decided before the destination's name is resolved.
    pub fn check(&self, destination: &Destination) -> Result<(), Reason> {
        let entry = Entry::from(destination);
        self.admits(&entry)?;
        require(
            self.asked.allow_internet || covering(&self.asked.allow, &entry).is_some(),
            Reason::NotRequested,
        )
    }

    /// Whether `destination`, which has passed [`Self::check`], may be reached at `address`.
    pub fn check_address(&self, destination: &Destination, address: IpAddr) -> Result<(), Reason> {
        let private = is_private(address::classify(address))?;
        for form in [address].into_iter().chain(address::behind_nat64(address)) {
            require(!self.ceilings().iter().any(|ceiling| ceiling.denies(form.into())), Reason::DeniedRange)?;
        }
        // A private exception applies only if the task asked for it, by name or by range.
        let by_address = Destination { host: Host::Address(address), port: destination.port };
        let [as_named, by_address] = [destination, &by_address].map(Entry::from);
        let is_excepted =
            |entry| self.ceilings().iter().all(|ceiling| covering(&ceiling.allow_private, entry).is_some());
        let is_open = |entry| is_excepted(entry) && covering(&self.asked.allow, entry).is_some();
        let reason = if is_excepted(&as_named) { Reason::NotRequested } else { Reason::PrivateAddress };
        require(!private || is_open(&as_named) || is_open(&by_address), reason)
    }

    /// Suggests an entry that the task could ask for to reach `host`. A refused lookup has no port, so the
    /// web ports and those in the ceilings are tried.
    pub fn suggest(&self, host: &Host, port: Option<u16>) -> Option<Entry> {
        let hosts = Hosts::from(host);
        let listed =
            self.ceilings().into_iter().flat_map(Ceiling::entries).filter(|entry| entry.hosts.covers(&hosts));
        let guesses: Vec<Ports> = match port {
            Some(port) => vec![Ports::Span(port, port)],
            None => [Ports::Web].into_iter().chain(listed.map(|entry| entry.ports)).collect(),
        };
        guesses
            .into_iter()
            .map(|ports| Entry { hosts: hosts.clone(), ports })
            .find(|entry| self.admits(entry).is_ok())
    }
}

#[cfg(test)]
mod tests;
