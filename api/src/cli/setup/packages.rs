//! Installs the distribution's packages that a build needs.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::progress::Step;

pub struct Packages<'a> {
    assets_dir: &'a Path,
    refreshed: bool,
}

impl<'a> Packages<'a> {
    pub fn new(assets_dir: &'a Path) -> Self {
        Self { assets_dir, refreshed: false }
    }

    pub fn refresh(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.refreshed, true) {
            self.apt_get("Refreshing apt's package lists", &["update"])?;
        }
        Ok(())
    }

    pub fn install(&mut self, packages: &[&str]) -> Result<()> {
        let mut missing = Vec::new();
        for package in packages {
            let status = Command::new("dpkg-query")
                .args(["--show", "--showformat=${db:Status-Status}\n", package])
                .output();
            let status = status.context("cannot run dpkg-query; setup needs Debian or Ubuntu")?.stdout;
            if !String::from_utf8_lossy(&status).lines().any(|line| line == "installed") {
                missing.push(*package);
            }
        }
        if missing.is_empty() {
            return Ok(());
        }
        self.refresh()?;
        let arguments = [&["install", "--yes", "--no-install-recommends"], &missing[..]].concat();
        self.apt_get(&format!("Installing {}", missing.join(", ")), &arguments)
    }

    fn apt_get(&self, title: &str, arguments: &[&str]) -> Result<()> {
        let mut apt_get = Command::new("apt-get");
        apt_get
            .args(["-o", "DPkg::Lock::Timeout=300"])
            .args(arguments)
            .env("DEBIAN_FRONTEND", "noninteractive");
        Ok(Step::around(title, self.assets_dir, |run| run(&mut apt_get))?)
    }
}
