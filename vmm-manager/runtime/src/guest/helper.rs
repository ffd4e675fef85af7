//! The agent's own programs, which move files with the rights of the sandbox's user.

use embercell_protocol::link::{Reader, Writer};
use embercell_protocol::message::{self, Launch, Program};
use embercell_types::text::printable;

use super::client::AgentClient;
use super::process::{Answered, Process};

pub(super) struct Helper {
    pub process: Process,
    pub stdin: Writer,
    pub stdout: Reader,
    pub stderr: Reader,
}

impl Helper {
    /// The inner error is the program's own, such as a working folder that cannot be made.
    pub async fn start(
        client: &AgentClient,
        program: Program,
        mut profile: message::Profile,
        workdir: &str,
    ) -> Answered<Self> {
        // It must start even while a command's processes, dead or alive, fill the cap.
        profile.max_processes += 1;
        let (process, [stdout, stderr]) = client.new_process();
        let stdin = process.stdin();
        let started = process
            .start_promptly(Launch { program, profile, workdir: workdir.to_owned(), timeout: None })
            .await?;
        Ok(started.map(|()| Self { process, stdin, stdout, stderr }))
    }
}

/// Reads a failed helper's error message. The caller sets the deadline.
pub(super) async fn read_error(stderr: &mut Reader) -> String {
    let mut text = Vec::new();
    while text.len() < 4096
        && let Some(bytes) = stderr.next().await
    {
        text.extend_from_slice(&bytes);
    }
    match String::from_utf8_lossy(&text).trim() {
        "" => "the files could not be moved".to_owned(),
        text => printable(text, 500),
    }
}
