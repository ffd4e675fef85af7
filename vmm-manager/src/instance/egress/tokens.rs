//! The placeholders and the certificate authority that a guest gets in place of its secrets.

use std::collections::BTreeMap;

use embercell_egress::authority::Authority;
use embercell_policy::Access;
use embercell_protocol::network::{AUTHORITY_FILE, BUNDLE_FILE};
use embercell_sys::random::random_bytes;
use serde::{Deserialize, Serialize};

/// For the programs that bring their own roots, or look in a place of their own.
const TRUST_VARIABLES: [(&str, &str); 6] = [
    ("SSL_CERT_FILE", BUNDLE_FILE),
    ("CURL_CA_BUNDLE", BUNDLE_FILE),
    ("GIT_SSL_CAINFO", BUNDLE_FILE),
    ("PIP_CERT", BUNDLE_FILE),
    ("REQUESTS_CA_BUNDLE", BUNDLE_FILE),
    ("NODE_EXTRA_CA_CERTS", AUTHORITY_FILE),
];

/// Each start gets new ones, so that nothing which one guest learns is of use to another.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Tokens {
    /// For each secret's name.
    pub(super) placeholders: BTreeMap<String, String>,
    pub authority: Option<Authority>,
}

impl Tokens {
    pub fn issue(access: &Access) -> std::io::Result<Self> {
        let mut placeholders = BTreeMap::new();
        for name in access.secrets.values() {
            placeholders.insert(
                name.clone(),
                format!("embercell_placeholder_{}", hex::encode(random_bytes::<12>()?)),
            );
        }
        let authority = (!placeholders.is_empty()).then(Authority::generate).transpose()?;
        Ok(Self { placeholders, authority })
    }

    /// `secrets` has the secret's name for each variable.
    pub fn variables(&self, secrets: &BTreeMap<String, String>) -> BTreeMap<String, String> {
        let trust = TRUST_VARIABLES.into_iter().filter(|_| self.authority.is_some());
        let secrets = secrets.iter().filter_map(|(variable, name)| {
            Some((variable.as_str(), self.placeholders.get(name.as_str())?.as_str()))
        });
        trust.chain(secrets).map(|(name, value)| (name.into(), value.into())).collect()
    }
}
