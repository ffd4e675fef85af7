//! The thread that forks. Its children inherit the part of the profile that all of them share, which is
//! slow to apply, and which the agent's main thread cannot live under.

use std::io;
use std::process::Command;
use std::sync::mpsc::{self, Receiver, Sender};

use anyhow::{Context, Result};
use nix::unistd::Pid;

use crate::{profile, seccomp};

pub struct Spawner {
    commands: Sender<Command>,
    outcomes: Receiver<io::Result<Pid>>,
}

impl Spawner {
    pub fn start() -> Result<Self> {
        let filters = seccomp::compile()?;
        let ((commands, inbox), (outbox, outcomes)) = (mpsc::channel::<Command>(), mpsc::channel());
        let (report, confined) = mpsc::channel();
        std::thread::Builder::new().spawn(move || {
            if let Err(error) = profile::confine_thread(&filters) {
                return drop(report.send(Err(error)));
            }
            let _ = report.send(Ok(()));
            // The reaper waits for every child, so the handle is of no further use.
            let spawn =
                |mut command: Command| command.spawn().map(|child| Pid::from_raw(child.id().cast_signed()));
            let _ = inbox.into_iter().try_for_each(|command| outbox.send(spawn(command)));
        })?;
        confined.recv()?.context("cannot confine the thread that starts processes")?;
        Ok(Self { commands, outcomes })
    }

    /// Blocks, so that the caller can register the child before the reaper sees it die.
    pub fn spawn(&self, command: Command) -> io::Result<Pid> {
        self.commands.send(command).map_err(|_| io::ErrorKind::BrokenPipe)?;
        self.outcomes.recv().map_err(io::Error::other)?
    }
}
