//! Turns measurements into figures, and prints them.

use std::io::{self, Write};
use std::time::Duration;

use embercell_types::record::{Runtime, Task};
use serde::Serialize;

use super::machine::Machine;
use crate::cli::table;

pub fn mib(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

/// Returns a percentile by nearest rank, with no outliers removed.
fn percentile(values: impl Iterator<Item = f64>, percent: usize) -> Option<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get((values.len() * percent).div_ceil(100).checked_sub(1)?).copied()
}

pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    percentile(values, 50)
}

pub struct Sample {
    total_ms: f64,
    /// Queued, start, run, and the rest.
    phases_ms: Option<[f64; 4]>,
}

impl From<Duration> for Sample {
    fn from(took: Duration) -> Self {
        Self { total_ms: took.as_secs_f64() * 1000.0, phases_ms: None }
    }
}

impl Sample {
    pub fn of_task(took: Duration, Task { timings, .. }: &Task) -> Self {
        let total_ms = Self::from(took).total_ms;
        let [queued, start, run] =
            [timings.queued_ms, timings.start_ms, timings.run_ms].map(Option::unwrap_or_default);
        Self { total_ms, phases_ms: Some([queued, start, run, total_ms - queued - start - run]) }
    }
}

#[derive(Default)]
pub struct Load {
    pub samples: Vec<Sample>,
    pub at_once: u32,
    pub per_second: f64,
}

/// The figures for one sandbox are medians.
#[derive(Default, Serialize)]
pub struct Idle {
    pub sandboxes: u32,
    pub private_mib: Option<f64>,
    pub charged_mib: Option<f64>,
    pub cpu_percent: f64,
    pub daemon_resident_mib: f64,
}

#[derive(Default)]
pub struct Measurements {
    pub warm: Vec<Sample>,
    pub warm_among_many: Vec<Sample>,
    pub miss: Vec<Sample>,
    pub cold: Vec<Sample>,
    pub burst: Load,
    pub sustained: Vec<Load>,
    pub bare_command: Vec<Sample>,
    pub bare_restore: Vec<Sample>,
    pub bare_loops: Vec<Load>,
    pub bare_private_mib: Vec<f64>,
    pub container: Vec<Sample>,
    pub live_command: Vec<Sample>,
    pub bare_round_trip: Vec<Sample>,
    pub fork: Vec<Sample>,
    pub bare_fork: Vec<Sample>,
    pub usual_pool: Idle,
    pub large_pool: Idle,
}

#[derive(Serialize)]
struct Case {
    name: &'static str,
    samples: usize,
    at_once: u32,
    p50_ms: Option<f64>,
    p99_ms: Option<f64>,
    queued_ms: Option<f64>,
    start_ms: Option<f64>,
    run_ms: Option<f64>,
    rest_ms: Option<f64>,
    per_second: Option<f64>,
}

impl Case {
    fn new(name: &'static str, samples: &[Sample]) -> Self {
        let [p50_ms, p99_ms] =
            [50, 99].map(|percent| percentile(samples.iter().map(|one| one.total_ms), percent));
        let [queued_ms, start_ms, run_ms, rest_ms] =
            [0, 1, 2, 3].map(|phase| median(samples.iter().filter_map(|one| Some(one.phases_ms?[phase]))));
        let samples = samples.len();
        let at_once = 1;
        let per_second = None;
        Self { name, samples, at_once, p50_ms, p99_ms, queued_ms, start_ms, run_ms, rest_ms, per_second }
    }

    /// The quickest of `loads`.
    fn under_load(name: &'static str, loads: &[Load]) -> Self {
        match loads.iter().max_by(|one, other| one.per_second.total_cmp(&other.per_second)) {
            Some(load) => Self {
                at_once: load.at_once,
                per_second: Some(load.per_second),
                ..Self::new(name, &load.samples)
            },
            None => Self::new(name, &[]),
        }
    }
}

#[derive(Serialize)]
struct Comparison {
    name: &'static str,
    /// Absent if its baseline could not be run.
    value: Option<f64>,
    at_least: Option<f64>,
    at_most: Option<f64>,
}

#[derive(Serialize)]
pub struct RuntimeReport {
    runtime: Runtime,
    cases: Vec<Case>,
    idle: [Idle; 2],
    comparisons: Vec<Comparison>,
}

