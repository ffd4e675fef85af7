//! The `embercell` binary: the HTTP API and the command line. No policy lives here.

mod cli;
mod client;
mod http;
mod local;

/// PID 1 of every guest.
const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/embercell-agent"));

fn main() -> std::process::ExitCode {
    cli::main()
}
