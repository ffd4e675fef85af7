//! The `embercell` binary: the HTTP API and the command line. No policy lives here.

mod cli;
mod client;
mod http;
mod local;
mod signals;

/// PID 1 of every guest.
const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/embercell-agent"));

fn main() -> std::process::ExitCode {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but aws-lc takes minutes to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    cli::main()
}
