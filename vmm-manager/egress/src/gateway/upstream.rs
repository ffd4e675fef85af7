//! Connects onward from the host, to an address that has been checked.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use embercell_types::egress::address::{self, Class};
use embercell_types::egress::ledger::Failure;
use embercell_types::egress::proxy::Proxy;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::tunnel::tunnel;
use super::{socket, tls};
use crate::resolver::Resolver;

const CONNECT_DEADLINE: Duration = Duration::from_secs(20);
/// How long to wait before also trying the next address, as in RFC 8305.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// Makes outbound connections from the host. All sandboxes share it, and so do imports from registries.
pub struct Upstream {
    pub resolver: Resolver,
    pub tls: TlsConnector,
    proxy: Option<Proxy>,
}

impl Upstream {
    pub fn open(resolvers: &[SocketAddr], proxy: Option<Proxy>, ca_file: Option<&Path>) -> io::Result<Self> {
        Ok(Self { resolver: Resolver::open(resolvers)?, tls: tls::connector(ca_file)?, proxy })
    }

    pub async fn connect(&self, addresses: &[IpAddr], port: u16) -> Result<(TcpStream, IpAddr), Failure> {
        let attempt =
            |address| async move { Ok((self.reach(SocketAddr::new(address, port)).await?, address)) };
        tokio::time::timeout(CONNECT_DEADLINE, race(addresses, attempt))
            .await
            .unwrap_or(Err(Failure::TimedOut))
    }

    async fn reach(&self, target: SocketAddr) -> Result<TcpStream, Failure> {
        // Only public addresses go through the proxy. An allowed private address is reached directly.
        let Some(proxy) = self.proxy.as_ref().filter(|_| address::classify(target.ip()) == Class::Public)
        else {
            return dial(target).await;
        };
        let through_proxy = async {
            let addresses = self.resolver.resolve(&proxy.destination.host).await.ok()?;
            let mut stream =
                race(&addresses, |address| dial(SocketAddr::new(address, proxy.destination.port)))
                    .await
                    .ok()?;
            tunnel(proxy, &mut stream, target).await.ok().map(|()| stream)
        };
        through_proxy.await.ok_or(Failure::ProxyFailed)
    }
}

async fn dial(target: SocketAddr) -> Result<TcpStream, Failure> {
    let connect = async {
        let stream = TcpStream::connect(target).await?;
        socket::prepare(&stream).map(|()| stream)
    };
    connect.await.map_err(|error| match error.kind() {
        io::ErrorKind::ConnectionRefused => Failure::ConnectionRefused,
        io::ErrorKind::TimedOut => Failure::TimedOut,
        _ => Failure::Unreachable,
    })
}

/// Tries the addresses with staggered starts. Returns the first success, or else the first failure, because
/// later addresses are less likely to work.
async fn race<T, Attempt: Future<Output = Result<T, Failure>>>(
    addresses: &[IpAddr],
    attempt: impl Fn(IpAddr) -> Attempt,
) -> Result<T, Failure> {
    let mut waiting = addresses.iter();
    let mut running = FuturesUnordered::new();
    let mut first_failure = None;
    loop {
        running.extend(waiting.next().map(|address| attempt(*address)));
        tokio::select! {
            outcome = running.next() => match outcome {
                Some(Ok(connected)) => return Ok(connected),
                Some(Err(failure)) => first_failure = first_failure.or(Some(failure)),
                None => return Err(first_failure.unwrap_or(Failure::Unreachable)),
            },
            () = tokio::time::sleep(ATTEMPT_DELAY), if waiting.len() > 0 => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_address_that_is_silent_or_refuses_gives_way_to_the_next() {
        let addresses = [1, 2, 3].map(|last| IpAddr::from([203, 0, 113, last]));
        let attempt = |address| async move {
            match addresses.iter().position(|known| *known == address) {
                Some(0) => std::future::pending().await,
                Some(1) => Err(Failure::ConnectionRefused),
                _ => Ok(address),
            }
        };
        assert_eq!(race(&addresses, attempt).await, Ok(addresses[2]));
        assert_eq!(race(&addresses[1..2], attempt).await, Err(Failure::ConnectionRefused));
    }
}
