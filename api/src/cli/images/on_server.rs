//! Has a server import or build an image, and follows it.

use anyhow::{Context, Result, bail, ensure};
use embercell_client::Client;
use embercell_images::archive::{Archive, NO_LAYOUT};
use embercell_images::rejection::Cause;
use embercell_types::image::{Import, ImportRequest};
use embercell_types::record::Channel;
use embercell_types::request::Object;
use embercell_types::text::printable;
use reqwest::Method;
use uuid::Uuid;

use super::source::Source;
use super::{Outcome, args, docker_config};
use crate::cli::import_bars::{ImportBars, POLL_SECONDS};
use crate::cli::{copy_in, ledger};
use crate::signals::StopSignals;

/// The server clears up after a cancelled import before it says that it is done.
const CANCEL_SECONDS: u32 = 60;

pub async fn import(
    client: &Client,
    args: &args::Import,
    catalog: bool,
    signals: &mut StopSignals,
) -> Result<Outcome> {
    let mut request = args.request(catalog)?;
    let ending = match Source::parse(&args.source)? {
        Source::Registry(reference) => {
            request.reference = Some(reference.to_string());
            let mut ending = follow_or_cancel(client, &begin(client, &request).await?, signals).await?;
            // The server gets the user's password only where it can do nothing without it.
            if ending.as_ref().is_ok_and(wants_credentials)
                && let Some(credentials) = docker_config::credentials(&reference.registry).await
            {
                eprintln!("Sending the server your Docker credentials for {}", reference.registry);
                request.credentials = Some(Object(credentials));
                ending = follow_or_cancel(client, &begin(client, &request).await?, signals).await?;
            }
            ending
        }
        Source::Path { path, tag } => {
            ensure!(!path.is_dir() || Archive::may_be_in(&path), NO_LAYOUT);
            let open =
                move || if path.is_dir() { copy_in::packed(&path) } else { Ok(copy_in::rereadable(&path)?) };
            let send = async { client.upload(&tokio::task::spawn_blocking(open).await??).await };
            eprintln!("Uploading");
            let upload = tokio::select! {
                upload = send => upload.with_context(|| format!("cannot upload {}", args.source))?.id.to_string(),
                code = signals.next() => return Ok(Outcome::Stopped(code)),
            };
            let begun = begin(client, &ImportRequest { upload: Some(upload.clone()), tag, ..request }).await;
            copy_in::discard_upload(client, &upload).await;
            follow_or_cancel(client, &begun?, signals).await?
        }
    };
    conclude(ending)
}

pub async fn build(
    client: &Client,
    args: &args::Build,
    catalog: bool,
    signals: &mut StopSignals,
) -> Result<Outcome> {
    let (mut request, mut build) = args.request(catalog)?;
    let files = tokio::select! {
        files = copy_in::upload(client, &args.copy_in) => files?,
        code = signals.next() => return Ok(Outcome::Stopped(code)),
    };
    build.files = Some(files.clone());
    request.build = Some(Object(build));
    let begun = begin(client, &request).await;
    copy_in::discard(client, &files).await;
    conclude(follow_or_cancel(client, &begun?, signals).await?)
}

async fn begin(client: &Client, request: &ImportRequest) -> Result<Import> {
    client.call(Method::POST, &["images"], Some(request)).await
}

fn wants_credentials(import: &Import) -> bool {
    import.error.as_ref().is_some_and(|error| error.code == Cause::Unauthorized.code())
}

/// The inner error is the exit code for the signal that stopped it.
async fn follow_or_cancel(
    client: &Client,
    import: &Import,
    signals: &mut StopSignals,
) -> Result<Result<Import, u8>> {
    let id = import.id.to_string();
    let code = tokio::select! {
        done = follow(client, &id, import.task) => return done.map(Ok),
        code = signals.next() => code,
    };
    let cancel = client.request(Method::POST, &["imports", &id, "cancel"]).query(&[("wait", CANCEL_SECONDS)]);
    tokio::select! {
        cancelled = client.send(cancel) => drop(cancelled.context("the import may still be running")?),
        _ = signals.next() => {}
    }
    Ok(Err(code))
}

async fn follow(client: &Client, id: &str, build: Option<Uuid>) -> Result<Import> {
    if let Some(task) = build {
        // Standard output is for the result.
        let task = client.task(task, 0.0).await?;
        let copy = |channel| client.copy_output(&task, channel, true, tokio::io::stderr());
        tokio::try_join!(copy(Channel::Stdout), copy(Channel::Stderr))?;
        ledger::explain(&client.until_done(task.id).await?.egress.ledger);
    }
    let mut bars = ImportBars::new(true);
    loop {
        let request = client.request(Method::GET, &["imports", id]).query(&[("wait", POLL_SECONDS)]);
        let import: Import = client.send(request).await.context("lost sight of the import")?.json().await?;
        if import.done {
            return Ok(import);
        }
        bars.show(import.progress);
    }
}

fn conclude(ending: Result<Import, u8>) -> Result<Outcome> {
    match ending {
        Err(code) => Ok(Outcome::Stopped(code)),
        Ok(Import { image: Some(named), .. }) => Ok(Outcome::Imported(Box::new(named))),
        Ok(Import { error: Some(error), .. }) => bail!("{}", printable(&error.message, 2000)),
        Ok(_) => bail!("the import was cancelled"),
    }
}
