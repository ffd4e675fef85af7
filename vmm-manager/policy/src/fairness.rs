//! Decides which of the fleet's queued tasks a node takes next. Tenants take turns as in one host's queue.

use std::collections::BTreeMap;
use std::time::Duration;

use embercell_types::node::Report;
use embercell_types::tenancy::Quotas;
use uuid::Uuid;

use crate::Shape;
use crate::resources::Resources;

/// The most tasks in one claim. It bounds how far a tenant can get ahead of its turn at one node.
const MAX_CLAIM: u32 = 16;
/// Bounds the work of sizing a claim.
const MAX_TURNS_AHEAD: u64 = 64;

/// A host's free CPUs, memory and disk.
#[derive(Debug, Clone, Copy)]
pub struct Availability {
    pub now: Resources,
    /// What will be free once the host's tasks have ended. Long-lived sandboxes keep their resources.
    pub in_time: Resources,
}

/// The oldest task of a line. A line is one tenant's queued tasks of one shape.
#[derive(Debug, Clone)]
pub struct Head {
    pub task: Uuid,
    pub tenant: String,
    pub line: String,
    pub shape: Shape,
    /// For this long, only a node with a warm pool for its shape may take the task.
    pub reserved_for: Duration,
    /// This field and the following ones describe the tenant.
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
    /// The task alone exceeds its tenant's quotas, so waiting would never help.
    End(Uuid),
    /// If the next task is reserved for nodes with a warm pool, this is how long that lasts.
    Wait(Option<Duration>),
}

/// `usual` are the quotas of a tenant that has none of its own.
pub fn choose<'a>(
    heads: &'a [Head],
    usual: Quotas,
    report: &Report,
    availability: Availability,
    is_warm: impl Fn(&Shape) -> bool,
) -> Choice<'a> {
    let mut firsts = BTreeMap::<&str, Contender>::new();
    for head in heads {
        let allowed = Resources::allowed_by(&head.quotas.or(usual));
        if !allowed.holds(need(head)) {
            return Choice::End(head.task);
        }
        let runtime = report.runtime_for(head.shape.tier(), Some(head.shape.runtime()));
        let Some(runtime) = runtime.filter(|_| availability.in_time.holds(need(head))) else { continue };
        let other = firsts.get_mut(head.tenant.as_str());
        let has_other_lines = other.is_some();
        match other {
            Some(older) if older.head.task < head.task => older.has_other_lines = true,
            _ => {
                let is_warm = is_warm(&head.shape.clone().strengthened(runtime));
                let Head { held, last_served, .. } = *head;
                firsts.insert(
                    &head.tenant,
                    Contender { head, is_warm, has_other_lines, allowed, held, last_served },
                );
            }
        }
    }
    let mut contenders = Vec::from_iter(firsts.into_values());
    let Some(&mut Contender { head, is_warm, allowed, has_other_lines, .. }) = next_in_turn(&mut contenders)
    else {
        return Choice::Wait(None);
    };
    // Nobody overtakes the tenant whose turn it is, so small tasks cannot starve a large one.
    if !is_warm && !head.reserved_for.is_zero() {
        return Choice::Wait(Some(head.reserved_for));
    }
    // The line's second task may be younger than the head of another line, which must then go first.
    let cap = if has_other_lines { 1 } else { MAX_CLAIM };
    match share_of(&head.tenant, contenders, availability.now, cap) {
        0 => Choice::Wait(None),
        most => Choice::Take(Claim { line: &head.line, allowed, is_warm, most }),
    }
}

fn need(head: &Head) -> Resources {
    Resources::for_one(head.shape.size())
}

/// A tenant, with its oldest task that this node could run.
struct Contender<'a> {
    head: &'a Head,
    is_warm: bool,
    has_other_lines: bool,
    allowed: Resources,
    held: Resources,
    last_served: u64,
}

/// Skips the tenants that are at their quotas.
fn next_in_turn<'a, 'b>(contenders: &'b mut [Contender<'a>]) -> Option<&'b mut Contender<'a>> {
    let within_quotas = contenders.iter_mut().filter(|one| one.allowed.holds(one.held.plus(need(one.head))));
    within_quotas.min_by_key(|one| rank(one.held, one.last_served))
}

