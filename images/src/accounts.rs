//! Reads an image's users and groups from its tree.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use embercell_sys::error::IoContext;
use embercell_types::accounts::Accounts;
use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};

const MAX_FILE_BYTES: u64 = 1 << 20;

pub fn read(tree: &Path) -> io::Result<Accounts> {
    let root = File::open(tree).at("open", tree)?;
    let read = |name: &str| -> io::Result<String> {
        // The image's links resolve inside the image.
        let flags = OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
        let how = OpenHow::new().flags(flags).resolve(ResolveFlag::RESOLVE_IN_ROOT);
        let mut bytes = Vec::new();
        match openat2(&root, name, how).map(File::from) {
            Ok(file) if file.metadata()?.is_file() => {
                file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
            }
            Ok(_) | Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP | Errno::ENAMETOOLONG) => {}
            Err(error) => return Err(error).at("open", &tree.join(name)),
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    };
    Ok(Accounts::parse(&read("etc/passwd")?, &read("etc/group")?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_in_the_image_cannot_reach_the_hosts_passwd() {
        let tree = tempfile::tempdir().unwrap();
        let host = tempfile::tempdir().unwrap();
        std::fs::write(host.path().join("passwd"), "secret:x:5:5::/:/bin/sh\n").unwrap();
        std::os::unix::fs::symlink(host.path(), tree.path().join("etc")).unwrap();
        assert_eq!(read(tree.path()).unwrap().resolve("secret"), None);
    }
}
