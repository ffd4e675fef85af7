//! The Restricted profile: not root, no capabilities, no new privileges, and a seccomp filter.

use std::io;

use anyhow::{Result, ensure};
use embercell_protocol::message::Credentials;
use nix::errno::Errno;
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::{Gid, Uid, setgroups, setresgid, setresuid};
use seccompiler::BpfProgram;

/// Programs that use `select` need the low soft limit. Those that want more raise it themselves.
const OPEN_FILES: (u64, u64) = (1024, 65536);

/// All that a child needs to confine itself, made before the fork.
pub struct Profile {
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
    filters: [BpfProgram; 2],
}

impl Profile {
    pub fn restricted(user: &Credentials, filters: &[BpfProgram; 2]) -> Result<Self> {
        ensure!(user.uid != 0, "the Restricted profile does not permit root");
        Ok(Self {
            uid: user.uid.into(),
            gid: user.gid.into(),
            groups: user.groups.iter().copied().map(Gid::from).collect(),
            filters: filters.clone(),
        })
    }

    /// Confines the calling process for good. It allocates nothing, so it may run between fork and exec.
    pub fn enter(&self) -> io::Result<()> {
        setrlimit(Resource::RLIMIT_NOFILE, OPEN_FILES.0, OPEN_FILES.1)?;
        empty_bounding_set()?;
        setgroups(&self.groups)?;
        setresgid(self.gid, self.gid, self.gid)?;
        // Leaving uid 0 clears the permitted, effective and ambient capabilities.
        setresuid(self.uid, self.uid, self.uid)?;
        nix::sys::prctl::set_no_new_privs()?;
        for filter in &self.filters {
            seccompiler::apply_filter(filter).map_err(|_| io::Error::last_os_error())?;
        }
        Ok(())
    }
}

#[allow(unsafe_code)]
fn empty_bounding_set() -> nix::Result<()> {
    for capability in 0..libc::c_ulong::from(u64::BITS) {
        // SAFETY: this operation takes a number and touches no memory.
        match Errno::result(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability) }) {
            Ok(_) => {}
            // The kernel knows no higher capability.
            Err(Errno::EINVAL) => break,
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
