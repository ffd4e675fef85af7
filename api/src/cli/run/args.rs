//! The flags of `run`, and the request that they spell.

use std::path::PathBuf;

use anyhow::Result;
use embercell_types::request::{CommandLine, TaskRequest, Tier};
use embercell_types::visibility::Visibility;

use crate::cli::options::{
    ConfigFile, EgressFlags, SandboxFlags, Server, name_and_value, secrets, variables,
};

#[derive(clap::Args)]
#[command(
    after_help = "Exits with the command's code, or 124 for a timeout, 125 for Embercell's own failure, \
                        and 137 for out of memory."
)]
pub struct Args {
    /// The program and its arguments; no shell reads them [default: the image's ENTRYPOINT and CMD]
    #[arg(required_unless_present = "image", trailing_var_arg = true, value_name = "COMMAND")]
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

    /// The image to run in: a name, or a reference such as python:3.12-slim
    #[arg(long, value_name = "NAME")]
    image: Option<String>,
    /// untrusted, standard or trusted [default: untrusted]
    #[arg(long)]
    tier: Option<Tier>,
    #[command(flatten)]
    sandbox: SandboxFlags,
    /// Run again, this many times at most, if the sandbox fails
    #[arg(long, value_name = "N")]
    retries: Option<u32>,
    /// Label the task
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    label: Vec<(String, String)>,
    /// owner, or tenant to let colleagues see it [default: owner]
    #[arg(long, value_name = "WHO")]
    visibility: Option<Visibility>,

    /// Print the finished task as JSON, in place of its output
    #[arg(long)]
    pub json: bool,
    /// Say what isolated the command, on standard error
    #[arg(short, long)]
    pub verbose: bool,
}

impl Args {
    /// All but the files.
    pub fn request(&self) -> Result<TaskRequest> {
        Ok(TaskRequest {
            command: (!self.command.is_empty()).then(|| CommandLine::Argv(self.command.clone())),
            image: self.image.clone(),
            tier: self.tier,
            user: self.user.clone(),
            env: Some(variables(&self.env)?),
            workdir: self.workdir.clone(),
            stdin_open: Some(!self.no_stdin),
            artifacts: Some(self.copy_out.clone()),
            timeout_seconds: self.sandbox.timeout,
            retries: self.retries,
            resources: self.sandbox.size.resources(),
            egress: self.egress.request(),
            secrets: Some(secrets(&self.secret)),
            labels: Some(self.label.iter().cloned().collect()),
            visibility: self.visibility,
            ..TaskRequest::default()
        })
    }
}
