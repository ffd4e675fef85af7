//! `embercell serve`.

use anyhow::{Context, Result};
use embercell_vmm_manager::host;
use embercell_vmm_manager::task::{Service, StartError};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::TcpListener;

use super::options::ConfigFile;
use crate::signals::StopSignals;
use crate::{http, local};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
}

pub async fn run(args: Args) -> Result<()> {
    let config = args.config.load()?;
    host::check(&config).map_err(StartError::from)?;
    let tls = config.tls.as_ref().map(http::tls::acceptor).transpose()?;
    raise_descriptor_limit()?;
    let mut signals = StopSignals::catch()?;

    let service = Service::open(local::options(&config)).await?;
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
        Ok(Some(listener)) => http::serve(listener, tls, service, signals.next_but_hang_up()).await,
        not_started => {
            service.close().await;
            not_started?;
        }
    }
    Ok(())
}

/// Each sandbox and each caller takes some, and the usual soft limit is 1024.
pub fn raise_descriptor_limit() -> nix::Result<()> {
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit)
}
