//! Finds the credentials that `docker login` stored.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use embercell_images::error::unless_missing;
use embercell_images::reference::{DOCKER_HUB, normal_registry};
use embercell_vmm_manager::image::Credentials;
use serde_json::Value;
use tokio::io::AsyncWriteExt;

/// What Docker files Docker Hub under.
const HUB_KEY: &str = "https://index.docker.io/v1/";
const HELPER_DEADLINE: Duration = Duration::from_secs(60);

/// A file or a helper that does not work costs a warning: most images need no credentials.
pub async fn credentials(registry: &str) -> Option<Credentials> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let path =
        variable("DOCKER_CONFIG").or(variable("HOME").map(|home| home.join(".docker")))?.join("config.json");
    let find = async {
        let Some(text) = unless_missing(std::fs::read(&path))? else { return Ok(None) };
        let config: Value = serde_json::from_slice(&text)?;
        match entry(&config["credHelpers"], registry).unwrap_or(&config["credsStore"]).as_str() {
            Some(helper) if !helper.is_empty() => {
                ask(helper, if registry == DOCKER_HUB { HUB_KEY } else { registry }).await
            }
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
    packed().or_else(|| pair(entry, "username", "password"))
}

fn pair(object: &Value, username: &str, password: &str) -> Option<Credentials> {
    Some(Credentials {
        username: object[username].as_str()?.into(),
        password: object[password].as_str()?.into(),
    })
}

/// A helper that has nothing for the registry fails, and prints no JSON.
async fn ask(helper: &str, key: &str) -> Result<Option<Credentials>> {
    let program = format!("docker-credential-{helper}");
    let mut command = tokio::process::Command::new(&program);
    command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().with_context(|| format!("cannot run {program}"))?;
    child.stdin.take().context("it has no input")?.write_all(key.as_bytes()).await?;
    let output = tokio::time::timeout(HELPER_DEADLINE, child.wait_with_output()).await;
    let answer =
        serde_json::from_slice(&output.with_context(|| format!("{program} does not answer"))??.stdout);
    Ok(answer.ok().and_then(|answer| pair(&answer, "Username", "Secret")))
}
