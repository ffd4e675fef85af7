//! The certificate authority that one sandbox trusts, so that the gateway can terminate TLS for a secret's
//! hosts.

use std::io;

use embercell_types::egress::destination::Name;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use serde::{Deserialize, Serialize};
use time::{Duration, OffsetDateTime};

const NAME: &str = "Embercell sandbox CA";

/// Each sandbox has its own authority, whose private key never enters a sandbox. No `Debug`, so that the key
/// cannot reach a log.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Authority {
    pub certificate_pem: String,
    key_pem: String,
}

impl Authority {
    pub fn generate() -> io::Result<Self> {
        let key = KeyPair::generate().map_err(io::Error::other)?;
        let certificate = own_params().self_signed(&key).map_err(io::Error::other)?;
        Ok(Self { certificate_pem: certificate.pem(), key_pem: key.serialize_pem() })
    }

    pub fn issue(
        &self,
        name: &Name,
    ) -> Result<(CertificateDer<'static>, PrivateKeyDer<'static>), rcgen::Error> {
        let mut leaf = params("Embercell gateway", Duration::days(30));
        leaf.subject_alt_names = vec![rcgen::SanType::DnsName(name.as_str().try_into()?)];
        // Python verifies strictly since 3.13, and wants all of these.
        leaf.use_authority_key_identifier_extension = true;
        leaf.is_ca = IsCa::ExplicitNoCa;
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let issuer = Issuer::new(own_params(), KeyPair::from_pem(&self.key_pem)?);
        let key = KeyPair::generate()?;
        Ok((leaf.signed_by(&key, &issuer)?.into(), PrivatePkcs8KeyDer::from(key.serialize_der()).into()))
    }
}

fn own_params() -> CertificateParams {
    let mut own = params(NAME, Duration::days(3650));
    own.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    own.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    own
}

fn params(common_name: &str, lifetime: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    let now = OffsetDateTime::now_utc();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    // The guest's clock may be a little behind.
    params.not_before = now - Duration::days(1);
    params.not_after = now + lifetime;
    params
}
