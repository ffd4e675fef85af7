//! The signals that end an emergency stop. They leave job control as it was.

use std::collections::BTreeSet;
use std::time::Instant;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::candidates::{Candidate, State, candidates};
use super::suspended::{Suspension, end_false_stop, suspension_of};
use super::thresholds::SLOW;
use crate::reaper::{ALL_PROCESSES, Reaper};

#[derive(Default)]
pub struct Resumption {
    /// The targets that still need a SIGCONT, which is sent from the end of the list. As for `kill`, a negative
    /// number is a process group.
    to_resume: Vec<Pid>,
    /// These had a SIGTSTP pending, as after Ctrl-Z. SIGCONT discards that, so they get it again.
    to_suspend: Vec<Pid>,
    /// A SIGCONT may have left any of these falsely stopped: see [`end_false_stop`].
    to_check: BTreeSet<Pid>,
}

impl Resumption {
    pub fn choose_signals(&mut self, was_repeated: bool, reaper: &Reaper) {
        let mut suspended = Vec::new();
        let mut others = Vec::new();
        for process in candidates().collect::<Vec<_>>() {
            // What an earlier stop has not yet resumed would look suspended.
            let is_stopped = process.state == State::Stopped && !covers(&self.to_resume, &process);
            self.to_check.insert(process.pid);
            match is_stopped.then(|| suspension_of(process.pid, was_repeated, reaper)).flatten() {
                Some(Suspension::Done) => suspended.push(process),
                Some(Suspension::Pending) => {
                    self.to_suspend.push(process.pid);
                    others.push(process);
                }
                None => others.push(process),
            }
        }
        self.to_resume = targets(&others, &suspended);
    }

    /// Sends the signals. If that takes long, it leaves the rest for the next call.
    pub fn send_signals(&mut self) {
        let began = Instant::now();
        for (targets, signal) in
            [(&mut self.to_resume, Signal::SIGCONT), (&mut self.to_suspend, Signal::SIGTSTP)]
        {
            while let Some(target) = targets.pop() {
                let _ = kill(target, signal);
                if began.elapsed() > SLOW {
                    return;
                }
            }
        }
    }

    /// Call it after [`Self::send_signals`]. If it takes long, it leaves the rest for the next call.
    pub fn end_false_stops(&mut self, reaper: &Reaper) {
        if !self.to_resume.is_empty() {
            return;
        }
        let began = Instant::now();
        let is_ready = |pid: &Pid| began.elapsed() < SLOW && !reaper.awaits_trap(*pid);
        for process in self.to_check.extract_if(.., is_ready).filter_map(Candidate::read) {
            if process.state == State::Stopped {
                let _ = end_false_stop(process.pid, reaper);
            }
        }
    }
}

fn covers(targets: &[Pid], process: &Candidate) -> bool {
    targets.contains(&process.pid) || process.whole_group().is_some_and(|group| targets.contains(&group))
}

/// Covers all but the suspended in few signals, since each makes the next slower. They are in the order of their
/// age, so that a shell wakes after its jobs and does not see them stopped.
fn targets(others: &[Candidate], suspended: &[Candidate]) -> Vec<Pid> {
    if suspended.is_empty() {
        return vec![ALL_PROCESSES];
    }
    let split_groups: BTreeSet<i32> = suspended.iter().map(|process| process.group).collect();
    let target = |process: &Candidate| {
        process.whole_group().filter(|_| !split_groups.contains(&process.group)).unwrap_or(process.pid)
    };
    let mut targets: Vec<Pid> = others.iter().map(target).collect();
    targets.sort_by_key(|target| (target.as_raw().abs(), *target));
    targets.dedup();
    targets
}

#[cfg(test)]
mod tests {
    use super::*;

    fn targets_without(suspended: i32) -> Vec<i32> {
        let process = |(pid, group)| Candidate { group, ..Candidate::example(pid, 1) };
        let all = [(9, 7), (2, 2), (3, 2), (4, 4), (5, 4), (6, 1), (7, 7)].map(process).into_iter();
        let (suspended, others): (Vec<_>, Vec<_>) =
            all.partition(|process| process.pid.as_raw() == suspended);
        targets(&others, &suspended).into_iter().map(Pid::as_raw).collect()
    }

    #[test]
    fn all_but_the_suspended_are_resumed_and_whole_groups_at_once() {
        assert_eq!(targets_without(5), [-2, 4, 6, -7]);
        assert_eq!(targets_without(100), [-1]);
    }

    #[test]
    fn a_process_is_covered_by_its_own_signal_or_its_groups() {
        let targets = [-2, 4].map(Pid::from_raw);
        let is_covered = |(pid, group)| covers(&targets, &Candidate { group, ..Candidate::example(pid, 1) });
        assert_eq!([(3, 2), (4, 4), (5, 4)].map(is_covered), [true, true, false]);
    }
}
