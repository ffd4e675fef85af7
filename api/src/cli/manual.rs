//! `embercell completions` and `embercell man-pages`, both made from the command line's own definition.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use embercell_sys::error::IoContext;

#[derive(clap::Args)]
pub struct Completions {
    shell: clap_complete::Shell,
}

#[derive(clap::Args)]
pub struct Pages {
    /// It is made if it is missing
    folder: PathBuf,
}

pub fn complete(mut command: clap::Command, Completions { shell }: &Completions) -> Result<()> {
    // The library panics if its writer fails.
    let mut script = Vec::new();
    clap_complete::generate(*shell, &mut command, "embercell", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

pub fn write_pages(command: clap::Command, Pages { folder }: &Pages) -> Result<()> {
    let written = std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(command, folder));
    Ok(written.at("write in", folder)?)
}
