//! The processes that the host started. They belong to the agent, never to a connection.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use embercell_protocol::link::{Link, Writer};
use embercell_protocol::message::{
    Exit, Failure, FailureKind, Launch, ProcessId, Program, Window, stdio_streams,
};
use nix::unistd::Pid;
use rustix::process::{Signal, kill_process_group};
use tokio::net::unix::pipe;
use tokio::sync::{RwLock, SetOnce};
use tokio::task::{AbortHandle, spawn_local};

use crate::boot::Kernel;
use crate::failure::{failure, internal};
use crate::group::Group;
use crate::inlet::Inlet;
use crate::launch;
use crate::reaper::Reaper;
use crate::spawner::Spawner;
use crate::stdio::{self, Pipes};
use crate::terminal::Terminal;

const REHEARSAL_DEADLINE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub enum Manner {
    /// A task's command, or a helper before or after it.
    Alone,
    OneOfMany {
        terminal: Option<Window>,
    },
}

pub struct Processes {
    link: Link,
    kernel: Kernel,
    reaper: Rc<Reaper>,
    spawner: Spawner,
    /// Failures are kept too, so that a repeated start gets the same answer.
    started: RefCell<BTreeMap<ProcessId, Result<Rc<Process>, Failure>>>,
    /// Of forgotten processes whose descendants live on.
    lingering: Rc<RefCell<Vec<Rc<Group>>>>,
}

pub struct Process {
    pub pid: Pid,
    group: Rc<Group>,
    /// Each kill shares this, so that the group is not removed while a kill still watches it.
    kills: RwLock<()>,
    is_stopped: Cell<bool>,
    pub exit: SetOnce<Exit>,
    pub inlet: Inlet,
    terminal: Option<Terminal>,
    /// They stay open after the exit, because the host may need their bytes again.
    outputs: [Writer; 2],
    /// The tasks that move its bytes.
    movers: RefCell<Vec<AbortHandle>>,
}

impl Process {
    pub async fn kill(&self) -> io::Result<()> {
        self.is_stopped.set(true);
        self.kill_group().await
    }

    async fn kill_group(&self) -> io::Result<()> {
        let _watching = self.kills.read().await;
        self.group.kill().await
    }

    pub async fn signal(&self, number: u8) -> Result<(), Failure> {
        // Its pid may be another's by now.
        if self.exit.initialized() {
            return Err(failure(FailureKind::Closed, "it has ended"));
        }
        match Signal::from_named_raw(number.into()).zip(rustix::process::Pid::from_raw(self.pid.as_raw())) {
            Some((Signal::KILL, _)) => self.kill_group().await.map_err(internal),
            Some((signal, pid)) => {
                kill_process_group(pid, signal).map_err(|error| failure(FailureKind::Closed, error))
            }
            None => Err(failure(FailureKind::Internal, "there is no such signal")),
        }
    }

    pub fn resize(&self, window: Window) -> io::Result<()> {
        self.terminal.as_ref().ok_or(io::ErrorKind::Unsupported)?.resize(window)?;
        self.group.announce_new_window();
        Ok(())
    }

    async fn kill_if_late(self: Rc<Self>, timeout: Duration) {
        if tokio::time::timeout(timeout, self.exit.wait()).await.is_err() {
            // The host tries too.
            let _ = self.kill().await;
        }
    }

    async fn pass_on_output(self: Rc<Self>, index: usize, pipe: Option<pipe::Receiver>) {
        let Some(mut pipe) = pipe else { return self.outputs[index].end() };
        stdio::drain(&mut pipe, &self.outputs[index], self.exit.wait()).await;
        if self.terminal.is_none() {
            spawn_local(stdio::discard(pipe));
        }
    }

    fn keep_moving(&self, work: impl Future<Output = ()> + 'static) {
        self.movers.borrow_mut().push(spawn_local(work).abort_handle());
    }
}

impl Processes {
    pub fn new(link: Link, kernel: Kernel) -> anyhow::Result<Self> {
        let (started, lingering) = Default::default();
        Ok(Self { link, kernel, reaper: Reaper::start()?, spawner: Spawner::start()?, started, lingering })
    }

    pub fn start(&self, id: ProcessId, launch: &Launch, manner: Manner) -> Result<Rc<Process>, Failure> {
        self.started.borrow_mut().entry(id).or_insert_with(|| self.spawn(id, launch, manner)).clone()
    }

