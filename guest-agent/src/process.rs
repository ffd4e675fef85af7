//! The processes that the host started. They belong to the agent, never to a connection.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use embercell_protocol::link::{Link, Writer};
use embercell_protocol::message::{Exit, Failure, Launch, ProcessId, stdio_streams};

use tokio::sync::SetOnce;

use crate::boot::Kernel;
use crate::group::Group;
use crate::launch::{self, internal};

use crate::reaper::Reaper;
use crate::spawner::Spawner;
use crate::stdio;

const REHEARSAL_DEADLINE: Duration = Duration::from_secs(2);

pub struct Processes {
    link: Link,
    kernel: Kernel,
    reaper: Rc<Reaper>,
    spawner: Spawner,
    /// Failures are kept too, so that a repeated start gets the same answer.
    started: RefCell<BTreeMap<ProcessId, Result<Rc<Process>, Failure>>>,
}

pub struct Process {
    group: Group,
    is_stopped: Cell<bool>,
    pub exit: SetOnce<Exit>,
    /// They stay open after the exit, because the host may need their bytes again.
    stdout: Writer,
    stderr: Writer,
}

impl Process {
    pub async fn kill(&self) -> std::io::Result<()> {
        self.is_stopped.set(true);
        self.group.kill().await
    }

    async fn kill_if_late(&self, timeout: Option<Duration>) {
        if let Some(timeout) = timeout
            && tokio::time::timeout(timeout, self.exit.wait()).await.is_err()
        {
            // The host tries too.
            let _ = self.kill().await;
        }
    }
}

impl Processes {
    pub fn new(link: Link, kernel: Kernel) -> anyhow::Result<Self> {
        Ok(Self {
            link,
            kernel,
            reaper: Reaper::start()?,
            spawner: Spawner::start()?,
            started: RefCell::default(),
        })
    }

    pub fn start(&self, id: ProcessId, launch: &Launch) -> Result<(), Failure> {
        self.started.borrow_mut().entry(id).or_insert_with(|| self.spawn(id, launch)).clone().map(drop)
    }

    pub fn get(&self, id: ProcessId) -> Result<Rc<Process>, Failure> {
        let process = self.started.borrow().get(&id).cloned();
        process.unwrap_or_else(|| Err(internal(anyhow::anyhow!("process {id} was never started"))))
    }

    /// It leaves no process. An image that has no shell, or one that hangs, only goes without.
    pub async fn rehearse(&self) -> anyhow::Result<()> {
        let launch = Launch::rehearsal();
        let group = Group::create(ProcessId::MAX, &launch.program, self.kernel, &self.reaper)?;
        let (pipes, child_ends) = stdio::open(&launch.profile.user)?;
        if let Ok(pid) = launch::spawn(&self.spawner, &launch, &group, child_ends) {
            let _ = tokio::time::timeout(REHEARSAL_DEADLINE, self.reaper.watch(pid)).await;
        }
        drop(pipes);
        Ok(group.kill().await?)
    }

    fn spawn(&self, id: ProcessId, launch: &Launch) -> Result<Rc<Process>, Failure> {
        let group = Group::create(id, &launch.program, self.kernel, &self.reaper).map_err(internal)?;

        let (pipes, child_ends) = stdio::open(&launch.profile.user).map_err(internal)?;
        let status = self.reaper.watch(launch::spawn(&self.spawner, launch, &group, child_ends)?);

        let [stdin, stdout, stderr] = stdio_streams(id);
        tokio::task::spawn_local(stdio::feed(self.link.reader(stdin), pipes.stdin));
        let (stdout, stderr) = (self.link.writer(stdout), self.link.writer(stderr));
        let process =
            Rc::new(Process { group, is_stopped: Cell::new(false), exit: SetOnce::new(), stdout, stderr });
        let (this, timeout) = (Rc::clone(&process), launch.timeout);
        tokio::task::spawn_local(async move {
            let record_exit = async {
                if let Ok(status) = status.await {
                    let (out_of_memory, was_stopped) = (this.group.saw_oom_kill(), this.is_stopped.get());
                    let _ = this.exit.set(Exit { status, out_of_memory, was_stopped });
                }
            };
            tokio::join!(
                record_exit,
                this.kill_if_late(timeout),
                stdio::drain(pipes.stdout, &this.stdout, this.exit.wait()),
                stdio::drain(pipes.stderr, &this.stderr, this.exit.wait()),
            )
        });
        Ok(process)
    }
}
