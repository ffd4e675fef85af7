//! Gets Firecracker and runsc.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use embercell_policy::config::Config;
use embercell_runtime::assets::{firecracker, gvisor};
use indicatif::HumanBytes;
use tempfile::NamedTempFile;

use super::packages::Packages;
use super::progress::Step;

const MAX_ARCHIVE_BYTES: u64 = 500 << 20;

/// The operator's copy, else the one that is installed, else the pinned release.
/// With `upgrade`, the pinned release comes before an older one that is installed.
pub async fn install_firecracker(config: &Config, local: Option<&Path>, upgrade: bool) -> Result<()> {
    use firecracker::{PINNED, PINNED_URL, Release};
    let assets = &config.assets_dir;
    let allow_outdated = config.allow_outdated_runtime;
    let release = match (local, Release::require(assets, allow_outdated).ok()) {
        (Some(path), _) => Release::install(assets, path, allow_outdated)?,
        (None, Some(release)) if !upgrade || *release.version() >= PINNED => release,
        (None, fallback) => {
            match (download(&format!("Firecracker {PINNED}"), PINNED_URL, assets).await, fallback) {
                (Ok(archive), _) => Release::install_pinned(assets, archive.path())?,
                (Err(error), Some(release)) => {
                    eprintln!("  cannot download it: {}", error.root_cause());
                    release
                }
                (Err(error), None) => {
                    let advice = "get it some other way, and pass it with --firecracker";
                    return Err(error.context(format!("cannot download {PINNED_URL} ({advice})")));
                }
            }
        }
    };
    eprintln!("Firecracker {} is installed.", release.version());
    Ok(())
}

/// The operator's copy, else one that is there, else the pinned release, else the distribution's.
/// With `upgrade`, the pinned release comes before an older one that is there.
pub async fn install_runsc(
    config: &Config,
    local: Option<&Path>,
    upgrade: bool,
    packages: &mut Packages<'_>,
) -> Result<()> {
    use gvisor::{PINNED, PINNED_URL, Release};
    let assets = &config.assets_dir;
    let found = match local {
        Some(path) => Some(Release::install(assets, path)?),
        None => already_there(assets),
    };
    let release = match found {
        Some(release) if local.is_some() || !upgrade || release.released() >= PINNED => release,
        fallback => match download("gVisor", PINNED_URL, assets).await {
            Ok(archive) => {
                packages.install(&["bzip2"])?;
                Step::around("Unpacking gVisor", assets, |run| {
                    Release::install_pinned(assets, archive.path(), run)
                })?
            }
            Err(error) => {
                eprintln!("  cannot download it: {}", error.root_cause());
                fallback.map_or_else(|| from_distribution(assets, packages), Ok)?
            }
        },
    };
    eprintln!("runsc of {} is installed.", release.released());
    Ok(())
}

fn from_distribution(assets: &Path, packages: &mut Packages) -> Result<gvisor::Release> {
    packages.refresh()?;
    Ok(Step::around("Fetching the distribution's runsc", assets, |run| {
        gvisor::Release::install_from_distribution(assets, run)
    })?)
}

/// The newer of the installed runsc and one on PATH, of those that can start a sandbox.
fn already_there(assets: &Path) -> Option<gvisor::Release> {
    let installed = gvisor::Release::require(assets).ok();
    let folders: Vec<PathBuf> =
        std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect();
    let on_path = folders
        .iter()
        .filter(|folder| folder.is_absolute())
        .map(|folder| folder.join("runsc"))
        .find(|path| path.is_file());
    let is_newer =
        |path: &PathBuf| gvisor::release_date(path).ok() > installed.as_ref().map(gvisor::Release::released);
    match on_path.filter(is_newer).map(|path| gvisor::Release::install(assets, &path)) {
        Some(Ok(release)) => return Some(release),
        Some(Err(error)) => eprintln!("Passing over the runsc on PATH: {error}"),
        None => {}
    }
    installed
}

async fn download(what: &str, url: &str, assets: &Path) -> Result<NamedTempFile> {
    let step = Step::start(&format!("Downloading {what}"), assets);
    let http = embercell_client::builder().read_timeout(Duration::from_secs(60)).build()?;
    let mut response = http.get(url).send().await?.error_for_status()?;
    let mut file = NamedTempFile::new()?;
    let mut size = 0;
    while let Some(bytes) = response.chunk().await? {
        size += bytes.len() as u64;
        ensure!(size <= MAX_ARCHIVE_BYTES, "it is far larger than a release");
        file.write_all(&bytes)?;
        step.show(HumanBytes(size).to_string());
    }
    step.finish();
    Ok(file)
}
