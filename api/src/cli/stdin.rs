//! Passes standard input on as it comes.

use anyhow::{Context, Result};
use bytes::BytesMut;
use embercell_client::{Client, Problem};
use reqwest::Method;
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc;

const READ_BYTES: usize = 64 << 10;
/// Each request costs the server a sync, so what piles up during one goes out in the next.
const READS_PER_REQUEST: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Input {
    /// We are the command's only writer, and close its input when ours ends.
    Whole,
    /// Others may write to the command too, so no offset is sent.
    Shared,
}

/// `route` is that of the task or the command.
pub async fn forward(client: &Client, route: &[&str], input: Input) -> Result<()> {
    let (sender, mut reads) = mpsc::channel(READS_PER_REQUEST);
    let read = async move {
        let mut stdin = tokio::io::stdin();
        loop {
            let mut bytes = BytesMut::with_capacity(READ_BYTES);
            let length = stdin.read_buf(&mut bytes).await.context("cannot read standard input")?;
            if length == 0 || sender.send(bytes).await.is_err() {
                return Ok(());
            }
        }
    };
    let send = async {
        let route = [route, &["stdin"]].concat();
        let mut batch = Vec::new();
        let mut offset = 0;
        loop {
            let close = reads.recv_many(&mut batch, READS_PER_REQUEST).await == 0;
            let body = bytes::Bytes::from(std::mem::take(&mut batch).concat());
            let request = || client.request(Method::POST, &route).body(body.clone());
            let query = [("offset", offset), ("close", close.into())];
            match input {
                Input::Whole => client.send_through_outage(|| request().query(&query)).await?,
                Input::Shared => client.send_at_most_once(request).await?,
            };
            offset += body.len() as u64;
            if close {
                return anyhow::Ok(());
            }
        }
    };
    match tokio::try_join!(read, send) {
        // A command may end without reading all of its input.
        Err(error) if !Problem::is(&error, "stdin_closed") => Err(error),
        _ => Ok(()),
    }
}
