//! Writes a running microVM to disk.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use embercell_policy::config::mib_to_bytes;
use embercell_sys::error::{Doing, unless_missing};
use embercell_sys::files::make_private_folder;
use embercell_sys::host::Cpu;
use embercell_sys::sparse;
use embercell_sys::threads::blocking;
use embercell_types::record::{Size, Versions};
use serde_json::json;

use super::api::Api;
use super::saved::{Manifest, Saved};
use super::{jail, names};
use crate::machines::processes::Processes;
use crate::machines::resources::HostResources;

/// In the site's folder while the microVM may be paused, so that a later daemon knows to let it run.
const MARKER: &str = "saving";
/// In the jail. A clone still reads the files that it was restored from.
pub(super) const NEW_FILES: [&str; 2] = ["new-state", "new-memory"];
const SLOWEST_MIB_PER_SECOND: u32 = 4;

async fn api_of(resources: &HostResources) -> io::Result<Api> {
    Api::connect(&jail::root_of(resources).join(names::API_SOCKET), resources.uid).await
}

/// For a call that may wait for all of the guest's memory to be written.
async fn patiently(processes: &Processes, work: impl Future<Output = io::Result<()>>) -> io::Result<()> {
    let seconds = (processes.resources.limits.memory_bytes >> 20) / u64::from(SLOWEST_MIB_PER_SECOND);
    let monitor = processes.monitor();
    tokio::select! {
        biased;
        outcome = monitor.timeout(processes.start_timeout + Duration::from_secs(seconds), work) => {
            outcome.ok_or(io::ErrorKind::TimedOut)?
        }
        error = processes.death() => Err(error),
    }
}

/// Pauses the microVM, and has Firecracker write [`NEW_FILES`] if `with_memory`.
pub async fn snapshot(processes: &Processes, with_memory: bool) -> io::Result<()> {
    let resources = &processes.resources;
    File::create(resources.folder.join(MARKER)).at("write in", &resources.folder)?;
    let taking = async {
        let api = api_of(resources).await?;
        api.patch("/vm", json!({"state": "Paused"})).await?;
        if !with_memory {
            return Ok(());
        }
        // The VMM is charged for caching both the file that it reads and the one that it writes.
        resources.cgroup.raise_memory(&resources.limits, 3 * resources.limits.memory_bytes)?;
        let [state, memory] = NEW_FILES;
        let files = json!({"snapshot_type": "Full", "snapshot_path": state, "mem_file_path": memory});
        api.put("/snapshot/create", files).await
    };
    patiently(processes, taking).await.doing("save the microVM")
}

/// The microVM stays paused, until [`resume`].
pub async fn save(
    processes: &Processes,
    folder: &Path,
    size: Size,
    versions: Versions,
    with_memory: bool,
) -> io::Result<Saved> {
    snapshot(processes, with_memory).await?;
    let resources = &processes.resources;
    let exit = Exit { root: jail::root_of(resources), uid: resources.uid, folder: folder.to_owned() };
    blocking(move || {
        make_private_folder(&exit.folder)?;
        let (disk, copy) = exit.open(names::DISK, names::DISK, size.disk_mib)?;
        sparse::copy_open(&disk, &copy).doing("save the disk")?;
        let bring_out = |from, to| {
            let (file, copy) = exit.open(from, to, size.memory_mib)?;
            sparse::copy_without_zeros(&file, &copy).doing("save the memory")
        };
        let checksums = match with_memory {
            true => Some([bring_out(NEW_FILES[0], names::STATE)?, bring_out(NEW_FILES[1], names::MEMORY)?]),
            false => None,
        };
        Saved::finish(&exit.folder, &Manifest { versions, cpu: Cpu::of_this_host(), checksums })
    })
    .await
}

/// The VMM may have put anything in its place.
fn open_in_jail(options: &mut fs::OpenOptions, path: &Path, uid: u32) -> io::Result<File> {
    let file = options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path).at("open", path)?;
    let found = file.metadata()?;
    match found.is_file() && found.uid() == uid {
        true => Ok(file),
        false => Err(io::Error::other(format!("{} is not the file that it should be", path.display()))),
    }
}

pub fn open_disk(resources: &HostResources) -> io::Result<File> {
    open_in_jail(
        File::options().read(true).write(true),
        &jail::root_of(resources).join(names::DISK),
        resources.uid,
    )
}

/// The way out of a jail. Files are copied, because the VMM could go on writing to one that was moved.
struct Exit {
    root: PathBuf,
    uid: u32,
    folder: PathBuf,
}

impl Exit {
    /// The jail's file, and a new one for its copy.
    fn open(&self, from: &str, to: &str, max_mib: u32) -> io::Result<(File, File)> {
        let (source, target) = (self.root.join(from), self.folder.join(to));
        let file = open_in_jail(File::options().read(true), &source, self.uid)?;
        if file.metadata()?.len() > mib_to_bytes(max_mib) {
            return Err(io::Error::other(format!("the VMM's {from} is larger than it should be")));
        }
        let copy = File::create_new(&target).at("make", &target)?;
        // For the VMMs that load it. Only root can enter the folder.
        copy.set_permissions(fs::Permissions::from_mode(0o444))?;
        Ok((file, copy))
    }
}

/// This also waits for a snapshot that is still being written.
pub(super) async fn resume_vcpus(processes: &Processes) -> io::Result<()> {
    patiently(processes, async {
        api_of(&processes.resources).await?.patch("/vm", json!({"state": "Resumed"})).await
    })
    .await
}

/// Undoes all that a save did to the microVM, however far it got. With no save, it does nothing.
pub async fn resume(processes: &Processes) -> io::Result<()> {
    let resources = &processes.resources;
    let marker = resources.folder.join(MARKER);
    if !marker.exists() {
        return Ok(());
    }
    resume_vcpus(processes).await?;
    let (root, cgroup, limits) = (jail::root_of(resources), resources.cgroup.clone(), resources.limits);
    blocking(move || {
        for path in NEW_FILES.map(|name| root.join(name)) {
            unless_missing(fs::remove_file(&path)).at("remove", &path)?;
        }
        cgroup.lower_memory(&limits)?;
        fs::remove_file(&marker).at("remove", &marker)
    })
    .await
}
