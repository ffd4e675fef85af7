//! A pseudo-terminal in place of a process's pipes.

use std::io;
use std::os::fd::OwnedFd;

use embercell_protocol::message::{Credentials, Window};
use rustix::fs::{Mode, OFlags};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::net::unix::pipe;

use crate::stdio::Pipes;

/// What ends the input of a terminal, which cannot be closed one way.
pub const END_OF_INPUT: u8 = 4;

/// Dropping it, and its pipes, hangs up.
pub struct Terminal(OwnedFd);

impl Terminal {
    /// Also returns the agent's ends and the child's.
    pub fn open(user: &Credentials, window: Window) -> io::Result<(Self, Pipes, [OwnedFd; 3])> {
        let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
        unlockpt(&master)?;
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let slave = rustix::fs::open(ptsname(&master, Vec::new())?, flags, Mode::empty())?;
        std::os::unix::fs::fchown(&slave, Some(user.uid), None)?;
        rustix::io::ioctl_fionbio(&master, true)?;
        let pipes = Pipes {
            stdin: pipe::Sender::from_owned_fd_unchecked(master.try_clone()?)?,
            stdout: pipe::Receiver::from_owned_fd_unchecked(master.try_clone()?)?,
            stderr: None,
        };
        let terminal = Self(master);
        terminal.resize(window)?;
        Ok((terminal, pipes, [slave.try_clone()?, slave.try_clone()?, slave]))
    }

    pub fn resize(&self, Window { rows, columns }: Window) -> io::Result<()> {
        Ok(tcsetwinsize(&self.0, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })?)
    }
}
