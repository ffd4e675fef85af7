//! Another node, as an adapter passes requests on to it and takes requests from it.

use std::io;
use std::sync::Arc;

use embercell_store::Store;
use embercell_types::node::Peer;
use hyper::body::Incoming;
use hyper::{Request, Response};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::server::TlsStream;

use super::links::{Links, PeerBody};
use crate::error::Error;

pub struct RemoteNode {
    peer: Box<Peer>,
    links: Arc<Links>,
}

impl RemoteNode {
    pub(crate) fn new(peer: Peer, links: Arc<Links>) -> Self {
        Self { peer: Box::new(peer), links }
    }

    /// The answer may take as long as the node stays up.
    pub async fn send(&self, request: Request<PeerBody>) -> Result<Response<Incoming>, Error> {
        self.links.send(&self.peer, request).await
    }

    /// Resolves once the node is down or has started again.
    pub fn until_gone(&self) -> impl Future<Output = ()> + use<> {
        self.links.until_gone(&self.peer)
    }

    pub(crate) async fn get(&self, path: String) -> Result<Incoming, Error> {
        let response =
            self.send(Request::get(path).body(PeerBody::default()).map_err(io::Error::other)?).await?;
        if response.status().is_success() { Ok(response.into_body()) } else { Err(Error::NodeUnavailable) }
    }
}

pub struct PeerListener {
    pub socket: TcpListener,
    links: Arc<Links>,
    store: Store,
}

impl PeerListener {
    pub(crate) fn new(socket: TcpListener, links: Arc<Links>, store: Store) -> Self {
        Self { socket, links, store }
    }

    /// It fails unless the other side is a node that is up.
    pub async fn handshake(&self, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        self.links.identity.accept(stream, &self.store).await
    }
}
