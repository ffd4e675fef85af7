//! `[registries]`: where images may come from, and how registries are reached.

use std::collections::BTreeMap;
use std::path::PathBuf;

use embercell_types::egress::address::{Class, classify_range};
use embercell_types::egress::entry::{Entry, Hosts, Range};
use embercell_types::reference::{Reference, is_repository, normal_registry};
use serde::Deserialize;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Registries {
    /// The allowed registries, each with an optional repository prefix. `None` allows any.
    pub allow: Option<Vec<String>>,
    pub allow_private: Vec<Entry>,
    pub require_digest: bool,
    pub signature_key_files: Vec<PathBuf>,
    allow_archives: Option<bool>,
    pub hosts: BTreeMap<String, RegistryHost>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RegistryHost {
    pub username: Option<String>,
    pub password: Option<String>,
    pub password_file: Option<PathBuf>,
    /// `NAME` for the program `docker-credential-NAME`, or a program's absolute path.
    pub credential_helper: Option<String>,
    /// The tenants that may use the credentials, which catalog imports always may. `*` means every tenant.
    pub tenants: Vec<String>,
    pub plain_http: bool,
    pub mirror: Option<Mirror>,
}

/// Another registry that is asked first: `[https://]HOST[:PORT][/PATH]`.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Mirror {
    registry: String,
    /// The path in front of each repository name. It is empty or ends in `/`.
    prefix: String,
    /// True if the mirror's URL starts with `http://`.
    pub plain_http: bool,
}

fn is_registry(text: &str) -> bool {
    normal_registry(text).is_ok_and(|normal| normal == text)
        && (text.contains(['.', ':']) || text == "localhost")
}

impl TryFrom<String> for Mirror {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let (scheme, place) =
            text.trim_end_matches('/').split_once("://").unwrap_or(("https", text.trim_end_matches('/')));
        let (registry, path) = place.split_once('/').unwrap_or((place, ""));
        let scheme = scheme.to_ascii_lowercase();
        let registry = registry.to_ascii_lowercase();
        if !matches!(&*scheme, "https" | "http")
            || !is_registry(&registry)
            || !(path.is_empty() || is_repository(path))
        {
            return Err("must be HOST, HOST:PORT or HOST/PATH, as in mirror.example.com/docker-hub");
        }
        let prefix = if path.is_empty() { String::new() } else { format!("{path}/") };
        Ok(Self { registry, prefix, plain_http: scheme == "http" })
    }
}

impl Mirror {
    /// Returns the reference under which the mirror serves `original`.
    pub fn reference_for(&self, original: &Reference) -> Reference {
        let repository = format!("{}{}", self.prefix, original.repository);
        Reference { registry: self.registry.clone(), repository, version: original.version.clone() }
    }
}

impl RegistryHost {
    pub fn has_credentials(&self) -> bool {
        self.username.is_some() || self.credential_helper.is_some()
    }
}

impl std::fmt::Debug for RegistryHost {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("RegistryHost").finish_non_exhaustive()
    }
}

impl Registries {
    /// Whether tenants may upload or build images. That would bypass an allowlist or required signatures, so
    /// either of those turns it off by default.
    pub fn allows_archives(&self) -> bool {
        self.allow_archives.unwrap_or(self.allow.is_none() && self.signature_key_files.is_empty())
    }

    pub(super) fn mistakes(&self) -> Vec<String> {
        let mut found = Vec::new();
        for prefix in self.allow.iter().flatten() {
            let (registry, path) = prefix.split_once('/').unwrap_or((prefix, "any"));
            if !is_registry(registry) || !is_repository(path) {
                found.push(format!(
                    "allow: {prefix:?} is not REGISTRY or REGISTRY/PATH, as in docker.io/library"
                ));
            }
        }
        for entry in &self.allow_private {
            if matches!(entry.hosts, Hosts::Range(Range(range)) if classify_range(range) == Class::Metadata) {
                found.push(format!("allow_private: {entry} is a metadata service, which nothing may reach"));
            }
        }
        if self.signature_key_files.iter().any(|path| !path.is_absolute()) {
            found.push("signature_key_files: must be absolute paths".into());
        }
        let is_helper = |text: &str| text.starts_with('/') || !(text.is_empty() || text.contains(['/', ' ']));
        for (name, host) in &self.hosts {
            let passwords = usize::from(host.password.is_some()) + usize::from(host.password_file.is_some());
            let problem = match () {
                () if !is_registry(name) => {
                    "must be HOST or HOST:PORT in lower case; Docker Hub is docker.io"
                }
                () if passwords != usize::from(host.username.is_some()) => {
                    "takes a username with one of password and password_file"
                }
                () if host.password_file.as_ref().is_some_and(|path| !path.is_absolute()) => {
                    "password_file must be an absolute path"
                }
                () if host.username.is_some() && host.credential_helper.is_some() => {
                    "takes a username or a credential_helper, not both"
                }
                () if host.credential_helper.as_ref().is_some_and(|helper| !is_helper(helper)) => {
                    "credential_helper must be a name such as ecr-login, or an absolute path"
                }
                () => continue,
            };
            found.push(format!("hosts.{name:?}: {problem}"));
        }
        found.into_iter().map(|mistake| format!("registries.{mistake}")).collect()
    }
}
