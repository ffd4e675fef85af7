//! The ways into long-lived sandboxes that are not the API's own: their ports, and E2B's SDKs.

use embercell_types::egress::entry::Entry;
use embercell_types::request::Tier;
use serde::Deserialize;

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Ports {
    /// Every name below it belongs to guests, and none of them reaches the API.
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

/// What a sandbox gets that is made through E2B's API.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct E2b {
    pub tier: Tier,
    /// These two are what it gets when it asks for the internet.
    pub allow: Vec<Entry>,
    pub allow_internet: bool,
}
