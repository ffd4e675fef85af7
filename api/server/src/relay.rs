//! Passes a request on to the node of a fleet that must answer it. That node checks its key or token itself.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};

use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderName, HeaderValue, Method, StatusCode, Uri};
use axum::middleware::Next;
use axum::response::Response;
use bytes::Bytes;
use embercell_types::node::Peer;
use embercell_vmm_manager::error::Error;
use embercell_vmm_manager::peers::PeerBody;
use embercell_vmm_manager::task::Service;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};
use hyper::upgrade::OnUpgrade;
use uuid::Uuid;

use crate::hops::{carry_between, strip_hop_by_hop};
use crate::permit::ConnectionPermit;
use crate::ports::GuestHost;
use crate::query::header;
use crate::{App, Problem, e2b};

/// `HOPS SENT_ON ADDRESS`. It counts only on a connection from a node, and a node always sets it anew.
pub const RELAYED: HeaderName = HeaderName::from_static("embercell-relayed");
/// To the node that is chosen for a creation, and from there to the one that made its twin.
const MAX_HOPS: u8 = 2;
/// Their bodies are JSON, and so are bounded.
const CREATIONS: [&str; 5] = ["/v1/tasks", "/v1/sandboxes", "/v1/images", "/sandboxes", "/v2/sandboxes"];

/// A request that came from another node.
#[derive(Clone, Copy)]
pub struct Relayed {
    hops: u8,
    /// That node has counted it against its tenant's rate.
    pub was_sent_on: bool,
    pub caller: SocketAddr,
}

impl Relayed {
    pub fn parse(value: &HeaderValue) -> Option<Self> {
        let [hops, was_sent_on, caller] = value.to_str().ok()?.split(' ').take(3).collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some(Self {
            hops: hops.parse().ok()?,
            was_sent_on: was_sent_on.parse().ok()?,
            caller: caller.parse().ok()?,
        })
    }
}

/// The sandbox that a request is for, in any of the ways to name one.
fn sandbox_of(request: &Request) -> Option<Uuid> {
    let path = request.uri().path();
    match request.extensions().get() {
        Some(GuestHost::Port { sandbox, .. }) => Some(*sandbox),
        Some(GuestHost::Unknown) => None,
        None if e2b::is_for_sandbox(path) => header(request.headers(), "e2b-sandbox-id")?.parse().ok(),
        None => {
            let rest = ["/v1/sandboxes/", "/v2/sandboxes/", "/sandboxes/"]
                .iter()
                .find_map(|start| path.strip_prefix(start))?;
            rest.split('/').next()?.parse().ok()
        }
    }
}

pub async fn to_the_right_node(
    State(service): App,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    if !service.is_in_fleet() {
        return Ok(next.run(request).await);
    }
    if let Some(sandbox) = sandbox_of(&request) {
        // Its tokens are on its node, so this comes before any is checked.
        let has_token =
            request.extensions().get::<GuestHost>().is_some() || e2b::is_for_sandbox(request.uri().path());
        return match service.require_here(sandbox).await {
            Err(Error::Elsewhere(node)) => {
                let (head, body) = request.into_parts();
                pass_on(&service, &node, head, body, false).await
            }
            Err(error) if has_token => Err(error.into()),
            _ => Ok(next.run(request).await),
        };
    }
    let (head, body) = request.into_parts();
    let is_recorded = head.method == Method::POST && CREATIONS.contains(&head.uri.path());
    let tape =
        Tape(Arc::new(Mutex::new(Reel { rest: body, read: is_recorded.then(Vec::new), is_whole: true })));
    let response = next.run(Request::from_parts(head.clone(), Body::new(tape.clone()))).await;
    match response.extensions().get::<Problem>().and_then(|problem| problem.elsewhere.clone()) {
        Some(node) => {
            pass_on(&service, &node, head, tape.rewind().ok_or(Error::NodeUnavailable)?, true).await
        }
        None => Ok(response),
    }
}

async fn pass_on(
    service: &Service,
    node: &Peer,
    mut head: Parts,
    body: Body,
    is_sent_on: bool,
) -> Result<Response, Problem> {
    let earlier = head.extensions.get::<Relayed>();
    let (hops, was_sent_on) =
        earlier.map_or((1, is_sent_on), |earlier| (earlier.hops + 1, earlier.was_sent_on || is_sent_on));
    let caller =
        head.extensions.get::<SocketAddr>().filter(|_| hops <= MAX_HOPS).ok_or(Error::NodeUnavailable)?;
    let mark = HeaderValue::try_from(format!("{hops} {was_sent_on} {caller}"))
        .map_err(|_| Error::NodeUnavailable)?;
    if head.method == Method::CONNECT {
        return Err(Problem::wrong_method());
    }
    let wants_upgrade = strip_hop_by_hop(&mut head.headers, true);
    head.headers.remove("expect");
    head.headers.insert(RELAYED, mark);
    if service.config().tls.is_some() {
        head.headers.insert("x-forwarded-proto", HeaderValue::from_static("https"));
    }
    let (permit, ours) =
        (head.extensions.remove::<ConnectionPermit>(), head.extensions.remove::<OnUpgrade>());
    if head.uri.host().is_none() {
        head.uri = head.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
    }
    head.extensions.clear();

    let request = Request::from_parts(head, PeerBody::new(body.map_err(io::Error::other)));
    let (mut response, gone) = service.relay(node, request).await?;
    let is_upgraded = wants_upgrade && response.status() == StatusCode::SWITCHING_PROTOCOLS;
    strip_hop_by_hop(response.headers_mut(), is_upgraded);
    if let Some(ours) = ours.filter(|_| is_upgraded) {
        let carry = carry_between(ours, hyper::upgrade::on(&mut response));
        tokio::spawn(async move {
            tokio::select! {
                _ = carry => {}
                () = gone => {}
            }
            drop(permit);
        });
    }
    Ok(response.map(Body::new))
}

/// A body that can be had again after a handler has seen it, if that has read none of it or it is recorded.
#[derive(Clone)]
struct Tape(Arc<Mutex<Reel>>);

struct Reel {
    rest: Body,
    read: Option<Vec<Bytes>>,
    is_whole: bool,
}

impl Tape {
    fn reel(&self) -> MutexGuard<'_, Reel> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn rewind(self) -> Option<Body> {
        let mut reel = self.reel();
        let (rest, read) = (std::mem::take(&mut reel.rest), reel.read.take().unwrap_or_default());
        reel.is_whole.then(|| match read.is_empty() {
            true => rest,
            false => Body::from_stream(stream::iter(read).map(Ok).chain(rest.into_data_stream())),
        })
    }
}

impl HttpBody for Tape {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let reel = &mut *self.reel();
        let frame = ready!(Pin::new(&mut reel.rest).poll_frame(context));
        match (frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()), &mut reel.read) {
            // A copy, or each small piece would keep the whole buffer that it came in.
            (Some(bytes), Some(read)) => read.push(Bytes::copy_from_slice(bytes)),
            (Some(_), None) => reel.is_whole = false,
            (None, _) => {}
        }
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> SizeHint {
        self.reel().rest.size_hint()
    }
}
