//! The host's connections to the guest's own TCP ports.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::rc::Rc;

use embercell_protocol::frame::CHUNK_BYTES;
use embercell_protocol::link::{Link, Reader, Writer};
use embercell_protocol::message::{Failure, FailureKind, ProcessId, stdio_streams};
use embercell_protocol::network::GUEST;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::SetOnce;
use tokio::task::JoinHandle;

use crate::failure::failure;

/// A server may listen on any one of them.
const ADDRESSES: [IpAddr; 3] =
    [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST), IpAddr::V4(GUEST)];

type Outcome = Rc<SetOnce<Result<(), Failure>>>;

#[derive(Default)]
pub struct Tunnels(RefCell<BTreeMap<ProcessId, (Outcome, JoinHandle<()>)>>);

impl Tunnels {
    /// Opening an id twice makes one connection.
    pub fn open(&self, link: &Link, id: ProcessId, port: u16) -> Outcome {
        let begin = || {
            let [input, output, _] = stdio_streams(id);
            let outcome = Outcome::default();
            let task = carry(port, link.reader(input), link.writer(output), Rc::clone(&outcome));
            (outcome, tokio::task::spawn_local(task))
        };
        Rc::clone(&self.0.borrow_mut().entry(id).or_insert_with(begin).0)
    }

    pub fn close_those(&self, which: impl Fn(ProcessId) -> bool) {
        for (_, (outcome, task)) in self.0.borrow_mut().extract_if(.., |id, _| which(*id)) {
            let _ = outcome.set(Err(failure(FailureKind::Closed, "it was given up")));
            task.abort();
        }
    }
}

async fn connect(port: u16) -> io::Result<TcpStream> {
    let [first, others @ ..] = ADDRESSES;
    let mut outcome = TcpStream::connect((first, port)).await;
    for address in others {
        if outcome.is_err() {
            outcome = TcpStream::connect((address, port)).await.or(outcome);
        }
    }
    outcome.and_then(|socket| socket.set_nodelay(true).map(|()| socket))
}

/// Never returns, so that the streams stay open: the host may need the last bytes again.
async fn carry(port: u16, mut input: Reader, output: Writer, outcome: Outcome) {
    let socket = connect(port).await.map_err(|error| failure(FailureKind::Closed, error));
    let _ = outcome.set(socket.as_ref().map(drop).map_err(Failure::clone));
    let Ok((mut from_server, mut to_server)) = socket.map(TcpStream::into_split) else { return };
    let inward = async {
        while let Some(bytes) = input.next().await {
            to_server.write_all(&bytes).await?;
        }
        to_server.shutdown().await
    };
    let outward = async {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES / 4);
        while let Ok(1..) = from_server.read_buf(&mut chunk).await {
            output.write(&chunk).await;
            chunk.clear();
        }
        output.end();
    };
    let _ = tokio::join!(inward, outward, std::future::pending::<()>());
}
