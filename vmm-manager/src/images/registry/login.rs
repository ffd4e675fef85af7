//! Whose credentials answer a registry's challenge.

use std::io;

use embercell_images::rejection::Cause;
use embercell_policy::config::{Registries, RegistryHost};
use embercell_sys::error::IoContext;
use embercell_types::image::Credentials;

use super::credential_helper;

pub enum Login {
    Anonymous,
    Request(Credentials),
    Config { host: RegistryHost, is_for_operator: bool },
}

impl Login {
    /// The operator's, where the config lends them to this tenant. No tenant is the catalog.
    pub fn configured(registries: &Registries, registry: &str, tenant: Option<&str>) -> Self {
        let is_lent = |host: &&RegistryHost| {
            tenant.is_none_or(|tenant| host.tenants.iter().any(|name| name == tenant || name == "*"))
        };
        registries
            .hosts
            .get(registry)
            .filter(is_lent)
            .cloned()
            .map_or(Self::Anonymous, |host| Self::Config { host, is_for_operator: tenant.is_none() })
    }

    /// The file is read and the helper is run at each challenge, so a password that expires is renewed.
    pub async fn credentials(&self, registry: &str) -> io::Result<Option<Credentials>> {
        match self {
            Self::Request(credentials) => Ok(Some(credentials.clone())),
            Self::Config { host: RegistryHost { credential_helper: Some(helper), .. }, is_for_operator } => {
                ask_helper(helper, registry, *is_for_operator).await
            }
            Self::Config {
                host: RegistryHost { username: Some(username), password, password_file, .. },
                ..
            } => {
                let password = match password_file {
                    Some(path) => {
                        let text = std::fs::read_to_string(path).at("read", path)?;
                        text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned()
                    }
                    None => password.clone().unwrap_or_default(),
                };
                Ok(Some(Credentials { username: username.clone(), password }))
            }
            Self::Config { .. } | Self::Anonymous => Ok(None),
        }
    }
}

async fn ask_helper(helper: &str, registry: &str, is_for_operator: bool) -> io::Result<Option<Credentials>> {
    let credentials = credential_helper::ask(helper, registry).await.map_err(|error| {
        tracing::warn!(registry, %error, "a credential helper failed");
        // What a helper says can name the operator's accounts and files.
        let cause = if is_for_operator { error.to_string() } else { "the server's log has the cause".into() };
        Cause::Unauthorized.because(format_args!("the credential_helper of {registry} failed: {cause}"))
    })?;
    if credentials.is_none() {
        tracing::warn!(registry, helper, "the credential helper has no credentials for this registry");
    }
    Ok(credentials)
}
