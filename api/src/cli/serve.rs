//! `embercell serve`.

use std::sync::Arc;

use anyhow::{Context, Result};
use embercell_vmm_manager::config::Config;
use embercell_vmm_manager::host;
use embercell_vmm_manager::task::{Parting, Service, StartError};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::TcpListener;

use super::options::ConfigFile;
use crate::signals::{StopSignals, TERMINATED};
use crate::{http, local};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
}

pub async fn run(args: Args) -> Result<()> {
    let config = args.config.load()?;
    serve(&config).await.map_err(|error| match Service::is_disk_full(&config.state_dir) {
        true => {
            error.context(format!("the disk under {} is full, which may be why", config.state_dir.display()))
        }
        false => error,
    })
}

async fn serve(config: &Config) -> Result<()> {
    host::check(config).map_err(StartError::from)?;
    let tls = config.tls.as_ref().map(http::tls::acceptor).transpose()?;
    raise_descriptor_limit()?;
    let mut signals = StopSignals::catch()?;

    let service = Service::open(local::options(config)).await?;
    let prepare = async {
        service.prove().await?;
        let listener = TcpListener::bind(config.listen).await;
        let listener = listener.with_context(|| format!("cannot listen on {}", config.listen))?;
        service.resume().await?;
        tracing::info!(
            "listening on {}://{}",
            if tls.is_some() { "https" } else { "http" },
            listener.local_addr()?
        );
        anyhow::Ok(listener)
    };
    let outcome = tokio::select! {
        listener = prepare => listener.map(Some),
        _ = signals.next_but_hang_up() => Ok(None),
    };
    match outcome {
        Ok(Some(listener)) => {
            http::serve(listener, tls, Arc::clone(&service), until_stopped(&service, &mut signals)).await
        }
        not_started => {
            service.stop(Parting::Leave).await;
            service.close().await;
            not_started?;
        }
    }
    Ok(())
}

/// SIGTERM is how a service is restarted. Ctrl-C is a person who wants it all to stop.
async fn until_stopped(service: &Service, signals: &mut StopSignals) -> Parting {
    let mut signal = signals.next_but_hang_up().await;
    if signal == TERMINATED {
        tracing::info!("draining; tasks that are still running after that are left to the next start");
        tokio::select! {
            () = service.drain() => {}
            second = signals.next_but_hang_up() => signal = second,
        }
    }
    if signal == TERMINATED { Parting::Leave } else { Parting::End }
}

/// Each sandbox and each caller takes some, and the usual soft limit is 1024.
pub fn raise_descriptor_limit() -> nix::Result<()> {
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit)
}
