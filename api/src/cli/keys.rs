//! `embercell keys`.

use std::io::{self, Write};

use anyhow::Result;
use embercell_vmm_manager::policy::Caller;
use embercell_vmm_manager::store::Store;

use super::options::ConfigFile;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a key and print it. Runs on the host, with or without a server
    Create {
        #[command(flatten)]
        config: ConfigFile,
        /// The tenant, which is made if it is new
        #[arg(long, value_name = "NAME")]
        tenant: String,
        /// Keys with the same tenant and owner see the same tasks
        #[arg(long, value_name = "NAME", default_value = "default")]
        owner: String,
    },
}

pub async fn run(Command::Create { config, tenant, owner }: Command) -> Result<()> {
    let store = Store::open(&config.load()?.state_dir).await?;
    let key = store.create_key(&Caller { tenant, owner }).await;
    store.close().await;
    Ok(writeln!(io::stdout(), "{}", key?)?)
}
