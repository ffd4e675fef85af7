//! A cgroup's place in the hierarchies, and access to its files.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::error::{IoContext, unless_missing};
use crate::files::names_in;
use crate::host::{CGROUP_ROOT, CgroupVersion};

const TOP: &str = "embercell";

#[derive(Debug, Clone)]
pub struct Cgroup {
    pub version: CgroupVersion,
    /// The group's path below the root of each hierarchy.
    name: PathBuf,
}

impl Cgroup {
    /// The parent of one daemon's sandboxes.
    pub fn of_instance(version: CgroupVersion, instance: &str) -> Self {
        Self { version, name: Path::new(TOP).join(instance) }
    }

    pub fn make_for_instance(version: CgroupVersion, instance: &str) -> io::Result<Self> {
        let root = Self { version, name: PathBuf::new() };
        let top = root.child(TOP);
        let own = Self::of_instance(version, instance);
        let make = || {
            [&root, &top, &own].into_iter().try_for_each(|group| group.make().and_then(|()| group.delegate()))
        };
        // Retry, because another daemon that is stopping removes the top group if it is empty, as it briefly
        // is here.
        make().or_else(|_| make()).or_else(|_| make()).map(|()| own)
    }

    /// Removes the daemon's group once its last sandbox has gone, and the top group too if that is then
    /// empty.
    pub fn remove_with_top(&self) -> io::Result<()> {
        self.remove()?;
        let _ = Self { version: self.version, name: TOP.into() }.remove();
        Ok(())
    }

    pub fn child(&self, name: &str) -> Self {
        Self { version: self.version, name: self.name.join(name) }
    }

    pub fn children(&self) -> io::Result<BTreeSet<String>> {
        let mut children = BTreeSet::new();
        for folder in self.own_folders() {
            children.extend(names_in(&folder)?.into_iter().filter(|name| folder.join(name).is_dir()));
        }
        Ok(children)
    }

    pub fn name(&self) -> &Path {
        &self.name
    }

    /// On v1, a file is in the hierarchy of the controller that its name starts with.
    pub(super) fn file(&self, name: &str) -> PathBuf {
        let controller = match (self.version, name.split('.').next()) {
            (CgroupVersion::V2, _) | (_, None) => "",
            (CgroupVersion::V1, _) if name == "cgroup.event_control" => "memory",
            (CgroupVersion::V1, Some("cgroup" | "tasks")) => "pids",
            (CgroupVersion::V1, Some(controller)) => controller,
        };
        Path::new(CGROUP_ROOT).join(controller).join(&self.name).join(name)
    }

    /// The group's folder in each hierarchy that Embercell uses.
    pub(super) fn own_folders(&self) -> Vec<PathBuf> {
        let hierarchies = if self.version == CgroupVersion::V1 { self.version.controllers() } else { &[""] };
        hierarchies.iter().map(|hierarchy| Path::new(CGROUP_ROOT).join(hierarchy).join(&self.name)).collect()
    }

    pub(super) fn make(&self) -> io::Result<()> {
        self.own_folders().iter().try_for_each(|folder| fs::create_dir_all(folder).at("make", folder))
    }

    fn delegate(&self) -> io::Result<()> {
        let controllers = self.version.controllers().iter().map(|name| format!("+{name} "));
        match self.version {
            CgroupVersion::V2 => self.write("cgroup.subtree_control", controllers.collect::<String>()),
            CgroupVersion::V1 => Ok(()),
        }
    }

    pub(super) fn write(&self, file: &str, value: impl ToString) -> io::Result<()> {
        let path = self.file(file);
        let opened = File::options().write(true).open(&path);
        opened.and_then(|mut file| file.write_all(value.to_string().as_bytes())).at("write", &path)
    }

    pub(super) fn read(&self, file: &str) -> Option<String> {
        fs::read_to_string(self.file(file)).ok()
    }

    pub(super) fn number(&self, file: &str) -> Option<u64> {
        self.read(file)?.trim().parse().ok()
    }

    pub(super) fn counter(&self, file: &str, key: &str) -> Option<u64> {
        self.counters(file, [key])[0]
    }

    /// Reads several counters from a single read of the file.
    pub(super) fn counters<const N: usize>(&self, file: &str, keys: [&str; N]) -> [Option<u64>; N] {
        let text = self.read(file).unwrap_or_default();
        keys.map(|key| text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok()))
    }

    pub fn cpu_time(&self) -> Option<Duration> {
        match self.version {
            CgroupVersion::V2 => self.counter("cpu.stat", "usage_usec").map(Duration::from_micros),
            CgroupVersion::V1 => self.number("cpuacct.usage").map(Duration::from_nanos),
        }
    }

    /// Removes the group from every hierarchy, because on v1 runsc also adds it to those that Embercell does
    /// not use.
    pub fn remove(&self) -> io::Result<()> {
        let hierarchies = match self.version {
            CgroupVersion::V2 => vec![String::new()],
            CgroupVersion::V1 => names_in(CGROUP_ROOT.as_ref())?,
        };
        let folders =
            hierarchies.iter().map(|hierarchy| Path::new(CGROUP_ROOT).join(hierarchy).join(&self.name));
        let outcomes: Vec<_> = folders
            .filter(|folder| folder.is_dir())
            .map(|folder| unless_missing(fs::remove_dir(&folder)).map(drop).at("remove", &folder))
            .collect();
        outcomes.into_iter().collect()
    }
}
