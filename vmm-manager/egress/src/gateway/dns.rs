//! The sandbox's DNS server. It forwards no query: an allowed name gets a synthetic address, and any other
//! gets NXDOMAIN.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::AsRawFd;

use embercell_types::egress::destination::{Host, Name};
use embercell_types::egress::ledger::{Protocol, Reason};
use hickory_proto::op::{Message, MessageType, Metadata, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, SockaddrIn, recvmsg, sendmsg};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{TcpStream, UdpSocket};

use super::sandbox::Sandbox;

/// A DNS question takes at most a fifth of this.
const MAX_QUERY_BYTES: usize = 1500;
const TTL_SECONDS: u32 = 60;

pub async fn serve_udp(socket: &UdpSocket, sandbox: &Sandbox) -> io::Result<()> {
    loop {
        socket.async_io(Interest::READABLE, || answer_datagram(socket, sandbox)).await?;
        tokio::task::coop::consume_budget().await;
        sandbox.lookups.acquire(1).await;
    }
}

/// Handles the queries that were still queued when the guest ended, so that they are recorded.
pub fn drain(socket: &UdpSocket, sandbox: &Sandbox) {
    let _ = (0..1024).try_for_each(|_| answer_datagram(socket, sandbox));
}

fn answer_datagram(socket: &UdpSocket, sandbox: &Sandbox) -> io::Result<()> {
    let mut query = [0; MAX_QUERY_BYTES];
    let mut space = nix::cmsg_space!(libc::in_pktinfo);
    let mut buffers = [IoSliceMut::new(&mut query)];
    let received =
        recvmsg::<SockaddrIn>(socket.as_raw_fd(), &mut buffers, Some(&mut space), MsgFlags::empty())?;
    let length = received.bytes;
    let asker = received.address;
    if let Some(ControlMessageOwned::Ipv4PacketInfo(mut info)) = received.cmsgs()?.next()
        && let Some(reply) = answer(&query[..length], sandbox)
    {
        // Reply from the address that the client sent to, because it ignores replies from any other.
        info.ipi_spec_dst = info.ipi_addr;
        info.ipi_ifindex = 0;
        let source = [ControlMessage::Ipv4PacketInfo(&info)];
        let _ =
            sendmsg(socket.as_raw_fd(), &[IoSlice::new(&reply)], &source, MsgFlags::empty(), asker.as_ref());
    }
    Ok(())
}

pub async fn serve_tcp(stream: &mut TcpStream, sandbox: &Sandbox) -> io::Result<()> {
    let mut buffer = [0; MAX_QUERY_BYTES];
    while let Ok(length) = stream.read_u16().await {
        sandbox.lookups.acquire(1).await;
        let query = buffer.get_mut(..length.into()).ok_or(io::ErrorKind::InvalidData)?;
        stream.read_exact(query).await?;
        let reply = answer(query, sandbox).ok_or(io::ErrorKind::InvalidData)?;
        stream.write_all(&[&(reply.len() as u16).to_be_bytes(), reply.as_slice()].concat()).await?;
    }
    super::socket::disable_reset_on_close(stream);
    Ok(())
}

pub fn answer(query: &[u8], sandbox: &Sandbox) -> Option<Vec<u8>> {
    let query =
        Message::from_vec(query).ok().filter(|query| query.metadata.message_type == MessageType::Query)?;
    let mut reply = Message::response(query.metadata.id, query.metadata.op_code);
    reply.metadata = Metadata::response_from_request(&query.metadata);
    reply.metadata.recursion_available = true;
    reply.metadata.response_code = match (query.metadata.op_code, query.queries.as_slice()) {
        (OpCode::Query, [question]) if question.query_class == DNSClass::IN => {
            reply.queries.push(question.clone());
            look_up(question, sandbox, &mut reply.answers)
        }
        _ => ResponseCode::NotImp,
    };
    reply.to_vec().ok()
}

fn look_up(question: &Query, sandbox: &Sandbox, answers: &mut Vec<Record>) -> ResponseCode {
    // `to_ascii` escapes a dot or a NUL inside a label, so such a name fails to parse below.
    let text = question.name.to_ascii();
    let allowed = text
        .parse::<Name>()
        .map_err(|_| Reason::InvalidName)
        .and_then(|name| sandbox.policy().rules.check_lookup(&Host::Name(name.clone())).map(|()| name));
    match (allowed, question.query_type) {
        // Programs make reverse lookups on their own and cope without an answer, so these are not recorded as
        // denied.
        (_, RecordType::PTR) => return ResponseCode::NXDomain,
        (Ok(name), RecordType::A) => {
            let address = RData::A(sandbox.address_for(&name).into());
            answers.push(Record::from_rdata(question.name.clone(), TTL_SECONDS, address));
        }
        (Ok(_), _) => {}
        (Err(reason), kind) => {
            // One lookup sends both an A and an AAAA query, so the AAAA query is not counted.
            let shown = text.strip_suffix('.').unwrap_or(&text).to_lowercase();
            sandbox.deny(shown, Protocol::Dns, None, reason, (kind != RecordType::AAAA).into());
            return ResponseCode::NXDomain;
        }
    }
    ResponseCode::NoError
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::wire::EgressPolicy;
    use embercell_types::egress::limits::Limits;
    use embercell_types::egress::rules::Ceiling;
    use embercell_types::egress::rules::RequestedEgress;
    use embercell_types::egress::rules::Rules;

    fn sandbox() -> Sandbox {
        let open = Ceiling { allow_internet: true, ..Ceiling::default() };
        let asked = RequestedEgress { allow: vec!["*.ok.test".parse().unwrap()], allow_internet: false };
        let limits = Limits {
            connections: 1,
            connections_per_second: 1,
            dns_queries_per_second: 1000,
            bytes_per_second: 1,
        };
        Sandbox::new(
            EgressPolicy {
                rules: Rules { host: open.clone(), tenant: open, asked },
                ..EgressPolicy::default()
            },
            &limits,
            vec![],
        )
    }

    fn query(labels: &[&[u8]]) -> Vec<u8> {
        let name = labels.iter().flat_map(|label| [&[label.len() as u8], *label].concat());
        [0, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0].into_iter().chain(name).chain([0, 0, 1, 0, 1]).collect()
    }

    #[test]
    fn a_name_is_judged_label_by_label() {
        let cases: [(&[&[u8]], bool); 7] = [
            (&[b"A", b"Ok", b"TEST"], true),
            (&[b"_a", b"b-c", b"ok", b"test"], true),
            (&[b"notok", b"test"], false),
            (&[b"a.ok", b"test"], false),
            (&[b"bad\0", b"ok", b"test"], false),
            (&[b"*", b"ok", b"test"], false),
            (&[], false),
        ];
        for (labels, resolves) in cases {
            let reply = Message::from_vec(&answer(&query(labels), &sandbox()).unwrap()).unwrap();
            assert_eq!((reply.metadata.id, reply.answers.len()), (7, resolves.into()), "{labels:?}");
            assert_eq!(reply.metadata.response_code == ResponseCode::NoError, resolves);
        }
    }

    proptest! {
        #[test]
        fn a_damaged_query_never_resolves_a_name_that_is_not_allowed(place in 0..27usize, byte: u8, length in 0..=27usize) {
            let sandbox = sandbox();
            let mut query = query(&[b"a", b"ok", b"test"]);
            query[place] = byte;
            answer(&query[..length], &sandbox);
            answer(&query, &sandbox);
            prop_assert!(sandbox.take_report().addresses.iter().all(|(_, name)| name.as_str().ends_with(".ok.test")));
        }
    }
}
