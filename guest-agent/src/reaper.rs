//! The one place that waits for children, the orphans that PID 1 inherits among them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use embercell_protocol::message::Status;
use nix::errno::Errno;
use nix::sys::ptrace;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Mutex, Notify, oneshot};

#[derive(Default)]
pub struct Reaper {
    watched: RefCell<BTreeMap<Pid, oneshot::Sender<Status>>>,
    reaped: Notify,
    started: Notify,
    /// Held while a child is started, so that it cannot be reaped before it is watched.
    starting: Mutex<()>,
}

impl Reaper {
    pub fn start() -> io::Result<Rc<Self>> {
        let (reaper, mut deaths) = (Rc::new(Self::default()), signal(SignalKind::child())?);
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
        reap_one()
    }

    /// Returns the child that `start` makes, and how it will have ended.
    pub async fn watch_new<E>(
        &self,
        start: impl Future<Output = Result<Pid, E>>,
    ) -> Result<(Pid, oneshot::Receiver<Status>), E> {
        let _no_reaping = self.starting.lock().await;
        let (pid, (sender, receiver)) = (start.await?, oneshot::channel());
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
            let _ = kill(Pid::from_raw(-1), Signal::SIGKILL);
            self.until_reaping().await;
        }
    }
}

fn has_children() -> bool {
    waitid(Id::All, WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT) != Err(Errno::ECHILD)
}

/// nix's `waitpid` loses the status of a child that a real-time signal killed.
#[allow(unsafe_code)]
fn reap_one() -> Option<(Pid, Status)> {
    let mut raw = 0;
    let pid = loop {
        // SAFETY: the pointer is to a local that outlives the call.
        let pid = unsafe { libc::waitpid(-1, &mut raw, libc::WNOHANG | libc::__WALL) };
        if pid <= 0 || !libc::WIFSTOPPED(raw) {
            break pid;
        }
        // A process that the agent traces has trapped, which is no exit.
        let _ = ptrace::detach(Pid::from_raw(pid), None);
    };
    let status = match libc::WIFSIGNALED(raw) {
        true => Status::Signal(libc::WTERMSIG(raw) as u8),
        false => Status::Code(libc::WEXITSTATUS(raw) as u8),
    };
    (pid > 0).then_some((Pid::from_raw(pid), status))
}
