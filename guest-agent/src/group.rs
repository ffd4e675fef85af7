//! A process together with all that descends from it.

use std::fs::File;
use std::io;
use std::rc::Rc;

use embercell_protocol::message::{ProcessId, Program};

use crate::boot::Kernel;
use crate::cgroup::Cgroup;
use crate::reaper::Reaper;

pub enum Group {
    Cgroup(Cgroup),
    /// With no cgroups to tell descendants apart, the group is every process in the sandbox.
    Everyone(Rc<Reaper>),
}

impl Group {
    pub fn create(id: ProcessId, program: &Program, kernel: Kernel, reaper: &Rc<Reaper>) -> io::Result<Self> {
        match (kernel, program) {
            (Kernel::Gvisor, _) => Ok(Self::Everyone(Rc::clone(reaper))),
            (Kernel::Linux, Program::Command { .. }) => Cgroup::for_command(id).map(Self::Cgroup),
            (Kernel::Linux, Program::WriteFiles | Program::ReadFiles | Program::ExportRoot) => {
                Cgroup::for_helper(id).map(Self::Cgroup)
            }
        }
    }

    /// A process joins the group by writing `0` to this file, if there is one.
    pub fn entrance(&self) -> io::Result<Option<File>> {
        match self {
            Self::Cgroup(cgroup) => cgroup.entrance().map(Some),
            Self::Everyone(_) => Ok(None),
        }
    }

    /// Under gVisor it is the host's kernel that kills, and the host that knows.
    pub fn saw_oom_kill(&self) -> bool {
        matches!(self, Self::Cgroup(cgroup) if cgroup.saw_oom_kill())
    }

    /// Returns once every member is gone.
    pub async fn kill(&self) -> io::Result<()> {
        match self {
            Self::Cgroup(cgroup) => cgroup.kill().await?,
            Self::Everyone(reaper) => reaper.kill_all().await,
        }
        Ok(())
    }
}
