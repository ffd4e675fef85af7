//! The packet rules. They know nothing of a task, so they can be loaded before there is one.

use std::io;
use std::net::Ipv4Addr;

use embercell_egress::synthetic_addresses;
use embercell_protocol::network::{DNS_PORT, GATEWAY, GUEST, PREFIX};
use embercell_sys::netlink::Connection;
use embercell_sys::nftables::Field::{Destination, IcmpType, NoPort, Port, Protocol, Source};
use embercell_sys::nftables::{self, Batch, accept, count_in, discard, go_to, hand_to, reject, reset};
use embercell_types::egress::address::{self, Class};
use embercell_types::egress::entry::{Hosts, Range};
use embercell_types::egress::ledger::{self, Reason};
use embercell_types::egress::rules::Ceiling;
use ipnet::{IpNet, Ipv4Net};

const FROM_GUEST: &str = "from_guest";
const RELAY: &str = "relay";
const REFUSE: &str = "refuse";

const CLOSED: &str = "closed";
const PRIVATE: &str = "private";
const REJECTED: &str = "rejected";
const SPOOFED: &str = "spoofed";

const LINK: Ipv4Net = Ipv4Net::new_assert(GATEWAY, PREFIX);

const TCP: u8 = libc::IPPROTO_TCP as u8;
const UDP: u8 = libc::IPPROTO_UDP as u8;
const ICMP_UNREACHABLE: u8 = 3;

pub struct Ruleset {
    connection: Connection,
    host_addresses: Vec<Ipv4Addr>,
    denied: Vec<Ipv4Net>,
}

pub struct Rejections {
    pub rows: Vec<Rejected>,
    /// Further destinations were rejected too, and not counted.
    pub is_full: bool,
}

pub struct Rejected {
    pub address: Ipv4Addr,
    pub protocol: ledger::Protocol,
    pub port: Option<u16>,
    pub reason: Reason,
    pub packets: u64,
}

fn ipv4_only(ranges: impl IntoIterator<Item = IpNet>) -> Vec<Ipv4Net> {
    ranges
        .into_iter()
        .filter_map(|range| if let IpNet::V4(range) = range { Some(range) } else { None })
        .collect()
}

impl Ruleset {
    /// Opens the rules that are in the calling thread's namespace already.
    pub fn open(ceiling: &Ceiling, host_addresses: Vec<Ipv4Addr>) -> io::Result<Self> {
        let denied = ipv4_only(ceiling.deny.iter().map(|Range(range)| *range));
        Ok(Self { connection: Connection::open()?, host_addresses, denied })
    }

