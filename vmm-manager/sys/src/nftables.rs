//! The few nftables objects that the rules use. The numbers are those of `linux/netfilter/nf_tables.h`.
//!
//! The `nft` program would cost each sandbox a process, and no permissively licensed crate has `tproxy`.

use std::io;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

use crate::netlink::{self, Attributes, Connection, bytes, nested, number, text};

const TABLE: &str = "embercell";
const IP: i32 = libc::NFPROTO_IPV4;
/// Set elements are sent in groups, because a netlink attribute must be under 64 KiB.
const ELEMENTS_IN_A_MESSAGE: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
pub enum Field {
    Source,
    Destination,
    Protocol,
    Port,
    IcmpType,
    /// A zero that takes the port's place in a key, for a protocol that has no ports.
    NoPort,
}

/// A part of a rule.
#[derive(Clone)]
pub struct Clause(Attributes);

fn expression(name: &str, data: &[Attributes]) -> Attributes {
    nested(1, &[text(1, name), nested(2, data)])
}

fn constant(kind: u16, value: &[u8]) -> Attributes {
    nested(kind, &[bytes(1, value)])
}

fn register(index: usize) -> i32 {
    libc::NFT_REG32_00 + index as i32
}

fn load_constant(index: usize, value: &[u8]) -> Attributes {
    expression("immediate", &[number(1, register(index)), constant(2, value)])
}

impl Field {
    fn load(self, index: usize) -> Attributes {
        let target = number(1, register(index));
        let (base, offset, length) = match self {
            Self::Protocol => return expression("meta", &[target, number(2, libc::NFT_META_L4PROTO)]),
            Self::NoPort => return load_constant(index, &[0, 0]),
            Self::Source => (libc::NFT_PAYLOAD_NETWORK_HEADER, 12, 4),
            Self::Destination => (libc::NFT_PAYLOAD_NETWORK_HEADER, 16, 4),
            Self::Port => (libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2),
            Self::IcmpType => (libc::NFT_PAYLOAD_TRANSPORT_HEADER, 0, 1),
        };
        expression("payload", &[target, number(2, base), number(3, offset), number(4, length)])
    }

    /// The kernel ignores the data type, but `nft list` uses it for formatting.
    fn data_type(self) -> i32 {
        match self {
            Self::Source | Self::Destination => 7,
            Self::Protocol => 12,
            Self::Port | Self::NoPort => 13,
            Self::IcmpType => 14,
        }
    }

    fn tested_by(self, name: &str, data: &[Attributes]) -> Clause {
        Clause([self.load(0), expression(name, data)].concat())
    }

    fn compare(self, operator: i32, value: &[u8]) -> Clause {
        self.tested_by("cmp", &[number(1, register(0)), number(2, operator), constant(3, value)])
    }

    pub fn is(self, value: &[u8]) -> Clause {
        self.compare(libc::NFT_CMP_EQ, value)
    }

    pub fn is_not(self, value: &[u8]) -> Clause {
        self.compare(libc::NFT_CMP_NEQ, value)
    }

    pub fn is_between(self, first: &[u8], last: &[u8]) -> Clause {
        if first == last {
            return self.is(first);
        }
        let operator = number(2, libc::NFT_RANGE_EQ);
        self.tested_by("range", &[number(1, register(0)), operator, constant(3, first), constant(4, last)])
    }

    pub fn is_in(self, set: &str) -> Clause {
        self.tested_by("lookup", &[text(1, set), number(2, register(0))])
    }
}

fn verdict(parts: &[Attributes]) -> Clause {
    Clause(expression("immediate", &[number(1, libc::NFT_REG_VERDICT), nested(2, &[nested(2, parts)])]))
}

pub fn accept() -> Clause {
    verdict(&[number(1, libc::NF_ACCEPT)])
}

pub fn discard() -> Clause {
    verdict(&[number(1, libc::NF_DROP)])
}

pub fn go_to(chain: &str) -> Clause {
    verdict(&[number(1, libc::NFT_GOTO), text(2, chain)])
}

pub fn reset() -> Clause {
    Clause(expression("reject", &[number(1, libc::NFT_REJECT_TCP_RST)]))
}

/// Rejects the packet with ICMP's "port unreachable".
pub fn reject() -> Clause {
    Clause(expression("reject", &[number(1, libc::NFT_REJECT_ICMP_UNREACH), bytes(2, &[3])]))
}

/// Gives the packet to a transparent socket, unchanged. With no such socket, the rule does not match.
pub fn hand_to(address: Ipv4Addr, port: u16) -> Clause {
    let tproxy = expression("tproxy", &[number(1, IP), number(2, register(0)), number(3, register(1))]);
    Clause([load_constant(0, &address.octets()), load_constant(1, &port.to_be_bytes()), tproxy].concat())
}

