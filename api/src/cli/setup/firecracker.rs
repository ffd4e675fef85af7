//! Gets Firecracker: the operator's copy, the one that is there, or the pinned release.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use embercell_vmm_manager::assets::firecracker::{PINNED, PINNED_URL, Release, check_version};
use embercell_vmm_manager::config::Config;
use indicatif::HumanBytes;
use tempfile::NamedTempFile;

use super::progress::Step;
use crate::client;

const MAX_ARCHIVE_BYTES: u64 = 200 << 20;

pub async fn install(config: &Config, local: Option<&Path>) -> Result<()> {
    let (assets, allow_outdated) = (&config.assets_dir, config.allow_outdated_runtime);
    let usable = Release::installed(assets)?
        .filter(|release| check_version(release.version(), allow_outdated).is_ok());
    let release = match (local, usable) {
        (Some(path), _) => Release::install(assets, path, allow_outdated)?,
        (None, Some(release)) => release,
        (None, None) => {
            let step = Step::start(&format!("Downloading Firecracker {PINNED}"), assets);
            let advice = || {
                format!(
                    "cannot download {PINNED_URL} (get it some other way, and pass it with --firecracker)"
                )
            };
            let archive = download(&step).await.with_context(advice)?;
            step.finish();
            Release::install_pinned(assets, archive.path())?
        }
    };
    eprintln!("Firecracker {} is installed.", release.version());
    Ok(())
}

async fn download(step: &Step) -> Result<NamedTempFile> {
    let http = client::builder().read_timeout(Duration::from_secs(60)).build()?;
    let mut response = http.get(PINNED_URL).send().await?.error_for_status()?;
    let (mut file, mut size) = (NamedTempFile::new()?, 0);
    while let Some(bytes) = response.chunk().await? {
        size += bytes.len() as u64;
        ensure!(size <= MAX_ARCHIVE_BYTES, "it is far larger than a release");
        file.write_all(&bytes)?;
        step.show(HumanBytes(size).to_string());
    }
    Ok(file)
}
