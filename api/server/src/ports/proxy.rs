//! Passes one request to a server in a sandbox, over a connection of its own.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{HOST, LOCATION, ORIGIN, SET_COOKIE};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Version};
use axum::response::Response;
use embercell_vmm_manager::daemon::Daemon;
use embercell_vmm_manager::sandboxes::Bearer;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;

use super::credential::{TOKEN_NAME, is_from_own_origin};
use crate::Problem;
use crate::hops::{carry_between, strip_hop_by_hop};
use crate::permit::ConnectionPermit;
use crate::query::header;

const MAX_HEAD_BYTES: usize = 128 << 10;
/// These response headers would let a guest affect the host's other names, or other guests.
const BEYOND_ITS_ORIGIN: [&str; 3] = ["alt-svc", "clear-site-data", "strict-transport-security"];

/// A server that was made to run on a developer's machine refuses any host name but `localhost`.
fn address_to_localhost(request: &mut Request, port: u16, scheme: &'static str) {
    let peer = request.extensions().get::<SocketAddr>().map(|peer| peer.ip().to_string());
    let headers = request.headers_mut();
    let mut set = Vec::from_iter(peer.map(|peer| ("x-forwarded-for", peer)));
    set.extend(header(headers, "host").map(|host| ("x-forwarded-host", host.to_owned())));
    set.extend([("x-forwarded-proto", scheme.to_owned()), (HOST.as_str(), format!("localhost:{port}"))]);
    set.extend(
        is_from_own_origin(headers, scheme).then(|| (ORIGIN.as_str(), format!("http://localhost:{port}"))),
    );
    for (name, value) in set {
        if let Ok(value) = HeaderValue::try_from(value) {
            headers.insert(name, value);
        }
    }
}

fn confine_to_origin(headers: &mut HeaderMap, port: u16) {
    BEYOND_ITS_ORIGIN.iter().for_each(|name| drop(headers.remove(*name)));
    let is_its_own = |cookie: &&HeaderValue| {
        let cookie = String::from_utf8_lossy(cookie.as_bytes()).to_ascii_lowercase();
        let mut names = cookie.split(';').map(|part| part.split('=').next().unwrap_or_default().trim());
        names.next() != Some(TOKEN_NAME) && names.all(|name| name != "domain")
    };
    let cookies = Vec::from_iter(headers.get_all(SET_COOKIE).iter().filter(is_its_own).cloned());
    headers.remove(SET_COOKIE);
    cookies.into_iter().for_each(|cookie| _ = headers.append(SET_COOKIE, cookie));

    let path = header(headers, "location")
        .and_then(|location| location.split_once("://")?.1.strip_prefix(&format!("localhost:{port}/")));
    if let Some(Ok(path)) = path.map(|path| HeaderValue::try_from(format!("/{path}"))) {
        headers.insert(LOCATION, path);
    }
}

async fn until_withdrawn(daemon: Arc<Daemon>, bearer: Arc<Bearer>) {
    tokio::select! {
        () = bearer.until_withdrawn() => {}
        () = daemon.tenants.watch_keys().taken_late().until_invalid(bearer.caller.key.clone()) => {}
    }
}

pub async fn forward(
    daemon: Arc<Daemon>,
    bearer: Bearer,
    port: u16,
    scheme: &'static str,
    mut request: Request,
) -> Result<Response, Problem> {
    if request.method() == Method::CONNECT {
        return Err(Problem::wrong_method());
    }
    let session = daemon.sessions.open(&bearer.caller, bearer.sandbox).await?;
    let bearer = Arc::new(bearer);
    let failed = |_| {
        let detail = format!("what listens on port {port} gave no answer in HTTP/1");
        Problem::new(StatusCode::BAD_GATEWAY, "port_failed", detail)
    };
    let tunnel = TokioIo::new(session.connect(port).await?);
    let (mut guest, connection) =
        http1::Builder::new().max_buf_size(MAX_HEAD_BYTES).handshake(tunnel).await.map_err(failed)?;
    let withdrawn = until_withdrawn(Arc::clone(&daemon), Arc::clone(&bearer));
    tokio::spawn(async move {
        tokio::select! {
            _ = connection.with_upgrades() => {}
            () = withdrawn => {}
        }
    });

    let wants_upgrade = strip_hop_by_hop(request.headers_mut(), true);
    let permit = request.extensions().get::<ConnectionPermit>().cloned();
    let ours = hyper::upgrade::on(&mut request);
    address_to_localhost(&mut request, port, scheme);
    *request.version_mut() = Version::HTTP_11;
    let mut response = guest.send_request(request).await.map_err(failed)?;
    let is_upgraded = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if is_upgraded && !wants_upgrade {
        return Err(Problem::new(StatusCode::BAD_GATEWAY, "port_failed", "it switched protocols unasked"));
    }
    strip_hop_by_hop(response.headers_mut(), is_upgraded);
    confine_to_origin(response.headers_mut(), port);
    *response.version_mut() = Version::HTTP_11;
    if is_upgraded {
        let carry = carry_between(ours, hyper::upgrade::on(&mut response));
        tokio::spawn(async move {
            tokio::select! {
                _ = carry => {}
                _ = session.until_over() => {}
                () = until_withdrawn(daemon, bearer) => {}
            }
            drop(permit);
        });
    }
    Ok(response.map(Body::new))
}
