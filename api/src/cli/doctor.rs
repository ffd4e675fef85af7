//! `embercell doctor`.

use anyhow::{Result, ensure};
use embercell_policy::config::Config;
use embercell_runtime::doctor::{self, Check, Status};

use super::options::ConfigFile;
use super::table;
use crate::local;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let config = args.config.load()?;
    let mut checks = doctor::host_checks(&config);
    checks.extend(config.tls.as_ref().map(|files| match embercell_server::tls::acceptor(files) {
        Ok(_) => Check::ok("tls", "the certificate and its key load"),
        Err(error) => Check::not_ok(Status::Failed, "tls", format!("{error:#}"), "mend [tls] in the config"),
    }));
    checks.extend(prove_tiers(&config).await);
    if args.json {
        table::print_json(&checks)?;
    } else {
        let rows = checks.iter().flat_map(|Check { name, status, detail, remedy }| {
            let remedy =
                remedy.iter().map(|remedy| [String::new(), String::new(), format!("remedy: {remedy}")]);
            [[name.clone(), status.to_string(), detail.clone()]].into_iter().chain(remedy)
        });
        table::print(rows, usize::MAX)?;
    }
    ensure!(
        checks.iter().all(|check| check.status != Status::Failed),
        "`serve` would not start on this host"
    );
    Ok(())
}

async fn prove_tiers(config: &Config) -> Vec<Check> {
    let mut checks = Vec::new();
    let proving = local::with_daemon(config, async |daemon| {
        for (tier, runtime) in config.tiers.enabled() {
            let name = &format!("tier {tier}");
            checks.push(match daemon.prover.prove_tier(config, tier, runtime).await {
                Ok(()) => Check::ok(name, format!("{runtime} ran a sandbox: not root, chrooted, under seccomp, in its own namespaces and limits")),
                Err(error) => Check::not_ok(Status::Failed, name, error, "mend that cause, or change the tier's runtime in the config"), });
        }
        checks.push(match daemon.prover.prove_gateway().await {
            Ok(()) => {
                Check::ok("gateway", "it started: not root, chrooted, under seccomp, in its own limits")
            }
            Err(error) => {
                Check::not_ok(Status::Failed, "gateway", error, "mend that cause, or [egress] in the config")
            }
        });
        Ok(())
    });
    if let Err(error) = proving.await {
        checks.push(Check::not_ok(
            Status::Failed,
            "tiers",
            format!("{error:#}"),
            "mend that, and run this again",
        ));
    }
    checks
}
