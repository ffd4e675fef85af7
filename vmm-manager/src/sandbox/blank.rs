//! Makes sandboxes, in the steps at which they can wait for a task.
//!
//! ```text
//! prepare ─▶ Shell ── start, check, personalize ─▶ Blank ── bind ─▶ Sandbox
//! ```

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use embercell_images::{Account, Depot, Image};
use embercell_protocol::message::{self, Credentials, Launch, Personality, Request};

use super::agent::Agent;
use super::{Fault, Line, Process, Sandbox};
use crate::catalog::{Catalog, image_in};
use crate::policy::{Profile, Shape};
use crate::record::Start;
use crate::runtime::{Machine, Outlook, Priority, Runtimes, Shell};
use crate::util::random_bytes;

/// A guest's clock can be behind by as long as the call that set it took.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(500);

/// For one that hangs. And on cgroup v1, a frozen one that is killed dies only when it is thawed.
const CHECK_EVERY: Duration = Duration::from_secs(30);

pub fn not_started(error: io::Error) -> Fault {
    Fault::Start(error.to_string())
}

pub struct Provider {
    pub catalog: Catalog,
    /// It has what tenants brought.
    pub depot: Depot,
    pub runtimes: Runtimes,
}

impl Provider {
    pub fn image_of(&self, shape: &Shape) -> Result<Image, Fault> {
        let image = match image_in(&self.catalog.depot, shape.image_digest())? {
            None => image_in(&self.depot, shape.image_digest())?,
            image => image,
        };
        image.ok_or_else(|| Fault::Start(format!("image {} is gone", shape.image_digest())))
    }

    pub async fn prepare(&self, shape: &Shape, priority: Priority, outlook: Outlook) -> Result<Shell, Fault> {
        self.runtimes.prepare(shape, self.image_of(shape)?, priority, outlook).await.map_err(not_started)
    }

    /// Every step at once.
    pub async fn start(&self, profile: &Profile, outlook: Outlook) -> Result<Sandbox, Fault> {
        let shell = self.prepare(profile.shape(), Priority::high(), outlook).await?;
        Ok(Blank::start(shell).await?.bind(profile))
    }
}

/// It runs, its boundary is checked, and nothing of a tenant's has entered it. Dropping it destroys it.
pub struct Blank {
    machine: Arc<Machine>,
    agent: Agent,
    start: Start,
    image: Image,
}

impl Blank {
    pub async fn start(shell: Shell) -> Result<Self, Fault> {
        let image = shell.image();
        let machine = Arc::new(shell.start().await.map_err(not_started)?);
        let agent = Agent::connect(Arc::clone(&machine), Line::default()).await.map_err(not_started)?;
        machine.check_boundary().await.map_err(not_started)?;
        let blank = Self { start: machine.start(), machine, agent, image };
        blank.personalize().await?;
        Ok(blank)
    }

    async fn personalize(&self) -> Result<(), Fault> {
        match personalize(&self.agent, &host_name(self.machine.id()), 10).await? {
            true => Ok(()),
            false => Err(Fault::Start("it answers too slowly for its clock to be set".into())),
        }
    }

    /// Spares its task the faults and the empty caches that a first process meets. It leaves no process.
    pub async fn rehearse(&self) -> Result<(), Fault> {
        // An image that has no shell goes without.
        let Ok(Process { control, .. }) = Process::spawn(&self.agent, Launch::rehearsal()).await? else {
            return Ok(());
        };
        let _ = tokio::time::timeout(self.patience(), control.wait()).await;
        control.kill().await
    }

    /// Returns once it is claimed, and has shown that it still answers. Its clock is then set afresh.
    pub async fn wait_for_claim(mut self) -> Result<Self, Fault> {
        let priority = self.machine.priority();
        loop {
            self.machine.set_dozing(true)?;
            let waiting = async {
                let _ = tokio::time::timeout(CHECK_EVERY, priority.until_raised()).await;
                Ok(())
            };
            self.agent.guard(waiting).await?;
            self.machine.set_dozing(false)?;
            if !self.machine.is_intact() {
                return Err(Fault::Lost("its snapshot was changed under it".into()));
            }
            tokio::select! {
                biased;
                answered = self.personalize() => answered?,
                () = priority.deadline(self.patience()) => return Err(Fault::Lost("it fell silent while it waited".into())),
            }
            if !priority.is_low() {
                self.start = Start::Pool;
                return Ok(self);
            }
        }
    }

    /// For what takes a tiny part of a start.
    fn patience(&self) -> Duration {
        self.machine.start_timeout() / 10
    }

    pub fn memory_bytes(&self) -> u64 {
        self.machine.memory_bytes()
    }

    /// There is no way back.
    pub fn bind(self, profile: &Profile) -> Sandbox {
        let Self { machine, agent, start, image } = self;
        Sandbox { machine, agent, profile: process_profile(profile), start, image: Some(image) }
    }
}

/// The end of an id is its random part.
pub(super) fn host_name(id: &str) -> String {
    format!("sandbox-{}", &id[id.len() - 8..])
}

/// Returns whether one of the tries was answered soon enough for the clock to be right.
pub(super) async fn personalize(agent: &Line, hostname: &str, tries: u32) -> Result<bool, Fault> {
    for _ in 0..tries {
        let (sent, since_epoch) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let personality =
            Personality { since_epoch, entropy: random_bytes()?, hostname: hostname.to_owned() };
        agent.order(Request::Personalize(personality)).await?;
        if sent.elapsed() <= CLOCK_TOLERANCE {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The part of a profile that the agent applies.
pub fn process_profile(profile: &Profile) -> message::Profile {
    process_profile_of(profile, profile.user().clone())
}

pub fn process_profile_of(profile: &Profile, Account { uid, gid, groups, .. }: Account) -> message::Profile {
    message::Profile {
        user: Credentials { uid, gid, groups },
        allow_root: profile.allow_root(),
        max_processes: profile.shape().max_processes(),
    }
}
