//! Serves one TCP connection of a sandbox: checks the rules, connects, detects the protocol and forwards the
//! traffic.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use embercell_protocol::network::DNS_PORT;
use embercell_types::egress::destination::{Destination, Host};
use embercell_types::egress::entry::WEB_PORTS;
use embercell_types::egress::ledger::{Failure, Reason};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::buffers::Buffers;
use super::guest::Guest;
use super::http::Exchange;
use super::memory::Reservation;
use super::opening::{self, Opening};
use super::sandbox::Sandbox;
use super::server::{self, Server};
use super::splice::Splice;
use super::upstream::Upstream;
use super::{dns, relay, socket, tls};

/// How long to hold back bytes that could still turn out to be TLS or HTTP. The client may send no more until
/// the server answers.
const HOLD_BACK: Duration = Duration::from_millis(250);
/// The most reads that a client's first message may take. It is parsed again after each, so one byte at a
/// time would be costly.
const MAX_PIECES: usize = 256;
/// How long each side gets to receive the pending data before its connection is reset.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a pending connect may go on once the guest's processes have exited. It is short, so that a
/// command that gave up on a silent server does not wait for it again at its end.
const DRAIN_CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long to keep forwarding data that has already arrived, once the guest is gone.
const LINGER: Duration = Duration::from_secs(1);

/// Serves the connection until it ends. Unless both sides close cleanly, both are reset.
pub async fn serve(
    mut stream: TcpStream,
    destination: Destination,
    reservation: Reservation,
    sandbox: Arc<Sandbox>,
    outside: Arc<Upstream>,
) {
    let destination = &destination;
    let sandbox = &*sandbox;
    if destination.port == DNS_PORT && sandbox.policy().rules.check(destination).is_err() {
        sandbox.draining.run_until_cancelled(dns::serve_tcp(&mut stream, sandbox)).await;
        return;
    }
    let carry = async {
        let connected = tokio::select! {
            connected = connect(destination, sandbox, &outside) => connected,
            () = async {
                sandbox.draining.cancelled().await;
                tokio::time::sleep(DRAIN_CONNECT_TIMEOUT).await
            } => return true,
        };
        let Some((server, address)) = connected else { return false };
        let Ok(buffers) = Buffers::new(&stream, &server, reservation) else {
            sandbox.note(destination, |row| row.fail(Failure::Unreachable));
            return false;
        };
        let mut guest = Guest::new(&stream, &buffers, sandbox, destination);
        let outcome = tokio::select! {
            biased;
            reason = until_revoked(destination, address, sandbox) => {
                sandbox.refuse(destination, reason);
                return false;
            }
            outcome = pass_on(&mut guest, &server, destination, sandbox, &outside) => outcome,
        };
        if outcome.is_ok() {
            [&stream, &server].into_iter().for_each(socket::disable_reset_on_close);
        } else {
            // While draining, no process is left to see the reset, so record that data was lost.
            guest.was_cut_short |= sandbox.draining.is_cancelled()
                && socket::has_unread(&stream)
                && outcome.is_err_and(|error| error.kind() != io::ErrorKind::PermissionDenied);
            let to_guest = sandbox.draining.run_until_cancelled(socket::until_sent(&stream));
            let _ = tokio::time::timeout(FLUSH_TIMEOUT, async {
                tokio::join!(to_guest, socket::until_sent(&server))
            })
            .await;
        }
        guest.was_cut_short
    };
    let was_cut_short = tokio::select! {
        was_cut_short = carry => was_cut_short,
        () = async { sandbox.finishing.cancelled().await; tokio::time::sleep(LINGER).await } => true,
    };
    if was_cut_short {
        sandbox.note(destination, |row| row.fail(Failure::CutShort));
    }
}

async fn connect(
    destination: &Destination,
    sandbox: &Sandbox,
    outside: &Upstream,
) -> Option<(TcpStream, IpAddr)> {
    let policy = sandbox.policy();
    policy.rules.check(destination).inspect_err(|reason| sandbox.refuse(destination, *reason)).ok()?;
    let verdicts = outside.resolver.check_destination(&policy.rules, destination).await;
    let open = verdicts.iter().flatten().filter(|(_, verdict)| verdict.is_ok());
    let open: Vec<IpAddr> = open.map(|(address, _)| *address).collect();
    if let (Ok([(_, Err(reason)), ..]), true) = (verdicts.as_deref(), open.is_empty()) {
        sandbox.refuse(destination, *reason);
        return None;
    }
    sandbox.note(destination, |row| row.count += 1);
    let connected: Result<_, Failure> = async {
        verdicts?;
        outside.connect(&open, destination.port).await
    }
    .await;
    connected.inspect_err(|failure| sandbox.note(destination, |row| row.fail(*failure))).ok()
}

