//! One repository on one host, a registry or its mirror: a request, with the challenges that it meets.

use std::io::{self, Write};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use embercell_images::oci::MANIFEST_TYPES;
use embercell_images::rejection::Cause;
use embercell_sys::threads::lock;
use embercell_types::reference::Reference;
use hyper::header::{ACCEPT, CONTENT_RANGE, HeaderValue, RANGE};
use hyper::{HeaderMap, StatusCode};

use super::auth;
use super::login::Login;
use super::transport::{Answer, Transport};

/// The registry's own, and those of the registries that it redirects to.
const MAX_CHALLENGES: usize = 3;

pub struct Endpoint {
    reference: Reference,
    transport: Transport,
    login: Login,
    authorization: Mutex<Option<HeaderValue>>,
    has_sent_credentials: AtomicBool,
}

/// How far one download has come.
#[derive(Default)]
pub struct Transfer {
    pub written: u64,
    pub asked_pause: Option<Duration>,
}

impl Endpoint {
    pub fn new(reference: Reference, transport: Transport, login: Login) -> Self {
        Self {
            reference,
            transport,
            login,
            authorization: Mutex::default(),
            has_sent_credentials: false.into(),
        }
    }

    /// Goes on from where an earlier try broke off.
    pub async fn transfer(
        &self,
        path: &str,
        transfer: &mut Transfer,
        sink: &mut dyn Write,
    ) -> io::Result<()> {
        let mut headers = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static(MANIFEST_TYPES))]);
        if transfer.written > 0 {
            headers.insert(RANGE, format!("bytes={}-", transfer.written).parse().map_err(io::Error::other)?);
        }
        let mut answer = self.get(path, &headers).await?;
        let resumes = answer
            .header(CONTENT_RANGE)
            .is_some_and(|range| range.starts_with(&format!("bytes {}-", transfer.written)));
        let mut repeated = match answer.status() {
            StatusCode::OK => transfer.written,
            StatusCode::PARTIAL_CONTENT if resumes => 0,
            _ => {
                transfer.asked_pause = answer.retry_after();
                return Err(self.refusal(answer).await);
            }
        };
        while let Some(bytes) = answer.next().await? {
            let skipped = repeated.min(bytes.len() as u64);
            repeated -= skipped;
            sink.write_all(&bytes[skipped as usize..])?;
            transfer.written += bytes.len() as u64 - skipped;
        }
        Ok(())
    }

    /// A token can expire at any request, so any may be challenged.
    async fn get(&self, path: &str, headers: &HeaderMap) -> io::Result<Answer> {
        let Self { reference, transport, .. } = self;
        let url = transport.url(&format!("/v2/{}/{path}", reference.repository))?;
        let known = lock(&self.authorization).clone();
        let mut answer = transport.get(url.clone(), headers, known).await?;
        let mut has_logged_in = false;
        for _ in 0..MAX_CHALLENGES {
            if answer.status() != StatusCode::UNAUTHORIZED {
                break;
            }
            let (url, fresh) = if !transport.is_registry(&answer.url) {
                // The credentials are this registry's, so one that it points to gets none.
                (answer.url.clone(), auth::anonymous_token(transport, &answer).await?)
            } else if !std::mem::replace(&mut has_logged_in, true) {
                (url.clone(), self.log_in(&answer).await?)
            } else {
                break;
            };
            let Some(fresh) = fresh else { break };
            answer = transport.get(url, headers, Some(fresh)).await?;
        }
        Ok(answer)
    }

    async fn log_in(&self, challenge: &Answer) -> io::Result<Option<HeaderValue>> {
        let credentials = self.login.credentials(&self.reference.registry).await?;
        self.has_sent_credentials.store(credentials.is_some(), Relaxed);
        let repository = &self.reference.repository;
        let fresh =
            auth::answer_challenge(&self.transport, challenge, repository, credentials.as_ref()).await?;
        lock(&self.authorization).clone_from(&fresh);
        Ok(fresh)
    }

    async fn refusal(&self, answer: Answer) -> io::Error {
        let (status, reference, pause) = (answer.status(), &self.reference, answer.retry_after());
        let (registry, is_own) = (&reference.registry, self.transport.is_registry(&answer.url));
        let other = answer.url.host_str().unwrap_or_default().to_owned();
        let said = answer.complaint().await;
        match status.as_u16() {
            401 | 403 => Cause::Unauthorized.because(match self.has_sent_credentials.load(Relaxed) {
                _ if !is_own => {
                    format!("{registry} points to {other}, which wants credentials of its own{said}")
                }
                true => format!(
                    "the registry refuses the credentials for {reference}, or has no such image{said}"
                ),
                false => {
                    format!("the registry wants credentials for {reference}, or has no such image{said}")
                }
            }),
            429 => {
                let wait = pause.map_or("later".into(), |pause| format!("in {} s", pause.as_secs()));
                Cause::RateLimited.because(format_args!(
                    "{registry} limits the rate of pulls{said}; try again {wait}, \
                     or give it credentials or a mirror in [registries.hosts]"
                ))
            }
            408 | 500 | 502..=599 => {
                Cause::Unreachable.because(format_args!("{registry} answers {status}{said}"))
            }
            _ => Cause::NotFound.because(format_args!("{registry} answers {status}{said}")),
        }
    }
}
