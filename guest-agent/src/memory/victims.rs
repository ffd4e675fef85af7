//! Kills the largest processes, as Linux does, but kills no more while the victims' memory is still coming free.
//!
//! A process dies only when its system call returns, and gVisor gives its memory back to the host some time later.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::candidates::Candidate;
use super::stop::EmergencyStop;
use super::thresholds::STEP_BYTES;
use crate::processes::Processes;

/// If the use falls by less than a step in this long, no more memory is coming free.
const SETTLING_TIME: Duration = Duration::from_millis(500);
/// It also takes this many readings, because on a busy host gVisor may hardly have run in that time.
const SETTLING_READINGS: u32 = 10;
/// On a busy host, a process that has exited can keep all of its memory for longer than [`SETTLING_TIME`].
/// So small processes die only after this long, unless the use goes on growing.
const WAIT_BEFORE_SMALL_VICTIMS: Duration = Duration::from_secs(5);
/// The victims that were not looked at in this time are left for later, so that the next reading is not held up.
const LONGEST_CHECK: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Victims {
    soft_limit: u64,
    hard_limit: u64,
    /// Killed, and not yet gone.
    pids: Vec<Pid>,
    /// What the victims held, less what has come free since.
    pending_bytes: u64,
    last_used: u64,
    settling: Option<Settling>,
    /// How many rounds of kills in a row have left the sandbox over the hard limit.
    failed_rounds: u32,
}

/// The time since the use last fell by a step.
struct Settling {
    since: Instant,
    most_used: u64,
    readings: u32,
    /// `most_used` when it had settled. Earlier growth may have come from a process that has exited since.
    used_once_settled: Option<u64>,
}

impl Settling {
    fn new(used: u64) -> Self {
        Self { since: Instant::now(), most_used: used, readings: 0, used_once_settled: None }
    }

    fn after_reading(mut self, used: u64) -> Self {
        self.most_used = self.most_used.max(used);
        self.readings = self.readings.saturating_add(1);
        self.used_once_settled = self.used_once_settled.or(self.is_over().then_some(self.most_used));
        self
    }

    fn is_over(&self) -> bool {
        self.readings >= SETTLING_READINGS && self.since.elapsed() >= SETTLING_TIME
    }

    fn allows_small_victims(&self) -> bool {
        let is_growing = self.used_once_settled.is_some_and(|used| self.most_used >= used + STEP_BYTES);
        is_growing || self.since.elapsed() >= WAIT_BEFORE_SMALL_VICTIMS
    }
}

impl Victims {
    pub fn new(soft_limit: u64, hard_limit: u64) -> Self {
        Self { soft_limit, hard_limit, ..Self::default() }
    }

    pub fn take_reading(&mut self, used: u64, threshold: u64) {
        let freed = std::mem::replace(&mut self.last_used, used).saturating_sub(used);
        let holds_memory = |pid| Candidate::read(pid).is_some_and(|victim| victim.resident_bytes > 0);
        let began = Instant::now();
        self.pids.retain(|pid| began.elapsed() > LONGEST_CHECK || holds_memory(*pid));
        let is_waiting = self.pids.is_empty() && (self.pending_bytes > 0 || used > threshold);
        self.settling = match self.settling.take() {
            _ if !is_waiting => None,
            Some(so_far) if used + STEP_BYTES > so_far.most_used => Some(so_far.after_reading(used)),
            _ => Some(Settling::new(used)),
        };
        if self.pending_bytes > 0 && (self.has_settled() || freed >= self.pending_bytes) {
            // The live processes were not listed meanwhile, and a large one may have come and gone. So the wait
            // begins again.
            self.failed_rounds = self.failed_rounds.saturating_add(self.has_settled().into());
            (self.pending_bytes, self.settling) = (0, None);
        }
        self.pending_bytes = self.pending_bytes.saturating_sub(freed);
        if used <= self.hard_limit {
            self.failed_rounds = 0;
        }
    }

