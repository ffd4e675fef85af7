//! The message and the exit code of a command that has failed.

use std::io;

use embercell_types::text::printable;
use embercell_vmm_manager::error::StartError;

/// Subcommands that run a command leave the low exit codes to that command.
pub const RUN_FAILED: u8 = 125;
/// `EX_UNAVAILABLE` in `sysexits.h`. Scripts can tell from it that a runtime does not work here.
const HOST_UNFIT: u8 = 69;
const BROKEN_PIPE: u8 = 128 + 13;

/// Returns the exit code.
pub fn report(error: &anyhow::Error, is_run: bool) -> u8 {
    // Whoever read our output has gone, as `head` does.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return BROKEN_PIPE;
    }
    eprintln!("embercell: {}", describe(error));
    if is_run { RUN_FAILED } else { exit_code(error) }
}

pub fn exit_code(error: &anyhow::Error) -> u8 {
    match error.downcast_ref() {
        Some(StartError::Host(_) | StartError::Unproven { .. } | StartError::Gateway(_)) => HOST_UNFIT,
        _ => 1,
    }
}

/// Returns the error with its causes, made safe to print: it may quote an image or a registry.
pub fn describe(error: &anyhow::Error) -> String {
    // Some errors quote their cause themselves, and it is said only once.
    let add =
        |said: String, cause: String| if said.ends_with(&cause) { said } else { format!("{said}: {cause}") };
    let said = error.chain().skip(1).map(ToString::to_string).fold(error.to_string(), add);
    Vec::from_iter(said.lines().map(|line| printable(line, usize::MAX))).join("\n")
}
