//! Packs a tree into the read-only disk that microVMs share.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, fchown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::error::Doing;
use crate::gauge::Gauge;

const NOBODY: u32 = 65534;
/// The gauge has no descriptor to wait on.
const LOOK_EVERY: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// `tree` and `disk` are names in `folder`. The disk is uncompressed, so that guests read it at no cost.
pub fn pack(folder: &Path, tree: &str, disk: &str, gauge: &Gauge) -> io::Result<()> {
    let (path, log_path) = (folder.join(disk), folder.join("erofs.log"));
    let (output, log) = (File::create(&path).at("make", &path)?, File::create(&log_path)?);
    fchown(&output, Some(NOBODY), Some(NOBODY)).at("give away", &path)?;
    // It reads hostile names and attributes. So it has no network, and no right but to read.
    let mut packer = Command::new("unshare")
        .args(["--net", "setpriv", "--pdeathsig=KILL", "--no-new-privs", "--clear-groups"])
        .args([format!("--reuid={NOBODY}"), format!("--regid={NOBODY}")])
        .args(["--inh-caps=-all,+dac_read_search", "--ambient-caps=+dac_read_search"])
        .args(["mkfs.erofs", "--quiet", disk, tree])
        .current_dir(folder)
        .env_clear()
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(log)
        .spawn()
        .doing("run mkfs.erofs through unshare")?;
    let status =
        wait(&mut packer, gauge).inspect_err(|_| drop(packer.kill().and_then(|()| packer.wait())))?;
    if !status.success() {
        let mut complaint = Vec::new();
        File::open(&log_path)?.take(1000).read_to_end(&mut complaint)?;
        let complaint = complaint.trim_ascii().escape_ascii();
        return Err(io::Error::other(format!("mkfs.erofs, of erofs-utils, failed ({status}): {complaint}")));
    }
    fchown(&output, Some(0), Some(0))?;
    output.set_permissions(Permissions::from_mode(0o444))?;
    fs::remove_file(log_path)
}

fn wait(child: &mut Child, gauge: &Gauge) -> io::Result<ExitStatus> {
    let handle = pidfd_open(Pid::from_child(child), PidfdFlags::empty())?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        gauge.check()?;
        let _ = poll(&mut [PollFd::new(&handle, PollFlags::IN)], Some(&LOOK_EVERY));
    }
}
