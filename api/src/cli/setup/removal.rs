//! `embercell setup --remove`.

use std::io::{self, IsTerminal};

use anyhow::{Result, ensure};
use embercell_policy::config::Config;
use embercell_vmm_manager::daemon::Uninstall;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Extent {
    /// End those that a stopped server left running, and keep all data
    Sandboxes,
    /// Also erase state_dir and assets_dir
    Everything,
}

pub async fn run(config: &Config, extent: Extent, is_confirmed: bool) -> Result<()> {
    if extent == Extent::Everything && !is_confirmed {
        confirm(config)?;
    }
    let vacated = Uninstall::end_sandboxes(config).await?;
    if extent == Extent::Sandboxes {
        eprintln!("No sandbox is running.");
        return Ok(());
    }
    for path in vacated.erase()? {
        eprintln!("Left {}, which is not known to be Embercell's.", path.display());
    }
    eprintln!("Removed. The config file, the files that it names elsewhere and the program itself are left.");
    Ok(())
}

fn confirm(Config { state_dir, assets_dir, .. }: &Config) -> Result<()> {
    let state_dir = state_dir.display();
    let assets_dir = assets_dir.display();
    let warning =
        format!("erases every key, secret, task, sandbox and image in {state_dir} and {assets_dir}");
    ensure!(io::stdin().is_terminal(), "this {warning}; add --yes if you mean it");
    eprint!("This {warning}.\nType yes to go on: ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    ensure!(answer.trim() == "yes", "nothing was removed");
    Ok(())
}
