//! All of a machine that can be made before it starts, on either runtime. Dropping it destroys it.

use std::io;

use embercell_images::Image;

use super::{Machine, firecracker, gvisor};

pub struct Shell(Kind, Image);

enum Kind {
    Firecracker(Box<firecracker::Shell>),
    Gvisor(Box<gvisor::Shell>),
}

impl Shell {
    pub(super) fn of_firecracker(shell: firecracker::Shell, image: Image) -> Self {
        Self(Kind::Firecracker(Box::new(shell)), image)
    }

    pub(super) fn of_gvisor(shell: gvisor::Shell, image: Image) -> Self {
        Self(Kind::Gvisor(Box::new(shell)), image)
    }

    /// Whoever starts the shell must hold this for as long as the machine runs.
    pub fn image(&self) -> Image {
        self.1.clone()
    }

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
