//! Replaces a secret's placeholder with its value, only in the header that the secret is bound to.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT};
use embercell_types::egress::secret::Secret;
use memchr::memmem;

use super::exchange::Exchange;
use super::mask::MaskedValue;

/// Inserts the secrets into `headers`. Returns any base64 forms that it made of them, which must be masked in
/// the response too.
pub fn secrets(
    headers: &mut Vec<(&str, Vec<u8>)>,
    Exchange { destination, sandbox, .. }: Exchange,
) -> Vec<MaskedValue> {
    let mut encoded = Vec::new();
    let mut is_personal = true;
    for secret in sandbox.policy().secrets.iter().filter(|secret| secret.is_bound_to(destination)) {
        if let Some((_, value)) =
            headers.iter_mut().find(|(name, _)| name.eq_ignore_ascii_case(&secret.header))
            && let Some(filled) = fill(value, secret, &mut encoded)
        {
            *value = filled;
            is_personal &= secret.is_personal;
            sandbox.note(destination, |row| row.note_secret(&secret.name));
        }
    }
    // Ask for no compression, because masking would miss a secret in a compressed reply.
    let asks_for_compression = |name: &str| {
        ["accept-encoding", "sec-websocket-extensions"].iter().any(|one| name.eq_ignore_ascii_case(one))
    };
    headers.retain(|(name, _)| !asks_for_compression(name));
    headers.push(("Accept-Encoding", b"identity".into()));
    encoded.into_iter().map(|value| MaskedValue { value, is_personal }).collect()
}

fn fill(header: &[u8], secret: &Secret, encoded: &mut Vec<String>) -> Option<Vec<u8>> {
    let replace_first = |text: &[u8]| {
        let (before, rest) = text.split_at(memmem::find(text, secret.placeholder.as_bytes())?);
        Some([before, secret.value.as_bytes(), &rest[secret.placeholder.len()..]].concat())
    };
    // git and pip send a token from a URL as Basic credentials, which hide the placeholder in base64.
    replace_first(header).or_else(|| {
        let (scheme, credentials) =
            header.split_at_checked(6).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"basic "))?;
        let credentials =
            STANDARD.encode(replace_first(&STANDARD_PAD_INDIFFERENT.decode(credentials.trim_ascii()).ok()?)?);
        encoded.push(credentials.trim_end_matches('=').into());
        Some([scheme, credentials.as_bytes()].concat())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_placeholder_is_found_plain_or_in_basic_credentials_and_filled_once() {
        let [name, header, placeholder, value] = ["a", "Authorization", "MARK", "value"].map(String::from);
        let secret = Secret { name, hosts: vec![], header, placeholder, value, is_personal: false };
        let basic = |credentials| format!("basic {}", STANDARD.encode(credentials));
        for (sent, filled) in [
            ("Bearer MARK MARK".to_owned(), Some("Bearer value MARK".to_owned())),
            (basic("git:MARK"), Some(basic("git:value"))),
            (basic("MARK:"), Some(basic("value:"))),
            (basic("git:other"), None),
            ("Basic %".to_owned(), None),
            (String::new(), None),
        ] {
            assert_eq!(fill(sent.as_bytes(), &secret, &mut Vec::new()), filled.map(String::into_bytes));
        }
    }
}
