//! Asks one of Docker's credential helpers for a registry's password.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use embercell_sys::error::IoContext;
use embercell_types::image::Credentials;
use embercell_types::reference::DOCKER_HUB;
use embercell_types::text::printable;
use serde::Deserialize;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

/// What Docker files Docker Hub under.
const HUB_KEY: &str = "https://index.docker.io/v1/";
const DEADLINE: Duration = Duration::from_secs(60);
const MAX_OUTPUT_BYTES: u64 = 64 << 10;
/// How a helper says that it has nothing for a registry.
const NOT_FOUND: &str = "credentials not found";
/// The user name that marks an identity token.
const TOKEN_USER: &str = "<token>";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Answer {
    username: String,
    secret: String,
}

/// `helper` is a name, as in Docker's config, or an absolute path. Absent if it has nothing for the registry.
pub async fn ask(helper: &str, registry: &str) -> io::Result<Option<Credentials>> {
    let program =
        if helper.starts_with('/') { helper.to_owned() } else { format!("docker-credential-{helper}") };
    let key = if registry == DOCKER_HUB { HUB_KEY } else { registry };
    let outcome = tokio::time::timeout(DEADLINE, run(&program, key)).await;
    outcome.unwrap_or(Err(io::Error::other("it does not answer"))).at("run", program.as_ref())
}

async fn run(program: &str, key: &str) -> io::Result<Option<Credentials>> {
    let mut command = tokio::process::Command::new(program);
    command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    // Helpers keep their settings under the home folder, and systemd gives a service no HOME.
    command.envs(std::env::home_dir().map(|home| ("HOME", home)));
    let mut child = command.spawn()?;
    if let Some(mut input) = child.stdin.take() {
        // A helper for one registry may exit without reading it.
        let _ = input.write_all(key.as_bytes()).await;
    }
    let (output, errors) = tokio::try_join!(read(child.stdout.take()), read(child.stderr.take()))?;
    let status = child.wait().await?;
    if !status.success() {
        // The protocol has a helper print its error on standard output.
        let said = String::from_utf8_lossy(&[output, errors].concat()).into_owned();
        return match said.contains(NOT_FOUND) {
            true => Ok(None),
            false => Err(io::Error::other(format!("{status}: {}", printable(said.trim(), 300)))),
        };
    }
    // The parser's message could quote the password.
    match serde_json::from_slice(&output)
        .map_err(|_| io::Error::other("it printed no Username and Secret"))?
    {
        Answer { secret, .. } if secret.is_empty() => Ok(None),
        Answer { username, .. } if username == TOKEN_USER => {
            Err(io::Error::other("it gave an identity token, and only passwords are supported"))
        }
        Answer { username, secret } => Ok(Some(Credentials { username, password: secret })),
    }
}

async fn read(pipe: Option<impl AsyncRead + Unpin>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        pipe.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes).await?;
    }
    Ok(bytes)
}
