//! Terminates TLS between a sandbox and a secret's host. The guest trusts the gateway, and the gateway
//! verifies the server.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use embercell_types::egress::destination::Name;
use embercell_types::egress::ledger::Failure;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::io::BufReader;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::guest::Guest;
use super::http::Exchange;
use super::relay;
use super::server::Server;
use crate::authority::Authority;

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(30);
const HTTP_1: &[u8] = b"http/1.1";

pub fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but aws-lc takes minutes to build")]
    Arc::new(rustls::crypto::ring::default_provider())
}

fn read_certificates(path: &Path) -> io::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_file_iter(path).map_err(io::Error::other)? {
        roots.add(certificate.map_err(io::Error::other)?).map_err(io::Error::other)?;
    }
    if roots.is_empty() { Err(io::Error::other("it holds no certificate in PEM form")) } else { Ok(roots) }
}

/// Trusts the host's roots, and those in `ca_file`.
pub fn connector(ca_file: Option<&Path>) -> io::Result<TlsConnector> {
    let mut roots = match ca_file {
        Some(path) => read_certificates(path).map_err(|why| {
            io::Error::other(format!("cannot use egress.ca_file {}: {why}", path.display()))
        })?,
        None => RootCertStore::empty(),
    };
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let config = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let mut config = config.map_err(io::Error::other)?.with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![HTTP_1.into()];
    // A resumed session would reveal to a server that two sandboxes share a host.
    config.resumption = rustls::client::Resumption::disabled();
    Ok(Arc::new(config).into())
}

fn acceptor(name: &Name, authority: &Authority) -> Option<TlsAcceptor> {
    let (certificate, key) = authority.issue(name).ok()?;
    let config =
        ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().ok()?;
    let mut config = config.with_no_client_auth().with_single_cert(vec![certificate], key).ok()?;
    config.alpn_protocols = vec![HTTP_1.into(), b"http/1.0".into()];
    config.send_tls13_tickets = 0;
    Some(Arc::new(config).into())
}

/// Handshakes with the server before the guest, so that the guest's handshake never succeeds where a direct
/// one would have failed.
pub async fn terminate(
    guest: &mut Guest<'_>,
    server: Server<'_>,
    name: &Name,
    authority: &Authority,
    connector: &TlsConnector,
    exchange: Exchange<'_>,
) -> io::Result<()> {
    let guest_gone = guest.gone();
    let handshakes = async {
        let expected = ServerName::try_from(name.to_string()).map_err(|_| Failure::CertificateInvalid)?;
        // Without this buffer, rustls would read 4 KiB at a time.
        let server = BufReader::with_capacity(relay::UP_BYTES, server);
        let server = connector.connect(expected, server).await.map_err(|error| {
            match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(_)) => Failure::CertificateInvalid,
                _ => Failure::TlsFailed,
            }
        })?;
        let guest = acceptor(name, authority).ok_or(Failure::TlsFailed)?.accept(guest).await;
        Ok((guest.map_err(|_| Failure::TlsFailed)?, server))
    };
    match tokio::time::timeout(HANDSHAKE_DEADLINE, handshakes).await.unwrap_or(Err(Failure::TimedOut)) {
        Ok((guest, server)) => {
            Exchange { is_terminated: true, splice: None, ..exchange }.run(guest, server, guest_gone).await
        }
        Err(failure) => {
            exchange.sandbox.note(exchange.destination, |row| row.fail(failure));
            Err(io::ErrorKind::ConnectionAborted.into())
        }
    }
}
