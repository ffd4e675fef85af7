//! Sends HTTP requests to other nodes, and keeps the connections for the next ones.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use embercell_store::Store;
use embercell_sys::threads::lock;
use embercell_types::node::Peer;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::Identity;
use crate::error::Error;

const CONNECTING: Duration = Duration::from_secs(5);
/// Well below the time for which the other side keeps an idle connection.
const KEPT_FOR: Duration = Duration::from_secs(20);
const MAX_KEPT: usize = 16;

pub type PeerBody = UnsyncBoxBody<Bytes, io::Error>;

pub struct Links {
    pub identity: Identity,
    /// By node and term.
    all: Mutex<BTreeMap<(String, u64), Arc<Link>>>,
}

#[derive(Default)]
struct Link {
    idle: Mutex<Vec<(SendRequest<PeerBody>, Instant)>>,
    /// TCP would take minutes to notice that a node has vanished.
    gone: CancellationToken,
}

impl Links {
    pub fn new(identity: Identity) -> Self {
        Self { identity, all: Mutex::default() }
    }

    fn link(&self, peer: &Peer) -> Arc<Link> {
        Arc::clone(lock(&self.all).entry((peer.id.clone(), peer.term)).or_default())
    }

    /// The answer may take as long as `peer` stays up.
    pub async fn send(&self, peer: &Peer, request: Request<PeerBody>) -> Result<Response<Incoming>, Error> {
        let link = self.link(peer);
        let exchange = async {
            let kept = std::iter::from_fn(|| lock(&link.idle).pop())
                .find(|(sender, since)| sender.is_ready() && since.elapsed() < KEPT_FOR);
            let mut sender = match kept {
                Some((sender, _)) => sender,
                None => timeout(CONNECTING, self.connect(peer, &link)).await??,
            };
            let response = sender.send_request(request).await.map_err(io::Error::other)?;
            let link = Arc::clone(&link);
            tokio::spawn(async move {
                if sender.ready().await.is_ok() && lock(&link.idle).len() < MAX_KEPT {
                    lock(&link.idle).push((sender, Instant::now()));
                }
            });
            Ok(response)
        };
        exchange.await.map_err(|error: io::Error| {
            tracing::debug!(node = peer.name, %error, "a node does not answer");
            Error::NodeUnavailable
        })
    }

    async fn connect(&self, peer: &Peer, link: &Arc<Link>) -> io::Result<SendRequest<PeerBody>> {
        let stream = TcpStream::connect(peer.address).await?;
        stream.set_nodelay(true)?;
        let stream = TokioIo::new(self.identity.connect(stream, &peer.certificate).await?);
        let (sender, connection) = http1::handshake(stream).await.map_err(io::Error::other)?;
        let link = Arc::clone(link);
        tokio::spawn(
            async move { link.gone.run_until_cancelled(connection.with_upgrades()).await.map(drop) },
        );
        Ok(sender)
    }

    /// For a connection that was upgraded, and so is no longer looked after here.
    pub fn until_gone(&self, peer: &Peer) -> impl Future<Output = ()> + use<> {
        let link = self.link(peer);
        async move { link.gone.cancelled().await }
    }

    /// Cuts the connections to nodes that are down or have started again, and those that were long idle.
    pub async fn review(&self, store: &Store) -> Result<(), Error> {
        let known = {
            let mut all = lock(&self.all);
            all.values().for_each(|link| lock(&link.idle).retain(|(_, since)| since.elapsed() < KEPT_FOR));
            all.retain(|_, link| Arc::strong_count(link) > 1);
            Vec::from_iter(all.keys().cloned())
        };
        if !known.is_empty() {
            let current =
                store.nodes().terms_of(&Vec::from_iter(known.iter().map(|(id, _)| id.clone()))).await?;
            let gone = known
                .iter()
                .filter(|key| !current.contains(key))
                .filter_map(|key| lock(&self.all).remove(key));
            gone.for_each(|link| link.gone.cancel());
        }
        Ok(())
    }
}
