//! A running sandbox: a machine, and the agent inside it. Everything that the agent says is hostile.

mod agent;
mod artifacts;
mod dial;
mod inputs;
mod pace;
mod process;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use embercell_images::{Account, Catalog};
use embercell_protocol::message::{self, Credentials, Failure, Launch, Personality, Program, Request};

use self::agent::Agent;
pub use self::artifacts::Collection;
pub use self::process::{Control, Process};
use crate::network::Network;
use crate::policy::Profile;
use crate::record::Start;
use crate::runtime::{Machine, Runtimes};
use crate::util::random_bytes;

/// A guest's clock can be behind by as long as the call that set it took.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(500);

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

/// Makes sandboxes.
pub struct Provider {
    pub catalog: Catalog,
    pub runtimes: Runtimes,
}

/// Dropping it destroys it.
pub struct Sandbox {
    machine: Arc<Machine>,
    agent: Agent,
    profile: message::Profile,
}

impl Provider {
    pub async fn start(&self, profile: &Profile) -> Result<Sandbox, Fault> {
        let not_started = |error: io::Error| Fault::Start(error.to_string());
        let image = self.catalog.by_digest(profile.image_digest())?;
        let image = image.ok_or_else(|| Fault::Start(format!("image {} is gone", profile.image_digest())))?;
        let machine = Arc::new(self.runtimes.start(profile, &image).await.map_err(not_started)?);
        let agent = Agent::connect(Arc::clone(&machine)).await.map_err(not_started)?;
        machine.check_boundary().await.map_err(not_started)?;
        let Account { uid, gid, groups, .. } = profile.user().clone();
        let user = Credentials { uid, gid, groups };
        let profile = message::Profile {
            user,
            allow_root: profile.allow_root(),
            max_processes: profile.max_processes(),
        };
        let sandbox = Sandbox { machine, agent, profile };
        sandbox.personalize().await?;
        Ok(sandbox)
    }
}

impl Sandbox {
    async fn personalize(&self) -> Result<(), Fault> {
        let id = self.machine.id();
        for _ in 0..10 {
            let sent = Instant::now();
            let personality = Personality {
                since_epoch: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
                entropy: random_bytes()?,
                // The end of the id is its random part.
                hostname: format!("sandbox-{}", &id[id.len() - 8..]),
            };
            self.agent.order(Request::Personalize(personality)).await?;
            if sent.elapsed() <= CLOCK_TOLERANCE {
                return Ok(());
            }
        }
        Err(Fault::Start("it answers too slowly for its clock to be set".into()))
    }

    /// Makes its programs trust a certificate authority, given in PEM form.
    pub async fn trust(&self, certificate: &str) -> Result<(), Fault> {
        self.agent.order(Request::Trust { certificate: certificate.to_owned() }).await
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
        self.machine.start()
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

    /// Stops the guest now. The future resolves once the host is clear of it.
    pub fn destroy(self) -> impl Future<Output = ()> {
        if let Err(error) = self.machine.kill() {
            tracing::error!(%error, "cannot kill a sandbox");
        }
        self.machine.gone()
    }
}
