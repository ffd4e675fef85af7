//! Netfilter's netlink messages: a header, and attributes that nest.

use std::io::{self, Read};
use std::sync::Mutex;

use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Protocol, Socket, Type};

use crate::threads::lock;

const HEADER_BYTES: usize = 16;
/// After the header: the family, a version and a resource id.
const FAMILY_BYTES: usize = 4;
/// The kernel cuts a dump into parts of at most this size.
const REPLY_BYTES: usize = 32 << 10;
const NESTED: u16 = 1 << 15;

pub type Attributes = Vec<u8>;

/// `value` must be under 64 KiB.
pub fn bytes(kind: u16, value: &[u8]) -> Attributes {
    let mut attribute = [&(value.len() as u16 + 4).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    attribute.resize(attribute.len().next_multiple_of(4), 0);
    attribute
}

pub fn number(kind: u16, value: i32) -> Attributes {
    bytes(kind, &value.to_be_bytes())
}

pub fn text(kind: u16, value: &str) -> Attributes {
    bytes(kind, &[value.as_bytes(), &[0]].concat())
}

pub fn nested(kind: u16, parts: &[Attributes]) -> Attributes {
    bytes(kind | NESTED, &parts.concat())
}

/// The values of the attributes of one kind.
pub fn values(mut attributes: &[u8], wanted: u16) -> impl Iterator<Item = &[u8]> {
    let all = std::iter::from_fn(move || {
        let [a, b, c, d] = *attributes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let kind = u16::from_ne_bytes([c, d]);
        let value = attributes.get(4..length)?;
        attributes = attributes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((kind & !NESTED, value))
    });
    all.filter(move |(kind, _)| *kind == wanted).map(|(_, value)| value)
}

/// The first value along a path of nested kinds.
pub fn value_at<'a>(attributes: &'a [u8], path: &[u16]) -> Option<&'a [u8]> {
    path.iter().try_fold(attributes, |attributes, kind| values(attributes, *kind).next())
}

pub fn message(kind: i32, flags: i32, family: i32, attributes: &[Attributes]) -> Vec<u8> {
    let attributes = attributes.concat();
    let length = (HEADER_BYTES + FAMILY_BYTES + attributes.len()) as u32;
    let [kind, flags] = [kind, flags | libc::NLM_F_REQUEST].map(|field| (field as u16).to_ne_bytes());
    let family = [family as u8, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8];
    [&length.to_ne_bytes()[..], &kind, &flags, &[0; 8], &family, &attributes].concat()
}

/// A netlink socket, bound to the network namespace that it was opened in. The kernel answers during the
/// send, so no call waits.
pub struct Connection(Mutex<Socket>);

impl Connection {
    pub fn open() -> io::Result<Self> {
        let netfilter = Some(Protocol::from(libc::NETLINK_NETFILTER));
        Ok(Self(Mutex::new(Socket::new(
            Domain::from(libc::AF_NETLINK),
            Type::DGRAM.nonblocking(),
            netfilter,
        )?)))
    }

    /// Returns the attributes of each message in the answer, or its first error.
    pub fn exchange(&self, request: &[u8]) -> io::Result<Vec<Attributes>> {
        let socket = lock(&self.0);
        let mut buffer = vec![0; REPLY_BYTES];
        let mut answers = Vec::new();
        if request.len() > REPLY_BYTES {
            setsockopt(&*socket, sockopt::SndBufForce, &request.len())?;
        }
        socket.send(request)?;
        loop {
            let mut replies = match (&*socket).read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(answers),
                length => &buffer[..length?],
            };
            while let Some(&[a, b, c, d, e, f]) = replies.first_chunk() {
                let length = u32::from_ne_bytes([a, b, c, d]) as usize;
                let kind = u16::from_ne_bytes([e, f]);
                let body = replies.get(HEADER_BYTES..length).and_then(<[u8]>::split_first_chunk);
                let (start, attributes) = body.ok_or(io::ErrorKind::InvalidData)?;
                match (i32::from(kind), i32::from_ne_bytes(*start)) {
                    (libc::NLMSG_ERROR | libc::NLMSG_DONE, 0) => {}
                    (libc::NLMSG_ERROR | libc::NLMSG_DONE, code) => {
                        return Err(io::Error::from_raw_os_error(-code));
                    }
                    _ => answers.push(attributes.to_vec()),
                }
                replies = replies.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}
