//! Checks each request and re-encodes its head, so that the server cannot see a header that the gateway
//! missed.

use std::io;

use embercell_types::egress::destination::split_port;
use embercell_types::egress::ledger::Reason;
use httparse::Request;
use memchr::memmem;
use tokio::sync::{mpsc, oneshot};

use super::exchange::{Exchange, Expected};
use super::framing::{self, Framing, MAX_HEADERS, invalid, values, write_header};
use super::inject;
use super::mask::Mask;
use crate::gateway::relay::{self, ALL, Reader, Writer};

pub async fn pass(
    exchange: Exchange<'_>,
    guest: &mut impl Reader,
    server: &mut impl Writer,
    expect: mpsc::Sender<Expected>,
) -> io::Result<()> {
    loop {
        let mut head = Vec::new();
        if !framing::read_head(guest, &mut head).await? {
            return Ok(());
        }
        let Checked { head, framing, offers_upgrade, mut expected } = check(exchange, &head)?;
        let (upgrade, switched) = oneshot::channel();
        expected.upgrade = offers_upgrade.then_some(upgrade);
        // The receiver is gone if a response could not be parsed.
        let _ = expect.send(expected).await;
        relay::send(server, &head).await?;
        framing::pass_body(guest, server, framing, &mut Mask::default(), None).await?;

        // The bytes that follow are parsed as requests, unless the server agrees to switch protocols.
        let closed = async {
            match relay::next(guest).await? {
                [] => Ok(()),
                _ => std::future::pending().await,
            }
        };
        let has_switched = tokio::select! {
            biased;
            switched = switched => switched.is_ok(),
            closed = closed => return closed,
        };
        if has_switched {
            return relay::pump(guest, server, ALL, None).await.map(drop);
        }
    }
}

struct Checked {
    head: Vec<u8>,
    framing: Framing,
    offers_upgrade: bool,
    expected: Expected,
}

fn check(exchange: Exchange, bytes: &[u8]) -> io::Result<Checked> {
    let mut headers = vec![httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = Request::new(&mut headers);
    let is_whole = request.parse(bytes) == Ok(httparse::Status::Complete(bytes.len()));
    let (true, Some(method), Some(target), Some(minor)) =
        (is_whole, request.method, request.path, request.version)
    else {
        return Err(invalid());
    };
    if !is_for_this_host(exchange, method, target, &values(request.headers, "host")) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let framing = Framing::of(request.headers, Framing::Length(0))?;
    // An HTTP/1.0 server knows no chunks, and would read them as the next request.
    if framing == Framing::Chunked && minor == 0 {
        return Err(invalid());
    }

    let mut fields: Vec<_> =
        request.headers.iter().map(|header| (header.name, header.value.to_vec())).collect();
    let is_upgrade = |name: &str| name.eq_ignore_ascii_case("upgrade");
    // Where secrets are inserted, allow only an upgrade to WebSocket, because the gateway can mask no other
    // protocol.
    let is_unmasked = |offer: &[u8]| exchange.is_terminated && !offer.eq_ignore_ascii_case(b"websocket");
    fields.retain(|(name, offer)| !(is_upgrade(name) && (hides_requests(offer) || is_unmasked(offer))));
    let masked = if exchange.is_terminated { inject::secrets(&mut fields, exchange) } else { Vec::new() };
    let mut head = format!("{method} {target} HTTP/1.{minor}\r\n").into_bytes();
    fields.iter().for_each(|(name, value)| write_header(&mut head, name, value));
    head.extend(b"\r\n");
    let expected = Expected { is_head: method == "HEAD", knows_chunks: minor > 0, upgrade: None, masked };
    Ok(Checked { head, framing, offers_upgrade: fields.iter().any(|(name, _)| is_upgrade(name)), expected })
}

/// Whether the upgrade would let the client name hosts where the gateway cannot check them. Removing the
/// offer is harmless, because a server may decline it anyway.
fn hides_requests(offer: &[u8]) -> bool {
    [&b"h2"[..], b"http/", b"tls/"]
        .iter()
        .any(|name| memmem::find(&offer.to_ascii_lowercase(), name).is_some())
}

fn is_for_this_host(
    Exchange { destination, sandbox, is_terminated, .. }: Exchange,
    method: &str,
    target: &str,
    hosts: &[&[u8]],
) -> bool {
    let allows_name = |named: &str| {
        let is_port = |port: &str| port.bytes().all(|byte| byte.is_ascii_digit());
        let split = split_port(named).ok().filter(|(_, port)| port.is_none_or(is_port));
        sandbox.allows_name(destination, split.map_or(named, |(host, _)| host))
    };
    let in_target = (!target.starts_with('/') && target != "*").then(|| {
        let rest =
            ["http://", "https://"].iter().find_map(|scheme| target.strip_prefix(scheme)).unwrap_or(target);
        rest.split(['/', '?']).next().unwrap_or(rest)
    });
    if !hosts.iter().all(|host| allows_name(&String::from_utf8_lossy(host)))
        || !in_target.is_none_or(allows_name)
    {
        return false;
    }
    // With no Host, a shared server would hand the secret to whichever site is its default.
    let is_plain =
        !method.eq_ignore_ascii_case("CONNECT") && hosts.len() <= 1 && !(is_terminated && hosts.is_empty());
    if !is_plain {
        sandbox.refuse(destination, Reason::ProtocolNotAllowed);
    }
    is_plain
}
