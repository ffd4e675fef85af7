//! Writes a task's input files into its sandbox.

use embercell_policy::InputFile;
use embercell_protocol::files::Incoming;
use embercell_protocol::frame::{self, CHUNK_BYTES};
use embercell_protocol::link::Writer;
use embercell_protocol::message::{Program, Status};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::helper::{Helper, read_error};
use super::pace::TransferDeadline;
use super::{Fault, Guest};

impl Guest {
    /// `open` gives the content of each file in turn, and its size. The inner error says why the guest
    /// could not store one, such as a full disk.
    pub async fn write_files<R: AsyncRead + Unpin>(
        &self,
        workdir: &str,
        files: &[InputFile],
        open: impl Fn(usize) -> std::io::Result<(R, u64)>,
    ) -> Result<Result<(), String>, Fault> {
        let Helper { process, stdin, mut stderr, .. } = match self.spawn(Program::WriteFiles, workdir).await?
        {
            Ok(helper) => helper,
            Err(failure) => return Ok(Err(failure.message)),
        };
        let send = async {
            let mut pace = TransferDeadline::start(&self.agent);
            for (index, file) in files.iter().enumerate() {
                let (content, size) = open(index)?;
                send_file(file, content, size, &stdin, &mut pace).await?;
            }
            stdin.end();
            pace.step(std::future::pending()).await
        };
        // A helper that fails stops reading, so its exit must be able to cut the sending short.
        let exit = tokio::select! {
            exit = process.exit() => exit?,
            stalled = send => stalled?,
        };
        match exit.status {
            Status::Code(0) => Ok(Ok(())),
            _ => {
                self.guard(TransferDeadline::start(&self.agent).step(read_error(&mut stderr))).await.map(Err)
            }
        }
    }
}

async fn send_file(
    file: &InputFile,
    mut content: impl AsyncRead + Unpin,
    size: u64,
    stream: &Writer,
    pace: &mut TransferDeadline,
) -> Result<(), Fault> {
    let record = match file.clone() {
        InputFile::Plain { path, mode } => Incoming::File { path, mode, size },
        InputFile::Tar { folder } => Incoming::Tar { folder, size },
    };
    let mut chunk = Vec::with_capacity(4 * CHUNK_BYTES);
    frame::encode(&record, &mut chunk).map_err(std::io::Error::other)?;
    while !chunk.is_empty() {
        pace.credit(chunk.len());
        pace.step(stream.write(&chunk)).await?;
        chunk.clear();
        content.read_buf(&mut chunk).await?;
    }
    Ok(())
}
