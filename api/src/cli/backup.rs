//! `embercell backup`.

use std::path::PathBuf;

use anyhow::Result;
use embercell_sys::host;
use embercell_vmm_manager::daemon::{Copied, back_up};

use super::options::ConfigFile;
use super::table;

#[derive(clap::Args)]
pub struct Args {
    /// A new folder. To restore it, make it the state_dir
    target: PathBuf,
    #[command(flatten)]
    config: ConfigFile,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> Result<()> {
    host::check_root()?;
    let copied = back_up(&args.config.load()?, &args.target).await?;
    let Copied { tasks, uploads, images, sandboxes, snapshots } = copied;
    eprintln!(
        "Copied {tasks} finished tasks, {sandboxes} sandboxes, {snapshots} snapshots, {uploads} uploads and {images} images. \
         Keep the key files apart: they are not in it."
    );
    Ok(if args.json { table::print_json(&copied) } else { Ok(()) }?)
}
