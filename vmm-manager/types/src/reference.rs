//! Names an image as Docker does: `[REGISTRY/]REPOSITORY[:TAG][@DIGEST]`.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::digest::Digest;

pub const DOCKER_HUB: &str = "docker.io";
const OFFICIAL: &str = "library/";
const LATEST: &str = "latest";
const MAX_NAME_BYTES: usize = 255;

/// It displays in full, and [`Self::name`] is its shortest spelling.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(with = "String")]
pub struct Reference {
    /// A host, perhaps with a port.
    pub registry: String,
    pub repository: String,
    pub version: Version,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Version {
    Tag(String),
    /// A tag beside a digest is only a comment, and is dropped.
    Digest(Digest),
}

impl Reference {
    /// Returns the short, canonical name, which is the same for every way of writing the reference.
    pub fn name(&self) -> String {
        let Self { registry, repository, version } = self;
        let short =
            repository.strip_prefix(OFFICIAL).filter(|rest| !rest.contains('/')).unwrap_or(repository);
        let place = match registry == DOCKER_HUB && split_registry(short).0.is_none() {
            true => short.to_owned(),
            false => format!("{registry}/{repository}"),
        };
        match version {
            Version::Tag(tag) if tag == LATEST => place,
            _ => format!("{place}{}", version.suffix()),
        }
    }

    pub fn digest(&self) -> Option<&Digest> {
        if let Version::Digest(digest) = &self.version { Some(digest) } else { None }
    }

    /// `prefix` is a registry, or a registry and the first parts of a repository.
    pub fn is_under(&self, prefix: &str) -> bool {
        format!("{}/{}/", self.registry, self.repository).starts_with(&format!("{prefix}/"))
    }
}

impl Version {
    fn suffix(&self) -> String {
        match self {
            Self::Tag(tag) => format!(":{tag}"),
            Self::Digest(digest) => format!("@{digest}"),
        }
    }
}

fn split_registry(text: &str) -> (Option<&str>, &str) {
    match text.split_once('/') {
        Some((first, rest)) if first.contains(['.', ':']) || first == "localhost" => (Some(first), rest),
        _ => (None, text),
    }
}

/// Returns the canonical form of a registry's host and port.
pub fn normal_registry(text: &str) -> Result<String, &'static str> {
    let text = text.to_ascii_lowercase();
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, Some(port)),
        _ => (text.as_str(), None),
    };
    let is_label = |label: &str| {
        !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    let is_host = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => host.split('.').all(is_label),
    };
    let is_port =
        |port: &str| port.parse::<u16>().is_ok_and(|number| number > 0 && number.to_string() == port);
    match text.as_str() {
        _ if !is_host || !port.is_none_or(is_port) => Err("a registry must be HOST or HOST:PORT"),
        "index.docker.io" | "registry-1.docker.io" => Ok(DOCKER_HUB.into()),
        _ => Ok(text),
    }
}

pub fn is_repository(text: &str) -> bool {
    let is_word = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
    text.split('/').all(|part| {
        part.bytes().all(|byte| is_word(byte) || b"._-".contains(&byte))
            && [part.bytes().next(), part.bytes().last()].into_iter().all(|end| end.is_some_and(is_word))
    })
}

impl FromStr for Reference {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.contains("://") {
            return Err("a reference is no URL; write it as in registry.example.com/team/app:1.0");
        }
        let (text, digest) = text.split_once('@').map_or((text, None), |(rest, digest)| (rest, Some(digest)));
        let (registry, rest) = split_registry(text);
        let registry = normal_registry(registry.unwrap_or(DOCKER_HUB))?;
        let (path, tag) = rest.split_once(':').unwrap_or((rest, LATEST));
        let prefix = if registry == DOCKER_HUB && !path.contains('/') { OFFICIAL } else { "" };
        let repository = format!("{prefix}{path}");
        if !is_repository(path) || registry.len() + repository.len() >= MAX_NAME_BYTES {
            return Err(
                "a name has up to 255 lower-case letters and digits, with `.`, `_`, `-` or `/` between them",
            );
        }
        let is_plain = tag.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        if !is_plain || !(1..=128).contains(&tag.len()) || tag.starts_with(['.', '-']) {
            return Err(
                "a tag has 1 to 128 letters, digits, `_`, `.` and `-`, and starts with neither of the last two",
            );
        }
        if repository.strip_prefix(OFFICIAL).unwrap_or(&repository) == "sha256" {
            return Err("a digest needs a name before it, as in NAME@sha256:…");
        }
        let version = match digest {
            Some(digest) => Version::Digest(digest.parse()?),
            None => Version::Tag(tag.to_owned()),
        };
        Ok(Self { registry, repository, version })
    }
}

impl TryFrom<String> for Reference {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Reference> for String {
    fn from(reference: Reference) -> Self {
        reference.to_string()
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}/{}{}", self.registry, self.repository, self.version.suffix())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_spelling_has_one_full_form_and_one_name() {
        let digest = Digest::of("");
        for (text, full, name) in [
            ("python:3.12-slim", "docker.io/library/python:3.12-slim", "python:3.12-slim"),
            ("index.docker.io/library/base:latest", "docker.io/library/base:latest", "base"),
            ("acme/app", "docker.io/acme/app:latest", "acme/app"),
            ("docker.io/a.test/app", "docker.io/a.test/app:latest", "docker.io/a.test/app"),
            ("Registry.Test:5000/a/b:V1", "registry.test:5000/a/b:V1", "registry.test:5000/a/b:V1"),
            ("[::1]:5000/app", "[::1]:5000/app:latest", "[::1]:5000/app"),
            (
                &format!("app:1@{digest}"),
                &format!("docker.io/library/app@{digest}"),
                &format!("app@{digest}"),
            ),
        ] {
            let reference: Reference = text.parse().unwrap();
            assert_eq!((reference.to_string().as_str(), reference.name().as_str()), (full, name));
        }
    }

    #[test]
    fn nothing_that_could_steer_a_url_or_a_path_is_a_reference() {
        for text in
            "../a a/../b a//b /a A a:b/../c a?x a#x a.test:0/a a.test:080/a me:pw@a.test/a a@sha256:0 a: library/sha256:a"
                .split(' ')
        {
            assert!(text.parse::<Reference>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_prefix_covers_whole_parts_only() {
        let reference: Reference = "r.test/acme/app:1".parse().unwrap();
        let prefixes =
            ["r.test", "r.test/acme", "r.test/acme/app", "r.tes", "r.test/ac", "r.test/acme/app/x"];
        assert_eq!(
            prefixes.map(|prefix| reference.is_under(prefix)),
            [true, true, true, false, false, false]
        );
    }

    proptest! {
        #[test]
        fn a_name_means_what_its_reference_does(text in "(docker.io/|library/|localhost/|a.b/|[ab]/|[ab]|:1){1,6}") {
            if let Ok(reference) = text.parse::<Reference>() {
                prop_assert_eq!(reference.name().parse(), Ok(reference.clone()));
                prop_assert_eq!(reference.to_string().parse(), Ok(reference));
            }
        }
    }
}
