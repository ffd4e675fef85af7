//! The `embercell` binary: the HTTP API and the command line. No policy lives here.

mod cli;
mod local;
mod logging;
mod signals;

use std::process::ExitCode;

use embercell_egress::gateway;

/// PID 1 of every guest.
const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/embercell-agent"));

fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|word| word == gateway::COMMAND) {
        return gateway::run()
            .inspect_err(|error| eprintln!("embercell gateway: {error}"))
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but aws-lc takes minutes to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    cli::main()
}
