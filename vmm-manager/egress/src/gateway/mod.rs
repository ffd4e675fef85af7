//! The gateway process. It serves the sockets inside every sandbox's namespace, and connects on from the host.
//!
//! ```text
//! session ─┬─ dns
//!          └─ connection ── upstream ── opening ─┬─ relay
//!                                                ├─ http
//!                                                └─ tls ── http
//! ```

mod bucket;
mod buffers;
mod confine;
mod connection;
mod dns;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod guest;
mod http;
mod memory;
mod opening;
mod relay;
mod sandbox;
mod server;
mod session;
mod socket;
mod splice;
mod tls;
mod tunnel;
mod upstream;

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

pub use self::upstream::Upstream;
use crate::wire;

/// The argument that makes the binary a gateway.
pub const COMMAND: &str = "gateway";

/// More threads would only compete for the same memory bus.
pub const MAX_THREADS: usize = 16;

/// Runs the gateway until the daemon closes the control socket.
pub fn run() -> io::Result<()> {
    let control = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    control.peer_addr().map_err(|_| io::Error::other("the server starts this by itself"))?;
    let settings = wire::read_settings(&control)?;
    let threads = std::thread::available_parallelism()?.get().min(MAX_THREADS);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let outside = Arc::new(runtime.block_on(async {
        Upstream::open(&settings.resolvers, settings.proxy.clone(), settings.ca_file.as_deref())
    })?);
    let budget = Arc::new(memory::Budget::within(settings.memory_bytes));
    confine::enter(&settings)?;
    println!("{}", wire::READY_LINE);

    while let Some(descriptors) = wire::take_over(control.as_fd())? {
        if let Ok(descriptors) = descriptors.try_into() {
            runtime.spawn(session::serve(descriptors, Arc::clone(&outside), Arc::clone(&budget)));
        }
    }
    runtime.shutdown_background();
    Ok(())
}
