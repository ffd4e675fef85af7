//! Drops every privilege that the gateway does not need, before it reads a sandbox's first byte.

use std::collections::BTreeMap;
use std::io;

use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use nix::unistd::{chdir, chroot, setgroups, setresgid, setresuid};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    TargetArch,
};

use crate::wire::Settings;

/// The allowed system calls, for sockets, memory and time. None opens a file, starts a process, listens or
/// sends a signal.
const ALLOWED: &[libc::c_long] = &[
    libc::SYS_accept4,
    libc::SYS_bind,
    libc::SYS_brk,
    libc::SYS_clock_gettime,
    libc::SYS_clock_nanosleep,
    libc::SYS_close,
    libc::SYS_connect,
    libc::SYS_epoll_ctl,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_wait,
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_futex,
    libc::SYS_getpeername,
    libc::SYS_getrandom,
    libc::SYS_getsockname,
    libc::SYS_getsockopt,
    libc::SYS_gettid,
    libc::SYS_madvise,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_pipe2,
    libc::SYS_poll,
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_restart_syscall,
    libc::SYS_rseq,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_sched_getaffinity,
    libc::SYS_sched_yield,
    libc::SYS_sendmsg,
    libc::SYS_sendto,
    libc::SYS_set_robust_list,
    libc::SYS_setsockopt,
    libc::SYS_shutdown,
    libc::SYS_sigaltstack,
    libc::SYS_splice,
    libc::SYS_write,
    libc::SYS_writev,
];

/// Confines every thread of this process.
pub fn enter(Settings { uid, root, .. }: &Settings) -> io::Result<()> {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
    // No core dumps, because the gateway's memory holds secrets.
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    chroot(root)?;
    chdir("/")?;
    let user = (*uid).into();
    let group = (*uid).into();
    setgroups(&[])?;
    setresgid(group, group, group)?;
    setresuid(user, user, user)?;
    // A change of user resets these two.
    prctl::set_dumpable(false)?;
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    seccompiler::apply_filter_all_threads(&filter().map_err(io::Error::other)?).map_err(io::Error::other)
}

fn filter() -> Result<BpfProgram, seccompiler::BackendError> {
    let argument = |index, comparison, value: libc::c_int| {
        SeccompRule::new(vec![SeccompCondition::new(
            index,
            SeccompCmpArgLen::Dword,
            comparison,
            value as u64,
        )?])
    };
    let is = |index, value| argument(index, SeccompCmpOp::Eq, value);
    let not_executable = || argument(2, SeccompCmpOp::MaskedEq(libc::PROT_EXEC as u64), 0);
    let mut rules: BTreeMap<_, _> = ALLOWED.iter().map(|call| (*call, Vec::new())).collect();
    rules.extend([
        // No Unix sockets, because a chroot does not hide those with abstract names.
        (libc::SYS_socket, vec![is(0, libc::AF_INET)?, is(0, libc::AF_INET6)?]),
        (libc::SYS_mmap, vec![not_executable()?]),
        (libc::SYS_mprotect, vec![not_executable()?]),
        (libc::SYS_ioctl, vec![is(1, libc::FIONBIO as libc::c_int)?]),
        (libc::SYS_fcntl, vec![is(1, libc::F_GETFD)?, is(1, libc::F_GETFL)?]),
        (libc::SYS_prctl, vec![is(0, libc::PR_SET_NAME)?]),
    ]);
    let refuse = SeccompAction::Errno(libc::EPERM.cast_unsigned());
    SeccompFilter::new(rules, refuse, SeccompAction::Allow, TargetArch::x86_64)?.try_into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn under_the_filter_only_internet_sockets_open() {
        let attempts = || {
            seccompiler::apply_filter(&filter().unwrap()).unwrap();
            [
                std::net::UdpSocket::bind("127.0.0.1:0").is_ok(),
                std::net::TcpListener::bind("127.0.0.1:0").is_ok(),
                std::os::unix::net::UnixDatagram::unbound().is_ok(),
                std::fs::File::open("/dev/null").is_ok(),
                nix::sys::signal::kill(nix::unistd::Pid::from_raw(0), None).is_ok(),
                std::thread::Builder::new().spawn(|| ()).is_ok(),
            ]
        };
        assert_eq!(std::thread::spawn(attempts).join().unwrap(), [true, false, false, false, false, false]);
    }
}
