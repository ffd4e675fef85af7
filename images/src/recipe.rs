//! Build scripts that the binary carries, so that it needs no checkout beside it.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use embercell_sys::error::IoContext;
use embercell_types::digest;

/// Runs one step of a build. The caller decides how its output is shown.
pub type Runner<'a> = &'a dyn Fn(&mut Command) -> io::Result<()>;

/// The script that is sourced by every build script that downloads distribution packages.
pub const APT_SOURCES: (&str, &str) = ("images/apt-sources.sh", include_str!("../apt-sources.sh"));

pub struct Recipe {
    /// Relative paths and their contents.
    pub files: &'static [(&'static str, &'static str)],
    /// The distribution's packages that the scripts need.
    pub packages: &'static [&'static str],
}

impl Recipe {
    /// Changes whenever the recipe does, which is what makes a cached build stale.
    pub fn digest(&self) -> String {
        digest::of_bytes(self.files.iter().map(|(_, content)| digest::of_bytes(content)).collect::<String>())
    }

    pub fn unpack(&self, folder: &Path) -> io::Result<()> {
        for (name, content) in self.files {
            let path = folder.join(name);
            fs::create_dir_all(path.parent().unwrap_or(folder))?;
            fs::write(&path, content).at("write", &path)?;
            fs::set_permissions(&path, Permissions::from_mode(0o700))?;
        }
        Ok(())
    }
}
