//! The code to exit with, for a command that ran in a sandbox.

use embercell_types::record::State;

use super::RUN_FAILED;

const TIMED_OUT: u8 = 124;
const CANCELLED: u8 = 128 + 2;
const OUT_OF_MEMORY: u8 = 128 + 9;

pub fn of(state: State, exit_code: Option<u8>, signal: Option<u8>) -> u8 {
    match (state, exit_code, signal) {
        (State::TimedOut, ..) => TIMED_OUT,
        (State::OutOfMemory, ..) => OUT_OF_MEMORY,
        (State::Cancelled, ..) => CANCELLED,
        (State::Succeeded | State::Failed, Some(code), _) => code,
        (State::Failed, _, Some(signal)) => signal.saturating_add(128),
        _ => RUN_FAILED,
    }
}
