//! Presents a file as a block device.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;

use crate::error::IoContext;

/// The device detaches itself when its last user goes.
const AUTOCLEAR: u32 = 4;
/// With direct I/O, the host does not cache the data a second time, outside the sandbox's memory limit.
const DIRECT_IO: u32 = 16;

/// The kernel's `struct loop_config`. The fields that are not named here stay zero.
#[repr(C, align(8))]
pub struct LoopConfig {
    descriptor: u32,
    block_size: u32,
    before_flags: [u32; 13],
    flags: u32,
    after_flags: [u32; 60],
}
const _: () = assert!(size_of::<LoopConfig>() == 304);

nix::ioctl_none_bad!(find_free, 0x4C82);
nix::ioctl_write_ptr_bad!(configure, 0x4C0A, LoopConfig);

/// An attached loop device. Keep this until the device is mounted, because it detaches when its last user
/// closes it.
pub struct LoopDevice {
    pub path: PathBuf,
    pub number: u64,
    _open: File,
}

impl LoopDevice {
    pub fn attach(backing: &Path) -> io::Result<Self> {
        let open = |path: &Path| File::options().read(true).write(true).open(path).at("open", path);
        let control = open("/dev/loop-control".as_ref())?;
        let backing = open(backing)?;
        let config = LoopConfig {
            descriptor: backing.as_raw_fd().cast_unsigned(),
            block_size: 4096,
            before_flags: [0; 13],
            flags: AUTOCLEAR | DIRECT_IO,
            after_flags: [0; 60],
        };
        // Retry, because another process may take the free device first.
        for _ in 0..1000 {
            // SAFETY: LOOP_CTL_GET_FREE takes no argument.
            let index = unsafe { find_free(control.as_raw_fd()) }.doing("find a free loop device")?;
            let path = PathBuf::from(format!("/dev/loop{index}"));
            let device = open(&path)?;
            // SAFETY: LOOP_CONFIGURE only reads the struct, whose size is asserted above.
            match unsafe { configure(device.as_raw_fd(), &config) } {
                Ok(_) => return Ok(Self { number: device.metadata()?.rdev(), path, _open: device }),
                Err(Errno::EBUSY) => {}
                Err(error) => return Err(error).at("set up", &path),
            }
        }
        Err(io::Error::other("every loop device is taken"))
    }
}
