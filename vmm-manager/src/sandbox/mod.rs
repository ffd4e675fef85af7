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
use std::sync::Arc;
use std::time::Duration;

use embercell_images::{Account, Image};
use embercell_protocol::message::{self, Failure, Launch, Newcomer, Program, Request};

use self::agent::Agent;
pub use self::artifacts::Collection;
pub use self::blank::{Blank, Provider};
pub(crate) use self::blank::{not_started, process_profile};
pub use self::process::{Control, Process};
use crate::network::Network;
use crate::policy::StandIn;
use crate::record::Start;
use crate::runtime::Machine;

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

    /// The inner error is the program's own, such as not being found.
    pub async fn spawn(
        &self,
        program: Program,
        workdir: &str,
    ) -> Result<Result<Process<'_>, Failure>, Fault> {
        let mut profile = self.profile.clone();
        // A helper must start even while a command's processes, dead or alive, fill the cap.
        profile.max_processes += u32::from(!matches!(program, Program::Command { .. }));
        Process::spawn(&self.agent, Launch { program, profile, workdir: workdir.to_owned() }).await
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
