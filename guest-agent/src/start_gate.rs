//! Keeps new commands from running while the workload is stopped: see [`crate::memory`].
//!
//! It is the child that waits, after its fork. So each command either waits, or exists when the stop is sent.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};

/// It is open while its counter is not zero.
#[derive(Clone)]
pub struct StartGate(Arc<EventFd>);

impl StartGate {
    pub fn new() -> io::Result<Self> {
        Ok(Self(EventFd::from_value_and_flags(1, EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?.into()))
    }

    pub fn close(&self) {
        let _ = self.0.read();
    }

    pub fn open(&self) {
        let _ = self.0.write(1);
    }

    /// Safe between fork and exec. The host ends a sandbox that stays over its limit, which bounds the wait.
    pub fn wait_until_open(&self) -> io::Result<()> {
        loop {
            match poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE) {
                Err(Errno::EINTR) => {}
                outcome => return Ok(outcome.map(drop)?),
            }
        }
    }
}
