//! Firecracker's HTTP API. Only calls that every version from 1.12 on has are used.

use std::io;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use embercell_sys::socket::PinnedSocket;
use embercell_types::text::printable;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Method, Request, header};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use hyperlocal::UnixConnector;
use serde_json::Value;

const MAX_RESPONSE_BYTES: usize = 64 << 10;

pub struct Api {
    socket: PinnedSocket,
    client: Client<UnixConnector, Full<Bytes>>,
}

impl Api {
    /// The socket must exist. The caller sets the deadline.
    pub async fn connect(path: &Path, uid: u32) -> io::Result<Self> {
        let socket = PinnedSocket::open(path, uid)?;
        let mut pause = Duration::ZERO;
        // An inode is bound only once, so the peer that is checked here is the one that hyperlocal reaches.
        while let Err(error) = socket.connect().await {
            if error.kind() != io::ErrorKind::ConnectionRefused {
                return Err(error);
            }
            // No event marks the step from bind to listen, but the VMM needs only a moment on the CPU for it.
            match pause {
                Duration::ZERO => tokio::task::spawn_blocking(std::thread::yield_now).await?,
                pause => tokio::time::sleep(pause).await,
            }
            pause = (pause * 2).max(Duration::from_millis(1));
        }
        let mut client = Client::builder(TokioExecutor::new());
        client.pool_max_idle_per_host(0).http1_max_buf_size(MAX_RESPONSE_BYTES);
        Ok(Self { socket, client: client.build(UnixConnector) })
    }

    pub async fn put(&self, route: &str, body: Value) -> io::Result<()> {
        self.call(Method::PUT, route, body).await
    }

    pub async fn patch(&self, route: &str, body: Value) -> io::Result<()> {
        self.call(Method::PATCH, route, body).await
    }

    /// Fails with `InvalidData` if Firecracker refuses the call.
    async fn call(&self, method: Method, route: &str, body: Value) -> io::Result<()> {
        let request = Request::builder()
            .method(method)
            .uri(hyperlocal::Uri::new(self.socket.path(), route))
            .header(header::CONTENT_TYPE, "application/json")
            .body(Full::from(body.to_string()))
            .map_err(io::Error::other)?;
        let response = self.client.request(request).await.map_err(io::Error::other)?;
        if response.status().is_success() {
            return Ok(());
        }
        let body = Limited::new(response.into_body(), MAX_RESPONSE_BYTES).collect().await;
        let reason = printable(&String::from_utf8_lossy(&body.unwrap_or_default().to_bytes()), 500);
        Err(io::Error::new(io::ErrorKind::InvalidData, format!("Firecracker refused {route}: {reason}")))
    }
}
