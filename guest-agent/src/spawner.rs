//! The thread that forks. Its children inherit the part of the profile that all of them share, which is
//! slow to apply, and which the agent's main thread cannot live under.

use std::io;
use std::process::Command;
use std::sync::mpsc::{self, Sender};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::Pid;
use tokio::sync::oneshot;

use crate::{profile, seccomp};

type Job = Box<dyn FnOnce() + Send>;

pub struct Spawner {
    jobs: Sender<Job>,
}

impl Spawner {
    pub fn start() -> Result<Self> {
        let filters = seccomp::compile()?;
        let (jobs, inbox) = mpsc::channel::<Job>();
        let (report, confined) = mpsc::channel();
        std::thread::Builder::new().spawn(move || {
            if let Err(error) = profile::confine_thread(&filters) {
                return drop(report.send(Err(error)));
            }
            let _ = report.send(Ok(()));
            inbox.into_iter().for_each(|job| job());
        })?;
        confined.recv()?.context("cannot confine the thread that starts processes")?;
        Ok(Self { jobs })
    }

    /// Call it within [`crate::reaper::Reaper::watch_new`].
    pub async fn spawn(&self, mut command: Command) -> io::Result<Pid> {
        // The reaper waits for every child, so the handle is of no further use.
        self.run(move || command.spawn().map(|child| Pid::from_raw(child.id().cast_signed()))).await
    }

    /// Limits the size of one allocation in every process that starts from now on. Only gVisor needs this.
    pub async fn refuse_allocations_over(&self, bytes: u64) -> Result<()> {
        let filter = seccomp::refusing_allocations_over(bytes)?;
        self.run(move || Ok(profile::install_filter(&filter)?)).await?;
        // libc would turn to `brk`, which is all that gVisor applies this limit to.
        Ok(setrlimit(Resource::RLIMIT_DATA, bytes, bytes)?)
    }

    async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (caller, outcome) = oneshot::channel();
        self.jobs.send(Box::new(move || _ = caller.send(job()))).map_err(|_| io::ErrorKind::BrokenPipe)?;
        outcome.await.map_err(io::Error::other)?
    }
}
