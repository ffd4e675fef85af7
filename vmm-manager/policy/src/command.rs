//! Admission of one command or file operation in a running sandbox.

use std::collections::BTreeMap;
use std::time::Duration;

use embercell_types::accounts::{Account, Accounts};
use embercell_types::request::Object;
use embercell_types::sandbox::{CommandRequest, TerminalSize};

use crate::config::Config;
use crate::inputs::{Content, check_env, content};
use crate::job;
use crate::plan::Plan;
use crate::refusal::{Refusal, require};

const MAX_PATH_BYTES: usize = 4095;
/// Inline input is limited because it goes to the guest in one message.
const MAX_INLINE_STDIN_BYTES: usize = 1 << 20;

/// A command that may run. No `Debug`: its variables and its input must never reach a log.
pub struct CommandSpec {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub user: Account,
    pub workdir: String,
    pub stdin: Vec<u8>,
    pub stdin_open: bool,
    pub terminal: Option<TerminalSize>,
    pub timeout: Option<Duration>,
    pub background: bool,
    pub labels: BTreeMap<String, String>,
}

impl Plan {
    /// Resolves the user to run as. Any of the image's users is allowed, because the whole sandbox belongs to
    /// one tenant, but root needs `allow_root`.
    pub fn account(&self, name: Option<&str>, accounts: &Accounts) -> Result<Account, Refusal> {
        let own = self.profile.user();
        let allow_root = self.profile.allow_root();
        let Some(name) = name.filter(|name| *name != own.name) else { return Ok(own.clone()) };
        let unknown = || Refusal::invalid("user", format!("the image has no user or group {name:?}"));
        let mut user = accounts.resolve(name).ok_or_else(unknown)?;
        if !allow_root && (user.uid == 0 || user.gid == 0) {
            return Err(Refusal::RootNotAllowed);
        }
        user.groups.retain(|group| allow_root || *group != 0);
        Ok(user)
    }

    /// `shared_env` is what every command of the sandbox gets beside the image's variables.
    pub fn command_spec(
        &self,
        request: CommandRequest,
        accounts: &Accounts,
        shared_env: BTreeMap<String, String>,
        config: &Config,
    ) -> Result<CommandSpec, Refusal> {
        let argv = job::words(&request.command.ok_or_else(|| Refusal::invalid("command", "is required"))?)?;
        let user = self.account(request.user.as_deref(), accounts)?;
        let mut env = BTreeMap::clone(&self.job.env);
        if user != *self.profile.user() {
            let own = [("HOME", &user.home), ("USER", &user.name), ("LOGNAME", &user.name)];
            env.extend(own.map(|(name, value)| (name.to_owned(), value.clone())));
        }
        let terminal =
            request.terminal.map(|Object(size)| check_terminal_size(size, "terminal.")).transpose()?;
        if terminal.is_some() {
            env.entry("TERM".into()).or_insert("xterm-256color".into());
        }
        env.extend(shared_env.into_iter().chain(request.env.unwrap_or_default()));
        check_env(&env)?;

        let fields = ["stdin", "stdin_base64", ""].map(String::from);
        let stdin = match content(fields, [request.stdin, request.stdin_base64, None])? {
            Some(Content::Inline(bytes)) => bytes,
            _ => Vec::new(),
        };
        require(stdin.len() <= MAX_INLINE_STDIN_BYTES, "stdin", "is larger than 1 MiB; use `stdin_open`")?;
        let background = request.background.unwrap_or(false);
        let has_timeout =
            request.timeout_seconds.map_or(!background && terminal.is_none(), |seconds| seconds != 0.0);
        Ok(CommandSpec {
            argv,
            env,
            user,
            workdir: absolute_path("workdir", request.workdir.as_deref().unwrap_or("."), &self.job.workdir)?,
            stdin,
            stdin_open: request.stdin_open.unwrap_or(terminal.is_some()),
            terminal,
            timeout: has_timeout.then(|| job::timeout(request.timeout_seconds, config)).transpose()?,
            background,
            labels: job::labels(request.labels)?,
        })
    }
}

/// Makes `path` absolute against `base`. `..` is left for the guest's kernel, since only that knows where
/// symlinks lead.
pub fn absolute_path(field: &str, path: &str, base: &str) -> Result<String, Refusal> {
    require(!path.is_empty(), field, "is empty")?;
    require(!path.contains('\0'), field, "contains a NUL character")?;
    let parts = if path.starts_with('/') { "" } else { base }.split('/').chain(path.split('/'));
    let path = format!("/{}", Vec::from_iter(parts.filter(|part| !matches!(*part, "" | "."))).join("/"));
    require(path.len() <= MAX_PATH_BYTES, field, format!("is longer than {MAX_PATH_BYTES} bytes"))
        .map(|()| path)
}

pub fn check_terminal_size(size: TerminalSize, prefix: &str) -> Result<TerminalSize, Refusal> {
    require(size.rows > 0, format!("{prefix}rows"), "must be at least 1")?;
    require(size.columns > 0, format!("{prefix}columns"), "must be at least 1").map(|()| size)
}
