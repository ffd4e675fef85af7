//! Runs Firecracker under its jailer: chrooted, as a user of its own, in its own cgroup and its own
//! mount, PID, network and IPC namespaces, with the default seccomp filters.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::PathBuf;
use std::process::Stdio;

use embercell_images::error::Doing;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use tokio::process::{Child, Command};

use super::names;
use crate::assets::firecracker::Release;
use crate::runtime::site::Site;
use crate::util::make_private_folder;

/// A host file that appears in the jail. It is bound there in the jail's own mount namespace, so it
/// may be on any file system, the VMM cannot replace it, and the host has nothing to unmount.
pub struct Share {
    source: PathBuf,
    name: &'static str,
    writable: bool,
}

impl Share {
    pub fn read_only(source: PathBuf, name: &'static str) -> Self {
        Self { source, name, writable: false }
    }

    pub fn writable(source: PathBuf, name: &'static str) -> Self {
        Self { source, name, writable: true }
    }
}

pub struct Jail {
    pub(in crate::runtime) site: Site,
    /// It belongs to the VMM once that runs. After that, follow nothing found in it.
    pub root: PathBuf,
}

impl Jail {
    pub(in crate::runtime) fn new(site: Site) -> io::Result<Self> {
        let root = site.folder.join("firecracker").join(&site.id).join("root");
        make_private_folder(&root)?;
        Ok(Self { site, root })
    }

    /// Makes an empty file that belongs to the VMM.
    pub fn create_file(&self, name: &str) -> io::Result<File> {
        let path = self.root.join(name);
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path).at("make", &path)?;
        fchown(&file, Some(self.site.uid), Some(self.site.uid)).at("give away", &path)?;
        Ok(file)
    }

    /// Starts the jailer, which leaves Firecracker running and exits. Tokio reaps it, awaited or not.
    pub fn spawn(
        &self,
        release: &Release,
        shares: Vec<Share>,
        max_file_bytes: u64,
        console: OwnedFd,
    ) -> io::Result<Child> {
        let (site, uid) = (&self.site, self.site.uid.to_string());
        let mut jailer = Command::new(release.jailer());
        jailer.args(["--id", &site.id, "--uid", &uid, "--gid", &uid, "--new-pid-ns"]);
        jailer.arg("--exec-file").arg(release.firecracker()).arg("--chroot-base-dir").arg(&site.folder);
        // It is in this group already. Without the flag it would move itself to one named `firecracker`.
        jailer.args(["--cgroup-version", "2", "--parent-cgroup"]).arg(site.cgroup.name());
        jailer.args(["--resource-limit", &format!("fsize={max_file_bytes}")]);
        jailer.args(["--", "--api-sock", names::API_SOCKET, "--level", "Warn"]);
        jailer.env_clear().stdin(Stdio::null()).stderr(console.try_clone()?).stdout(console);
        self.isolate(&mut jailer, shares)?;
        jailer.spawn().doing("start the jailer in its cgroup and namespaces")
    }

    #[allow(unsafe_code)]
    fn isolate(&self, jailer: &mut Command, shares: Vec<Share>) -> io::Result<()> {
        let c_path = |path: PathBuf| CString::new(path.into_os_string().into_vec());
        let mut binds = Vec::new();
        for Share { source, name, writable } in shares {
            self.create_file(name)?;
            binds.push((c_path(source)?, c_path(self.root.join(name))?, writable));
        }
        let mut entrance = self.site.cgroup.entrance()?;
        let in_child = move || {
            // First, so that whatever happens next, killing the cgroup finds this process.
            entrance.write_all(b"0")?;
            // A Ctrl-C at the daemon's terminal is not for the VMM.
            nix::unistd::setsid()?;
            unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWIPC)?;
            change_mount(None, c"/", MsFlags::MS_REC | MsFlags::MS_PRIVATE)?;
            for (source, target, writable) in &binds {
                change_mount(Some(source), target, MsFlags::MS_BIND)?;
                if !writable {
                    change_mount(None, target, MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY)?;
                }
            }
            Ok(())
        };
        // SAFETY: the closure makes system calls only. It takes no lock and allocates nothing.
        unsafe { jailer.pre_exec(in_child) };
        Ok(())
    }
}

fn change_mount(source: Option<&CStr>, target: &CStr, flags: MsFlags) -> nix::Result<()> {
    mount(source, target, None::<&CStr>, flags, None::<&CStr>)
}
