//! The one place that waits for children, the orphans that PID 1 inherits among them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use embercell_protocol::message::Status;
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Mutex, Notify, oneshot};

use crate::ptrace::detach;

/// The `kill` target for every process but the agent.
pub const ALL_PROCESSES: Pid = Pid::from_raw(-1);

#[derive(Default)]
pub struct Reaper {
    watched: RefCell<BTreeMap<Pid, oneshot::Sender<Status>>>,
    /// The processes that the agent still traces, each with the signal mask that it must get back.
    tracees: RefCell<BTreeMap<Pid, Option<u64>>>,
    reaped: Notify,
    started: Notify,
    /// Held while a child is started, so that it cannot be reaped before it is watched.
    starting: Mutex<()>,
}

impl Reaper {
    pub fn start() -> io::Result<Rc<Self>> {
        let reaper = Rc::new(Self::default());
        let mut deaths = signal(SignalKind::child())?;
        let this = Rc::clone(&reaper);
        tokio::task::spawn_local(async move {
            while deaths.recv().await.is_some() {
                while let Some((pid, status)) = this.reap_between_starts().await {
                    if let Some(waiter) = this.watched.borrow_mut().remove(&pid) {
                        let _ = waiter.send(status);
                    }
                    // A fork bomb leaves orphans as fast as they are reaped.
                    tokio::task::coop::consume_budget().await;
                }
                this.reaped.notify_waiters();
            }
        });
        Ok(reaper)
    }

    async fn reap_between_starts(&self) -> Option<(Pid, Status)> {
        let _no_start = self.starting.lock().await;
        loop {
            let (pid, raw) = wait_for_any()?;
            let mask = self.tracees.borrow_mut().remove(&pid).flatten();
            if libc::WIFSIGNALED(raw) {
                return Some((pid, Status::Signal(libc::WTERMSIG(raw) as u8)));
            }
            if libc::WIFEXITED(raw) {
                return Some((pid, Status::Code(libc::WEXITSTATUS(raw) as u8)));
            }
            // A process that the agent traces has trapped, which is no exit.
            let _ = detach(pid, mask, signal_after_trap(raw));
        }
    }

    /// Detaches from a process that was too slow to trap, once it does. `mask` is its own signal mask, if the agent
    /// has changed that.
    pub fn detach_at_trap(&self, pid: Pid, mask: Option<u64>) {
        self.tracees.borrow_mut().insert(pid, mask);
    }

    pub fn awaits_trap(&self, pid: Pid) -> bool {
        self.tracees.borrow().contains_key(&pid)
    }

    /// Returns the child that `start` makes, and a future for its exit status.
    pub async fn watch_new<E>(
        &self,
        start: impl Future<Output = Result<Pid, E>>,
    ) -> Result<(Pid, oneshot::Receiver<Status>), E> {
        let _no_reaping = self.starting.lock().await;
        let pid = start.await?;
        let (sender, receiver) = oneshot::channel();
        self.watched.borrow_mut().insert(pid, sender);
        self.started.notify_waiters();
        Ok((pid, receiver))
    }

    pub async fn until_any_child(&self) {
        while !has_children() {
            self.started.notified().await;
        }
    }

    pub async fn until_reaping(&self) {
        self.reaped.notified().await;
    }

    /// Returns once the agent is the only process. Every other descends from it.
    pub async fn kill_all(&self) {
        while has_children() {
            let _ = kill(ALL_PROCESSES, Signal::SIGKILL);
            self.until_reaping().await;
        }
    }
}

pub fn has_children() -> bool {
    waitid(Id::All, WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT) != Err(Errno::ECHILD)
}

/// A child that has ended or trapped, with its raw status. nix's `waitpid` loses that of a real-time signal.
#[allow(unsafe_code)]
fn wait_for_any() -> Option<(Pid, i32)> {
    let mut raw = 0;
    // SAFETY: the pointer is to a local that outlives the call.
    let pid = unsafe { libc::waitpid(-1, &mut raw, libc::WNOHANG | libc::__WALL) };
    (pid > 0).then_some((Pid::from_raw(pid), raw))
}

/// The signal that a process which trapped with this status must still get, or 0.
fn signal_after_trap(raw: i32) -> i32 {
    match libc::WSTOPSIG(raw) {
        // Tracing itself causes these. A stop that was passed on now could come after the SIGCONT that was to end it.
        libc::SIGTRAP | libc::SIGSTOP | libc::SIGTSTP => 0,
        // An event, and no signal.
        _ if raw >> 16 != 0 => 0,
        signal => signal,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_trap_passes_on_its_signal_but_no_stop_and_no_event() {
        let after = |(signal, event): (i32, i32)| signal_after_trap(libc::W_STOPCODE(signal) | event << 16);
        assert_eq!([(libc::SIGUSR1, 0), (40, 0)].map(after), [libc::SIGUSR1, 40]);
        assert_eq!([(libc::SIGSTOP, 0), (libc::SIGTTIN, libc::PTRACE_EVENT_STOP)].map(after), [0, 0]);
    }
}
