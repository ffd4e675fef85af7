//! Takes and keeps snapshots of guests that have booted and have seen no tenant's data.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use embercell_images::error::Doing;
use embercell_images::shelf::{Entry, Shelf, Staging};
use embercell_images::{Image, digest};
use serde::{Deserialize, Serialize};
use serde_json::json;
use uuid::Uuid;

use super::jail::Jail;
use super::{Parts, Vmm, initramfs, names};
use crate::config::mib_to_bytes;
use crate::policy::DiskRate;
use crate::record::Size;
use crate::runtime::ext4;
use crate::util::{blocking, remove_folder};
use crate::{host, network};

/// `reboot=k panic=-1` ends the VMM when the guest dies. A restore makes the guest's clock jump, which
/// the kernel would take for an RCU stall.
const BOOT_ARGS: &str =
    "console=ttyS0 loglevel=1 reboot=k panic=-1 pci=off rcupdate.rcu_cpu_stall_suppress=1";

/// Raise it when a change to this file makes older snapshots unfit.
const LAYOUT: u32 = 1;

const FILES: [&str; 3] = [names::STATE, names::MEMORY, names::DISK];

/// What a snapshot is of.
pub struct Blueprint<'a> {
    pub image: &'a Image,
    pub size: Size,
    pub disk_rate: DiskRate,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Manifest {
    /// No two boots are alike, so the files of one must never be mixed with another's.
    boot: Uuid,
    image_digest: String,
    size: Size,
    lengths: [u64; 3],
}

#[derive(Debug, Clone)]
pub struct Snapshot(Entry<Manifest>);

impl Snapshot {
    pub fn file(&self, name: &str) -> PathBuf {
        self.0.folder.join(name)
    }

    /// Firecracker checks only the state file, and would map a memory file that is cut short.
    pub fn check(&self) -> io::Result<()> {
        match lengths(&self.0.folder) {
            Ok(lengths) if lengths == self.0.manifest.lengths => Ok(()),
            _ => Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "a file of the snapshot is missing or cut short",
            )),
        }
    }
}

fn lengths(folder: &Path) -> io::Result<[u64; 3]> {
    let [state, memory, disk] = FILES.map(|name| fs::metadata(folder.join(name)).map(|file| file.len()));
    Ok([state?, memory?, disk?])
}

pub struct Snapshots {
    shelf: Shelf,
    parts: Arc<Parts>,
    /// All that every snapshot depends on.
    foundation: String,
    /// The shelf has a lock too, but waiting for that one holds a thread.
    taking: tokio::sync::Mutex<()>,
}

impl Snapshots {
    pub(super) fn new(folder: &Path, parts: Arc<Parts>) -> Self {
        let (release, kernel, agent) = (parts.release.id(), parts.kernel.id(), digest::of_bytes(parts.agent));
        let foundation = format!("{LAYOUT} {BOOT_ARGS} {release} {kernel} {agent} {}", host::fingerprint());
        Self {
            shelf: Shelf::new(folder.to_owned()),
            parts,
            foundation,
            taking: tokio::sync::Mutex::default(),
        }
    }

    pub async fn obtain(&self, blueprint: &Blueprint<'_>) -> io::Result<Snapshot> {
        self.find_or_take(blueprint, None).await
    }

    pub async fn replace(&self, broken: &Snapshot, blueprint: &Blueprint<'_>) -> io::Result<Snapshot> {
        let fresh = self.find_or_take(blueprint, Some(broken)).await?;
        // Clones that map its files keep them.
        let folder = broken.0.folder.clone();
        blocking(move || remove_folder(&folder)).await?;
        Ok(fresh)
    }

    async fn find_or_take(
        &self,
        blueprint: &Blueprint<'_>,
        broken: Option<&Snapshot>,
    ) -> io::Result<Snapshot> {
        let Blueprint { image, size, disk_rate } = *blueprint;
        let key = digest::of_bytes(format!("{} {} {size} {disk_rate:?}", self.foundation, image.digest()));
        let find = || {
            let entry = self.shelf.get(&key).ok().flatten();
            entry.filter(|entry| broken.is_none_or(|broken| broken.0.id != entry.id)).map(Snapshot)
        };
        if let Some(snapshot) = find() {
            return Ok(snapshot);
        }
        let (_turn, shelf) = (self.taking.lock().await, self.shelf.clone());
        let staging = blocking(move || shelf.stage()).await?;
        if let Some(snapshot) = find() {
            return Ok(snapshot);
        }
        tracing::info!(%size, "booting a microVM to take its snapshot");
        self.boot_and_save(blueprint, staging.path()).await?;
        let image_digest = image.digest();
        blocking(move || publish(staging, &key, image_digest, size)).await
    }