    /// Call it when no process is left, because no readings are taken until the next one starts.
    pub fn stop_waiting(&mut self) {
        self.settling = None;
    }

    /// What will be in use once the victims' memory is free. `used` may be newer than the last reading.
    pub fn deduct_from(&self, used: u64) -> u64 {
        let freed = self.last_used.saturating_sub(used);
        used.saturating_sub(self.pending_bytes.saturating_sub(freed))
    }

    fn has_settled(&self) -> bool {
        self.settling.as_ref().is_some_and(Settling::is_over)
    }

    /// Returns false if it is too early to tell whether any process must die.
    pub fn kill(
        &mut self,
        used: u64,
        alive: Vec<Candidate>,
        processes: &Processes,
        stop: &EmergencyStop,
    ) -> bool {
        let takes_group =
            |victim: &Candidate| victim.whole_group().is_some() && stop.could_be_undone_by_death_of(victim);
        let Some(chosen) = self.choose(used, alive, takes_group) else { return false };
        for victim in chosen {
            processes.blame_memory_for(victim.pid);
            if let Some(group) = victim.whole_group().filter(|_| takes_group(&victim)) {
                let _ = kill(group, Signal::SIGKILL);
            }
            let _ = kill(victim.pid, Signal::SIGKILL);
        }
        true
    }

