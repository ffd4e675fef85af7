//! CPUs, memory and disk, as the queue counts them.

use embercell_types::record::{Amounts, Size};
use embercell_types::tenancy::Quotas;

/// An amount of the host's resources, and a number of tasks.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Resources {
    pub tasks: u64,
    pub cpus: u64,
    pub memory_mib: u64,
    pub disk_mib: u64,
}

/// Whether a tenant may queue one more task, when `own` of the `all` queued tasks are its own. For every ten
/// tasks that it has queued, it must leave one slot free, so that its backlog cannot shut others out. A
/// tenant with a queue quota is limited by that instead.
pub fn may_enqueue(capacity: u32, all: u64, own: u64, has_quota: bool) -> bool {
    let left_for_others = if has_quota { 0 } else { (own + 1) / 10 };
    all + 1 + left_for_others <= capacity.into()
}

impl Resources {
    pub fn for_one(Size { cpus, memory_mib, disk_mib }: Size) -> Self {
        Self { tasks: 1, cpus: cpus.into(), memory_mib: memory_mib.into(), disk_mib: disk_mib.into() }
    }

    pub fn allowed_by(quotas: &Quotas) -> Self {
        let most = |quota: Option<u32>| quota.map_or(u64::MAX, u64::from);
        Self {
            tasks: most(quotas.running_tasks),
            cpus: most(quotas.cpus),
            memory_mib: most(quotas.memory_mib),
            disk_mib: u64::MAX,
        }
    }

    fn combine(self, other: Self, operation: fn(u64, u64) -> u64) -> Self {
        Self {
            tasks: operation(self.tasks, other.tasks),
            cpus: operation(self.cpus, other.cpus),
            memory_mib: operation(self.memory_mib, other.memory_mib),
            disk_mib: operation(self.disk_mib, other.disk_mib),
        }
    }

    pub fn holds(self, other: Self) -> bool {
        self.combine(other, u64::min) == other
    }

    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    pub fn minus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }
}

impl From<Resources> for Amounts {
    fn from(Resources { cpus, memory_mib, disk_mib, .. }: Resources) -> Self {
        Self { cpus, memory_mib, disk_mib }
    }
}

impl From<Amounts> for Resources {
    fn from(Amounts { cpus, memory_mib, disk_mib }: Amounts) -> Self {
        Self { tasks: u64::MAX, cpus, memory_mib, disk_mib }
    }
}
