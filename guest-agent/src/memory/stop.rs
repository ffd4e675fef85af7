//! Stops the workload while the sandbox is over its hard limit, if the agent gets too little of the CPU to kill.
//!
//! gVisor has no priorities, so beside hundreds of busy processes each system call takes a second. Stopping is for
//! that case alone, because a shell with job control may notice it. It has a thread of its own, because the main
//! thread may then need half a minute to start one command.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};

use super::resume::Resumption;
use super::{ALL_PROCESSES, SLOW};
use crate::reaper::Reaper;
use crate::start_gate::StartGate;

/// While the guard is late and the sandbox is still within its limit.
const BETWEEN_READINGS: Duration = Duration::from_millis(50);

pub struct EmergencyStop {
    shared: Arc<Shared>,
    watchdog: Thread,
    resumption: Resumption,
}

struct Shared {
    state: Mutex<State>,
    gate: StartGate,
}

#[derive(Default)]
struct State {
    /// When the guard's present round was to begin. Absent while there is no process to guard.
    due: Option<Instant>,
    is_stopped: bool,
}

impl EmergencyStop {
    pub fn start(gate: StartGate, is_over_limit: impl Fn() -> bool + Send + 'static) -> io::Result<Self> {
        let shared = Arc::new(Shared { state: Mutex::default(), gate });
        let for_thread = Arc::clone(&shared);
        let watchdog = thread::Builder::new().spawn(move || for_thread.watch(is_over_limit))?;
        Ok(Self { shared, watchdog: watchdog.thread().clone(), resumption: Resumption::default() })
    }

    /// The guard has ended a round, and begins the next at `due`.
    pub fn expect_round(&self, due: Instant) {
        self.shared.state().due = Some(due);
        self.watchdog.unpark();
    }

    /// For when no process is left. Otherwise the next command would wait for the release, and the guard for it.
    pub fn expect_no_round(&mut self, reaper: &Reaper) {
        self.shared.state().due = None;
        self.release(reaper);
    }

    /// For each reading within the limit. If the signals take long, the next call sends the rest.
    pub fn release(&mut self, reaper: &Reaper) {
        // Held while the signals are sent, so that no SIGCONT of this release undoes the next stop.
        let mut state = self.shared.state();
        if std::mem::take(&mut state.is_stopped) {
            self.resumption.choose_signals(reaper);
            self.resumption.send_signals();
            // A signal to all is always among those sent by now, and the rest cannot reach a new command.
            self.shared.gate.open();
        } else {
            self.resumption.send_signals();
        }
        drop(state);
        self.resumption.end_false_stops(reaper);
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// From when the guard counts as late, if there is anything to stop.
    fn deadline(&self) -> Option<Instant> {
        let state = self.state();
        state.due.filter(|_| !state.is_stopped).map(|due| due + SLOW)
    }

    fn watch(&self, is_over_limit: impl Fn() -> bool) {
        loop {
            match self.deadline().map(|deadline| deadline.checked_duration_since(Instant::now())) {
                None => thread::park(),
                Some(Some(time_left)) => thread::sleep(time_left),
                Some(None) if is_over_limit() => self.stop(),
                Some(None) => thread::sleep(BETWEEN_READINGS),
            }
        }
    }

    fn stop(&self) {
        let mut state = self.state();
        if state.due.is_some() {
            // A command that began later would miss the SIGSTOP, and one of its own would be taken for the agent's.
            self.gate.close();
            let _ = kill(ALL_PROCESSES, Signal::SIGSTOP);
            state.is_stopped = true;
        }
    }
}
