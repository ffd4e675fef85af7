//! The server's side of TLS.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use embercell_policy::config::Tls;
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

pub fn acceptor(Tls { certificate_file, key_file }: &Tls) -> Result<TlsAcceptor> {
    let chain =
        CertificateDer::pem_file_iter(certificate_file).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let chain =
        chain.with_context(|| format!("tls.certificate_file: cannot read {}", certificate_file.display()))?;
    ensure!(
        !chain.is_empty(),
        "tls.certificate_file: {} holds no PEM certificate",
        certificate_file.display()
    );
    let key = PrivateKeyDer::from_pem_file(key_file);
    let key =
        key.with_context(|| format!("tls.key_file: cannot read a PEM key from {}", key_file.display()))?;
    let provider = CryptoProvider::get_default().context("TLS has no cryptography")?;
    let config = ServerConfig::builder_with_provider(Arc::clone(provider))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key);
    Ok(Arc::new(config.context("tls: the key does not go with the certificate")?).into())
}