    /// Below the hard limit it takes one process, and above it as many as make up the difference.
    ///
    /// If a victim `takes_group` along, the other members count as victims, and are not returned.
    fn choose(
        &mut self,
        used: u64,
        mut alive: Vec<Candidate>,
        takes_group: impl Fn(&Candidate) -> bool,
    ) -> Option<Vec<Candidate>> {
        alive.retain(|process| process.resident_bytes > 0 && !self.pids.contains(&process.pid));
        alive.sort_by_key(|process| Reverse(process.resident_bytes));
        // Forked processes each count the pages that they share, so a kill can free far less than it promised.
        let factor = 4_u64.saturating_pow(self.failed_rounds);
        let mut wanted = used.saturating_sub(self.hard_limit).saturating_mul(factor).max(1);
        // If the live processes hold little, the memory may be that of a process which has just exited.
        let held: u64 = alive.iter().map(|process| process.resident_bytes).sum();
        let surely_held = held.saturating_sub(self.soft_limit / 2);
        let may_be_small = self.settling.as_ref().is_some_and(Settling::allows_small_victims);
        if self.has_settled() && (surely_held > 0 || may_be_small) {
            (self.settling, self.failed_rounds) = (None, self.failed_rounds.saturating_add(1));
        } else {
            wanted = wanted.min(surely_held);
        }
        if wanted == 0 {
            return None;
        }
        // Much smaller ones are left for another round, which may not be needed.
        let least = alive.first().map_or(0, |largest| largest.resident_bytes / 4);
        let mut chosen = Vec::new();
        while wanted > 0 && alive.first().is_some_and(|largest| largest.resident_bytes >= least) {
            let victim = alive.remove(0);
            let group = takes_group(&victim).then_some(victim.group);
            let members: Vec<Candidate> = alive.extract_if(.., |other| Some(other.group) == group).collect();
            for process in members.iter().chain([&victim]) {
                self.pids.push(process.pid);
                self.pending_bytes += process.resident_bytes;
                wanted = wanted.saturating_sub(process.resident_bytes);
            }
            self.settling = None;
            chosen.push(victim);
        }
        Some(chosen)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::thresholds::MIB;

    fn steady_for(time: Duration, used: u64) -> Option<Settling> {
        Some(Settling { since: Instant::now() - time, readings: SETTLING_READINGS, ..Settling::new(used) })
    }

    fn round(victims: &mut Victims, has_settled: bool, used_mib: u64, sizes_mib: &[u64]) -> Option<usize> {
        victims.settling = steady_for(SETTLING_TIME, used_mib * MIB).filter(|_| has_settled);
        count_chosen(victims, used_mib, sizes_mib)
    }

    /// How many processes of these sizes are chosen.
    fn count_chosen(victims: &mut Victims, used_mib: u64, sizes_mib: &[u64]) -> Option<usize> {
        victims.pids.clear();
        let process = |(pid, mib)| Candidate::example(pid, mib * MIB);
        victims
            .choose(used_mib * MIB, (2..).zip(sizes_mib.iter().copied()).map(process).collect(), |_| false)
            .map(|chosen| chosen.len())
    }

    fn victims() -> Victims {
        Victims::new(500 * MIB, 600 * MIB)
    }

    #[test]
    fn each_round_that_frees_too_little_is_followed_by_a_larger_one_that_spares_small_processes() {
        let mut victims = victims();
        let sizes = [[300; 20].as_slice(), &[5]].concat();
        let counts = [(); 4].map(|()| round(&mut victims, true, 900, &sizes));
        assert_eq!(counts, [1, 4, 16, 20].map(Some));
    }

    #[test]
    fn a_group_that_dies_with_its_victim_counts_and_so_spares_others() {
        let process = |(pid, group, mib)| Candidate { group, ..Candidate::example(pid, mib * MIB) };
        let alive = [(2, 2, 300), (3, 3, 200), (4, 2, 150), (5, 2, 150)].map(process).into();
        let chosen = victims().choose(1100 * MIB, alive, |_| true).unwrap();
        assert_eq!(chosen.iter().map(|victim| victim.pid.as_raw()).collect::<Vec<_>>(), [2]);
    }

    #[test]
    fn the_wait_for_a_victims_memory_does_not_count_against_small_processes() {
        let mut victims = victims();
        let used = 550 * MIB;
        victims.pending_bytes = 500 * MIB;
        victims.settling = steady_for(SETTLING_TIME, used);
        victims.take_reading(used, 500 * MIB);
        assert_eq!(victims.deduct_from(used), used);
        assert!(!victims.has_settled());
    }

    #[test]
    fn victims_that_freed_less_than_they_held_make_the_next_round_larger() {
        let mut victims = victims();
        let used = 900 * MIB;
        let sizes = [300; 20];
        assert_eq!(round(&mut victims, false, 900, &sizes), Some(1));
        victims.pids.clear();
        victims.settling = steady_for(SETTLING_TIME, used);
        victims.take_reading(used, 500 * MIB);
        assert_eq!(round(&mut victims, false, 900, &sizes), Some(4));
    }

    #[test]
    fn small_processes_die_only_once_no_more_memory_comes_free() {
        for used_mib in [550, 5000] {
            assert_eq!(round(&mut victims(), false, used_mib, &[20, 1]), None);
            assert_eq!(round(&mut victims(), true, used_mib, &[20, 1]), None);
            assert_eq!(round(&mut victims(), false, used_mib, &[520, 20]), Some(1));

            let mut victims = victims();
            victims.settling = steady_for(WAIT_BEFORE_SMALL_VICTIMS, used_mib * MIB);
            assert_eq!(count_chosen(&mut victims, used_mib, &[20, 1]), Some(1));
            assert_eq!(round(&mut victims, true, used_mib, &[1]), None);
        }
    }

    #[test]
    fn small_processes_get_no_long_wait_if_the_use_grows_after_it_has_settled() {
        let mut victims = victims();
        victims.settling = steady_for(SETTLING_TIME, 510 * MIB);
        let counts = [550, 550, 580].map(|used_mib| {
            victims.take_reading(used_mib * MIB, 500 * MIB);
            count_chosen(&mut victims, used_mib, &[20, 1])
        });
        assert_eq!(counts, [None, None, Some(1)]);
    }

    #[test]
    fn time_without_any_process_does_not_count_as_waiting() {
        let mut victims = victims();
        victims.settling = steady_for(WAIT_BEFORE_SMALL_VICTIMS, 550 * MIB);
        victims.stop_waiting();
        victims.take_reading(550 * MIB, 500 * MIB);
        assert_eq!(count_chosen(&mut victims, 550, &[1]), None);
    }
}
