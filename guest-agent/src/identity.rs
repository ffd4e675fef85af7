//! Gives a guest what a checkpoint cannot hold: the current time, fresh entropy and its own host name.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use embercell_protocol::message::GuestIdentity;
use nix::time::{ClockId, clock_settime};

use crate::boot::Kernel;
use crate::etc::replace;

pub struct Identity {
    kernel: Kernel,
    /// `/etc/hosts` and `/etc/hostname`. They are made before the snapshot, so a clone only overwrites them.
    files: [File; 2],
}

impl Identity {
    pub fn new(kernel: Kernel) -> io::Result<Self> {
        let create = |path| replace(path, "\n").and_then(|()| File::options().write(true).open(path));
        Ok(Self { kernel, files: [create("/etc/hosts")?, create("/etc/hostname")?] })
    }

    pub fn apply(&self, GuestIdentity { since_epoch, entropy, hostname }: &GuestIdentity) -> Result<()> {
        if self.kernel == Kernel::Linux {
            clock_settime(ClockId::CLOCK_REALTIME, (*since_epoch).into()).context("cannot set the clock")?;
            reseed(entropy).context("cannot reseed the random generator")?;
        }
        self.set_hostname(hostname).context("cannot set the host name")
    }

    fn set_hostname(&self, hostname: &str) -> io::Result<()> {
        if nix::unistd::gethostname()? == hostname {
            return Ok(());
        }
        let hosts = format!("127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost\n127.0.1.1\t{hostname}\n");
        for (file, text) in self.files.iter().zip([hosts, format!("{hostname}\n")]) {
            file.write_all_at(text.as_bytes(), 0)?;
            file.set_len(text.len() as u64)?;
        }
        Ok(nix::unistd::sethostname(hostname)?)
    }
}

/// The kernel reseeds by itself when it notices the restore, but a process could read before that.
#[allow(unsafe_code)]
fn reseed(entropy: &[u8; 32]) -> io::Result<()> {
    /// `struct rand_pool_info`, with its buffer in place.
    #[repr(C)]
    pub struct PoolInfo {
        bits: libc::c_int,
        length: libc::c_int,
        bytes: [u8; 32],
    }
    const RNDADDENTROPY: libc::c_ulong = nix::request_code_write!(b'R', 3, size_of::<[libc::c_int; 2]>());
    nix::ioctl_write_ptr_bad!(add_entropy, RNDADDENTROPY, PoolInfo);
    nix::ioctl_none!(reseed_generator, b'R', 7);

    let device = File::open("/dev/urandom")?;
    // SAFETY: the kernel reads `length` bytes after the two integers, and `bytes` is that long.
    unsafe { add_entropy(device.as_raw_fd(), &PoolInfo { bits: 256, length: 32, bytes: *entropy }) }?;
    // SAFETY: this request takes no argument.
    unsafe { reseed_generator(device.as_raw_fd()) }?;
    Ok(())
}
