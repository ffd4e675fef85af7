//! The guest kernel, built once for each recipe and source.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use embercell_images::content_dir::{ContentDir, Entry};
use embercell_images::file_hash;
use embercell_images::recipe::{APT_SOURCES, Recipe, Runner};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::common::{CURRENT, check_download, missing};

const VMLINUX: &str = "vmlinux";

pub const RECIPE: Recipe = Recipe {
    files: &[
        APT_SOURCES,
        ("kernel-config/guest.config", include_str!("../../../../kernel-config/guest.config")),
        ("kernel-config/fetch.sh", include_str!("../../../../kernel-config/fetch.sh")),
        ("kernel-config/build.sh", include_str!("../../../../kernel-config/build.sh")),
    ],
    packages: &[
        "gcc",
        "libc6-dev",
        "make",
        "flex",
        "bison",
        "bc",
        "libelf-dev",
        "xz-utils",
        "bzip2",
        "dpkg-dev",
        "perl",
    ],
};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Manifest {
    recipe_sha256: String,
    source_sha256: String,
    vmlinux_sha256: String,
    /// The source was not the distribution's, so a refresh must not put that in its place.
    #[serde(default)]
    has_own_source: bool,
}

#[derive(Debug, Clone)]
pub struct Kernel(Entry<Manifest>);

fn content_dir(assets_dir: &Path) -> ContentDir {
    ContentDir::new(assets_dir.join("kernels"))
}

impl Kernel {
    pub fn installed(assets_dir: &Path) -> io::Result<Option<Self>> {
        Ok(content_dir(assets_dir).get(CURRENT)?.map(Self))
    }

    pub fn require(assets_dir: &Path) -> io::Result<Self> {
        Self::installed(assets_dir)?.ok_or_else(|| missing(assets_dir, "guest kernel"))
    }

    /// Whether it was built from this recipe, and from `source` if one is named.
    pub fn is_up_to_date(&self, source: Option<&Path>) -> io::Result<bool> {
        let Manifest { recipe_sha256, source_sha256, .. } = &self.0.manifest;
        let source = source.map(file_hash::of_file).transpose()?;
        Ok(*recipe_sha256 == RECIPE.digest() && source.is_none_or(|source| source == *source_sha256))
    }

    /// Builds from the tarball `source`, or else from the distribution's source package. A kernel that was built from
    /// the same inputs is reused.
    pub fn build(assets_dir: &Path, source: Option<&Path>, run: Runner) -> io::Result<Self> {
        let staging = content_dir(assets_dir).stage()?;
        let scratch = TempDir::new_in(staging.path())?;
        let work = scratch.path();
        let vmlinux = staging.path().join(VMLINUX);
        RECIPE.unpack(work)?;
        let tarball = source.map_or_else(|| work.join("linux.tar"), Path::to_owned);
        if source.is_none() {
            run(Command::new(work.join("kernel-config/fetch.sh")).args([work, &tarball]))?;
        }
        if let Some(current) = Self::installed(assets_dir)?
            && current.is_up_to_date(Some(&tarball))?
        {
            return Ok(current);
        }
        run(Command::new(work.join("kernel-config/build.sh")).args([
            &tarball,
            &work.join("kernel-config/guest.config"),
            work,
            &vmlinux,
        ]))?;
        fs::set_permissions(&vmlinux, Permissions::from_mode(0o444))?;
        let manifest = Manifest {
            recipe_sha256: RECIPE.digest(),
            source_sha256: file_hash::of_file(&tarball)?,
            vmlinux_sha256: file_hash::of_file(&vmlinux)?,
            has_own_source: source.is_some(),
        };
        scratch.close()?;
        staging.publish(CURRENT, manifest).map(Self)
    }

    /// Installs a kernel that another host built.
    pub(super) fn install(assets_dir: &Path, vmlinux: &Path, manifest: Manifest) -> io::Result<Self> {
        check_download(&file_hash::of_file(vmlinux)?, &manifest.vmlinux_sha256)?;
        let staging = content_dir(assets_dir).stage()?;
        fs::copy(vmlinux, staging.path().join(VMLINUX))?;
        staging.publish(CURRENT, manifest).map(Self)
    }

    pub(super) fn manifest(&self) -> &Manifest {
        &self.0.manifest
    }

    pub fn has_own_source(&self) -> bool {
        self.0.manifest.has_own_source
    }

    pub fn id(&self) -> &str {
        &self.0.id
    }

    pub fn sha256(&self) -> &str {
        &self.0.manifest.vmlinux_sha256
    }

    /// As `uname -r` gives it in a guest. This searches the file for the kernel's banner.
    pub fn release(&self) -> io::Result<Option<String>> {
        const BANNER: &[u8] = b"Linux version ";
        let file = fs::File::open(self.vmlinux())?;
        let mut piece = vec![0; 257 << 10];
        // The pieces overlap, so that it cannot fall between two.
        for offset in (0..file.metadata()?.len()).step_by(256 << 10) {
            let length = file.read_at(&mut piece, offset)?;
            let rests = memchr::memmem::find_iter(&piece[..length], BANNER)
                .map(|start| &piece[start + BANNER.len()..length]);
            let mut words =
                rests.filter_map(|rest| str::from_utf8(&rest[..memchr::memchr(b' ', rest)?]).ok());
            if let Some(release) = words.find(|word| word.starts_with(|first: char| first.is_ascii_digit())) {
                return Ok(Some(release.to_owned()));
            }
        }
        Ok(None)
    }

    pub fn vmlinux(&self) -> PathBuf {
        self.0.folder.join(VMLINUX)
    }
}
