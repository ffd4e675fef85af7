//! The processes in a cgroup: joining them, stopping them and ending them.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::group::Cgroup;
use crate::error::{IoContext, unless_missing};
use crate::host::{CgroupVersion, proc_field};
use crate::kernel_waits;

/// How many pidfds [`Cgroup::kill`] holds at once.
const BATCH: usize = 64;

impl Cgroup {
    /// Opens the group's `cgroup.procs` files. A process joins the group by writing `0` to each.
    pub fn entrances(&self) -> io::Result<Vec<File>> {
        let paths = self.own_folders().into_iter().map(|folder| folder.join("cgroup.procs"));
        paths.map(|path| File::options().write(true).open(&path).at("open", &path)).collect()
    }

    pub fn members(&self) -> Vec<u32> {
        self.read("cgroup.procs").unwrap_or_default().lines().filter_map(|pid| pid.parse().ok()).collect()
    }

    /// Opens a pidfd for each of `pids` that is a member. A pid may have been reused since it was read, so
    /// membership is checked after the pidfds are open.
    fn open_pidfds(&self, pids: &[u32]) -> io::Result<Vec<OwnedFd>> {
        let mut handles = Vec::new();
        for pid in pids {
            match Pid::from_raw(pid.cast_signed()).map(|raw| pidfd_open(raw, PidfdFlags::empty())) {
                Some(Ok(handle)) => handles.push((*pid, handle)),
                None
                | Some(Err(rustix::io::Errno::SRCH | rustix::io::Errno::INVAL | rustix::io::Errno::NOENT)) => {
                }
                Some(Err(error)) => return Err(error).doing("open a sandbox's process"),
            }
        }
        let members = self.members();
        Ok(handles.into_iter().filter(|(pid, _)| members.contains(pid)).map(|(_, handle)| handle).collect())
    }

    pub fn freeze(&self, frozen: bool) -> io::Result<()> {
        match self.version {
            CgroupVersion::V2 => self.write("cgroup.freeze", u8::from(frozen)),
            CgroupVersion::V1 => self.write("freezer.state", if frozen { "FROZEN" } else { "THAWED" }),
        }
    }

    pub fn is_frozen(&self) -> bool {
        let (file, thawed) = self.version.choose(("cgroup.freeze", "0"), ("freezer.state", "THAWED"));
        self.read(file).is_some_and(|state| state.trim() != thawed)
    }

    /// Whether any thread runs, or waits for a CPU or a disk.
    pub fn has_active_thread(&self) -> bool {
        let threads = self.read(self.version.choose("cgroup.threads", "tasks")).unwrap_or_default();
        threads.lines().any(|thread| {
            let status = std::fs::read_to_string(format!("/proc/{thread}/status")).unwrap_or_default();
            proc_field(&status, "State").is_some_and(|state| state.starts_with(['R', 'D']))
        })
    }

    /// Kills every member. On v1, a process whose fork was under way may be missed.
    pub fn kill(&self) -> io::Result<()> {
        if self.version == CgroupVersion::V2 {
            return unless_missing(self.write("cgroup.kill", 1)).map(drop);
        }
        unless_missing(self.write("pids.max", 0))?;
        for batch in self.members().chunks(BATCH) {
            for handle in self.open_pidfds(batch)? {
                let _ = pidfd_send_signal(handle, Signal::KILL);
            }
        }
        // On v1, a frozen process does not die.
        unless_missing(self.freeze(false)).map(drop)
    }

    /// Kills members until there are none.
    pub async fn kill_and_wait(&self) -> io::Result<()> {
        self.wait_for_members(|| self.kill()).await
    }

    pub async fn until_empty(&self) -> io::Result<()> {
        self.wait_for_members(|| Ok(())).await
    }

    async fn wait_for_members(&self, each_round: impl Fn() -> io::Result<()>) -> io::Result<()> {
        each_round()?;
        if self.version == CgroupVersion::V2 {
            let path = self.file("cgroup.events");
            return unless_missing(kernel_waits::until_line(&path, "populated 0").await)
                .map(drop)
                .at("watch", &path);
        }
        while let Some(member) = self.members().first() {
            for handle in self.open_pidfds(&[*member])? {
                kernel_waits::until_readable(handle).await?;
            }
            tokio::task::yield_now().await;
            each_round()?;
        }
        Ok(())
    }
}
