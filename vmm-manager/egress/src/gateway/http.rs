//! HTTP/1 that the gateway can read. Each request is parsed, checked and written anew, so the server cannot
//! find a request in the stream that the gateway did not.

use std::io;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};

use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use hyper::header::{CONTENT_LENGTH, HOST, TRANSFER_ENCODING, UPGRADE};
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::sync::Mutex;

use super::inject;
use super::mask::{Mask, Masked};
use super::relay::{self, Stream};
use super::sandbox::Sandbox;
use crate::destination::{Destination, split_port};
use crate::ledger::Reason;

const MAX_HEADERS: usize = 256;

#[derive(Clone, Copy)]
pub struct Exchange<'a> {
    pub destination: &'a Destination,
    pub sandbox: &'a Sandbox,
    /// The server is one that the gateway verified. Only then is a secret inserted.
    pub is_terminated: bool,
}

struct Upstream {
    requests: SendRequest<Incoming>,
    /// The guest's and the server's.
    upgrade: Option<(OnUpgrade, OnUpgrade)>,
}

impl Exchange<'_> {
    /// One connection to the server serves one from the guest, so each side sees the other close.
    pub async fn run(self, guest: impl Stream, server: impl Stream) -> io::Result<()> {
        let mut client = hyper::client::conn::http1::Builder::new();
        client.preserve_header_case(true).max_headers(MAX_HEADERS).max_buf_size(relay::BUFFER_BYTES);
        client
            .allow_obsolete_multiline_headers_in_responses(true)
            .allow_spaces_after_header_name_in_responses(true);
        let (requests, to_server) = client.handshake(TokioIo::new(server)).await.map_err(io::Error::other)?;
        let (upstream, is_answering) =
            (Mutex::new(Upstream { requests, upgrade: None }), AtomicBool::new(false));
        let answer = hyper::service::service_fn(|request| async {
            is_answering.store(true, Ordering::Relaxed);
            let mut upstream = upstream.lock().await;
            let response = self.forward(request, &mut upstream).await;
            is_answering.store(upstream.upgrade.is_some(), Ordering::Relaxed);
            response
        });

        let mut builder = hyper::server::conn::http1::Builder::new();
        builder.preserve_header_case(true).max_headers(MAX_HEADERS).max_buf_size(relay::BUFFER_BYTES);
        builder.half_close(true).auto_date_header(false).header_read_timeout(None);
        let mut to_guest = pin!(builder.serve_connection(TokioIo::new(guest), answer).with_upgrades());
        let (mut to_server, mut is_open, mut told_guest) = (pin!(to_server.with_upgrades()), true, false);
        std::future::poll_fn(|context| {
            is_open = is_open && to_server.as_mut().poll(context).is_pending();
            let served = to_guest.as_mut().poll(context);
            // Not in the middle of an answer, which may be the upgrade that ended the server's connection.
            if served.is_pending() && !is_open && !told_guest && !is_answering.load(Ordering::Relaxed) {
                told_guest = true;
                to_guest.as_mut().graceful_shutdown();
                return to_guest.as_mut().poll(context);
            }
            served
        })
        .await
        .map_err(io::Error::other)?;

        let Some((guest, server)) = upstream.lock().await.upgrade.take() else { return Ok(()) };
        if is_open {
            to_server.await.map_err(io::Error::other)?;
        }
        let (guest, server) = tokio::try_join!(guest, server).map_err(io::Error::other)?;
        relay::run(TokioIo::new(guest), TokioIo::new(server), self.sandbox).await
    }

    async fn forward(
        self,
        mut request: Request<Incoming>,
        upstream: &mut Upstream,
    ) -> io::Result<Response<Masked<Incoming>>> {
        if !self.is_for_this_host(&request) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let headers = request.headers_mut();
        if headers.contains_key(TRANSFER_ENCODING) {
            headers.remove(CONTENT_LENGTH);
        }
        // After these upgrades, requests would name hosts out of sight. A server is free to decline them.
        let hides_requests = |offer: Vec<u8>| {
            [&b"h2"[..], b"http/", b"tls/"].iter().any(|name| memchr::memmem::find(&offer, name).is_some())
        };
        if headers
            .get_all(UPGRADE)
            .iter()
            .map(|offer| offer.as_bytes().to_ascii_lowercase())
            .any(hides_requests)
        {
            headers.remove(UPGRADE);
        }
        let mask = if self.is_terminated {
            inject::secrets(headers, self.destination, self.sandbox)
        } else {
            Mask::default()
        };
        let offered = request.headers().contains_key(UPGRADE).then(|| hyper::upgrade::on(&mut request));

        upstream.requests.ready().await.map_err(io::Error::other)?;
        let mut response = upstream.requests.send_request(request).await.map_err(io::Error::other)?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            upstream.upgrade =
                Some((offered.ok_or(io::ErrorKind::InvalidData)?, hyper::upgrade::on(&mut response)));
        }
        Ok(mask.over(response))
    }

    fn is_for_this_host(self, request: &Request<Incoming>) -> bool {
        let hosts: Vec<_> = request
            .headers()
            .get_all(HOST)
            .iter()
            .map(|host| String::from_utf8_lossy(host.as_bytes()))
            .collect();
        let target = request.uri().authority().map(|authority| authority.as_str());
        let agrees = |named: &str| {
            let is_port = |port: &str| port.bytes().all(|byte| byte.is_ascii_digit());
            let split = split_port(named).ok().filter(|(_, port)| port.is_none_or(is_port));
            self.sandbox.agrees(self.destination, split.map_or(named, |(host, _)| host))
        };
        if !hosts.iter().map(AsRef::as_ref).chain(target).all(agrees) {
            return false;
        }
        // With no Host, a shared server would hand the secret to whichever site is its default.
        let is_plain = request.method() != Method::CONNECT
            && hosts.len() <= 1
            && !(self.is_terminated && hosts.is_empty());
        if !is_plain {
            self.sandbox.refuse(self.destination, Reason::ProtocolNotAllowed);
        }
        is_plain
    }
}
