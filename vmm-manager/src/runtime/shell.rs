//! All of a machine that can be made before it starts, on either runtime. Dropping it destroys it.

use std::io;

use super::{Machine, firecracker, gvisor};

pub struct Shell(Kind);

enum Kind {
    Firecracker(Box<firecracker::Shell>),
    Gvisor(Box<gvisor::Shell>),
}

impl From<firecracker::Shell> for Shell {
    fn from(shell: firecracker::Shell) -> Self {
        Self(Kind::Firecracker(Box::new(shell)))
    }
}

impl From<gvisor::Shell> for Shell {
    fn from(shell: gvisor::Shell) -> Self {
        Self(Kind::Gvisor(Box::new(shell)))
    }
}

impl Shell {
    pub async fn start(self) -> io::Result<Machine> {
        match self.0 {
            Kind::Firecracker(shell) => shell.start().await,
            Kind::Gvisor(shell) => shell.start().await,
        }
    }

    pub async fn death(&self) -> io::Error {
        match &self.0 {
            Kind::Firecracker(shell) => shell.processes().death().await,
            // It has no process yet.
            Kind::Gvisor(_) => std::future::pending().await,
        }
    }

    pub fn memory_bytes(&self) -> u64 {
        match &self.0 {
            Kind::Firecracker(shell) => shell.processes().site.cgroup.memory_bytes().unwrap_or(0),
            Kind::Gvisor(_) => 0,
        }
    }
}
