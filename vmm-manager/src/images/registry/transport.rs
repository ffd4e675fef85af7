//! HTTP GET, with a connection of its own for each request, to addresses that have been judged.

use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use embercell_egress::gateway::Upstream;
use embercell_images::rejection::Cause;
use embercell_types::egress::destination::{Destination, Host};
use embercell_types::egress::ledger::Failure;
use embercell_types::reference::DOCKER_HUB;
use embercell_types::text::printable;
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, HOST, HeaderName, HeaderValue, LOCATION, RETRY_AFTER, USER_AGENT};
use hyper::{HeaderMap, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_util::task::AbortOnDropHandle;
use url::{Position, Url};

use super::reach::{Reach, Verdict};

const DOCKER_HUB_API: &str = "registry-1.docker.io";
const MAX_REDIRECTS: usize = 8;
const MAX_JSON_BYTES: usize = 256 << 10;

pub struct Transport {
    registry: Url,
    reach: Reach,
    outside: Arc<Upstream>,
    /// How long to wait for an answer to begin, and for each further part of it.
    silence: Duration,
    /// Only a registry that is listed itself can send the client on to what is listed.
    registry_is_listed: AtomicBool,
    /// It is on loopback, and has shown that it speaks no TLS.
    fell_back: AtomicBool,
}

pub struct Answer {
    response: Response<Incoming>,
    /// Where it came from, after any redirects.
    pub url: Url,
    silence: Duration,
    _connection: AbortOnDropHandle<()>,
}

fn unreachable(place: impl Display, why: impl Display) -> io::Error {
    Cause::Unreachable.because(format_args!("cannot reach {place}: {why}"))
}

fn destination_of(url: &Url) -> io::Result<Destination> {
    let host = match url.host() {
        Some(url::Host::Domain(name)) => name.parse().ok(),
        Some(url::Host::Ipv4(address)) => Some(Host::Address(address.into())),
        Some(url::Host::Ipv6(address)) => Some(Host::Address(address.into())),
        None => None,
    };
    let destination = host.zip(url.port_or_known_default()).map(|(host, port)| Destination { host, port });
    destination.ok_or_else(|| Cause::Malformed.because("the registry names a host that is none"))
}

impl Transport {
    pub fn new(registry: &str, reach: Reach, outside: Arc<Upstream>, silence: Duration) -> io::Result<Self> {
        let host = if registry == DOCKER_HUB { DOCKER_HUB_API } else { registry };
        let url = Url::parse(&format!("{}://{host}", if reach.plain_http { "http" } else { "https" }));
        let registry = url.map_err(|error| Cause::NotFound.because(format_args!("{registry}: {error}")))?;
        Ok(Self {
            registry,
            reach,
            outside,
            silence,
            registry_is_listed: false.into(),
            fell_back: false.into(),
        })
    }

    pub fn url(&self, path: &str) -> io::Result<Url> {
        self.registry.join(path).map_err(io::Error::other)
    }

    pub fn is_registry(&self, url: &Url) -> bool {
        destination_of(url).is_ok_and(|one| destination_of(&self.registry).is_ok_and(|own| one == own))
    }

    /// Follows redirects. `authorization` goes to the first host alone.
    pub async fn get(
        &self,
        mut url: Url,
        headers: &HeaderMap,
        authorization: Option<HeaderValue>,
    ) -> io::Result<Answer> {
        let first = destination_of(&url)?;
        for _ in 0..MAX_REDIRECTS {
            let (destination, mut headers) = (destination_of(&url)?, headers.clone());
            headers.extend(
                authorization.clone().filter(|_| destination == first).map(|value| (AUTHORIZATION, value)),
            );
            let answer = tokio::time::timeout(self.silence, self.ask(&url, &destination, headers)).await;
            let answer = answer.map_err(|_| unreachable(&destination, "it does not answer"))??;
            match answer.header(LOCATION).filter(|_| answer.status().is_redirection()) {
                Some(next) => {
                    url = url.join(next).map_err(|_| unreachable(&destination, "it redirects to no URL"))?
                }
                None => return Ok(answer),
            }
        }
        Err(unreachable(first, "it redirects without end"))
    }

    async fn ask(&self, url: &Url, destination: &Destination, headers: HeaderMap) -> io::Result<Answer> {
        let is_registry = self.is_registry(url);
        let (fell_back, scheme) = (self.fell_back.load(Relaxed), url.scheme());
        if scheme != "https" && !(scheme == "http" && (self.reach.plain_http || fell_back)) {
            return Err(
                Cause::NotAllowed.because(format_args!("the registry points to {destination} without TLS"))
            );
        }
        let request = Request::get(&url[Position::BeforePath..Position::AfterQuery])
            .header(HOST, &url[Position::BeforeHost..Position::AfterPort])
            .header(USER_AGENT, concat!("embercell/", env!("CARGO_PKG_VERSION")));
        let mut request = request.body(Empty::new()).map_err(|error| unreachable(destination, error))?;
        request.headers_mut().extend(headers);

        let stream = self.connect(destination, is_registry).await?;
        if scheme == "http" || (is_registry && fell_back) {
            return exchange(stream, request, url, destination, self.silence).await;
        }
        let name = ServerName::try_from(destination.host.to_string())
            .map_err(|error| unreachable(destination, error))?;
        let is_loopback =
            stream.peer_addr().is_ok_and(|peer| peer.ip().is_loopback()) && is_loopback(&destination.host);
        let error = match self.outside.tls.connect(name, stream).await {
            Ok(stream) => return exchange(stream, request, url, destination, self.silence).await,
            Err(error) => error,
        };
        let advice = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidMessage(_)) if is_registry && is_loopback => {
                self.fell_back.store(true, Relaxed);
                return exchange(
                    self.connect(destination, true).await?,
                    request,
                    url,
                    destination,
                    self.silence,
                )
                .await;
            }
            Some(rustls::Error::InvalidMessage(_)) => {
                "; if it speaks no TLS, set plain_http for it in [registries.hosts]"
            }
            Some(rustls::Error::InvalidCertificate(_)) => {
                "; egress.ca_file names further authorities to trust"
            }
            _ => "",
        };
        Err(unreachable(destination, format_args!("{error}{advice}")))
    }

    async fn connect(&self, destination: &Destination, is_registry: bool) -> io::Result<TcpStream> {
        let failed = |failure: Failure| unreachable(destination, failure.to_string().replace('_', " "));
        let (resolver, mut permitted) = (&self.outside.resolver, Vec::new());
        let may_use_list = is_registry || self.registry_is_listed.load(Relaxed);
        for address in resolver.resolve(&destination.host).await.map_err(failed)? {
            match self.reach.judge(
                destination,
                address,
                resolver.is_the_hosts(address).await.map_err(failed)?,
            ) {
                Verdict::Closed => {}
                Verdict::Listed if !may_use_list => {}
                verdict => permitted.push((address, verdict)),
            }
        }
        if permitted.is_empty() {
            return Err(Cause::NotAllowed.because(format_args!(
                "{destination} has no public address, and no exception applies (registries.allow_private)"
            )));
        }
        let addresses: Vec<_> = permitted.iter().map(|(address, _)| *address).collect();
        let (stream, address) = self.outside.connect(&addresses, destination.port).await.map_err(failed)?;
        if is_registry {
            self.registry_is_listed.store(permitted.contains(&(address, Verdict::Listed)), Relaxed);
        }
        Ok(stream)
    }
}

