//! Decides which of the fleet's queued tasks a node takes next. The turns are those of one host's queue.

use std::collections::BTreeMap;
use std::time::Duration;

use embercell_types::node::Report;
use embercell_types::tenancy::Quotas;
use uuid::Uuid;

use crate::Shape;
use crate::resources::Resources;

/// A host's room.
#[derive(Debug, Clone, Copy)]
pub struct Availability {
    pub now: Resources,
    /// Once its tasks have ended. Long-lived sandboxes keep theirs.
    pub in_time: Resources,
}

/// The first of one tenant's queued tasks of one shape.
#[derive(Debug, Clone)]
pub struct Head {
    pub task: Uuid,
    pub tenant: String,
    pub line: String,
    pub shape: Shape,
    /// For this long, it is only for a node that is warm for it.
    pub reserved_for: Duration,
    /// The rest is the tenant's.
    pub quotas: Quotas,
    pub held: Resources,
    pub last_served: u64,
}

pub struct Claim<'a> {
    pub line: &'a str,
    pub allowed: Resources,
    pub is_warm: bool,
    /// How many tasks the node takes at most.
    pub most: u32,
}

/// Orders the tenants that wait: the one that holds the fewest CPUs is first, and among equals the one that was
/// served longest ago.
pub fn rank(held: Resources, last_served: u64) -> impl Ord {
    (held.cpus, last_served)
}

pub enum Choice<'a> {
    Take(Claim<'a>),
    /// It is beyond its tenant's quotas, so waiting would never help.
    End(Uuid),
    /// With the time after which a task that is kept for warmer nodes is free for this one.
    Wait(Option<Duration>),
}

