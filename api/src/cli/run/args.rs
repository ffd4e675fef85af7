//! The flags of `run`, and the request that they spell.

use std::path::PathBuf;

use anyhow::{Context, Result};
use embercell_vmm_manager::request::{CommandLine, Object, ResourceRequest, TaskRequest, Tier};

use crate::cli::options::{ConfigFile, EgressFlags, Server, name_and_value};

#[derive(clap::Args)]
#[command(
    after_help = "Exits with the command's code, or 124 for a timeout, 125 for Embercell's own failure, \
                        and 137 for out of memory."
)]
pub struct Args {
    /// The program and its arguments; no shell reads them
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<String>,

    /// Run on this host with no server; needs root
    #[arg(long)]
    pub local: bool,
    /// With --local, permit `--user root`
    #[arg(long, requires = "local")]
    pub allow_root: bool,
    #[command(flatten)]
    pub config: ConfigFile,
    #[command(flatten)]
    pub server: Server,

    /// Copy a file or folder in, to the working folder or to PATH
    #[arg(long, value_name = "LOCAL[:PATH]")]
    pub copy_in: Vec<String>,
    /// Copy the files that match out, when the command has ended
    #[arg(long, value_name = "PATTERN")]
    copy_out: Vec<String>,
    /// Where --copy-out saves files
    #[arg(long, value_name = "FOLDER", default_value = ".")]
    pub out_dir: PathBuf,
    /// Set a variable; with no value, pass on this shell's
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// The working folder, which is made if it is missing
    #[arg(short, long, value_name = "PATH")]
    workdir: Option<String>,
    /// The user to run as
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Do not read standard input
    #[arg(short, long)]
    pub no_stdin: bool,

    #[command(flatten)]
    egress: EgressFlags,
    /// Set a variable to the placeholder of one of the tenant's secrets; with no name, the one called VARIABLE
    #[arg(long, value_name = "VARIABLE[=NAME]", conflicts_with = "local")]
    secret: Vec<String>,

    /// The image to run in
    #[arg(long, value_name = "NAME")]
    image: Option<String>,
    /// untrusted, standard or trusted [default: untrusted]
    #[arg(long)]
    tier: Option<Tier>,
    /// Kill the command after this long
    #[arg(short, long, value_name = "SECONDS", value_parser = finite)]
    timeout: Option<f64>,
    /// The least CPUs to have
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// The least memory to have
    #[arg(long, value_name = "MIB")]
    memory_mib: Option<u32>,
    /// The least disk to have
    #[arg(long, value_name = "MIB")]
    disk_mib: Option<u32>,
    /// Run again, this many times at most, if the sandbox fails
    #[arg(long, value_name = "N")]
    retries: Option<u32>,
    /// Label the task
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    label: Vec<(String, String)>,

    /// Print the finished task as JSON, in place of its output
    #[arg(long)]
    pub json: bool,
    /// Say what isolated the command, on standard error
    #[arg(short, long)]
    pub verbose: bool,
}

/// JSON has no infinity, and would send it as an absent field.
fn finite(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|seconds: &f64| seconds.is_finite()).ok_or("expected a number of seconds")
}

impl Args {
    /// All but the files.
    pub fn request(&self) -> Result<TaskRequest> {
        let variable = |text: &String| {
            let inherit = |_| {
                let value = std::env::var(text).ok();
                anyhow::Ok((
                    text.clone(),
                    value.with_context(|| format!("--env {text}: it is not set, or not UTF-8"))?,
                ))
            };
            name_and_value(text).or_else(inherit)
        };
        let secret = |text: &String| name_and_value(text).unwrap_or_else(|_| (text.clone(), text.clone()));
        let resources =
            ResourceRequest { cpus: self.cpus, memory_mib: self.memory_mib, disk_mib: self.disk_mib };
        Ok(TaskRequest {
            command: Some(CommandLine::Argv(self.command.clone())),
            image: self.image.clone(),
            tier: self.tier,
            user: self.user.clone(),
            env: Some(self.env.iter().map(variable).collect::<Result<_>>()?),
            workdir: self.workdir.clone(),
            stdin_open: Some(!self.no_stdin),
            artifacts: Some(self.copy_out.clone()),
            timeout_seconds: self.timeout,
            retries: self.retries,
            resources: Some(Object(resources)),
            egress: self.egress.request(),
            secrets: Some(self.secret.iter().map(secret).collect()),
            labels: Some(self.label.iter().cloned().collect()),
            ..TaskRequest::default()
        })
    }
}
