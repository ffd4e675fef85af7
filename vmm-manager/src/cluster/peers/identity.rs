//! A node's key and certificate, and both sides of its handshake.

use std::io;
use std::sync::Arc;

use embercell_store::Store;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{CryptoProvider, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    ClientConfig, DigitallySignedStruct, DistinguishedName, RootCertStore, ServerConfig, SignatureScheme,
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

/// The same in every certificate: a peer is known by the certificate as a whole.
const NAME: &str = "node.embercell.invalid";

pub struct Identity {
    pub certificate: CertificateDer<'static>,
    key: PrivateKeyDer<'static>,
    provider: Arc<CryptoProvider>,
    acceptor: TlsAcceptor,
}

impl Identity {
    pub fn generate() -> io::Result<Self> {
        let made = rcgen::generate_simple_self_signed([NAME.to_owned()]).map_err(io::Error::other)?;
        let (certificate, key) =
            (made.cert.der().clone(), PrivatePkcs8KeyDer::from(made.signing_key.serialize_der()));
        let provider =
            Arc::clone(CryptoProvider::get_default().ok_or(io::Error::other("TLS has no cryptography"))?);
        let config = ServerConfig::builder_with_provider(Arc::clone(&provider))
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map(|config| config.with_client_cert_verifier(Arc::new(HasItsKey(Arc::clone(&provider)))))
            .and_then(|config| config.with_single_cert(vec![certificate.clone()], key.clone_key().into()));
        Ok(Self {
            certificate,
            key: key.into(),
            provider,
            acceptor: Arc::new(config.map_err(io::Error::other)?).into(),
        })
    }

    /// Nothing is read from a peer before this has passed.
    pub async fn accept(&self, stream: TcpStream, store: &Store) -> io::Result<server::TlsStream<TcpStream>> {
        let stream = self.acceptor.accept(stream).await?;
        let shown = stream
            .get_ref()
            .1
            .peer_certificates()
            .and_then(|chain| chain.first())
            .map(|shown| shown.to_vec());
        match store
            .nodes()
            .is_certificate_of_a_node(&shown.unwrap_or_default())
            .await
            .map_err(io::Error::other)?
        {
            true => Ok(stream),
            false => Err(io::Error::other("its certificate is not that of a node")),
        }
    }

    /// It trusts `certificate` alone.
    pub async fn connect(
        &self,
        stream: TcpStream,
        certificate: &[u8],
    ) -> io::Result<client::TlsStream<TcpStream>> {
        let mut roots = RootCertStore::empty();
        let config = roots
            .add(certificate.into())
            .and_then(|()| {
                ClientConfig::builder_with_provider(Arc::clone(&self.provider))
                    .with_protocol_versions(&[&rustls::version::TLS13])
            })
            .and_then(|config| {
                config
                    .with_root_certificates(roots)
                    .with_client_auth_cert(vec![self.certificate.clone()], self.key.clone_key())
            });
        let name = ServerName::try_from(NAME).map_err(io::Error::other)?;
        TlsConnector::from(Arc::new(config.map_err(io::Error::other)?)).connect(name, stream).await
    }
}

/// It checks only that a client has the key of the certificate that it shows. rustls cannot wait for a
/// database, so [`Identity::accept`] asks whose certificate that is.
#[derive(Debug)]
struct HasItsKey(Arc<CryptoProvider>);

impl ClientCertVerifier for HasItsKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.0.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.signature_verification_algorithms.supported_schemes()
    }
}
