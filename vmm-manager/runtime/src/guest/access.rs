//! Opens what a sandbox's caller uses beside its commands: its files and its ports.

use embercell_protocol::file_calls::FileCall;
use embercell_protocol::message::Profile;

use super::client::AgentClient;
use super::fault::Fault;
use super::file_call::FileHelper;
use super::process::Answered;
use super::tunnel::Tunnel;

impl AgentClient {
    /// Starts a helper that carries out `call` under `profile`.
    pub async fn call_files(&self, profile: Profile, call: &FileCall) -> Result<FileHelper, Fault> {
        FileHelper::start(self, profile, call).await
    }

    /// Connects to a TCP port in the guest. `held` is dropped when the connection closes.
    pub async fn connect(&self, port: u16, held: impl Send + 'static) -> Answered<Tunnel> {
        Tunnel::open(self, port, held).await
    }
}
