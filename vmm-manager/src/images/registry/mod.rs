//! A client of the OCI distribution API. A registry, and every host that it points to, is hostile.

mod auth;
pub mod credential_helper;
mod endpoint;
mod login;
mod reach;
mod transport;

use std::io::{self, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use embercell_egress::gateway::Upstream;
use embercell_images::oci::MAX_DOCUMENT_BYTES;
use embercell_images::progress::ImportProgress;
use embercell_images::rejection::{Cause, Rejection, concerning};
use embercell_images::signature::{self, PublicKey, Repository};
use embercell_images::source::{self, Kind, Source};
use embercell_policy::config::Config;
use embercell_sys::threads::lock;
use embercell_types::digest::Digest;
use embercell_types::image::{Credentials, Pull};
use embercell_types::oci::Stage;
use embercell_types::reference::{Reference, Version};
use tokio::runtime::Handle;

use self::endpoint::{Endpoint, Transfer};
use self::login::Login;
use self::reach::Reach;
use self::transport::Transport;

/// In a row, with no byte gained. They take 2 s while a caller may be waiting, and 26 s once there is work to lose.
const TRIES_TO_RESOLVE: u32 = 4;
const TRIES_TO_FETCH: u32 = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// How long each may stay silent. A mirror that hangs must leave the registry time within an admission's 90 s.
const REGISTRY_SILENCE: Duration = Duration::from_secs(60);
const MIRROR_SILENCE: Duration = Duration::from_secs(20);

/// One repository. Its methods block, so they are for a thread of their own.
pub(crate) struct Registry {
    reference: Reference,
    origin: Endpoint,
    mirror: Option<Endpoint>,
    mirror_state: Mutex<MirrorState>,
    progress: Arc<ImportProgress>,
    executor: Handle,
}

#[derive(Clone)]
enum MirrorState {
    Untried,
    HasTheImage,
    /// With what went wrong. The rest comes from the registry itself.
    Failed(String),
}

impl Registry {
    /// No tenant is the catalog. `credentials` are the request's own, and never go to a mirror.
    pub fn new(
        config: &Config,
        tenant: Option<&str>,
        reference: Reference,
        credentials: Option<Credentials>,
        outside: Arc<Upstream>,
        progress: Arc<ImportProgress>,
    ) -> io::Result<Self> {
        let (host, is_operators) = (&reference.registry, tenant.is_none());
        let endpoint = |reference: Reference, reach, credentials: Option<Credentials>, silence| {
            let configured = || Login::configured(&config.registries, &reference.registry, tenant);
            let login = credentials.map_or_else(configured, Login::Request);
            let transport = Transport::new(&reference.registry, reach, Arc::clone(&outside), silence)?;
            io::Result::Ok(Endpoint::new(reference, transport, login))
        };
        let mirror = config.registries.hosts.get(host).and_then(|host| host.mirror.as_ref()).map(|mirror| {
            let reference = mirror.reference_for(&reference);
            let reach = Reach::for_mirror(config, mirror, &reference.registry, is_operators);
            endpoint(reference, reach, None, MIRROR_SILENCE)
        });
        Ok(Self {
            origin: endpoint(
                reference.clone(),
                Reach::new(config, host, is_operators),
                credentials,
                REGISTRY_SILENCE,
            )?,
            mirror: mirror.transpose()?,
            mirror_state: MirrorState::Untried.into(),
            reference,
            progress,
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
        let (progress, download) = (&self.progress, self.ask_mirror_then_origin(path, sink));
        self.executor.block_on(async {
            match tokio::time::timeout(progress.time_left(), progress.cancel.run_until_cancelled(download))
                .await
            {
                Ok(Some(outcome)) => outcome,
                _ => progress.check().and(Err(Cause::Interrupted.because("the import took too long"))),
            }
        })
    }

    async fn ask_mirror_then_origin(&self, path: &str, sink: &mut dyn Write) -> io::Result<()> {
        let (mut transfer, mut state) = (Transfer::default(), lock(&self.mirror_state).clone());
        if let Some(mirror) = self.mirror.as_ref().filter(|_| !matches!(state, MirrorState::Failed(_))) {
            let Err(error) = self.persist(mirror, path, &mut transfer, sink).await else {
                *lock(&self.mirror_state) = MirrorState::HasTheImage;
                return Ok(());
            };
            let is_by_digest = is_blob(path) || path.starts_with("manifests/sha256:");
            match (Rejection::cause_of(&error), &state) {
                // Signatures are looked for under several names, and the registry may be out of reach.
                (Some(Cause::NotFound | Cause::Unauthorized), MirrorState::HasTheImage) if !is_by_digest => {
                    return Err(error);
                }
                // What a digest names is the same everywhere, so the registry can finish what the mirror began.
                (Some(cause), _) if is_by_digest || transfer.written == 0 => {
                    if cause != Cause::NotFound {
                        tracing::warn!(image = %self.reference, %error, "a mirror failed, so the registry is asked");
                    }
                    state = MirrorState::Failed(error.to_string());
                    lock(&self.mirror_state).clone_from(&state);
                }
                _ => return Err(error),
            }
        }
        self.persist(&self.origin, path, &mut transfer, sink).await.map_err(|error| match state {
            MirrorState::Failed(why) => concerning(format!("the mirror failed ({why}), and then"))(error),
            _ => error,
        })
    }

    async fn persist(
        &self,
        endpoint: &Endpoint,
        path: &str,
        transfer: &mut Transfer,
        sink: &mut dyn Write,
    ) -> io::Result<()> {
        let tries =
            if self.progress.current().stage == Stage::Resolving { TRIES_TO_RESOLVE } else { TRIES_TO_FETCH };
        let mut failures = 0;
        loop {
            let before = transfer.written;
            let Err(error) = endpoint.transfer(path, transfer, sink).await else { return Ok(()) };
            failures = if transfer.written > before { 1 } else { failures + 1 };
            let asked_pause = transfer.asked_pause.take();
            let is_temporary = match Rejection::cause_of(&error) {
                Some(Cause::Truncated) => true,
                // The next try for a mirror is the registry.
                Some(Cause::Unreachable) => std::ptr::eq(endpoint, &self.origin),
                // Docker Hub counts manifests, over hours. A limit on blobs is one on requests a second.
                Some(Cause::RateLimited) => asked_pause.map_or(is_blob(path), |pause| pause <= LONGEST_PAUSE),
                _ => false,
            };
            if failures == tries || !is_temporary {
                return Err(error);
            }
            let pause = asked_pause.unwrap_or(FIRST_PAUSE * (1 << (failures - 1)));
            tokio::time::sleep(pause.min(LONGEST_PAUSE)).await;
        }
    }
}

fn is_blob(path: &str) -> bool {
    path.starts_with("blobs/")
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
