//! Accepts the host's connections, and serves the one that it chooses.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::BytesMut;
use embercell_protocol::frame::{self, Frame};
use embercell_protocol::message::{Answer, Call, Failure, Reply};
use embercell_protocol::{READY_LINE, REHEARSE_VARIABLE, greeting};
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, JoinSet};

use crate::boot::Kernel;
use crate::calls::{Guest, Progress};
use crate::listener::{Connection, Listener};

/// A connection that a restore broke never closes by itself.
const ATTACH_DEADLINE: Duration = Duration::from_secs(120);

pub async fn serve(kernel: Kernel) -> Result<()> {
    let guest = Rc::new(Guest::new(kernel)?);
    let listener = Listener::open(kernel).context("cannot listen")?;
    if std::env::var_os(REHEARSE_VARIABLE).is_some() {
        guest.processes.rehearse().await.context("cannot rehearse")?;
        // The host copies the scratch disk beside the snapshot, and clones should find nothing left to write.
        nix::unistd::sync();
    }
    println!("{READY_LINE}");

    let mut candidates = JoinSet::new();
    let mut current: Option<JoinHandle<()>> = None;
    loop {
        tokio::select! {
            accepted = listener.accept() => if let Some(connection) = accepted {
                candidates.spawn_local(tokio::time::timeout(ATTACH_DEADLINE, await_attach(connection)));
            },
            Some(candidate) = candidates.join_next() => if let Ok(Ok(Some(connection))) = candidate {
                let next = tokio::task::spawn_local(answer(connection, Rc::clone(&guest)));
                if let Some(previous) = current.replace(next) {
                    previous.abort();
                }
            },
        }
    }
}

/// The host races connections, and attaches to the first one that answers its greeting.
async fn await_attach(mut connection: Connection) -> Option<Connection> {
    let greet = async {
        // Whatever the host's version, it is the host that adapts: agents outlive its upgrades.
        greeting::exchange(&mut connection.stream).await?;
        let mut first = [0; 5];
        connection.stream.read_exact(&mut first).await?;
        frame::decode::<Frame<Call>>(&mut BytesMut::from(&first[..]))
    };
    (connection.errors.guard(greet).await? == Some(Frame::Attach)).then_some(connection)
}

async fn answer(connection: Connection, guest: Rc<Guest>) {
    let (answers, outbox) = mpsc::unbounded_channel();
    // Dropped with the connection. The host asks again on the next one.
    let mut waiting = JoinSet::new();
    let on_frame = |call: Option<Call>| {
        let Some(Call { id, request }) = call else { return };
        let answers = answers.clone();
        let send = move |reply: Result<Reply, Failure>| {
            let _ = answers.send(Answer { id, reply: reply.unwrap_or_else(Reply::Failed) });
        };
        while waiting.try_join_next().is_some() {}
        match guest.answer(request) {
            Ok(Progress::Now(reply)) => send(Ok(reply)),
            Ok(Progress::Later(reply)) => _ = waiting.spawn_local(async move { send(reply.await) }),
            Err(failure) => send(Err(failure)),
        }
    };
    let Connection { stream, errors } = connection;
    errors.guard::<()>(async { Err(guest.link.run(stream, outbox, on_frame).await) }).await;
}