/// Counts the packet under its key. If the set is full, the rule does not match.
pub fn count_in(set: &str, key: &[Field]) -> Clause {
    let loads = key.iter().enumerate().flat_map(|(index, field)| field.load(index));
    let counter = nested(7, &[text(1, "counter"), nested(2, &[])]);
    let add = expression(
        "dynset",
        &[text(1, set), number(3, libc::NFT_DYNSET_OP_ADD), number(4, register(0)), counter],
    );
    Clause(loads.chain(add).collect())
}

fn request(kind: i32, flags: i32, family: i32, attributes: &[Attributes]) -> Vec<u8> {
    let attributes = [text(1, TABLE), attributes.concat()];
    netlink::message(libc::NFNL_SUBSYS_NFTABLES << 8 | kind, flags, family, &attributes)
}

/// A list of changes that the kernel applies atomically.
#[derive(Default)]
pub struct Batch(Vec<Vec<u8>>);

impl Batch {
    fn add(&mut self, kind: i32, family: i32, attributes: &[Attributes]) {
        let append = if kind == libc::NFT_MSG_NEWRULE { libc::NLM_F_APPEND } else { 0 };
        self.0.push(request(kind, libc::NLM_F_CREATE | append, family, attributes));
    }

    /// A table with a chain that sees each packet before it is routed, and drops what no rule accepts.
    pub fn table(&mut self, family: i32, chain: &str) {
        self.add(libc::NFT_MSG_NEWTABLE, family, &[]);
        let hook = nested(4, &[number(1, libc::NF_INET_PRE_ROUTING), number(2, libc::NF_IP_PRI_MANGLE)]);
        self.add(
            libc::NFT_MSG_NEWCHAIN,
            family,
            &[text(3, chain), hook, number(5, libc::NF_DROP), text(7, "filter")],
        );
    }

    pub fn chain(&mut self, name: &str) {
        self.add(libc::NFT_MSG_NEWCHAIN, IP, &[text(3, name)]);
    }

    pub fn rule(&mut self, chain: &str, clauses: &[Clause]) {
        let expressions: Vec<_> = clauses.iter().map(|clause| clause.0.clone()).collect();
        self.add(libc::NFT_MSG_NEWRULE, IP, &[text(2, chain), nested(4, &expressions)]);
    }

    fn set(&mut self, name: &str, flags: i32, key: &[Field], description: Attributes) {
        let data_type = key.iter().fold(0, |types, field| types << 6 | field.data_type());
        let length = number(5, 4 * key.len() as i32);
        let id = number(10, self.0.len() as i32);
        self.add(
            libc::NFT_MSG_NEWSET,
            IP,
            &[text(2, name), number(3, flags), number(4, data_type), length, id, description],
        );
    }

    /// Adds a set of at most `size` keys, which [`count_in`] fills.
    pub fn counting_set(&mut self, name: &str, key: &[Field], size: usize) {
        self.set(name, libc::NFT_SET_EVAL, key, nested(9, &[number(1, size as i32)]));
    }

    pub fn set_of_ranges(&mut self, name: &str, ranges: &Vec<Ipv4Net>) {
        self.set(name, libc::NFT_SET_INTERVAL, &[Field::Destination], Vec::new());
        // The kernel refuses ranges that overlap. Each range is sent as its first address and the address
        // after its last.
        let elements = Ipv4Net::aggregate(ranges).into_iter().flat_map(|range| {
            let after = range
                .broadcast()
                .to_bits()
                .checked_add(1)
                .map(|after| (after, libc::NFT_SET_ELEM_INTERVAL_END));
            [(range.network().to_bits(), 0)].into_iter().chain(after)
        });
        let elements: Vec<_> = elements
            .map(|(key, flags)| nested(1, &[constant(1, &key.to_be_bytes()), number(3, flags)]))
            .collect();
        for some in elements.chunks(ELEMENTS_IN_A_MESSAGE) {
            self.add(libc::NFT_MSG_NEWSETELEM, IP, &[text(2, name), nested(3, some)]);
        }
    }

    pub fn commit(self, connection: &Connection) -> io::Result<()> {
        let [begin, end] = [libc::NFNL_MSG_BATCH_BEGIN, libc::NFNL_MSG_BATCH_END]
            .map(|kind| netlink::message(kind, 0, 0, &[]));
        connection.exchange(&[begin, self.0.concat(), end].concat()).map(drop)
    }
}

/// Returns each key of a counting set with its packet count. Each field of a key takes four bytes.
pub fn counts(connection: &Connection, set: &str) -> io::Result<Vec<(Vec<u8>, u64)>> {
    let answers =
        connection.exchange(&request(libc::NFT_MSG_GETSETELEM, libc::NLM_F_DUMP, IP, &[text(2, set)]))?;
    let lists = answers.iter().flat_map(|answer| netlink::values(answer, 3));
    let read = |element| {
        let packets = netlink::value_at(element, &[7, 2, 2])?.try_into().ok()?;
        Some((netlink::value_at(element, &[1, 1])?.to_vec(), u64::from_be_bytes(packets)))
    };
    let counts: Option<_> = lists.flat_map(|list| netlink::values(list, 1)).map(read).collect();
    counts.ok_or(io::ErrorKind::InvalidData.into())
}
