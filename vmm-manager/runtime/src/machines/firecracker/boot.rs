//! Boots a guest's kernel, for one sandbox or for a snapshot.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::chown;
use std::path::Path;
use std::sync::Arc;

use embercell_policy::DiskRate;
use embercell_policy::config::mib_to_bytes;
use embercell_protocol::{READY_LINE, REHEARSE_VARIABLE};
use embercell_sys::error::Doing;
use embercell_sys::ext4;
use embercell_types::record::Size;
use serde_json::json;

use super::jail::{self, Jail};
use super::{Blueprint, Parts, Vmm, initramfs, names};
use crate::machines::Priority;
use crate::network;

/// - `reboot=k panic=-1` ends the VMM when the guest dies.
/// - A restore makes the clock jump, which the kernel would take for an RCU stall or a broken TSC.
/// - With the usual per-CPU allocator, some early command would have to wait for 4 MiB to be zeroed.
/// - These replace Firecracker's defaults. Without its `swiotlb=noforce`, a guest with memory above 4 GiB sets 64 MiB
///   aside for bounce buffers that no device uses.
pub const ARGUMENTS: &str = "console=ttyS0 loglevel=1 reboot=k panic=-1 pci=off swiotlb=noforce \
    rcupdate.rcu_cpu_stall_suppress=1 tsc=nowatchdog percpu_alloc=page";

pub fn add_system(jail: &mut Jail, parts: &Parts, image: &Path) -> io::Result<()> {
    jail.create_file(names::INITRAMFS)?.write_all(&initramfs::with_init(parts.agent))?;
    jail.share(&parts.kernel.vmlinux(), names::KERNEL, false)?;
    jail.share(image, names::IMAGE, false)
}

/// For a sandbox with no snapshot.
pub fn provision(jail: &mut Jail, parts: &Parts, blueprint: &Blueprint) -> io::Result<()> {
    add_system(jail, parts, &blueprint.image.erofs())?;
    let disk = jail::root_of(&jail.resources).join(names::DISK);
    ext4::format(&disk, mib_to_bytes(blueprint.size.disk_mib))?;
    chown(&disk, Some(jail.resources.uid), Some(jail.resources.uid))
}

/// Returns once the agent listens.
pub async fn boot(vmm: &Vmm, size: Size, disk_rate: DiskRate, for_snapshot: bool) -> io::Result<()> {
    let each_second = |size: u64| json!({"size": size, "refill_time": 1000});
    let rate = json!({"bandwidth": each_second(disk_rate.bytes_per_second), "ops": each_second(disk_rate.operations_per_second)});
    let drive = |id, path, read_only| json!({"drive_id": id, "path_on_host": path, "is_root_device": false, "is_read_only": read_only, "rate_limiter": rate});
    let mac = network::GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":");
    let arguments =
        if for_snapshot { format!("{ARGUMENTS} {REHEARSE_VARIABLE}=1") } else { ARGUMENTS.to_owned() };
    let calls = [
        (
            "/machine-config",
            json!({"vcpu_count": size.cpus, "mem_size_mib": size.memory_mib, "track_dirty_pages": for_snapshot}),
        ),
        (
            "/boot-source",
            json!({"kernel_image_path": names::KERNEL, "initrd_path": names::INITRAMFS, "boot_args": arguments}),
        ),
        ("/drives/image", drive("image", names::IMAGE, true)),
        ("/drives/disk", drive("disk", names::DISK, false)),
        (
            "/network-interfaces/net",
            json!({"iface_id": "net", "host_dev_name": network::TAP, "guest_mac": mac}),
        ),
        ("/vsock", json!({"guest_cid": 3, "uds_path": names::VSOCK})),
        ("/actions", json!({"action_type": "InstanceStart"})),
    ];
    let booting = async {
        for (route, body) in calls {
            vmm.api.put(route, body).await?;
        }
        vmm.processes.until_printed(READY_LINE).await
    };
    vmm.processes.within_deadline(booting).await.doing("boot a microVM")
}

/// Leaves the files of a snapshot in `folder`.
///
/// The host never connects to this guest. A snapshot with vsock traffic in flight can wedge its clones.
pub async fn boot_and_save(parts: &Arc<Parts>, blueprint: &Blueprint, folder: &Path) -> io::Result<()> {
    let (owned, folder) = (blueprint.clone(), folder.to_owned());
    let provision = move |parts: &Parts| {
        // Even for a pool, because tasks may come to wait for it.
        let mut jail = Jail::new(parts, owned.size, Priority::high())?;
        add_system(&mut jail, parts, &owned.image.erofs())?;
        ext4::format(&folder.join(names::DISK), mib_to_bytes(owned.size.disk_mib))?;
        for name in names::OF_SNAPSHOT {
            let path = folder.join(name);
            File::options().create(true).append(true).open(&path).at("make", &path)?;
            chown(&path, Some(jail.resources.uid), None)?;
            jail.share(&path, name, true)?;
        }
        parts.connect(jail)
    };
    let (vmm, _network) = Vmm::launch(parts, provision).await?;
    boot(&vmm, blueprint.size, blueprint.disk_rate, true).await?;
    vmm.processes.within_deadline(save(&vmm)).await.doing("take a snapshot")?;
    // Only a dead VMM is sure to leave the files alone.
    let gone = vmm.processes.resources.gone();
    drop(vmm);
    gone.await;
    Ok(())
}

/// The first diff snapshot after a boot is a whole one, with holes where the guest never wrote.
async fn save(vmm: &Vmm) -> io::Result<()> {
    vmm.api.patch("/vm", json!({"state": "Paused"})).await?;
    let files =
        json!({"snapshot_type": "Diff", "snapshot_path": names::STATE, "mem_file_path": names::MEMORY});
    vmm.api.put("/snapshot/create", files).await
}
