//! Brings a sandbox's whole root out as a tar archive, which the host only stores.

use std::io;
use std::os::unix::ffi::OsStringExt;

use bytes::Bytes;
use embercell_images::special_files::SpecialFile;
use embercell_protocol::message::{self, Program, Request, Status};

use super::helper::{Helper, read_error};
use super::pace::TransferDeadline;
use super::process::answered;
use super::{Answered, Fault, Guest, client};

/// The agent answers no ping while it works on one call.
const FILES_PER_CALL: usize = 100;
/// One more file must fit in the call's frame, with up to 1 MiB of attributes.
const BYTES_PER_CALL: usize = 256 << 10;

pub enum ExportError {
    /// The error of `store`, which sets the size limit.
    Store(io::Error),
    /// The root has a file that cannot be exported, and this says which.
    File(String),
}

impl Guest {
    /// Has the agent keep what gVisor would lose of these files, for [`Self::export_root`].
    pub async fn preserve(&self, files: Vec<SpecialFile>) -> Answered<()> {
        let mut files = files.into_iter().peekable();
        while files.peek().is_some() {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while let Some(file) = files.next_if(|_| batch.len() < FILES_PER_CALL && bytes < BYTES_PER_CALL) {
                bytes += file.bytes();
                let SpecialFile { path, mode, xattrs } = file;
                batch.push(message::SpecialFile { path: path.into_os_string().into_vec(), mode, xattrs });
            }
            if let Err(failure) = answered(self.agent.ask(Request::Preserve(batch)).await?, client::done)? {
                return Ok(Err(failure));
            }
        }
        Ok(Ok(()))
    }

    pub async fn export_root<Stored: Future<Output = io::Result<()>>>(
        &self,
        mut store: impl FnMut(Bytes) -> Stored,
    ) -> Result<Result<(), ExportError>, Fault> {
        let Helper { process, mut stdout, mut stderr, .. } =
            match self.spawn(Program::ExportRoot, "/").await? {
                Ok(helper) => helper,
                Err(failure) => return Err(Fault::Agent(failure.message)),
            };
        let mut pace = TransferDeadline::start(&self.agent);
        while let Some(bytes) = self.guard(pace.step(stdout.next())).await? {
            pace.credit(bytes.len());
            if let Err(error) = store(bytes).await {
                return Ok(Err(ExportError::Store(error)));
            }
        }
        let status = pace.step(process.exit()).await??.status;
        if status == Status::Code(0) {
            return Ok(Ok(()));
        }
        let why = self.guard(pace.step(read_error(&mut stderr))).await?;
        match status {
            Status::Code(_) => Ok(Err(ExportError::File(why))),
            Status::Signal(_) => Err(Fault::Agent(why)),
        }
    }
}