    pub fn get(&self, id: ProcessId) -> Result<Rc<Process>, Failure> {
        let process = self.started.borrow().get(&id).cloned();
        process.unwrap_or_else(|| {
            Err(failure(FailureKind::NeverStarted, format_args!("process {id} was never started")))
        })
    }

    pub fn forget_those(&self, which: impl Fn(ProcessId) -> bool) {
        let mut started = self.started.borrow_mut();
        for process in started.extract_if(.., |id, _| which(*id)).filter_map(|(_, process)| process.ok()) {
            let lingering = Rc::clone(&self.lingering);
            spawn_local(async move {
                // First, so that a helper cannot take the loss of its input for the end of it.
                if !process.exit.initialized() {
                    let _ = process.kill().await;
                }
                process.movers.take().iter().for_each(AbortHandle::abort);
                process.inlet.close();
                let _unwatched = process.kills.write().await;
                let mut lingering = lingering.borrow_mut();
                lingering.push(Rc::clone(&process.group));
                lingering.retain(|group| !group.remove());
            });
        }
    }

    /// It leaves no process. An image that has no shell, or one that hangs, only goes without.
    pub async fn rehearse(&self) -> anyhow::Result<()> {
        let launch = Launch::rehearsal();
        let group = Group::create(ProcessId::MAX, &launch.program, self.kernel, false, &self.reaper)?;
        let (pipes, child_ends) = stdio::open(&launch.profile.user)?;
        if let Ok(pid) = launch::spawn(&self.spawner, &launch, &group, child_ends) {
            let _ = tokio::time::timeout(REHEARSAL_DEADLINE, self.reaper.watch(pid)).await;
        }
        drop(pipes);
        Ok(group.kill().await?)
    }

    fn spawn(&self, id: ProcessId, launch: &Launch, manner: Manner) -> Result<Rc<Process>, Failure> {
        let (user, is_one_of_many) = (&launch.profile.user, matches!(manner, Manner::OneOfMany { .. }));
        if !is_one_of_many && launch.program != Program::ReadFiles {
            launch::make_workdir(&launch.workdir, user)?;
        }
        let opened = match manner {
            Manner::OneOfMany { terminal: Some(window) } => {
                Terminal::open(user, window).map(|(terminal, pipes, ends)| (Some(terminal), pipes, ends))
            }
            _ => stdio::open(user).map(|(pipes, ends)| (None, pipes, ends)),
        };
        let (terminal, Pipes { stdin, stdout, stderr }, child_ends) = opened.map_err(internal)?;
        let group = Group::create(id, &launch.program, self.kernel, is_one_of_many, &self.reaper)
            .map_err(internal)?;
        let pid =
            launch::spawn(&self.spawner, launch, &group, child_ends).inspect_err(|_| _ = group.remove())?;
        let status = self.reaper.watch(pid);

        let [input, outputs @ ..] = stdio_streams(id);
        let process = Rc::new(Process {
            pid,
            group: Rc::new(group),
            kills: RwLock::default(),
            is_stopped: Cell::new(false),
            exit: SetOnce::new(),
            inlet: Inlet::default(),
            terminal,
            outputs: outputs.map(|stream| self.link.writer(stream)),
            movers: RefCell::default(),
        });
        let this = Rc::clone(&process);
        spawn_local(async move {
            if let Ok(status) = status.await {
                let (out_of_memory, was_stopped) = (this.group.saw_oom_kill(), this.is_stopped.get());
                let _ = this.exit.set(Exit { status, out_of_memory, was_stopped });
            }
        });
        if is_one_of_many && matches!(launch.program, Program::Command { .. }) {
            let this = Rc::clone(&process);
            process.keep_moving(async move {
                this.inlet.pour(stdin, this.terminal.is_some(), this.exit.wait()).await
            });
        } else {
            process.keep_moving(stdio::feed(self.link.reader(input), stdin));
        }
        for (index, pipe) in [Some(stdout), stderr].into_iter().enumerate() {
            process.keep_moving(Rc::clone(&process).pass_on_output(index, pipe));
        }
        if let Some(timeout) = launch.timeout {
            spawn_local(Rc::clone(&process).kill_if_late(timeout));
        }
        Ok(process)
    }
}