async fn until_revoked(destination: &Destination, address: IpAddr, sandbox: &Sandbox) -> Reason {
    let mut policies = sandbox.policy.subscribe();
    loop {
        let rules = &Arc::clone(&policies.borrow_and_update()).rules;
        if let Err(reason) = rules.check(destination).and_then(|()| rules.check_address(destination, address))
        {
            return reason;
        }
        // This cannot fail, because `sandbox` owns the sender.
        let _ = policies.changed().await;
    }
}

async fn pass_on(
    guest: &mut Guest<'_>,
    server: &TcpStream,
    destination: &Destination,
    sandbox: &Sandbox,
    outside: &Upstream,
) -> io::Result<()> {
    let splice = Splice { server, guest: guest.stream, buffers: guest.buffers, sandbox, destination };
    let exchange = Exchange { destination, sandbox, is_terminated: false, splice: Some(splice) };
    let mut server = server::open(server, guest.buffers);
    let Detected { opening, is_untouched, server_spoke } =
        detect_protocol(guest, &mut server, destination.port).await?;
    let guest_gone = guest.gone();
    let refused = Err(io::ErrorKind::PermissionDenied.into());
    match opening {
        Opening::Tls(Some(name)) if !sandbox.allows_name(destination, &name) => refused,
        Opening::Tls(_) if is_untouched => {
            let policy = sandbox.policy();
            match (&destination.host, &policy.authority) {
                (Host::Name(name), Some(authority))
                    if policy.secrets.iter().any(|secret| secret.is_bound_to(destination)) =>
                {
                    if !guest.buffers.reserve_for_tls() {
                        sandbox.refuse(destination, Reason::ConnectionLimit);
                        return refused;
                    }
                    tls::terminate(guest, server, name, authority, &outside.tls, exchange).await
                }
                _ => relay::run(guest, server, splice).await,
            }
        }
        Opening::Http if is_untouched => exchange.run(guest, server, guest_gone).await,
        Opening::Tls(_) | Opening::Ssh => relay::run(guest, server, splice).await,
        // Web servers host many sites and parse leniently, so on web ports the gateway forwards only what it
        // can read.
        Opening::Other | Opening::Incomplete if server_spoke || !WEB_PORTS.contains(&destination.port) => {
            relay::run(guest, server, splice).await
        }
        // One side closed before the protocol could be detected.
        Opening::Incomplete => Ok(()),
        _ => {
            sandbox.refuse(destination, Reason::ProtocolNotAllowed);
            refused
        }
    }
}

struct Detected {
    /// `Incomplete` if a side closed first.
    opening: Opening,
    /// No byte has been forwarded in either direction.
    is_untouched: bool,
    server_spoke: bool,
}

/// Reads the client's first bytes to detect the protocol, and puts back those that were not forwarded. The
/// server's bytes are forwarded meanwhile, so a protocol in which the server speaks first needs no timer.
async fn detect_protocol(guest: &mut Guest<'_>, server: &mut Server<'_>, port: u16) -> io::Result<Detected> {
    let mut received = Vec::new();
    let mut passed = 0;
    let mut server_spoke = false;
    let mut from_guest = vec![0; 4096];
    let mut from_server = vec![0; 4096];
    let mut opening = Opening::Incomplete;
    let mut pieces = 0;
    while opening == Opening::Incomplete {
        let may_pass = passed < received.len() && (server_spoke || !WEB_PORTS.contains(&port));
        tokio::select! {
            length = guest.read(&mut from_guest) => match length? {
                0 => break,
                length => {
                    received.extend(&from_guest[..length]);
                    pieces += 1;
                    opening = if pieces > MAX_PIECES { Opening::Unreadable } else { opening::read(&received) };
                }
            },
            length = server.read(&mut from_server) => match length? {
                0 => break,
                length => {
                    server_spoke = true;
                    guest.write_all(&from_server[..length]).await?;
                }
            },
            () = tokio::time::sleep(HOLD_BACK), if may_pass => {
                server.write_all(&received[passed..]).await?;
                passed = received.len();
            }
        }
    }
    guest.put_back(received.split_off(passed));
    Ok(Detected { opening, is_untouched: passed == 0 && !server_spoke, server_spoke })
}
