//! What a VMM has in its jail.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;

use crate::fixture::*;

#[test]
fn a_vmm_has_its_own_user_and_only_its_own_files() {
    let daemon = Daemon::start();
    let _tasks = [(); 2].map(|()| daemon.begin(json!({"command": "echo; sleep 3000"})));
    let vmms = daemon.sandboxes();
    assert_ne!(vmms[0].status("Uid"), vmms[1].status("Uid"));
    assert!(vmms[0].status("Groups").iter().all(String::is_empty));

    let mut jail: Vec<_> =
        vmms[0].jail().iter().map(|path| path.file_name().unwrap().display().to_string()).collect();
    jail.sort();
    assert_eq!(
        jail.join(" "),
        "api.sock dev disk.ext4 firecracker firecracker.pid image.erofs memory run state vsock.sock"
    );
    for shared in ["image.erofs", "memory", "state"].map(|name| vmms[0].proc("root").join(name)) {
        let metadata = shared.metadata().unwrap();
        assert_eq!((metadata.uid(), metadata.mode() & 0o777), (0, 0o444));
        assert_eq!(
            File::options().write(true).open(&shared).unwrap_err().kind(),
            ErrorKind::ReadOnlyFilesystem
        );
    }
}
