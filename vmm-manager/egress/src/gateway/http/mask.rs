//! Overwrites a secret that a server sends back, as error pages and debugging routes do.

use std::borrow::Cow;

use memchr::memmem;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

#[derive(Clone, PartialEq)]
pub struct MaskedValue {
    pub value: String,
    /// True if the sandbox's owner chose the value, and it contains nobody else's secret.
    pub is_personal: bool,
}

/// Overwrites secrets with `*`. Lengths do not change, so the message's framing stays valid.
///
/// Personal values are masked after all others. Otherwise an owner could choose a value that overlaps another
/// secret, to break that secret's match or to test a guess at it.
#[derive(Default)]
pub struct Mask {
    others: Stage,
    personal: Stage,
}

impl Mask {
    pub fn new(masked: impl IntoIterator<Item = MaskedValue>) -> Self {
        let (personal, others) = masked.into_iter().partition(|masked| masked.is_personal);
        Self { others: Stage::new(others), personal: Stage::new(personal) }
    }

    pub fn is_empty(&self) -> bool {
        self.others.masked.is_empty() && self.personal.masked.is_empty()
    }

    pub fn mask_in_place(&self, bytes: &mut [u8]) {
        self.others.mask_in_place(bytes);
        self.personal.mask_in_place(bytes);
    }

    /// Masks the next piece of a body. Holds back only bytes that could begin a secret, so that a stream of
    /// events is not delayed.
    pub fn pass<'a>(&mut self, piece: &'a [u8]) -> Cow<'a, [u8]> {
        let piece = self.others.pass(piece.into());
        self.personal.pass(piece)
    }

    /// Returns the bytes that are still held back when the body ends.
    pub fn finish(&mut self) -> Vec<u8> {
        let mut rest = self.personal.pass(std::mem::take(&mut self.others.held).into()).into_owned();
        rest.append(&mut self.personal.held);
        rest
    }
}

/// Returns the value itself, and the forms that common URL and JSON encoders give it. Each encoder escapes
/// different characters.
fn encodings(MaskedValue { value, .. }: MaskedValue) -> Vec<String> {
    let escaped = |is_escaped: &dyn Fn(char) -> bool, escape: &dyn Fn(char) -> String| {
        String::from_iter(value.chars().map(|one| if is_escaped(one) { escape(one) } else { one.into() }))
    };
    let percent = |one: char| utf8_percent_encode(&one.to_string(), NON_ALPHANUMERIC).to_string();
    let mut encodings = Vec::new();
    // RFC 3986, Python's `quote`, JavaScript's `encodeURIComponent`, and HTML forms.
    for kept in ["-._~", "-._~/", "-._~!'()*", "-._*"] {
        let is_escaped = |one: char| !one.is_ascii_alphanumeric() && !kept.contains(one);
        let in_url = escaped(&is_escaped, &percent);
        encodings.extend([
            in_url.replace("%20", "+"),
            in_url,
            escaped(&is_escaped, &|one| percent(one).to_lowercase()),
        ]);
    }
    let in_json = value.replace('\\', "\\\\").replace('"', "\\\"");
    // Go, Gson and .NET.
    for (special, is_upper) in [("<>&", false), ("<>&='", false), ("<>&'+`", true)] {
        let escape = |one: char| match special.contains(one) {
            true if is_upper => format!("\\u{:04X}", u32::from(one)),
            true => format!("\\u{:04x}", u32::from(one)),
            false => one.into(),
        };
        encodings.push(in_json.chars().map(escape).collect());
    }
    encodings.extend([in_json.replace('/', "\\/"), in_json, value]);
    encodings
}

#[derive(Default)]
struct Stage {
    /// The byte strings to mask. The longest is first, so that a value which contains another is not broken
    /// up before it is found.
    masked: Vec<Vec<u8>>,
    /// The last bytes received, held back because they may be the start of a secret.
    held: Vec<u8>,
}

impl Stage {
    fn new(values: Vec<MaskedValue>) -> Self {
        let mut masked: Vec<_> = values.into_iter().flat_map(encodings).map(String::into_bytes).collect();
        masked.sort_by(|one, other| other.len().cmp(&one.len()).then(one.cmp(other)));
        masked.dedup();
        Self { masked, held: Vec::new() }
    }

    fn mask_in_place(&self, bytes: &mut [u8]) {
        for value in &self.masked {
            for start in memmem::find_iter(bytes, value).collect::<Vec<_>>() {
                bytes[start..][..value.len()].fill(b'*');
            }
        }
    }

    fn pass<'a>(&mut self, piece: Cow<'a, [u8]>) -> Cow<'a, [u8]> {
        let Some(longest) = self.masked.first().map(Vec::len) else { return piece };
        let mut bytes = [&self.held, &*piece].concat();
        let could_go_on = |start: &usize| {
            self.masked
                .iter()
                .any(|value| value.len() > bytes.len() - start && value.starts_with(&bytes[*start..]))
        };
        let undecided =
            (bytes.len().saturating_sub(longest)..bytes.len()).find(could_go_on).unwrap_or(bytes.len());
        self.mask_in_place(&mut bytes);
        self.held = bytes.split_off(undecided);
        bytes.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn masked(value: &str, is_personal: bool) -> MaskedValue {
        MaskedValue { value: value.into(), is_personal }
    }

    #[test]
    fn a_personal_value_that_overlaps_another_neither_uncovers_it_nor_tests_a_guess() {
        let echo = b"a long chosen text: Bearer token-1234.";
        for guess in ["a long chosen text: Bearer t", "a long chosen text: Bearer x"] {
            for cut in 0..echo.len() {
                let mut mask = Mask::new([masked(guess, true), masked("token-1234", false)]);
                let passed =
                    [mask.pass(&echo[..cut]), mask.pass(&echo[cut..]), mask.finish().into()].concat();
                assert_eq!(passed, b"a long chosen text: Bearer **********.");
            }
        }
    }

    #[test]
    fn it_knows_how_urls_and_json_write_a_value() {
        let mask = Mask::new([masked("a/b+c&d e=", true)]);
        for echo in [
            "a%2Fb%2Bc%26d%20e%3D",
            "a%2fb%2bc%26d%20e%3d",
            "a/b%2Bc%26d%20e%3D",
            "a%2Fb%2Bc%26d+e%3D",
            r"a\/b+c&d e=",
            r"a/b+c\u0026d e=",
            r"a/b+c\u0026d e\u003d",
            r"a/b\u002Bc\u0026d e=",
        ] {
            let mut bytes = Vec::from(echo);
            mask.mask_in_place(&mut bytes);
            assert_eq!(bytes, vec![b'*'; echo.len()], "{echo}");
        }
    }

    #[test]
    fn only_what_could_become_the_value_is_held_back() {
        let mut mask = Mask::new([masked("abababac", false)]);
        assert_eq!(*mask.pass(b"data: 1\n\n"), *b"data: 1\n\n");
        assert_eq!(*mask.pass(b"data: aba"), *b"data: ");
        assert_eq!(mask.finish(), b"aba");
    }
}
