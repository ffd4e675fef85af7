//! The daemon that is measured: a real `embercell serve`, with the operator's settings and a state of its own.

use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use embercell_client::Client;
use embercell_policy::Caller;
use embercell_policy::config::Config;
use embercell_runtime::pool::PoolState;
use embercell_store::Store;
use embercell_sys::error::{IoContext, unless_missing};
use embercell_sys::files::names_in;
use embercell_sys::host;
use embercell_types::record::{State, Task};
use embercell_types::request::{CommandLine, Object, ResourceRequest, TaskRequest, Tier};
use embercell_types::tenancy::{KeyRequest, Role};
use embercell_vmm_manager::daemon::{Daemon, Status, TaskCounts};
use embercell_vmm_manager::tenants::Accounts;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use reqwest::Method;
use tokio::process::{Child, Command};
use toml_edit::DocumentMut;

use crate::local;

const DISK_MIB: u32 = 4096;
/// Nothing tells another process that a pool is full. Asking costs the daemon time, so it is asked seldom.
const ASK_EVERY: Duration = Duration::from_millis(100);
const DEADLINE: Duration = Duration::from_secs(1800);

/// Sizes differ by a MiB of disk, which gives each case sandboxes of its own. Later sizes have no pool.
pub const WARM: u32 = 0;
pub const MISS: u32 = 1;

pub struct Setup {
    /// For the baselines, which share the daemon's snapshots.
    pub config: Config,
    operators: DocumentMut,
    folder: PathBuf,
    tier: Tier,
}

impl Setup {
    pub fn new(config: &Config, config_file: &Path, folder: &Path, tier: Tier) -> Result<Self> {
        let operators = unless_missing(fs::read_to_string(config_file))?.unwrap_or_default().parse()?;
        let mut setup = Self { config: config.clone(), operators, folder: folder.to_owned(), tier };
        setup.config =
            Config::parse(&setup.render(0, 0)?).map_err(|mistakes| anyhow::anyhow!(mistakes.join("; ")))?;
        Ok(setup)
    }

    fn render(&self, members: u32, cold_sizes: u32) -> Result<String> {
        let size = |number| {
            format!("sizes.{number} = {{ cpus = 1, memory_mib = 512, disk_mib = {} }}\n", DISK_MIB + number)
        };
        let pool = |size, members| {
            format!("{{ tier = '{}', size = '{size}', min = {members}, max = {members} }}", self.tier)
        };
        let own = format!(
            "listen = '127.0.0.1:0'\ndefaults = {{}}\npools = [{}, {}]\n{}",
            pool(WARM, members),
            pool(MISS, 0),
            (0..=MISS + cold_sizes).map(size).collect::<String>()
        );
        let mut document = self.operators.clone();
        document.retain(|key, _| {
            !["tls", "quotas", "secrets_key_file", "database_url", "object_store_url"].contains(&key)
        });
        document.extend(own.parse::<DocumentMut>()?.iter().map(|(key, item)| (key, item.clone())));
        document["state_dir"] = self.folder.to_str().context("state_dir is not text")?.into();
        document["capacity"]["pool_memory_mib"] = i64::from(host::memory_mib()).into();
        document["capacity"]["queued_tasks"] = 10_000.into();
        Ok(document.to_string())
    }

    pub fn task(&self, size: u32) -> TaskRequest {
        TaskRequest {
            command: Some(CommandLine::Argv(vec!["true".into()])),
            tier: Some(self.tier),
            resources: Some(Object(ResourceRequest {
                disk_mib: Some(DISK_MIB + size),
                ..Default::default()
            })),
            ..TaskRequest::default()
        }
    }

    /// Removes the server's state. Call it only after the server has ended.
    pub async fn clear(&self) -> Result<()> {
        if Daemon::has_instances(&self.folder) {
            Daemon::open(local::options(&self.config)).await?.close().await;
        }
        Ok(names_in(&self.folder)?.into_iter().map(|name| self.folder.join(name)).try_for_each(|path| {
            if path.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) }.at("remove", &path)
        })?)
    }
}

pub struct Server {
    process: Child,
    pub pid: u32,
    log: PathBuf,
    key: String,
}

