//! A client of the OCI distribution API. A registry, and every host that it points to, is hostile.

mod auth;
mod reach;
mod transport;

use std::io::{self, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use embercell_egress::gateway::Outside;
use embercell_images::digest::Digest;
use embercell_images::gauge::{Gauge, Stage};
use embercell_images::oci::{MANIFEST_TYPES, MAX_DOCUMENT_BYTES};
use embercell_images::reference::{Reference, Version};
use embercell_images::rejection::{Cause, Rejection};
use embercell_images::signature::{self, PublicKey, Repository};
use embercell_images::source::{self, Kind, Source};
use hyper::header::{ACCEPT, CONTENT_RANGE, HeaderValue, RANGE, RETRY_AFTER};
use hyper::{HeaderMap, StatusCode};
use tokio::runtime::Handle;

pub use self::reach::Reach;
use self::transport::{Answer, Transport};
use crate::image::{Credentials, Pull};
use crate::util::lock;

/// In a row, with no byte gained. They take 2 s while a caller may be waiting, and 26 s once there is work to lose.
const TRIES_TO_RESOLVE: u32 = 4;
const TRIES_TO_FETCH: u32 = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// One repository. Its methods block, so they are for a thread of their own.
pub struct Registry {
    reference: Reference,
    transport: Transport,
    credentials: Option<Credentials>,
    authorization: Mutex<Option<HeaderValue>>,
    gauge: Arc<Gauge>,
    executor: Handle,
}

/// How far one download has come.
#[derive(Default)]
struct Transfer {
    written: u64,
    asked_pause: Option<Duration>,
}

impl Registry {
    pub fn new(
        reference: Reference,
        credentials: Option<Credentials>,
        reach: Reach,
        outside: Arc<Outside>,
        gauge: Arc<Gauge>,
    ) -> io::Result<Self> {
        let transport = Transport::new(&reference.registry, reach, outside)?;
        Ok(Self {
            reference,
            transport,
            credentials,
            authorization: Mutex::default(),
            gauge,
            executor: Handle::current(),
        })
    }

    /// With `keys`, one of them must have signed the image.
    pub fn resolve(&self, keys: &[PublicKey]) -> io::Result<Pull> {
        let version = match &self.reference.version {
            Version::Tag(tag) => tag.clone(),
            Version::Digest(digest) => digest.to_string(),
        };
        let missing =
            || Cause::NotFound.because(format_args!("the registry has no image {}", self.reference));
        let image = source::pin(self, self.tagged(&version)?.ok_or_else(missing)?, self.reference.digest())?;
        let signed_by = (!keys.is_empty()).then(|| signature::verify(self, &image, keys)).transpose()?;
        Ok(Pull { reference: self.reference.clone(), image, signed_by })
    }

    fn document(&self, path: &str) -> io::Result<Option<Vec<u8>>> {
        let mut buffer = vec![0; MAX_DOCUMENT_BYTES as usize];
        let mut cursor = io::Cursor::new(buffer.as_mut_slice());
        match self.download(path, &mut cursor) {
            Err(error) if Rejection::cause_of(&error) == Some(Cause::NotFound) => Ok(None),
            Err(error) if error.kind() == io::ErrorKind::WriteZero => {
                Err(Cause::TooLarge.because("the manifest is larger than 4 MiB"))
            }
            outcome => outcome.map(|()| Some(cursor.get_ref()[..cursor.position() as usize].to_vec())),
        }
    }

    fn download(&self, path: &str, sink: &mut dyn Write) -> io::Result<()> {
        let tries =
            if self.gauge.progress().stage == Stage::Resolving { TRIES_TO_RESOLVE } else { TRIES_TO_FETCH };
        let persist = async {
            let (mut transfer, mut failures) = (Transfer::default(), 0);
            loop {
                let before = transfer.written;
                let Err(error) = self.transfer(path, &mut transfer, sink).await else { return Ok(()) };
                failures = if transfer.written > before { 1 } else { failures + 1 };
                let may_pass =
                    matches!(Rejection::cause_of(&error), Some(Cause::Unreachable | Cause::Truncated));
                if failures == tries || !may_pass {
                    return Err(error);
                }
                let pause = transfer.asked_pause.take().unwrap_or(FIRST_PAUSE * (1 << (failures - 1)));
                tokio::time::sleep(pause.min(LONGEST_PAUSE)).await;
            }
        };
        let gauge = &self.gauge;
        self.executor.block_on(async {
            match tokio::time::timeout(gauge.time_left(), gauge.cancel.run_until_cancelled(persist)).await {
                Ok(Some(outcome)) => outcome,
                _ => gauge.check().and(Err(Cause::Interrupted.because("the import took too long"))),
            }
        })
    }

    /// Goes on from where an earlier try broke off.
    async fn transfer(&self, path: &str, transfer: &mut Transfer, sink: &mut dyn Write) -> io::Result<()> {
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
                transfer.asked_pause =
                    answer.header(RETRY_AFTER).and_then(|text| text.parse().ok()).map(Duration::from_secs);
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
        let url = self.transport.url(&format!("/v2/{}/{path}", self.reference.repository))?;
        let known = lock(&self.authorization).clone();
        let answer = self.transport.get(url.clone(), headers, known).await?;
        if answer.status() != StatusCode::UNAUTHORIZED || !answer.is_from_first_host {
            return Ok(answer);
        }
        let fresh =
            auth::answer_challenge(&self.transport, &answer, &self.reference, self.credentials.as_ref());
        let Some(fresh) = fresh.await? else { return Ok(answer) };
        *lock(&self.authorization) = Some(fresh.clone());
        self.transport.get(url, headers, Some(fresh)).await
    }

    async fn refusal(&self, answer: Answer) -> io::Error {
        let (status, reference) = (answer.status(), &self.reference);
        let said = answer.complaint().await;
        match status.as_u16() {
            401 | 403 => Cause::Unauthorized.because(match self.credentials {
                Some(_) => format!(
                    "the registry refuses the credentials for {reference}, or has no such image{said}"
                ),
                None => format!("the registry wants credentials for {reference}, or has no such image{said}"),
            }),
            408 | 429 | 500 | 502..=599 => {
                Cause::Unreachable.because(format_args!("{} answers {status}{said}", reference.registry))
            }
            _ => Cause::NotFound.because(format_args!("{} answers {status}{said}", reference.registry)),
        }
    }
}

impl Source for Registry {
    fn fetch(&self, kind: Kind, digest: &Digest, sink: &mut dyn Write) -> io::Result<()> {
        self.download(
            &format!("{}/{digest}", if kind == Kind::Manifest { "manifests" } else { "blobs" }),
            sink,
        )
    }
}

impl Repository for Registry {
    fn tagged(&self, tag: &str) -> io::Result<Option<Vec<u8>>> {
        self.document(&format!("manifests/{tag}"))
    }

    fn referrers(&self, digest: &Digest) -> io::Result<Option<Vec<u8>>> {
        match self.document(&format!("referrers/{digest}")) {
            // As some registries answer for a route that they lack.
            Err(error) if Rejection::cause_of(&error) == Some(Cause::Unauthorized) => Ok(None),
            outcome => outcome,
        }
    }
}
