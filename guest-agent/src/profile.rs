//! Applies a process profile. The Restricted one is: not root, no capabilities, no new privileges, a
//! process cap and a seccomp filter. Where root is allowed, only the filter is sure to hold.

use std::io;

use anyhow::{Result, ensure};
use embercell_protocol::message::Profile;
use nix::errno::Errno;
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::{Gid, Uid, setgroups, setresgid, setresuid};
use seccompiler::BpfProgram;

/// Programs that use `select` need the low soft limit. Those that want more raise it themselves.
const OPEN_FILES: (u64, u64) = (1024, 65536);

/// What a package manager needs: CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID and SETUID.
/// None of them lets root trace the agent or lift a limit.
const ROOT_CAPABILITIES: [libc::c_ulong; 7] = [0, 1, 3, 4, 5, 6, 7];

/// All that a child needs to confine itself, made before the fork.
pub struct Confinement {
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
    allow_root: bool,
    max_processes: u64,
}

impl Confinement {
    pub fn new(Profile { user, allow_root, max_processes }: &Profile) -> Result<Self> {
        ensure!(*allow_root || user.uid != 0, "the Restricted profile does not permit root");
        Ok(Self {
            uid: user.uid.into(),
            gid: user.gid.into(),
            groups: user.groups.iter().copied().map(Gid::from).collect(),
            allow_root: *allow_root,
            max_processes: (*max_processes).into(),
        })
    }

    /// Completes what [`confine_thread`] began. It allocates nothing, so it may run between fork and exec.
    pub fn enter(&self) -> io::Result<()> {
        setrlimit(Resource::RLIMIT_NOFILE, OPEN_FILES.0, OPEN_FILES.1)?;
        setrlimit(Resource::RLIMIT_NPROC, self.max_processes, self.max_processes)?;
        if !self.allow_root {
            nix::sys::prctl::set_no_new_privs()?;
            drop_from_bounding_set(ROOT_CAPABILITIES.into_iter())?;
        }
        setgroups(&self.groups)?;
        setresgid(self.gid, self.gid, self.gid)?;
        // Leaving uid 0 clears the other sets. For root, exec cuts them down to the bounding set.
        Ok(setresuid(self.uid, self.uid, self.uid)?)
    }
}

/// Puts the calling thread, and all that it forks, under the restrictions that hold even for root.
pub fn confine_thread(filters: &[BpfProgram]) -> io::Result<()> {
    // It is still privileged, which is what lets a filter in without no_new_privs.
    filters.iter().try_for_each(install_filter)?;
    Ok(drop_from_bounding_set(
        (0..u64::BITS.into()).filter(|capability| !ROOT_CAPABILITIES.contains(capability)),
    )?)
}

/// seccompiler's own installer always sets no_new_privs.
#[allow(unsafe_code)]
pub fn install_filter(filter: &BpfProgram) -> nix::Result<()> {
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut().cast() };
    // SAFETY: both crates' instructions have the kernel's layout, and the kernel only reads `len` of them.
    Errno::result(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &program) })
        .map(drop)
}

#[allow(unsafe_code)]
fn drop_from_bounding_set(ascending: impl Iterator<Item = libc::c_ulong>) -> nix::Result<()> {
    for capability in ascending {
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
