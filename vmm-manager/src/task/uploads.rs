//! Big inputs, streamed to disk ahead of the task that names them.

use std::io;
use std::pin::pin;

use bytes::Bytes;
use embercell_images::digest::Hasher;
use embercell_images::error::{Doing, unless_missing};
use futures_util::{Stream, StreamExt};
use jiff::SignedDuration;
use tempfile::NamedTempFile;
use tokio::io::AsyncWriteExt;
use uuid::Uuid;

use super::{Error, Service};

use crate::policy::Caller;
use crate::record::Upload;
use crate::tenancy::Role;
use crate::util::{blocking, now, sync};

const LIFETIME: SignedDuration = SignedDuration::from_hours(24);

impl Service {
    pub async fn upload(
        &self,
        caller: &Caller,
        body: impl Stream<Item = io::Result<Bytes>>,
        idempotency_key: Option<String>,
    ) -> Result<Upload, Error> {
        caller.require_role(Role::User)?;
        let mut allowance = self.allowance(&caller.key.tenant, self.quotas_of(caller)).await?;
        allowance.take(0)?;
        let (folder, limit_mib) = (self.folders.uploads.clone(), self.config.limits.input_mib);
        // The temporary name takes the file with it if the body breaks off.
        let (file, temporary) = NamedTempFile::new_in(&folder).at("write in", &folder)?.into_parts();
        let (mut file, mut body) = (tokio::fs::File::from_std(file), pin!(body));
        let (mut hasher, mut size_bytes) = (Hasher::default(), 0);
        while let Some(bytes) = body.next().await {
            let bytes = bytes.map_err(Error::BodyBroken)?;
            size_bytes += bytes.len() as u64;
            Error::check_input_size(size_bytes, limit_mib)?;
            allowance.take(bytes.len() as u64)?;
            hasher.update(&bytes);
            file.write_all(&bytes).await.doing("store an upload")?;
        }
        file.flush().await.doing("store an upload")?;
        file.sync_all().await.doing("store an upload")?;

        let new =
            Upload { id: Uuid::now_v7(), size_bytes, sha256: hasher.finish(), expires_at: now() + LIFETIME };
        temporary.persist(self.folders.upload(new.id)).doing("store an upload")?;
        blocking(move || sync(&folder)).await?;
        let stored = self.store.insert_upload(caller, &new, idempotency_key.as_deref()).await;
        if !stored.as_ref().is_ok_and(|stored| stored.id == new.id) {
            self.remove_upload_file(new.id).await?;
        }
        Some(stored?).filter(|stored| stored.sha256 == new.sha256).ok_or(Error::IdempotencyKeyReused)
    }

    /// Tasks that already name the upload keep it.
    pub async fn delete_upload(&self, caller: &Caller, id: Uuid) -> Result<(), Error> {
        self.store.upload(caller.scope(), id).await?.ok_or(Error::NotFound("upload"))?;
        caller.require_role(Role::User)?;
        self.store.delete_upload(id).await?;
        Ok(self.remove_upload_file(id).await?)
    }

    pub(super) async fn expire_uploads(&self) -> Result<(), Error> {
        for id in self.store.expire_uploads().await? {
            self.remove_upload_file(id).await?;
        }
        Ok(())
    }

    async fn remove_upload_file(&self, id: impl ToString) -> io::Result<()> {
        let path = self.folders.upload(id);
        unless_missing(tokio::fs::remove_file(&path).await).map(drop).at("remove", &path)
    }
}
