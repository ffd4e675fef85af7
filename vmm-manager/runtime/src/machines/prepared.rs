//! All of a machine that can be made before it starts, on either runtime. Dropping it destroys it.

use std::io;

use embercell_images::Image;

use super::{Machine, firecracker, gvisor};

pub struct PreparedInstance(Kind, Image);

enum Kind {
    Firecracker(Box<firecracker::PreparedVmm>),
    Gvisor(Box<gvisor::PreparedRunsc>),
}

impl PreparedInstance {
    pub(super) fn of_firecracker(prepared: firecracker::PreparedVmm, image: Image) -> Self {
        Self(Kind::Firecracker(Box::new(prepared)), image)
    }

    pub(super) fn of_gvisor(prepared: gvisor::PreparedRunsc, image: Image) -> Self {
        Self(Kind::Gvisor(Box::new(prepared)), image)
    }

    /// Whoever starts the shell must hold this for as long as the machine runs.
    pub fn image(&self) -> Image {
        self.1.clone()
    }

    pub async fn start(self) -> io::Result<Machine> {
        match self.0 {
            Kind::Firecracker(prepared) => prepared.start().await,
            Kind::Gvisor(prepared) => prepared.start().await,
        }
    }

    pub async fn death(&self) -> io::Error {
        match &self.0 {
            Kind::Firecracker(prepared) => prepared.processes().death().await,
            // It has no process yet.
            Kind::Gvisor(_) => std::future::pending().await,
        }
    }

    pub fn memory_bytes(&self) -> u64 {
        match &self.0 {
            Kind::Firecracker(prepared) => prepared.processes().resources.cgroup.memory_bytes().unwrap_or(0),
            Kind::Gvisor(_) => 0,
        }
    }
}
