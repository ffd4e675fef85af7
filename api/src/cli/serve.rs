//! `embercell serve`.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Context, Result};
use embercell_policy::config::{Config, LogFormat};
use embercell_runtime::doctor;
use embercell_vmm_manager::daemon::{Daemon, ShutdownMode};
use embercell_vmm_manager::error::StartError;
use embercell_vmm_manager::images;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tracing::Level;

use super::failure;
use super::options::ConfigFile;
use crate::signals::{StopSignals, TERMINATED};
use crate::{local, logging};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    /// Only check the config file, and the certificates and public keys that it names
    #[arg(long)]
    check: bool,
}

pub async fn run(args: Args) -> Result<u8> {
    if args.check {
        images::check_files(&load_again(&args.config)?.0)?;
        return Ok(0);
    }
    let (config, tls) = with_tls(args.config.load()?)?;
    logging::begin(Level::INFO, config.log_format)?;
    let Err(mut error) = serve(&args.config, &config, tls).await else { return Ok(0) };
    if Daemon::is_disk_full(&config.state_dir).await {
        error =
            error.context(format!("the disk under {} is full, which may be why", config.state_dir.display()));
    }
    if config.log_format == LogFormat::Text {
        return Err(error);
    }
    tracing::error!(error = failure::describe(&error), "cannot start");
    Ok(failure::exit_code(&error))
}

/// Even the default file must exist, or its loss would put the defaults in place of the operator's policy.
fn load_again(file: &ConfigFile) -> Result<(Config, Option<TlsAcceptor>)> {
    with_tls(Config::load(Some(&file.path()))?)
}

fn with_tls(config: Config) -> Result<(Config, Option<TlsAcceptor>)> {
    let tls = config.tls.as_ref().map(embercell_server::tls::acceptor).transpose()?;
    Ok((config, tls))
}

async fn serve(file: &ConfigFile, config: &Config, tls: Option<TlsAcceptor>) -> Result<()> {
    doctor::check_host(config).map_err(StartError::from)?;
    raise_descriptor_limit()?;
    let mut signals = StopSignals::catch()?;
    let hang_ups = signal(SignalKind::hangup())?;

    let daemon = Daemon::open(local::options(config)).await?;
    let prepare = async {
        daemon.prover.prove().await?;
        let listener = TcpListener::bind(config.listen).await;
        let listener = listener.with_context(|| format!("cannot listen on {}", config.listen))?;
        daemon.resume().await?;
        let scheme = if tls.is_some() { "https" } else { "http" };
        tracing::info!("listening on {scheme}://{}", listener.local_addr()?);
        anyhow::Ok(listener)
    };
    let outcome = tokio::select! {
        listener = prepare => listener.map(Some),
        () = daemon.until_lease_is_lost() => Ok(None),
        _ = signals.next_but_hang_up() => Ok(None),
    };
    match outcome {
        Ok(Some(listener)) => {
            tell_systemd(NotifyState::Ready);
            let (tls, acceptors) = watch::channel(tls);
            let stop = async {
                tokio::select! {
                    mode = until_stopped(&daemon, &mut signals) => mode,
                    never = keep_reloading(&daemon, file, &tls, hang_ups) => match never {},
                }
            };
            embercell_server::serve(listener, acceptors, Arc::clone(&daemon), stop).await
        }
        not_started => {
            daemon.stop(ShutdownMode::Leave).await;
            daemon.close().await;
            not_started?;
        }
    }
    Ok(daemon.check_lease()?)
}

async fn keep_reloading(
    daemon: &Daemon,
    file: &ConfigFile,
    tls: &watch::Sender<Option<TlsAcceptor>>,
    mut hang_ups: Signal,
) -> Infallible {
    while hang_ups.recv().await.is_some() {
        let reload = async {
            let (config, acceptor) = load_again(file)?;
            daemon.reloader.reload(config).await?;
            tls.send_replace(acceptor);
            anyhow::Ok(())
        };
        let error = reload.await.err().map(|error| failure::describe(&error).replace("\n ", ""));
        daemon.health.note_reload(error.clone());
        let status =
            error.as_ref().map(|error| format!("Kept the earlier config: {}", error.replace('\n', " ")));
        tell_systemd(NotifyState::Status(status.as_deref().unwrap_or_default()));
        match error {
            None => tracing::info!("reloaded the config"),
            Some(error) => tracing::warn!(error, "kept the earlier config"),
        }
    }
    std::future::pending().await
}

/// SIGTERM is how systemd restarts a service. Ctrl-C is a person who wants it all to stop.
async fn until_stopped(daemon: &Daemon, signals: &mut StopSignals) -> ShutdownMode {
    let mut signal = signals.next_but_hang_up().await;
    tell_systemd(NotifyState::Stopping);
    if signal == TERMINATED {
        tracing::info!("draining; tasks that are still running after that are left to the next start");
        tokio::select! {
            () = daemon.drain() => {}
            second = signals.next_but_hang_up() => signal = second,
        }
    }
    if signal == TERMINATED { ShutdownMode::Leave } else { ShutdownMode::End }
}

/// Does nothing unless systemd started this process.
fn tell_systemd(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!(%error, "cannot notify systemd");
    }
}

/// Each sandbox and each caller takes some descriptors, and the usual soft limit is 1024.
pub fn raise_descriptor_limit() -> nix::Result<()> {
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit)
}