fn is_loopback(host: &Host) -> bool {
    match host {
        Host::Name(name) => name.as_str() == "localhost",
        Host::Address(address) => address.is_loopback(),
    }
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Empty<Bytes>>,
    url: &Url,
    destination: &Destination,
    silence: Duration,
) -> io::Result<Answer> {
    let broken = |error| unreachable(destination, error);
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(broken)?;
    let connection = AbortOnDropHandle::new(tokio::spawn(async { drop(connection.await) }));
    let response = sender.send_request(request).await.map_err(broken)?;
    Ok(Answer { response, url: url.clone(), silence, _connection: connection })
}

impl Answer {
    pub fn status(&self) -> StatusCode {
        self.response.status()
    }

    pub fn header(&self, name: HeaderName) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    pub fn retry_after(&self) -> Option<Duration> {
        self.header(RETRY_AFTER)?.parse().ok().map(Duration::from_secs)
    }

    /// The next part of the body.
    pub async fn next(&mut self) -> io::Result<Option<Bytes>> {
        match tokio::time::timeout(self.silence, self.response.body_mut().frame()).await {
            Ok(None) => Ok(None),
            Ok(Some(Ok(frame))) => Ok(Some(frame.into_data().unwrap_or_default())),
            Ok(Some(Err(_))) => {
                Err(Cause::Truncated.because("it is truncated: the registry keeps breaking off"))
            }
            Err(_) => Err(Cause::Unreachable.because("the registry fell silent")),
        }
    }

    /// Null if the body is no JSON.
    pub async fn json(mut self) -> io::Result<Value> {
        let mut body = Vec::new();
        while body.len() < MAX_JSON_BYTES
            && let Some(bytes) = self.next().await?
        {
            body.extend_from_slice(&bytes);
        }
        Ok(serde_json::from_slice(&body).unwrap_or_default())
    }

    /// What a registry's error says, ready to be put after a message.
    pub async fn complaint(self) -> String {
        let body = self.json().await.unwrap_or_default();
        body["errors"][0]["message"]
            .as_str()
            .map_or(String::new(), |text| format!(" ({})", printable(text, 200)))
    }
}
