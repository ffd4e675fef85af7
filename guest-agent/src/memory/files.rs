//! Stops a command that fills gVisor's own memory with new files, while there is still room to delete them.
//!
//! gVisor keeps about 2 KiB for each file. It counts no files, but numbers them in the order of their making.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nix::sys::signal::{Signal, kill};

use super::candidates::{State, candidates, pids};
use super::thresholds::STEP_BYTES;
use crate::process::Kind;
use crate::processes::Processes;

/// With fewer new files than this, a step of the heap's growth is garbage.
const FILES_PER_STEP: u64 = 3000;
/// If this many new inode numbers appear while it watches, a process is making files now.
const MIN_NEW_FILES: u64 = 100;
const LOOKS: u32 = 20;
const BETWEEN_LOOKS: Duration = Duration::from_millis(20);
const MAX_DESCRIPTORS: usize = 64;

#[derive(Default)]
pub struct FileGuard {
    /// The size of gVisor's heap when it last grew by a step.
    heap: u64,
    inode: u64,
    /// A command was killed for making files, and nothing has been deleted since. The next one is not allowed a whole
    /// step.
    is_full: bool,
}

enum Activity {
    Making,
    Deleting,
    Neither,
}

impl FileGuard {
    pub async fn check(&mut self, heap: u64, limit: u64, processes: &Processes) {
        self.heap = self.heap.min(heap);
        self.is_full &= heap > limit;
        let is_step = heap > limit / 2 && heap > self.heap + STEP_BYTES;
        if !is_step && !self.is_full {
            return;
        }
        let inode = next_inode().unwrap_or(self.inode);
        let allowed = if self.is_full { MIN_NEW_FILES } else { FILES_PER_STEP };
        let is_suspect = heap > limit && self.inode > 0 && inode > self.inode + allowed;
        (self.heap, self.inode) = (heap, inode);
        match if is_suspect { activity().await.unwrap_or(Activity::Neither) } else { Activity::Neither } {
            Activity::Making => self.is_full = kill_newest_command(processes),
            Activity::Deleting => self.is_full = false,
            Activity::Neither => {}
        }
    }
}

fn next_inode() -> io::Result<u64> {
    const PROBE: &str = "/.embercell-probe";
    let probe = File::create_new(PROBE)?;
    fs::remove_file(PROBE).and_then(|()| Ok(probe.metadata()?.ino()))
}

/// A deletion takes a number too, for its whiteout. A program that deletes is `rm`, or has the folders open.
async fn activity() -> io::Result<Activity> {
    let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
    let first = next_inode()?;
    for look in 1..=LOOKS {
        for process in pids().map(|pid| PathBuf::from(format!("/proc/{pid}"))) {
            if fs::read(process.join("comm")).is_ok_and(|name| name == b"rm\n") {
                return Ok(Activity::Deleting);
            }
            let descriptors = fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
            let links = descriptors.map(|descriptor| descriptor.path()).take(MAX_DESCRIPTORS);
            for path in links.chain([process.join("cwd")]).filter_map(|link| fs::read_link(link).ok()) {
                // The probe is deleted there.
                if path.parent().is_some() {
                    let _ = inotify.add_watch(&path, AddWatchFlags::IN_DELETE | AddWatchFlags::IN_ONLYDIR);
                }
            }
        }
        tokio::time::sleep(BETWEEN_LOOKS).await;
        if inotify.read_events().is_ok() {
            return Ok(Activity::Deleting);
        }
        if look > 1 && next_inode()? > first + MIN_NEW_FILES {
            return Ok(Activity::Making);
        }
    }
    Ok(Activity::Neither)
}

/// Kills the whole of the newest command that is on a CPU, since a script makes each file with another process. A
/// task has no files to keep for a later command, so it may go on to the limit. Returns whether the command is a
/// long-lived sandbox's.
fn kill_newest_command(processes: &Processes) -> bool {
    let running = candidates().filter(|candidate| candidate.state == State::Running);
    // The process that makes the files may be between two system calls. The next check finds it.
    let Some(pid) = running.map(|candidate| candidate.pid).max() else { return true };
    match processes.ancestor_of(pid) {
        Some(process) if process.kind == Kind::Alone => return false,
        Some(process) => {
            process.ran_out_of_memory.set(true);
            tokio::task::spawn_local(async move { process.kill_group().await });
        }
        None => _ = kill(pid, Signal::SIGKILL),
    }
    true
}
