//! Finds the stop signals that a SIGCONT would discard, so that an emergency stop leaves job control as it was.
//!
//! A process that was suspended already leaves the agent's SIGSTOP pending. gVisor does not show pending signals, so
//! the agent attaches as a debugger, and has the process take them without running its own code.

use std::ptr;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::ptrace;
use nix::sys::signal::Signal;
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

/// A process traps at once, unless a SIGCONT has just discarded the signal that it was to take.
const TRAP_DEADLINE: Duration = Duration::from_secs(2);

/// The first of SIGSTOP and SIGTSTP that is pending for a stopped process. That takes the signal away, and leaves the
/// process stopped. In doubt there is none, because a process that is left stopped by mistake would hang.
pub fn take_pending_stop(pid: Pid) -> Option<Signal> {
    let mut tracee = Tracee::attach(pid).ok()?;
    for signal in [Signal::SIGSTOP, Signal::SIGTSTP] {
        if tracee.take(signal).ok()? {
            return Some(signal);
        }
    }
    None
}

struct Tracee {
    pid: Pid,
    /// Its own mask, once the agent may have changed it.
    mask: Option<u64>,
    /// What it must still get when the agent detaches, or 0.
    signal: i32,
}

impl Tracee {
    /// Fails if something has just resumed it.
    fn attach(pid: Pid) -> nix::Result<Self> {
        ptrace::seize(pid, ptrace::Options::empty())?;
        let mut tracee = Self { pid, mask: None, signal: 0 };
        // One that runs traps only for a signal.
        tracee.queue(Signal::SIGSTOP)?;
        let trap = tracee.until_trapped()?;
        if !is_event(&trap) {
            tracee.signal = trap.si_signo;
        }
        // Only while its group is stopped does the event name a stop signal, and does a SIGCONT make it trap again.
        if !is_event(&trap) || trap.si_signo == libc::SIGTRAP {
            return Err(Errno::EAGAIN);
        }
        let mut mask = 0;
        tracee.request_mask(libc::PTRACE_GETSIGMASK, &mut mask)?;
        tracee.mask = Some(mask);
        Ok(tracee)
    }

    /// Returns whether `signal` was pending.
    fn take(&mut self, signal: Signal) -> nix::Result<bool> {
        self.request_mask(libc::PTRACE_SETSIGMASK, &mut !(1 << (signal as i32 - 1)))?;
        // So that there is one to take. The kernel drops it if another is pending, and `si_code` shows which came.
        self.queue(signal)?;
        ptrace::cont(self.pid, None)?;
        let trap = self.until_trapped()?;
        match is_event(&trap) || trap.si_signo != signal as i32 {
            true => Err(Errno::EAGAIN),
            false => Ok(trap.si_code != libc::SI_QUEUE),
        }
    }

    fn until_trapped(&self) -> nix::Result<libc::siginfo_t> {
        // `waitid` takes no deadline, so it polls. An exit is left for the reaper.
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT | WaitPidFlag::WNOHANG | WaitPidFlag::__WALL;
        let poll = || {
            let began = Instant::now();
            while waitid(Id::Pid(self.pid), flags) == Ok(WaitStatus::StillAlive)
                && began.elapsed() < TRAP_DEADLINE
            {
                std::thread::yield_now();
            }
            ptrace::getsiginfo(self.pid)
        };
        poll().or_else(|_| ptrace::interrupt(self.pid).and_then(|()| poll()))
    }

    #[allow(unsafe_code)]
    fn queue(&self, signal: Signal) -> nix::Result<()> {
        let value = libc::sigval { sival_ptr: ptr::null_mut() };
        // SAFETY: the pointer is only a value, and nothing reads through it.
        Errno::result(unsafe { libc::sigqueue(self.pid.as_raw(), signal as i32, value) }).map(drop)
    }

    #[allow(unsafe_code)]
    fn request_mask(&self, request: libc::c_uint, mask: &mut u64) -> nix::Result<()> {
        // SAFETY: the kernel reads or writes only the given number of bytes of `mask`.
        let outcome =
            unsafe { libc::ptrace(request, self.pid.as_raw(), size_of::<u64>(), ptr::from_mut(mask)) };
        Errno::result(outcome).map(drop)
    }
}

/// Otherwise the process has trapped as it took a signal.
fn is_event(trap: &libc::siginfo_t) -> bool {
    trap.si_code >> 8 == libc::PTRACE_EVENT_STOP
}

impl Drop for Tracee {
    /// If it has not trapped yet, the reaper detaches when it does.
    #[allow(unsafe_code)]
    fn drop(&mut self) {
        if let Some(mut mask) = self.mask {
            let _ = self.request_mask(libc::PTRACE_SETSIGMASK, &mut mask);
        }
        // SAFETY: this request takes numbers alone. nix's own cannot pass a real-time signal on.
        unsafe { libc::ptrace(libc::PTRACE_DETACH, self.pid.as_raw(), 0_usize, self.signal as usize) };
    }
}
