//! In a fleet, an image goes into the bucket before it gets a name, and each node fetches those that it needs.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use embercell_images::catalog::image_in;
use embercell_images::image_store::PORTABLE;
use embercell_images::{Image, ImageStore};
use embercell_policy::config::Config;
use embercell_store::audit::{Actor, Event};
use embercell_store::bucket::Bucket;
use embercell_sys::error::Doing;
use embercell_sys::threads::blocking;
use embercell_types::digest::Digest;
use embercell_types::image::{NamedImage, Origin};
use tokio::process::{Child, Command};

use super::ImageService;
use crate::error::Error;
use crate::turns::KeyedSemaphore;

pub struct Sharing {
    bucket: Bucket,
    /// By digest, so that of many who need one image, the first fetches it for all.
    fetching: KeyedSemaphore,
    mirroring: tokio::sync::Mutex<()>,
    /// The fleet's catalog, as this host's was last made to match it.
    mirrored_revision: AtomicU64,
}

impl Sharing {
    pub fn of(config: &Config) -> io::Result<Option<Arc<Self>>> {
        let Some(url) = &config.object_store_url else { return Ok(None) };
        let (bucket, fetching) = (Bucket::open(url, config.fleet.lease())?, KeyedSemaphore::new(1));
        Ok(Some(Arc::new(Self {
            bucket,
            fetching,
            mirroring: Default::default(),
            mirrored_revision: u64::MAX.into(),
        })))
    }
}

fn key_of(digest: &Digest) -> String {
    format!("images/{}", digest.hex())
}

/// It reads only what another node's `tar` wrote from a real tree, never a tenant's own archive.
fn tar(action: &str, folder: &Path) -> Command {
    let mut tar = Command::new("tar");
    tar.args([action, "--file=-", "--format=posix", "--numeric-owner", "--xattrs", "--xattrs-include=*"]);
    tar.args(["--warning=none", "--directory"]).arg(folder).env_remove("TAR_OPTIONS");
    tar.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
    tar
}

async fn succeeded(mut tar: Child) -> io::Result<()> {
    let status = tar.wait().await?;
    if status.success() { Ok(()) } else { Err(io::Error::other(format!("tar failed with {status}"))) }
}

impl ImageService {
    /// `image` must be held until it has its name.
    pub(crate) async fn share(&self, image: &Image) -> Result<(), Error> {
        let Some(sharing) = &self.sharing else { return Ok(()) };
        // One with no name may be in the bucket too, but about to be swept.
        if self.store.catalog().is_image_named(image.digest()).await? {
            return Ok(());
        }
        let mut tar =
            tar("--create", image.folder()).args(PORTABLE).stdout(Stdio::piped()).spawn().doing("run tar")?;
        let archive = tar.stdout.take().ok_or(io::Error::other("tar has no output"))?;
        Ok(sharing.bucket.put(&key_of(image.digest()), archive, succeeded(tar)).await?)
    }