/// How many tasks `tenant` would get, up to `cap`, if the node filled `free` with one task at a time. Every tenant is
/// assumed to have more tasks like its first, so the others' shares of `free` are left for them.
fn share_of(tenant: &str, mut contenders: Vec<Contender>, mut free: Resources, cap: u32) -> u32 {
    let latest = contenders.iter().map(|one| one.last_served).max().unwrap_or(0);
    let mut share = 0;
    for turn in 1..=MAX_TURNS_AHEAD {
        let Some(next) = next_in_turn(&mut contenders) else { break };
        let is_left_to_warm_nodes = !next.is_warm && !next.head.reserved_for.is_zero();
        if share == cap || is_left_to_warm_nodes || !free.holds(need(next.head)) {
            break;
        }
        free = free.minus(need(next.head));
        next.held = next.held.plus(need(next.head));
        next.last_served = latest.saturating_add(turn);
        share += u32::from(next.head.tenant == tenant);
    }
    share
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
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

    /// The line and the size of the claim of a cold node that has `cpus` free.
    fn claim(heads: &[Head], cpus: u64) -> Option<(String, u32)> {
        let report =
            serde_json::from_value(json!({"tiers": [{"tier": "untrusted", "runtime": "gvisor"}]})).unwrap();
        let in_time = Resources::allowed_by(&Quotas::default());
        let availability = Availability { now: Resources { cpus, ..in_time }, in_time };
        match choose(heads, Quotas::default(), &report, availability, |_| false) {
            Choice::Take(claim) => Some((claim.line.into(), claim.most)),
            _ => None,
        }
    }

    #[test]
    fn a_claim_is_the_tenants_share_of_the_free_capacity() {
        let most = |heads: &[Head], cpus| claim(heads, cpus).unwrap().1;
        let first = head(1, "a", "gvisor", 2);
        let other = head(2, "b", "gvisor", 2);
        assert_eq!([7, 1000].map(|cpus| most(std::slice::from_ref(&first), cpus)), [3, MAX_CLAIM]);
        assert_eq!(most(&[first.clone(), other.clone()], 16), 4);
        assert_eq!(most(&[first.clone(), Head { reserved_for: Duration::from_secs(1), ..other }], 16), 1);
        assert_eq!(most(&[Head { quotas: Quotas { cpus: Some(5), ..Quotas::default() }, ..first }], 16), 2);
    }

    #[test]
    fn a_tenant_with_several_lines_gets_one_task_at_a_time() {
        for numbers in [[1, 2], [2, 1]] {
            assert_eq!(
                claim(&numbers.map(|number| head(number, "a", "gvisor", 1)), 16),
                Some(("1".into(), 1))
            );
        }
    }

    /// What each tenant holds once the node has claimed all it can, with at most `cap` tasks in a claim.
    fn fill(mut heads: Vec<Head>, mut cpus: u64, cap: u32) -> Vec<Resources> {
        let mut turn = 100;
        while let Some((line, most)) = claim(&heads, cpus) {
            let head = heads.iter_mut().find(|head| head.line == line).unwrap();
            for _ in 0..most.min(cap) {
                cpus = cpus.checked_sub(need(head).cpus).unwrap();
                head.held = head.held.plus(need(head));
                assert!(Resources::allowed_by(&head.quotas).holds(head.held));
            }
            turn += 1;
            head.last_served = turn;
        }
        heads.iter().map(|head| head.held).collect()
    }

    proptest! {
        /// Only ties can go another way, which moves one task.
        #[test]
        fn batches_share_a_node_as_single_claims_do(
            tenants in prop::collection::vec((0..20u64, prop::option::of(1..20u32)), 1..6),
            cpus in 0..100u64,
        ) {
            let heads = Vec::from_iter((0..).zip(tenants).map(|(number, (held, running_tasks))| Head {
                held: Resources { cpus: held, ..Resources::default() },
                quotas: Quotas { running_tasks, ..Quotas::default() },
                ..head(number, &number.to_string(), "gvisor", 1)
            }));
            for (batched, single) in fill(heads.clone(), cpus, u32::MAX).iter().zip(fill(heads, cpus, 1)) {
                prop_assert!(batched.tasks.abs_diff(single.tasks) <= 1);
            }
        }
    }
}