impl Server {
    #[allow(unsafe_code)]
    pub async fn start(setup: &Setup, members: u32, cold_sizes: u32) -> Result<Self> {
        let config_file = setup.folder.join("embercell.toml");
        let log = setup.folder.join("log");
        fs::write(&config_file, setup.render(members, cold_sizes)?)?;
        // State left by an interrupted run would make a first use look faster than it is.
        unless_missing(fs::remove_dir_all(setup.folder.join("snapshots/seen")))?;
        let store = Store::open(&setup.folder).await?;
        let request =
            KeyRequest { role: Some(Role::Operator), tier_floor: Some(setup.tier), ..KeyRequest::default() };
        let key = Accounts(&store).create_key(&Caller::host(), request).await?.key;
        store.close().await;

        let mut command = Command::new("/proc/self/exe");
        command.arg0("embercell").args(["serve", "--config"]).arg(config_file).env("EMBERCELL_LOG", "info");
        command.stdin(Stdio::null()).stderr(File::create(&log)?);
        // SAFETY: the closure makes one system call. It takes no lock and allocates nothing.
        unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGTERM)?)) };
        let process = command.spawn().context("cannot start a server")?;
        Ok(Self { pid: process.id().context("the server is gone")?, process, log, key })
    }

    pub async fn connect(&mut self) -> Result<Api> {
        let began = Instant::now();
        loop {
            let has_ended = self.process.try_wait()?.is_some();
            let log = fs::read_to_string(&self.log)?;
            if let Some((url, _)) =
                log.split_once("listening on ").and_then(|(_, rest)| rest.split_once('\n'))
            {
                return Ok(Api(Client::new(url.parse()?, &self.key)?));
            }
            ensure!(
                !has_ended && began.elapsed() < DEADLINE,
                "the server did not start: {}",
                log.lines().last().unwrap_or("")
            );
            tokio::time::sleep(ASK_EVERY).await;
        }
    }

    pub async fn stop(mut self) -> Result<()> {
        if self.process.try_wait()?.is_none() {
            kill(Pid::from_raw(self.pid.cast_signed()), Signal::SIGTERM)?;
        }
        let status = tokio::time::timeout(DEADLINE, self.process.wait())
            .await
            .context("the server does not stop")??;
        let log = fs::read_to_string(&self.log)?;
        // A server that is stopped while it starts has no signal handler yet.
        let was_stopped = status.success() || status.signal() == Some(Signal::SIGTERM as i32);
        ensure!(was_stopped, "the server ended with {status}, after: {}", log.lines().last().unwrap_or(""));
        Ok(())
    }
}

pub struct Api(pub Client);

impl Api {
    /// Times a task from before its request is sent until its result is read.
    pub async fn time(&self, task: &TaskRequest) -> Result<(Duration, Task)> {
        let request = self.0.request(Method::POST, &["tasks"]).query(&[("wait", 60)]).json(task);
        let began = Instant::now();
        let mut task: Task = self.0.send(request).await?.json().await?;
        if !task.done {
            task = self.0.until_done(task.id).await?;
        }
        let took = began.elapsed();
        let why = task.error.as_ref().map_or("", |error| &error.message);
        ensure!(task.state == State::Succeeded, "a task ended as {}. {why}", task.state);
        Ok((took, task))
    }

    /// Waits until every pool is full and every used sandbox is gone.
    pub async fn until_at_rest(&self) -> Result<()> {
        let began = Instant::now();
        while began.elapsed() < DEADLINE {
            tokio::time::sleep(ASK_EVERY).await;
            let status: Status = self.0.send(self.0.request(Method::GET, &["status"])).await?.json().await?;
            let is_idle = status.tasks == TaskCounts::default();
            match status.pools.iter().find(|pool| pool.state != PoolState::Full) {
                None if is_idle => return Ok(()),
                Some(pool) if is_idle && pool.state == PoolState::Limited => {
                    bail!("the host has room for only {} idle sandboxes; pass a smaller --idle", pool.ready)
                }
                Some(pool) => {
                    if let Some(error) = pool.error.as_ref().filter(|error| error.failures > 2) {
                        bail!("a pool cannot be filled: {}", error.message);
                    }
                }
                None => {}
            }
        }
        bail!("the pools never came to rest")
    }
}