impl Measurements {
    pub fn report(self, runtime: Runtime) -> RuntimeReport {
        let cases = [
            Case::new("warm", &self.warm),
            Case::new("warm_large_pool", &self.warm_among_many),
            Case::new("miss", &self.miss),
            Case::new("cold", &self.cold),
            Case::under_load("burst", &[self.burst]),
            Case::under_load("sustained", &self.sustained),
            Case::new("bare_command", &self.bare_command),
            Case::new("bare_restore", &self.bare_restore),
            Case::under_load("bare_loop", &self.bare_loops),
            Case::new("runc_run", &self.container),
        ];
        let sandboxes = [
            Case::new("live_command", &self.live_command),
            Case::new("bare_round_trip", &self.bare_round_trip),
            Case::new("fork", &self.fork),
            Case::new("bare_fork", &self.bare_fork),
        ];
        let [live_command, round_trip, fork, bare_fork] = &sandboxes;
        let [warm, among_many, miss, _, _, sustained, command, restore, bare_loop, container] = &cases;
        let usual = &self.usual_pool;
        let large = &self.large_pool;
        let daemons_share = (large.daemon_resident_mib - usual.daemon_resident_mib)
            / f64::from(large.sandboxes - usual.sandboxes);
        let ratio = |one: Option<f64>, other: Option<f64>| Some(one? / other?);
        let plain = |name, value| Comparison { name, value, at_least: None, at_most: None };
        let at_most = |name, value, bound| Comparison { at_most: Some(bound), ..plain(name, value) };
        let mut comparisons = match runtime {
            Runtime::Firecracker => vec![
                at_most("warm_to_bare_command", ratio(warm.p50_ms, command.p50_ms), 1.5),
                at_most("miss_to_bare_restore", ratio(miss.p50_ms, restore.p50_ms), 0.8),
                Comparison {
                    at_least: Some(0.9),
                    ..plain("sustained_rate_to_bare_loop", ratio(sustained.per_second, bare_loop.per_second))
                },
                at_most("idle_private_mib", large.private_mib.map(|own| own + daemons_share.max(0.0)), 8.0),
                plain("bare_private_mib", median(self.bare_private_mib.into_iter())),
                at_most("fork_to_bare_fork", ratio(fork.p50_ms, bare_fork.p50_ms), 1.3),
            ],
            Runtime::Gvisor => vec![at_most("warm_to_runc_run", ratio(warm.p50_ms, container.p50_ms), 0.75)],
        };
        comparisons.extend([
            at_most("live_command_to_bare_round_trip", ratio(live_command.p50_ms, round_trip.p50_ms), 1.5),
            at_most("warm_large_pool_to_warm", ratio(among_many.p50_ms, warm.p50_ms), 1.3),
            plain("charged_each_large_to_usual", ratio(large.charged_mib, usual.charged_mib)),
            at_most("idle_daemon_mib", Some(usual.daemon_resident_mib.max(large.daemon_resident_mib)), 40.0),
        ]);
        let cases = cases.into_iter().chain(sandboxes).filter(|case| case.samples > 0).collect();
        RuntimeReport { runtime, cases, idle: [self.usual_pool, self.large_pool], comparisons }
    }
}

#[derive(Serialize)]
pub struct Report {
    pub machine: Machine,
    pub runtimes: Vec<RuntimeReport>,
}

fn figure(value: Option<f64>, decimals: usize) -> String {
    table::or_dash(value.map(|value| format!("{value:.decimals$}")))
}

impl Report {
    pub fn print(&self) -> io::Result<()> {
        let Machine { cpu, cpus, memory_mib, kernel, kind } = &self.machine;
        writeln!(io::stdout(), "{cpus} × {cpu}, {memory_mib} MiB, Linux {kernel}: {kind}")?;
        self.runtimes.iter().try_for_each(RuntimeReport::print)
    }
}

impl RuntimeReport {
    fn print(&self) -> io::Result<()> {
        writeln!(io::stdout(), "\n{}, from submit to result, in milliseconds:", self.runtime)?;
        let cases = self.cases.iter().map(|case| {
            let [p50, p99, queued, start, run, rest] =
                [case.p50_ms, case.p99_ms, case.queued_ms, case.start_ms, case.run_ms, case.rest_ms]
                    .map(|ms| figure(ms, 1));
            let tasks = case.samples.to_string();
            let at_once = case.at_once.to_string();
            [case.name.into(), tasks, at_once, p50, p99, queued, start, run, rest, figure(case.per_second, 2)]
        });
        let header =
            ["CASE", "TASKS", "AT ONCE", "P50", "P99", "QUEUED", "START", "RUN", "REST", "PER SECOND"];
        table::print_with_header(header, cases)?;

        writeln!(io::stdout())?;
        let idle = self.idle.iter().map(|idle| {
            let [private, charged, daemon] =
                [idle.private_mib, idle.charged_mib, Some(idle.daemon_resident_mib)]
                    .map(|mib| figure(mib, 1));
            [idle.sandboxes.to_string(), private, charged, figure(Some(idle.cpu_percent), 3), daemon]
        });
        table::print_with_header(
            ["IDLE", "PRIVATE MIB EACH", "CHARGED MIB EACH", "CPU % EACH", "DAEMON MIB"],
            idle,
        )?;

        writeln!(io::stdout())?;
        let comparisons = self.comparisons.iter().map(|Comparison { name, value, at_least, at_most }| {
            let target =
                at_least.map(|bound| format!("≥ {bound}")).or(at_most.map(|bound| format!("≤ {bound}")));
            let verdict = match *value {
                None => "no baseline: install runc",
                Some(_) if target.is_none() => "",
                Some(value) if value < at_least.unwrap_or(0.0) || value > at_most.unwrap_or(f64::MAX) => {
                    "missed"
                }
                Some(_) => "met",
            };
            [(*name).into(), figure(*value, 2), table::or_dash(target), verdict.into()]
        });
        table::print_with_header(["COMPARISON", "MEASURED", "TARGET", ""], comparisons)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_a_value_that_was_measured() {
        let of = |count: u32, percent| percentile((1..=count).rev().map(f64::from), percent);
        assert_eq!(
            [of(100, 50), of(100, 99), of(30, 99), of(1, 50), of(0, 50)],
            [Some(50.0), Some(99.0), Some(30.0), Some(1.0), None]
        );
    }
}
