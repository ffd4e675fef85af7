//! `[ports]` and `[e2b]`: access to long-lived sandboxes through their ports, and through E2B's SDKs.

use embercell_types::egress::entry::Entry;
use embercell_types::request::Tier;
use serde::Deserialize;

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Ports {
    /// Requests for any subdomain of this go to guests, and never to the API.
    pub domain: String,
}

impl Default for Ports {
    fn default() -> Self {
        // Browsers and curl take every name below `localhost` for the machine itself.
        Self { domain: "sandbox.localhost".into() }
    }
}

impl Ports {
    pub(super) fn mistake(&self) -> Option<String> {
        let is_plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
        let is_label = |label: &str| (1..=63).contains(&label.len()) && label.bytes().all(is_plain);
        let ends_in_a_word =
            self.domain.rsplit_once('.').is_some_and(|(_, last)| last.parse::<u64>().is_err());
        let is_fine = self.domain.split('.').all(is_label) && ends_in_a_word && self.domain.len() <= 200;
        (!is_fine).then(|| "ports.domain: must be a name in lower case, such as sandboxes.example".to_owned())
    }
}

/// The settings for sandboxes that are created through E2B's API.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct E2b {
    pub tier: Tier,
    /// `allow` and `allow_internet` are the egress that a sandbox gets when it asks for internet access.
    pub allow: Vec<Entry>,
    pub allow_internet: bool,
}
