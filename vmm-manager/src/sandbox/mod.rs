//! A running sandbox: a machine, and the agent inside it. Everything that the agent says is hostile.

mod agent;
mod artifacts;
mod blank;
pub(crate) mod dial;
mod export;
mod inputs;
mod pace;
mod process;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use embercell_images::{Account, Image};
use embercell_protocol::link::Link;
use embercell_protocol::message::{self, Failure, Launch, Newcomer, ProcessId, Program, Request};

use self::agent::Agent;
pub use self::artifacts::Collection;
pub use self::blank::{Blank, Provider};
pub(crate) use self::blank::{not_started, process_profile};
pub use self::process::{Control, Pipes, Process};
use crate::network::Network;
use crate::policy::{Profile, StandIn};
use crate::record::Start;
use crate::runtime::{Machine, Trace};

/// The sandbox failed, through no fault of the command.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Fault {
    #[error("the sandbox did not start: {0}")]
    Start(String),
    #[error("the sandbox was lost: {0}")]
    Lost(String),
    #[error("the sandbox's agent misbehaved: {0}")]
    Agent(String),
    #[error("the host failed: {0}")]
    Host(String),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Host(error.to_string())
    }
}

/// One task's. Dropping it destroys it.
pub struct Sandbox {
    machine: Arc<Machine>,
    agent: Agent,
    profile: message::Profile,
    start: Start,
    /// Keeps it from being collected.
    image: Image,
}

impl Sandbox {
    /// Also returns the pipes of `command`, of whose two outputs the host has `stored` bytes already.
    pub async fn adopt(
        machine: Machine,
        image: Image,
        profile: &Profile,
        (command, stored): (ProcessId, [u64; 2]),
        next_process: ProcessId,
    ) -> Result<(Self, Pipes), Fault> {
        let (machine, link, lost) =
            (Arc::new(machine), Link::default(), |error: io::Error| Fault::Lost(error.to_string()));
        let pipes = Pipes::resume(&link, command, stored);
        let agent = Agent::connect(Arc::clone(&machine), link, next_process).await.map_err(lost)?;
        machine.check_boundary().await.map_err(lost)?;
        Ok((Self { start: machine.start(), machine, agent, profile: process_profile(profile), image }, pipes))
    }

    /// Only root can enter it, and it goes with the sandbox.
    pub fn folder(&self) -> &Path {
        self.machine.folder()
    }

    /// From now until it is halted, a daemon that leaves its sandboxes leaves this one.
    pub fn keep(&self) -> io::Result<Trace> {
        self.machine.keep()
    }

    pub fn will_be_left(&self) -> bool {
        self.machine.will_be_left()
    }

    /// Makes its programs trust a certificate authority, given in PEM form.
    pub async fn trust(&self, certificate: &str) -> Result<(), Fault> {
        self.agent.order(Request::Trust { certificate: certificate.to_owned() }).await
    }

    pub async fn accommodate(
        &self,
        Account { name, home, .. }: &Account,
        stand_in: &StandIn,
    ) -> Result<(), Fault> {
        let (user, folders) = (self.profile.user.clone(), stand_in.folders.clone());
        self.agent
            .order(Request::Accommodate(Newcomer { name: name.clone(), user, home: home.clone(), folders }))
            .await
    }

    pub fn image(&self) -> &Image {
        &self.image
    }

    pub fn network(&self) -> Arc<Network> {
        self.machine.network()
    }

    pub fn pipes(&self) -> Pipes {
        Pipes::open(&self.agent)
    }

    /// The inner error is the program's own, such as not being found.
    pub async fn run(
        &self,
        pipes: Pipes,
        program: Program,
        workdir: &str,
        timeout: Duration,
    ) -> Result<Result<Process<'_>, Failure>, Fault> {
        let launch = Launch {
            program,
            profile: self.profile.clone(),
            workdir: workdir.to_owned(),
            timeout: Some(timeout),
        };
        Process::start(&self.agent, pipes, launch).await
    }

    /// For one of the agent's own helpers.
    async fn spawn(&self, program: Program, workdir: &str) -> Result<Result<Process<'_>, Failure>, Fault> {
        let mut profile = self.profile.clone();
        // It must start even while a command's processes, dead or alive, fill the cap.
        profile.max_processes += 1;
        Process::spawn(&self.agent, Launch { program, profile, workdir: workdir.to_owned(), timeout: None })
            .await
    }

    /// Gives up on `work` when the sandbox fails. Streams need this, because they outlive connections.
    pub async fn guard<T>(&self, work: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        self.agent.guard(work).await
    }

    /// For `work` that sets no deadline on the agent, such as waiting for a command.
    pub async fn patiently<T>(&self, work: impl Future<Output = T>) -> T {
        self.machine.set_patient(true);
        let outcome = work.await;
        self.machine.set_patient(false);
        outcome
    }

    pub fn start(&self) -> Start {
        self.start
    }

    /// Whether the host killed some or all of it for passing its memory limit.
    pub fn ran_out_of_memory(&self) -> bool {
        self.machine.workload_ran_out_of_memory()
    }

    pub fn cpu_time(&self) -> Option<Duration> {
        self.machine.cpu_time()
    }

    pub fn peak_memory_mib(&self) -> Option<u64> {
        self.machine.peak_memory_mib()
    }

    /// The guest stops in a moment, and never runs again.
    pub fn halt(&self) {
        if let Err(error) = self.machine.halt() {
            tracing::error!(%error, "cannot stop a sandbox");
        }
    }

    pub fn yield_cpu(&self) {
        self.machine.yield_cpu();
    }

    /// The future resolves once the host is clear of it.
    pub fn destroy(self) -> impl Future<Output = ()> {
        self.machine.gone()
    }
}
