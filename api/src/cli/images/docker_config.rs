//! Finds the credentials that `docker login` stored.

use std::path::PathBuf;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use embercell_sys::error::unless_missing;
use embercell_types::image::Credentials;
use embercell_types::reference::normal_registry;
use embercell_vmm_manager::images::credential_helper;
use serde_json::Value;

/// A broken config file or credential helper gives only a warning: most images need no credentials.
pub async fn credentials(registry: &str) -> Option<Credentials> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let path =
        variable("DOCKER_CONFIG").or(variable("HOME").map(|home| home.join(".docker")))?.join("config.json");
    let find = async {
        let Some(text) = unless_missing(std::fs::read(&path))? else { return Ok(None) };
        let config: Value = serde_json::from_slice(&text)?;
        match entry(&config["credHelpers"], registry).unwrap_or(&config["credsStore"]).as_str() {
            Some(helper) if !helper.is_empty() => Ok(credential_helper::ask(helper, registry).await?),
            _ => anyhow::Ok(entry(&config["auths"], registry).and_then(stored)),
        }
    };
    find.await.inspect_err(|error| eprintln!("embercell: passing over {}: {error:#}", path.display())).ok()?
}

/// A key is a registry, or a URL on it.
fn entry<'a>(table: &'a Value, registry: &str) -> Option<&'a Value> {
    let is_for_it = |key: &str| {
        let host = key.split_once("://").map_or(key, |(_, rest)| rest).split('/').next().unwrap_or_default();
        normal_registry(host).is_ok_and(|host| host == registry)
    };
    table.as_object()?.iter().find(|(key, _)| is_for_it(key)).map(|(_, value)| value)
}

fn stored(entry: &Value) -> Option<Credentials> {
    let packed = || {
        let text = String::from_utf8(STANDARD.decode(entry["auth"].as_str()?).ok()?).ok()?;
        text.split_once(':')
            .map(|(username, password)| Credentials { username: username.into(), password: password.into() })
    };
    let field = |name: &str| entry[name].as_str().map(String::from);
    packed().or_else(|| Some(Credentials { username: field("username")?, password: field("password")? }))
}