    /// The image in `image_store`, where it is fetched to if this is a fleet's node.
    pub(crate) async fn fetch(
        &self,
        image_store: &ImageStore,
        digest: &Digest,
    ) -> Result<Option<Image>, Error> {
        let sharing = match (image_in(image_store, digest)?, &self.sharing) {
            (None, Some(sharing)) => sharing,
            (found, _) => return Ok(found),
        };
        let _first = sharing.fetching.take(digest.hex()).await;
        if let Some(image) = image_in(image_store, digest)? {
            return Ok(Some(image));
        }
        let (image_store, wanted) = (image_store.clone(), digest.clone());
        let staging = blocking(move || image_store.stage()).await?;
        let mut tar = tar("--extract", staging.path()).stdin(Stdio::piped()).spawn().doing("run tar")?;
        let archive = tar.stdin.take().ok_or(io::Error::other("tar has no input"))?;
        match sharing.bucket.copy_into(&key_of(digest), archive).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            copied => copied?,
        }
        succeeded(tar).await?;
        tracing::info!(%digest, "fetched an image from the bucket");
        Ok(Some(blocking(move || staging.complete(&wanted)).await?))
    }

    /// For a task that another node admitted.
    pub(crate) async fn fetch_any(&self, digest: &Digest) -> Result<Option<Image>, Error> {
        self.catch_up(|named| named.digest == *digest).await?;
        match image_in(&self.catalog.image_store, digest)? {
            None => self.fetch(&self.image_store, digest).await,
            found => Ok(found),
        }
    }

    /// So that a change at one node holds for the next request at any. It waits for the download of a new image
    /// only if that `is_wanted`.
    pub(crate) async fn catch_up(&self, is_wanted: impl Fn(&NamedImage) -> bool) -> Result<(), Error> {
        match &self.sharing {
            Some(sharing)
                if self.store.catalog().revision().await? != sharing.mirrored_revision.load(Relaxed) =>
            {
                self.mirror(sharing, is_wanted).await
            }
            _ => Ok(()),
        }
    }

    /// Makes this host's catalog the fleet's. It first offers the names that the fleet has never had, and a `base`
    /// that `setup` has made since the fleet's.
    pub(crate) async fn mirror_catalog(&self) -> Result<(), Error> {
        let Some(sharing) = &self.sharing else { return Ok(()) };
        let shared = self.store.catalog().all().await?;
        for named in self.catalog.all()? {
            if is_news(&named, shared.get(&named.name))
                && let Some(image) = image_in(&self.catalog.image_store, &named.digest)?
            {
                self.share(&image).await?;
                // The upload may have taken long.
                if is_news(&named, self.store.catalog().all().await?.get(&named.name)) {
                    let event = Event::image_named(Actor::Host, &named);
                    self.store.catalog().put(&named.name, Some(&named), event).await?;
                }
            }
        }
        self.mirror(sharing, |_| true).await
    }

    async fn mirror(&self, sharing: &Sharing, is_wanted: impl Fn(&NamedImage) -> bool) -> Result<(), Error> {
        for named in self.copy_names(sharing).await? {
            if is_wanted(&named) {
                let missing =
                    || io::Error::other(format!("the bucket lacks the catalog's image {}", named.name));
                let _held =
                    self.fetch(&self.catalog.image_store, &named.digest).await?.ok_or_else(missing)?;
                self.copy_names(sharing).await?;
            }
        }
        Ok(())
    }

    /// Returns those that must wait for their images.
    async fn copy_names(&self, sharing: &Sharing) -> Result<Vec<NamedImage>, Error> {
        let _alone = sharing.mirroring.lock().await;
        let (revision, mut waiting) = (self.store.catalog().revision().await?, Vec::new());
        let own =
            BTreeMap::from_iter(self.catalog.all()?.into_iter().map(|named| (named.name.clone(), named)));
        for (name, shared) in self.store.catalog().all().await? {
            let own = own.get(&name);
            if serde_json::json!(own) == serde_json::json!(shared)
                || own.is_some_and(|own| is_news(own, Some(&shared)))
            {
                continue;
            }
            match shared {
                None => self.catalog.remove(&name)?,
                Some(named) => match image_in(&self.catalog.image_store, &named.digest)? {
                    Some(_held) => self.catalog.put(&named)?,
                    None => waiting.push(named),
                },
            }
        }
        if waiting.is_empty() {
            sharing.mirrored_revision.store(revision, Relaxed);
        }
        Ok(waiting)
    }
}

fn is_news(own: &NamedImage, shared: Option<&Option<NamedImage>>) -> bool {
    let is_from_setup = |named: &NamedImage| named.provenance.origin == Origin::Setup;
    match shared {
        None => true,
        Some(None) => false,
        Some(Some(shared)) => {
            is_from_setup(own)
                && is_from_setup(shared)
                && own.digest != shared.digest
                && own.created_at > shared.created_at
        }
    }
}
