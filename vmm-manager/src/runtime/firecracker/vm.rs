//! One running Firecracker process.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use embercell_images::error::Doing;
use embercell_protocol::AGENT_PORT;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::api::Api;
use super::jail::{Jail, Share};
use super::{Parts, names};
use crate::config::mib_to_bytes;
use crate::host::proc_field_mib;
use crate::record::Size;
use crate::runtime::cgroup::Limits;
use crate::runtime::console::Console;
use crate::runtime::events;
use crate::runtime::socket::PinnedSocket;
use crate::util::blocking;

/// The VMM's own memory, and room for the host to cache the guest's disk.
const OVERHEAD_MIB: u32 = 96;
/// The VMM's main and API threads, and those that KVM adds.
const OVERHEAD_THREADS: u32 = 16;

pub struct Vm {
    process: Process,
    api: Api,
}

/// A VMM, whether or not its API answers yet.
struct Process {
    jail: Jail,
    console: Console,
    start_timeout: Duration,
}

impl Vm {
    /// Starts a VMM with no guest. `furnish` fills the jail first, and says what else to share with it.
    pub(super) async fn launch(
        parts: &Arc<Parts>,
        size: Size,
        furnish: impl FnOnce(&Jail) -> io::Result<Vec<Share>> + Send + 'static,
    ) -> io::Result<Self> {
        let (console, console_input) = Console::open()?;
        let (start_timeout, parts) = (parts.start_timeout, Arc::clone(parts));
        let (jail, mut jailer) = blocking(move || {
            let page_tables = size.memory_mib / 128;
            let limits = Limits {
                cpus: size.cpus,
                memory_bytes: mib_to_bytes(size.memory_mib + page_tables + OVERHEAD_MIB),
                threads: size.cpus + OVERHEAD_THREADS,
            };
            let jail = Jail::new(parts.sites.create(&limits)?)?;
            let largest_file = mib_to_bytes(size.disk_mib.max(size.memory_mib));
            let jailer = jail.spawn(&parts.release, furnish(&jail)?, largest_file, console_input)?;
            Ok((jail, jailer))
        })
        .await?;

        let process = Process { jail, console, start_timeout };
        let Jail { site, root } = &process.jail;
        let connect = async {
            // By the time that the jailer has gone, the socket is often there and needs no watch.
            jailer.wait().await?;
            events::until_created(root, names::API_SOCKET).await?;
            Api::connect(&root.join(names::API_SOCKET), site.uid).await
        };
        let api = process.within_deadline(connect).await.doing("start Firecracker")?;
        Ok(Self { process, api })
    }

    pub(super) fn api(&self) -> &Api {
        &self.api
    }

    pub(super) fn jail(&self) -> &Jail {
        &self.process.jail
    }

    /// Gives up on `work` when the VMM dies or the start timeout passes.
    pub async fn within_deadline<T>(&self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        self.process.within_deadline(work).await
    }

    pub(super) async fn until_printed(&self, text: &str) -> io::Result<()> {
        match self.process.console.until_printed(text).await {
            true => Ok(()),
            false => Err(self.process.death().await),
        }
    }

    pub fn id(&self) -> &str {
        &self.jail().site.id
    }

    /// Opens a connection to the agent's port. That it opens does not show that it works.
    pub async fn dial(&self) -> io::Result<UnixStream> {
        let Jail { site, root } = self.jail();
        let mut stream = PinnedSocket::open(&root.join(names::VSOCK), site.uid)?.connect().await?;
        stream.write_all(format!("CONNECT {AGENT_PORT}\n").as_bytes()).await?;
        // The answer is "OK", a port number and a newline. The agent's own bytes come right behind it.
        for _ in 0.."OK 4294967295\n".len() {
            if stream.read_u8().await? == b'\n' {
                return Ok(stream);
            }
        }
        Err(io::Error::new(io::ErrorKind::InvalidData, "the VMM's answer to CONNECT is too long"))
    }

    pub fn cpu_time(&self) -> Option<Duration> {
        self.jail().site.cgroup.cpu_time()
    }

    pub fn peak_memory_mib(&self) -> Option<u64> {
        let status = |pid| std::fs::read_to_string(format!("/proc/{pid}/status")).ok();
        self.jail()
            .site
            .cgroup
            .members()
            .into_iter()
            .filter_map(|pid| proc_field_mib(&status(pid)?, "VmHWM"))
            .max()
    }

    /// Stops the guest at once.
    pub fn kill(&self) -> io::Result<()> {
        self.jail().site.cgroup.kill()
    }

    /// Resolves once the host is clear of this VM, which takes the drop of every handle to it.
    pub fn gone(&self) -> impl Future<Output = ()> + use<> {
        self.jail().site.gone()
    }
}

impl Process {
    async fn within_deadline<T>(&self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        tokio::select! {
            biased;
            outcome = work => outcome,
            error = self.death() => Err(error),
            () = tokio::time::sleep(self.start_timeout) => {
                let (seconds, words) = (self.start_timeout.as_secs(), self.console.last_words());
                let message = format!("no answer within {seconds} s (start_timeout_seconds); the console said: {words}");
                Err(io::Error::new(io::ErrorKind::TimedOut, message))
            }
        }
    }

    /// Waits for the VMM to die, and explains it.
    async fn death(&self) -> io::Error {
        let cgroup = &self.jail.site.cgroup;
        if let Err(error) = cgroup.until_empty().await {
            return error;
        }
        self.console.until_closed().await;
        io::Error::other(match cgroup.saw_oom_kill() {
            true => "the host ran out of memory for the VMM, and killed it".to_owned(),
            false => format!("the VMM exited; the console said: {}", self.console.last_words()),
        })
    }
}
