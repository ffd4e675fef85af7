//! What the daemon and its gateway say to each other. They are one binary, so this has no versions.
//!
//! The gateway's standard input is a socket. [`Settings`] come first, and then a byte for each sandbox, with
//! three descriptors: a channel, and the TCP and UDP sockets inside its namespace. On the channel the daemon
//! sends [`ControlMessage`]s and the gateway [`Report`]s. Closing it ends all that the sandbox has open.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use embercell_types::egress::destination::Name;
use embercell_types::egress::ledger::Ledger;
use embercell_types::egress::limits::Limits;
use embercell_types::egress::proxy::Proxy;
use embercell_types::egress::rules::Rules;
use embercell_types::egress::secret::Secret;
use futures_util::TryStreamExt;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncWrite, AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

use crate::authority::Authority;

/// The gateway prints this once it has confined itself.
pub const READY_LINE: &str = "embercell-gateway: ready";
/// A report comes at least this often, so silence means that the gateway is stuck.
pub const REPORT_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    pub uid: u32,
    /// An empty folder to `chroot` into.
    pub root: PathBuf,
    /// The memory limit of the gateway's cgroup.
    pub memory_bytes: u64,
    pub resolvers: Vec<SocketAddr>,
    pub proxy: Option<Proxy>,
    pub ca_file: Option<PathBuf>,
}

/// All that one sandbox may do. No `Debug`: it holds secrets.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct EgressPolicy {
    /// The tenant whose share of the gateway's memory the sandbox's connections use.
    pub tenant: String,
    pub rules: Rules,
    pub secrets: Vec<Secret>,
    pub authority: Option<Authority>,
}

#[derive(Serialize, Deserialize)]
pub enum ControlMessage {
    /// The first message. It has the synthetic addresses that an earlier gateway process gave this sandbox.
    Begin { policy: EgressPolicy, limits: Limits, addresses: Vec<(Ipv4Addr, Name)> },
    /// Replaces the policy, and cuts the connections that the new one does not allow.
    Replace(EgressPolicy),
    /// The guest's processes are dead, and its kernel is sending their remaining data. A report with
    /// `is_drained` follows once that is forwarded.
    Drain,
    /// The guest is gone. The gateway forwards what it has already received, and then sends the last report.
    Finish,
}

/// What has happened since the previous report.
#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    pub ledger: Ledger,
    pub addresses: Vec<(Ipv4Addr, Name)>,
    pub is_drained: bool,
    pub is_last: bool,
}

/// Each message is a big-endian 32-bit length and JSON.
pub async fn send(writer: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    let json = serde_json::to_vec(message)?;
    writer.write_all(&[&(json.len() as u32).to_be_bytes(), json.as_slice()].concat()).await
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> io::Result<T> {
    // serde's error message is dropped, because it could quote a secret.
    serde_json::from_slice(json).map_err(|_| io::ErrorKind::InvalidData.into())
}

pub struct Inbox(FramedRead<OwnedReadHalf, LengthDelimitedCodec>);

impl Inbox {
    /// Safe to cancel. A message is at most 8 MiB.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        parse(&self.0.try_next().await?.ok_or(io::ErrorKind::UnexpectedEof)?)
    }
}

pub fn open_channel(stream: UnixStream) -> (Inbox, OwnedWriteHalf) {
    let (reader, writer) = stream.into_split();
    (Inbox(FramedRead::new(reader, LengthDelimitedCodec::new())), writer)
}

pub fn read_settings(mut control: impl Read) -> io::Result<Settings> {
    let mut length = [0; 4];
    let mut json = Vec::new();
    control.read_exact(&mut length)?;
    control.take(u32::from_be_bytes(length).into()).read_to_end(&mut json)?;
    parse(&json)
}

pub async fn hand_over(control: &UnixStream, descriptors: [BorrowedFd<'_>; 3]) -> io::Result<()> {
    let attempt = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        rights.push(SendAncillaryMessage::ScmRights(&descriptors));
        Ok(rustix::net::sendmsg(control, &[IoSlice::new(&[0])], &mut rights, SendFlags::NOSIGNAL)?)
    };
    control.async_io(Interest::WRITABLE, attempt).await.map(drop)
}

/// Blocks until the daemon sends a sandbox's descriptors. Some are missing if the gateway is out of
/// descriptors. Returns `None` if the daemon has gone.
pub fn take_over(control: BorrowedFd) -> io::Result<Option<Vec<OwnedFd>>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    let receive =
        || rustix::net::recvmsg(control, &mut [IoSliceMut::new(&mut [0])], &mut rights, RecvFlags::empty());
    let received = rustix::io::retry_on_intr(receive)?;
    let descriptors = rights.drain().flat_map(|message| match message {
        RecvAncillaryMessage::ScmRights(descriptors) => descriptors.collect(),
        _ => Vec::new(),
    });
    Ok((received.bytes > 0).then(|| descriptors.collect()))
}