    /// Loads the rules into the calling thread's namespace.
    pub fn load(ceiling: &Ceiling, host_addresses: Vec<Ipv4Addr>, relay_port: u16) -> io::Result<Self> {
        let rules = Self::open(ceiling, host_addresses)?;
        let mut closed = ipv4_only([address::METADATA, address::SPECIAL].concat());
        closed.extend(
            rules.host_addresses.iter().copied().map(Ipv4Net::from).chain(rules.denied.iter().copied()),
        );
        let [tcp, udp, icmp] = [TCP, UDP, libc::IPPROTO_ICMP as u8].map(|number| Protocol.is(&[number]));
        let to =
            |range: Ipv4Net| Destination.is_between(&range.network().octets(), &range.broadcast().octets());
        let dns = Port.is(&DNS_PORT.to_be_bytes());

        let mut batch = Batch::default();
        batch.table(libc::NFPROTO_IPV6, FROM_GUEST);
        batch.table(libc::NFPROTO_IPV4, FROM_GUEST);
        [RELAY, REFUSE].into_iter().for_each(|name| batch.chain(name));
        batch.set_of_ranges(CLOSED, &closed);
        batch.set_of_ranges(PRIVATE, &ipv4_only(address::PRIVATE.to_vec()));
        batch.counting_set(REJECTED, &[Destination, Protocol, Port], ledger::MAX_ROWS);
        batch.counting_set(SPOOFED, &[Destination], ledger::MAX_ROWS);

        batch.rule(FROM_GUEST, &[Source.is_not(&GUEST.octets()), count_in(SPOOFED, &[Destination])]);
        batch.rule(FROM_GUEST, &[Source.is_not(&GUEST.octets()), discard()]);
        batch.rule(FROM_GUEST, &[Destination.is(&GATEWAY.octets()), dns.clone(), go_to(RELAY)]);
        batch.rule(FROM_GUEST, &[to(LINK), go_to(REFUSE)]);
        batch.rule(FROM_GUEST, &[to(synthetic_addresses::RANGE), go_to(RELAY)]);
        batch.rule(FROM_GUEST, &[Destination.is_in(CLOSED), go_to(REFUSE)]);
        for entry in &ceiling.allow_private {
            let Hosts::Range(Range(IpNet::V4(range))) = entry.hosts else { continue };
            for (first, last) in entry.ports.spans() {
                let ports = Port.is_between(&first.to_be_bytes(), &last.to_be_bytes());
                batch.rule(FROM_GUEST, &[to(range), tcp.clone(), ports, go_to(RELAY)]);
            }
        }
        batch.rule(FROM_GUEST, &[Destination.is_in(PRIVATE), go_to(REFUSE)]);
        batch.rule(FROM_GUEST, &[go_to(RELAY)]);

        batch.rule(RELAY, &[tcp.clone(), hand_to(GATEWAY, relay_port), accept()]);
        batch.rule(RELAY, &[udp.clone(), dns, accept()]);
        batch.rule(RELAY, &[go_to(REFUSE)]);

        // The guest's own answer to a late DNS reply is no attempt to reach anything.
        batch.rule(REFUSE, &[icmp, IcmpType.is(&[ICMP_UNREACHABLE]), discard()]);
        batch.rule(REFUSE, &[tcp.clone(), count_in(REJECTED, &[Destination, Protocol, Port]), reset()]);
        batch.rule(REFUSE, &[tcp, reset()]);
        batch.rule(REFUSE, &[udp, count_in(REJECTED, &[Destination, Protocol, Port]), reject()]);
        batch.rule(REFUSE, &[count_in(REJECTED, &[Destination, Protocol, NoPort]), reject()]);
        batch.rule(REFUSE, &[reject()]);

        batch.commit(&rules.connection).map(|()| rules)
    }

    pub fn rejections(&self) -> io::Result<Rejections> {
        let sets =
            [nftables::counts(&self.connection, REJECTED)?, nftables::counts(&self.connection, SPOOFED)?];
        let read = |(key, packets): &(Vec<u8>, u64)| {
            let address = Ipv4Addr::from(*key.first_chunk::<4>()?);
            let (number, port, reason) = match key[4..] {
                [number, _, _, _, high, low, ..] => {
                    (number, u16::from_be_bytes([high, low]), self.reason(address, number))
                }
                _ => (0, 0, Reason::SpoofedSource),
            };
            let (protocol, port) = match number {
                TCP => (ledger::Protocol::Tcp, Some(port)),
                UDP => (ledger::Protocol::Udp, Some(port)),
                _ => (ledger::Protocol::Other, None),
            };
            Some(Rejected { address, protocol, port, reason, packets: *packets })
        };
        let mut rows: Vec<_> = sets.iter().flatten().filter_map(read).collect();
        rows.sort_by_key(|row| (row.address, row.port));
        Ok(Rejections { rows, is_full: sets.iter().any(|set| set.len() >= ledger::MAX_ROWS) })
    }

    fn reason(&self, address: Ipv4Addr, protocol: u8) -> Reason {
        let is_synthetic = synthetic_addresses::RANGE.contains(&address) && !LINK.contains(&address);
        match address::classify(address.into()) {
            // TCP that the rules would hand over is refused only while no socket takes it.
            _ if protocol == TCP && is_synthetic => Reason::ServerAway,
            Class::Metadata => Reason::MetadataAddress,
            Class::Special if protocol == TCP || !synthetic_addresses::RANGE.contains(&address) => {
                Reason::SpecialAddress
            }
            _ if self.host_addresses.contains(&address) => Reason::HostAddress,
            _ if self.denied.iter().any(|range| range.contains(&address)) => Reason::DeniedRange,
            Class::Private => Reason::PrivateAddress,
            _ if protocol == TCP => Reason::ServerAway,
            _ => Reason::ProtocolNotAllowed,
        }
    }
}
