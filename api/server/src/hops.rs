//! What a proxy handles itself: hop-by-hop headers and protocol upgrades.

use axum::http::header::{CONNECTION, UPGRADE};
use axum::http::{HeaderMap, HeaderName, HeaderValue};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use crate::query::header;

/// The scheme as the caller sees it. A proxy that ends TLS sets it, and so does this server's own TLS listener.
pub const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

/// These headers apply to one connection, and are not forwarded.
const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "upgrade",
];

/// Leaves only the two headers of an upgrade, if `may_upgrade`. Returns whether it did.
pub fn strip_hop_by_hop(headers: &mut HeaderMap, may_upgrade: bool) -> bool {
    let named = header(headers, "connection").unwrap_or_default().to_ascii_lowercase();
    let named = Vec::from_iter(named.split(',').map(str::trim));
    let upgrade = headers.get(UPGRADE).filter(|_| may_upgrade && named.contains(&"upgrade")).cloned();
    named.into_iter().chain(HOP_BY_HOP).for_each(|name| drop(headers.remove(name)));
    let Some(protocol) = upgrade else { return false };
    headers.extend([(UPGRADE, protocol), (CONNECTION, HeaderValue::from_static("upgrade"))]);
    true
}

pub async fn carry_between(ours: OnUpgrade, theirs: OnUpgrade) {
    let Ok((ours, theirs)) = tokio::try_join!(ours, theirs) else { return };
    let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(ours), &mut TokioIo::new(theirs)).await;
}