    async fn boot_and_save(&self, blueprint: &Blueprint<'_>, folder: &Path) -> io::Result<()> {
        let (parts, erofs, folder) = (Arc::clone(&self.parts), blueprint.image.erofs(), folder.to_owned());
        let disk_bytes = mib_to_bytes(blueprint.size.disk_mib);
        let furnish = move |jail: &mut Jail| {
            jail.create_file(names::INITRAMFS)?.write_all(&initramfs::with_init(parts.agent))?;
            jail.share(&parts.kernel.vmlinux(), names::KERNEL, false)?;
            jail.share(&erofs, names::IMAGE, false)?;
            ext4::format(&folder.join(names::DISK), disk_bytes)?;
            FILES.into_iter().try_for_each(|name| {
                let path = folder.join(name);
                File::options().create(true).append(true).open(&path).at("make", &path)?;
                chown(&path, Some(jail.site.uid), None)?;
                jail.share(&path, name, true)
            })
        };
        let vmm = Vmm::launch(&self.parts, blueprint.size, furnish).await?;
        vmm.processes.within_deadline(boot(&vmm, blueprint)).await.doing("boot a microVM")?;
        vmm.processes.within_deadline(save(&vmm)).await.doing("take a snapshot")?;
        // Only a dead VMM is sure to leave the files alone.
        let gone = vmm.processes.site.gone();
        drop(vmm);
        gone.await;
        Ok(())
    }
}

/// The host never connects to this guest. A snapshot with vsock traffic in flight can wedge its clones.
async fn boot(vmm: &Vmm, Blueprint { size, disk_rate, .. }: &Blueprint<'_>) -> io::Result<()> {
    let each_second = |size: u64| json!({"size": size, "refill_time": 1000});
    let rate = json!({"bandwidth": each_second(disk_rate.bytes_per_second), "ops": each_second(disk_rate.operations_per_second)});
    let drive = |id, path, read_only| json!({"drive_id": id, "path_on_host": path, "is_root_device": false, "is_read_only": read_only, "rate_limiter": rate});
    let mac = network::GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":");
    for (route, body) in [
        (
            "/machine-config",
            json!({"vcpu_count": size.cpus, "mem_size_mib": size.memory_mib, "track_dirty_pages": true}),
        ),
        (
            "/boot-source",
            json!({"kernel_image_path": names::KERNEL, "initrd_path": names::INITRAMFS, "boot_args": BOOT_ARGS}),
        ),
        ("/drives/image", drive("image", names::IMAGE, true)),
        ("/drives/disk", drive("disk", names::DISK, false)),
        (
            "/network-interfaces/net",
            json!({"iface_id": "net", "host_dev_name": network::TAP, "guest_mac": mac}),
        ),
        ("/vsock", json!({"guest_cid": 3, "uds_path": names::VSOCK})),
        ("/actions", json!({"action_type": "InstanceStart"})),
    ] {
        vmm.api.put(route, body).await?;
    }
    vmm.processes.until_printed(embercell_protocol::READY_LINE).await
}

/// The first diff snapshot after a boot is a whole one, with holes where the guest never wrote.
async fn save(vmm: &Vmm) -> io::Result<()> {
    vmm.api.patch("/vm", json!({"state": "Paused"})).await?;
    let files =
        json!({"snapshot_type": "Diff", "snapshot_path": names::STATE, "mem_file_path": names::MEMORY});
    vmm.api.put("/snapshot/create", files).await
}

fn publish(staging: Staging, key: &str, image_digest: String, size: Size) -> io::Result<Snapshot> {
    for path in FILES.map(|name| staging.path().join(name)) {
        chown(&path, Some(0), Some(0))?;
        fs::set_permissions(&path, Permissions::from_mode(0o444))?;
    }
    let manifest = Manifest { boot: Uuid::now_v7(), image_digest, size, lengths: lengths(staging.path())? };
    staging.publish(key, manifest).map(Snapshot)
}
