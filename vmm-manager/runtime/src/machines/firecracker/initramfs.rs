//! The archive that brings the agent into a guest as `/init`.

/// A cpio archive in the "newc" format. The kernel's built-in one supplies `/dev/console`.
pub fn with_init(program: &[u8]) -> Vec<u8> {
    let mut archive = Vec::new();
    append(&mut archive, "init", 0o100_755, program);
    append(&mut archive, "TRAILER!!!", 0, &[]);
    archive
}

fn append(archive: &mut Vec<u8>, name: &str, mode: usize, content: &[u8]) {
    let (inode, owner, links, time, device, checksum) = (1, 0, 1, 0, 0, 0);
    let fields = [
        inode,
        mode,
        owner,
        owner,
        links,
        time,
        content.len(),
        device,
        device,
        device,
        device,
        name.len() + 1,
        checksum,
    ];
    let header = format!("070701{}{name}\0", fields.map(|field| format!("{field:08x}")).concat());
    for part in [header.as_bytes(), content] {
        archive.extend_from_slice(part);
        archive.resize(archive.len().next_multiple_of(4), 0);
    }
}
