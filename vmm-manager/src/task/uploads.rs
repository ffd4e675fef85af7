//! Big inputs, streamed to disk ahead of the task that names them.

use std::io;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use embercell_policy::Caller;
use embercell_policy::config::mib_to_bytes;
use embercell_sys::error::{Doing, unless_missing};
use embercell_sys::files::sync;
use embercell_sys::threads::blocking;
use embercell_types::digest::Hasher;
use embercell_types::record::{Page, Upload};
use embercell_types::tenancy::Role;
use embercell_types::time::now;
use futures_util::{Stream, StreamExt};
use jiff::SignedDuration;
use tempfile::NamedTempFile;
use tokio::io::AsyncWriteExt;
use uuid::Uuid;

use super::{Error, Service};

const LIFETIME: SignedDuration = SignedDuration::from_hours(24);

impl Service {
    pub async fn upload(
        self: &Arc<Self>,
        caller: &Caller,
        body: impl Stream<Item = io::Result<Bytes>>,
        announced_bytes: u64,
        idempotency_key: Option<String>,
    ) -> Result<Upload, Error> {
        caller.require_role(Role::User)?;
        if let Some(key) = &idempotency_key
            && let Some(earlier) = self.store.uploads().made_with(caller.own(), key).await?
        {
            return confirm_repeat(earlier, body).await;
        }
        let mut allowance = self.allowance(&caller.key.tenant, self.quotas_of(caller)).await?;

        let (folder, limit_mib) = (self.folders.uploads.clone(), self.config().limits.input_mib);
        Error::check_input_size(announced_bytes, limit_mib)?;
        self.disk.check()?;
        // The temporary name takes the file with it if the body breaks off.
        let (file, temporary) = NamedTempFile::new_in(&folder).at("write in", &folder)?.into_parts();
        let (mut file, mut body) = (tokio::fs::File::from_std(file), pin!(body));
        let (mut hasher, mut size_bytes) = (Hasher::default(), 0);
        while let Some(bytes) = body.next().await {
            let bytes = bytes.map_err(Error::BodyBroken)?;
            size_bytes += bytes.len() as u64;
            Error::check_input_size(size_bytes, limit_mib)?;
            allowance.take(bytes.len() as u64)?;
            self.disk.check()?;
            hasher.update(&bytes);
            file.write_all(&bytes).await.doing("store an upload")?;
        }
        file.flush().await.doing("store an upload")?;
        file.sync_all().await.doing("store an upload")?;

        let new = Upload {
            id: Uuid::now_v7(),
            tenant: caller.key.tenant.clone(),
            owner: caller.key.owner.clone(),
            size_bytes,
            sha256: hasher.finish(),
            expires_at: now() + LIFETIME,
        };
        let caller = caller.clone();
        self.detached(|service| async move {
            let _allowance = allowance;
            temporary.persist(service.folders.upload(new.id)).doing("store an upload")?;
            service.record_upload(&caller, new, idempotency_key.as_deref()).await
        })
        .await
    }

    /// Its file is removed unless it ends up on record.
    async fn record_upload(
        &self,
        caller: &Caller,
        new: Upload,
        idempotency_key: Option<&str>,
    ) -> Result<Upload, Error> {
        let storing = async {
            let folder = self.folders.uploads.clone();
            blocking(move || sync(&folder)).await?;
            if let Some(fleet) = &self.fleet {
                fleet.bucket.put_file(&format!("uploads/{}", new.id), &self.folders.upload(new.id)).await?;
            }
            Ok::<_, Error>(self.store.uploads().insert(&new, idempotency_key).await?)
        };
        let stored = storing.await;
        match stored.as_ref().is_ok_and(|stored| stored.id == new.id) {
            true => self.check_upload_across_nodes(caller, new.id).await?,
            false => self.remove_upload_file(new.id).await?,
        }
        Some(stored?).filter(|stored| stored.sha256 == new.sha256).ok_or(Error::IdempotencyKeyReused)
    }

    /// Uploads that arrive at other nodes meanwhile are in no allowance of this one.
    async fn check_upload_across_nodes(&self, caller: &Caller, id: Uuid) -> Result<(), Error> {
        match self.quotas_of(caller).stored_mib.filter(|_| self.fleet.is_some()) {
            Some(quota) if self.stored_bytes(&caller.key.tenant).await? > mib_to_bytes(quota) => {
                self.store.uploads().delete(id).await?;
                self.remove_upload_file(id).await.and(Err(Error::OverQuota { name: "stored_mib", quota }))
            }
            _ => Ok(()),
        }
    }

    pub async fn uploads(
        &self,
        caller: &Caller,
        cursor: Option<Uuid>,
        limit: u32,
    ) -> Result<Page<Upload>, Error> {
        Ok(Page::of(self.store.uploads().list(caller.scope(), cursor, limit + 1).await?, limit, |upload| {
            upload.id.to_string()
        }))
    }

    /// Tasks that already name the upload keep it.
    pub async fn delete_upload(self: &Arc<Self>, caller: &Caller, id: Uuid) -> Result<(), Error> {
        self.store.uploads().get(caller.scope(), id).await?.ok_or(Error::NotFound("upload"))?;
        caller.require_role(Role::User)?;
        self.detached(|service| async move {
            service.store.uploads().delete(id).await?;
            service.remove_upload_file(id).await
        })
        .await
    }

    pub(super) async fn expire_uploads(&self) -> Result<(), Error> {
        for id in self.store.uploads().expire().await? {
            self.remove_upload_file(id).await?;
        }
        Ok(())
    }

    async fn remove_upload_file(&self, id: Uuid) -> Result<(), Error> {
        let path = self.folders.upload(id);
        unless_missing(tokio::fs::remove_file(&path).await).at("remove", &path)?;
        match &self.fleet {
            Some(fleet) if !self.store.placements().is_upload_needed(id).await? => {
                Ok(fleet.bucket.remove(&format!("uploads/{id}")).await?)
            }
            _ => Ok(()),
        }
    }
}

/// A repeat stores nothing, so it needs no room.
async fn confirm_repeat(
    earlier: Upload,
    body: impl Stream<Item = io::Result<Bytes>>,
) -> Result<Upload, Error> {
    let (mut body, mut hasher, mut left) = (pin!(body), Hasher::default(), earlier.size_bytes);
    while let Some(bytes) = body.next().await {
        let bytes = bytes.map_err(Error::BodyBroken)?;
        left = left.checked_sub(bytes.len() as u64).ok_or(Error::IdempotencyKeyReused)?;
        hasher.update(&bytes);
    }
    if hasher.finish() == earlier.sha256 { Ok(earlier) } else { Err(Error::IdempotencyKeyReused) }
}
