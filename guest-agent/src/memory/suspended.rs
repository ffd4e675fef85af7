//! Tells the processes that the workload had suspended from those that an emergency stop has stopped.
//!
//! A process that was stopped already leaves the agent's SIGSTOP pending. gVisor does not show pending signals, so
//! the agent attaches as a debugger and lets the process take its next signal, and run none of its own code.

use std::ptr;

use nix::errno::Errno;
use nix::sys::ptrace;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

/// For a stopped process, once after each emergency stop. It stays stopped. In doubt the answer is no, because a
/// process that is left stopped by mistake would hang.
pub fn was_suspended(pid: Pid) -> bool {
    Tracee::attach(pid).and_then(|mut tracee| tracee.take_pending_stop()).unwrap_or(false)
}

struct Tracee {
    pid: Pid,
    /// Its own mask, while the agent has blocked all signals.
    mask: Option<u64>,
    /// What it must still get when the agent detaches, or 0.
    signal: i32,
}

impl Tracee {
    fn attach(pid: Pid) -> nix::Result<Self> {
        ptrace::seize(pid, ptrace::Options::empty())?;
        Ok(Self { pid, mask: None, signal: 0 })
    }

    /// Returns whether a SIGSTOP was pending.
    fn take_pending_stop(&mut self) -> nix::Result<bool> {
        // So that there is one to take. The kernel drops it if another is pending, and `si_code` shows which came.
        queue_stop(self.pid)?;
        let first = self.until_trapped()?;
        if first.si_code >> 8 != libc::PTRACE_EVENT_STOP {
            // Something has just resumed it.
            self.signal = first.si_signo;
            return Ok(false);
        }
        let mut mask = 0;
        self.request_mask(libc::PTRACE_GETSIGMASK, &mut mask)?;
        self.mask = Some(mask);
        self.request_mask(libc::PTRACE_SETSIGMASK, &mut { u64::MAX })?;
        ptrace::cont(self.pid, None)?;
        let taken = self.until_trapped()?;
        Ok(taken.si_signo == libc::SIGSTOP && taken.si_code == libc::SI_USER)
    }

    /// The wait is short: the process is in no system call, and has a signal that it cannot block.
    fn until_trapped(&self) -> nix::Result<libc::siginfo_t> {
        // If it dies instead, that is left for the reaper.
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT | WaitPidFlag::__WALL;
        while waitid(Id::Pid(self.pid), flags) == Err(Errno::EINTR) {}
        ptrace::getsiginfo(self.pid)
    }

    #[allow(unsafe_code)]
    fn request_mask(&self, request: libc::c_uint, mask: &mut u64) -> nix::Result<()> {
        // SAFETY: the kernel reads or writes only the given number of bytes of `mask`.
        Errno::result(unsafe {
            libc::ptrace(request, self.pid.as_raw(), size_of::<u64>(), ptr::from_mut(mask))
        })
        .map(drop)
    }
}

impl Drop for Tracee {
    #[allow(unsafe_code)]
    fn drop(&mut self) {
        if let Some(mut mask) = self.mask {
            let _ = self.request_mask(libc::PTRACE_SETSIGMASK, &mut mask);
        }
        // SAFETY: this request takes numbers alone. nix's own cannot pass a real-time signal on.
        unsafe { libc::ptrace(libc::PTRACE_DETACH, self.pid.as_raw(), 0_usize, self.signal as usize) };
    }
}

#[allow(unsafe_code)]
fn queue_stop(pid: Pid) -> nix::Result<()> {
    let value = libc::sigval { sival_ptr: ptr::null_mut() };
    // SAFETY: the pointer is only a value, and nothing reads through it.
    Errno::result(unsafe { libc::sigqueue(pid.as_raw(), libc::SIGSTOP, value) }).map(drop)
}