/// `usual` are the quotas of a tenant that has none of its own.
pub fn choose<'a>(
    heads: &'a [Head],
    usual: Quotas,
    report: &Report,
    room: Availability,
    is_warm: impl Fn(&Shape) -> bool,
) -> Choice<'a> {
    let allowed = |head: &Head| Resources::allowed_by(&head.quotas.or(usual));
    let need = |head: &Head| Resources::for_one(head.shape.size());
    let mut firsts = BTreeMap::<&str, (&Head, bool)>::new();
    for head in heads {
        if !allowed(head).holds(need(head)) {
            return Choice::End(head.task);
        }
        let runtime = report.runtime_for(head.shape.tier(), Some(head.shape.runtime()));
        let Some(runtime) = runtime.filter(|_| room.in_time.holds(need(head))) else { continue };
        let is_warm = is_warm(&head.shape.clone().strengthened(runtime));
        if firsts.get(head.tenant.as_str()).is_none_or(|(first, _)| head.task < first.task) {
            firsts.insert(&head.tenant, (head, is_warm));
        }
    }
    let within_quotas =
        firsts.into_values().filter(|(head, _)| allowed(head).holds(head.held.plus(need(head))));
    match within_quotas.min_by_key(|(head, _)| rank(head.held, head.last_served)) {
        // Nobody overtakes the tenant whose turn it is, so small tasks cannot starve a large one.
        Some((head, false)) if !head.reserved_for.is_zero() => Choice::Wait(Some(head.reserved_for)),
        Some((head, is_warm)) if room.now.holds(need(head)) => {
            Choice::Take(Claim { line: &head.line, allowed: allowed(head), is_warm, most: 1 })
        }
        _ => Choice::Wait(None),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Its line is named after its number, which also gives its age.
    fn head(number: u128, tenant: &str, runtime: &str, cpus: u32) -> Head {
        let shape = json!({
            "tier": "untrusted", "runtime": runtime, "image_digest": format!("sha256:{}", "0".repeat(64)),
            "size": {"cpus": cpus, "memory_mib": 1, "disk_mib": 1}, "max_processes": 1,
            "disk_rate": {"bytes_per_second": 1, "operations_per_second": 1},
        });
        Head {
            task: Uuid::from_u128(number),
            tenant: tenant.into(),
            line: number.to_string(),
            shape: serde_json::from_value(shape).unwrap(),
            reserved_for: Duration::ZERO,
            quotas: Quotas::default(),
            held: Resources::default(),
            last_served: 0,
        }
    }

    /// On a node with 2 of its 4 CPUs free.
    fn chosen(heads: &[Head], tier: &str, runtime: &str, is_warm: bool) -> String {
        let report = serde_json::from_value(json!({"tiers": [{"tier": tier, "runtime": runtime}]})).unwrap();
        let [now, in_time] = [2, 4].map(|cpus| Resources { tasks: 9, cpus, memory_mib: 9, disk_mib: 9 });
        match choose(heads, Quotas::default(), &report, Availability { now, in_time }, |_| is_warm) {
            Choice::Take(claim) => claim.line.into(),
            Choice::End(task) => format!("end {}", task.as_u128()),
            Choice::Wait(time) => format!("wait {time:?}"),
        }
    }

    fn on_gvisor(heads: &[Head]) -> String {
        chosen(heads, "untrusted", "gvisor", false)
    }

    #[test]
    fn a_task_goes_to_no_node_that_is_weaker_or_has_not_proved_its_tier() {
        let (strong, weak) = ([head(1, "a", "firecracker", 1)], [head(2, "a", "gvisor", 1)]);
        assert_eq!(on_gvisor(&strong), "wait None");
        assert_eq!(chosen(&weak, "standard", "firecracker", true), "wait None");
        assert_eq!(
            [&strong, &weak].map(|heads| chosen(heads, "untrusted", "firecracker", false)),
            ["1", "2"]
        );
        assert_eq!(on_gvisor(&[strong, weak].concat()), "2");
    }

    #[test]
    fn the_tenant_that_holds_least_is_next_and_its_tasks_go_in_order() {
        let busy = Head { held: Resources { cpus: 1, ..Resources::default() }, ..head(1, "a", "gvisor", 1) };
        let served = Head { last_served: 7, ..head(2, "b", "gvisor", 1) };
        assert_eq!(on_gvisor(&[busy.clone(), served.clone()]), "2");
        assert_eq!(on_gvisor(&[busy, served, head(4, "c", "gvisor", 1), head(3, "c", "gvisor", 2)]), "3");
    }

    #[test]
    fn a_large_task_is_overtaken_only_where_it_could_never_fit() {
        let small = Head { last_served: 1, ..head(2, "b", "gvisor", 1) };
        assert_eq!(
            [3, 5].map(|cpus| on_gvisor(&[head(1, "a", "gvisor", cpus), small.clone()])),
            ["wait None", "2"]
        );
    }

    #[test]
    fn a_tenant_at_its_quota_holds_nobody_up_and_what_is_beyond_it_ends() {
        let quotas = Quotas { cpus: Some(1), ..Quotas::default() };
        let full =
            Head { quotas, held: Resources { cpus: 1, ..Resources::default() }, ..head(1, "a", "gvisor", 1) };
        let other =
            Head { held: Resources { cpus: 50, ..Resources::default() }, ..head(2, "b", "gvisor", 1) };
        assert_eq!(on_gvisor(&[full, other]), "2");
        assert_eq!(on_gvisor(&[Head { quotas, ..head(1, "a", "gvisor", 2) }]), "end 1");
    }

    #[test]
    fn a_cold_node_leaves_a_task_to_the_warm_ones_for_a_while() {
        // The warm ones may have no room after all, so its turn is kept for it.
        let heads = [
            Head { reserved_for: Duration::from_millis(9), ..head(1, "a", "gvisor", 1) },
            Head { last_served: 1, ..head(2, "b", "gvisor", 1) },
        ];
        assert_eq!(
            [true, false].map(|is_warm| chosen(&heads, "untrusted", "gvisor", is_warm)),
            ["1", "wait Some(9ms)"]
        );
    }
}
