//! The host's cgroups: `embercell/INSTANCE/SANDBOX`, outside the daemon's own.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use embercell_images::error::{Doing, unless_missing};

use super::events;
use crate::host::{CGROUP_CONTROLLERS, CGROUP_ROOT};
use crate::util::names_in;

const CPU_PERIOD_MICROS: u64 = 100_000;

pub struct Limits {
    pub cpus: u32,
    pub memory_bytes: u64,
    pub threads: u32,
}

#[derive(Debug, Clone)]
pub struct Cgroup {
    /// Below the root of the hierarchy.
    name: PathBuf,
}

impl Cgroup {
    /// The parent of one daemon's sandboxes.
    pub fn for_instance(instance: &str) -> io::Result<Self> {
        let mut group = Self { name: PathBuf::new() };
        let controllers = CGROUP_CONTROLLERS.map(|name| format!("+{name}")).join(" ");
        group.write("cgroup.subtree_control", &controllers)?;
        for name in ["embercell", instance] {
            group = group.child(name);
            fs::create_dir_all(group.path()).at("make", &group.path())?;
            group.write("cgroup.subtree_control", &controllers)?;
        }
        Ok(group)
    }

    pub fn child(&self, name: &str) -> Self {
        Self { name: self.name.join(name) }
    }

    pub fn children(&self) -> io::Result<Vec<String>> {
        Ok(names_in(&self.path())?.into_iter().filter(|name| self.child(name).path().is_dir()).collect())
    }

    pub fn name(&self) -> &Path {
        &self.name
    }

    fn path(&self) -> PathBuf {
        Path::new(CGROUP_ROOT).join(&self.name)
    }

    fn write(&self, file: &str, value: impl ToString) -> io::Result<()> {
        let path = self.path().join(file);
        let opened = File::options().write(true).open(&path);
        opened
            .and_then(|mut file| io::Write::write_all(&mut file, value.to_string().as_bytes()))
            .at("write", &path)
    }

    fn read(&self, file: &str) -> Option<String> {
        fs::read_to_string(self.path().join(file)).ok()
    }

    fn counter(&self, file: &str, key: &str) -> Option<u64> {
        self.read(file)?.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
    }

    pub fn create(&self, limits: &Limits) -> io::Result<()> {
        fs::create_dir(self.path()).at("make", &self.path())?;
        // Checked before anything runs in the group, because nothing else could end it.
        if !self.path().join("cgroup.kill").exists() {
            return Err(io::Error::other("this kernel cannot kill a cgroup; Linux 5.14 or later is needed"));
        }
        self.write("cpu.max", format!("{} {CPU_PERIOD_MICROS}", u64::from(limits.cpus) * CPU_PERIOD_MICROS))?;
        self.write("memory.max", limits.memory_bytes)?;
        // Swap would put a guest's memory on the host's disk. The file is absent where there can be none.
        unless_missing(self.write("memory.swap.max", 0))?;
        self.write("pids.max", limits.threads)
    }

    /// A process joins the group by writing `0` to this file.
    pub fn entrance(&self) -> io::Result<File> {
        let path = self.path().join("cgroup.procs");
        File::options().write(true).open(&path).at("open", &path)
    }

    pub fn members(&self) -> Vec<u32> {
        self.read("cgroup.procs").unwrap_or_default().lines().filter_map(|pid| pid.parse().ok()).collect()
    }

    pub fn cpu_time(&self) -> Option<Duration> {
        self.counter("cpu.stat", "usage_usec").map(Duration::from_micros)
    }

    pub fn saw_oom_kill(&self) -> bool {
        self.counter("memory.events", "oom_kill").is_some_and(|kills| kills > 0)
    }

    /// No member runs another instruction of its own after this.
    pub fn kill(&self) -> io::Result<()> {
        unless_missing(self.write("cgroup.kill", 1)).map(drop)
    }

    pub async fn until_empty(&self) -> io::Result<()> {
        let emptied = events::until_line(&self.path().join("cgroup.events"), "populated 0").await;
        unless_missing(emptied).map(drop).at("watch", &self.path())
    }

    pub fn remove(&self) -> io::Result<()> {
        unless_missing(fs::remove_dir(self.path())).map(drop).at("remove", &self.path())
    }
}
