//! Manages secrets. A value goes in here, and comes out only for the gateway.

mod vault;

use std::io;
use std::path::PathBuf;

use embercell_egress::secret;

use self::vault::Vault;
use crate::accounts::Accounts;
use crate::audit::Event;
use crate::config::Config;
use crate::error::Error;
use crate::policy::{Caller, Refusal};
use crate::record::Page;
use crate::store::Store;
use crate::tenancy::{Role, Secret, SecretRequest};
use crate::util::{blocking, now};

pub struct Secrets<'a> {
    store: &'a Store,
    key_file: PathBuf,
}

impl<'a> Secrets<'a> {
    pub fn new(store: &'a Store, config: &Config) -> Self {
        Self {
            store,
            key_file: config.secrets_key_file.clone().unwrap_or(config.state_dir.join("secrets.key")),
        }
    }

    pub async fn create(&self, caller: &Caller, request: SecretRequest) -> Result<Secret, Error> {
        let (secret, sealed) = self.seal(caller, request).await?;
        match self.store.insert_secret(&secret, &sealed, Event::secret_created(caller, &secret)).await? {
            true => self.get(caller, Some(&secret.tenant), &secret.name).await,
            false => Err(Error::SecretExists),
        }
    }

    /// Always whole. If its hosts could change alone, a value could be read by sending it to one's own.
    pub async fn replace(
        &self,
        caller: &Caller,
        name: &str,
        mut request: SecretRequest,
    ) -> Result<Secret, Error> {
        if request.name.get_or_insert(name.into()) != name {
            return Err(Refusal::invalid("name", "cannot be changed").into());
        }
        self.get(caller, request.tenant.as_deref(), name).await?;
        let (secret, sealed) = self.seal(caller, request).await?;
        match self.store.update_secret(&secret, &sealed, Event::secret_replaced(caller, &secret)).await? {
            true => self.get(caller, Some(&secret.tenant), name).await,
            false => Err(Error::NotFound("secret")),
        }
    }

    async fn seal(&self, caller: &Caller, request: SecretRequest) -> Result<(Secret, String), Error> {
        self.tenant(caller, request.tenant.as_deref()).await?;
        let (secret, value) = caller.bind(request, now())?;
        if self.store.is_shared() {
            // A key that this node made for itself would be of no use to the others.
            self.key_file.exists().then_some(()).ok_or(Error::NoSecretsKey)?;
            self.check_key().await?;
        // A new key beside values that the lost one sealed would keep it from being restored.
        } else if self.store.secrets(None, ("", ""), 1).await?.is_empty() {
            let key_file = self.key_file.clone();
            blocking(move || crate::key_file::make(&key_file)).await?;
        }
        let sealed = self.vault().await?.seal(&secret, value)?;
        Ok((secret, sealed))
    }

    /// Any key can see its tenant's, so as to know what to ask for.
    pub async fn get(&self, caller: &Caller, tenant: Option<&str>, name: &str) -> Result<Secret, Error> {
        let found = self.store.secret(self.tenant(caller, tenant).await?, name).await?;
        found.map(|(secret, _)| secret).ok_or(Error::NotFound("secret"))
    }

    pub async fn list(
        &self,
        caller: &Caller,
        tenant: Option<&str>,
        cursor: Option<&str>,
        limit: u32,
    ) -> Result<Page<Secret>, Error> {
        if tenant.is_some() {
            self.tenant(caller, tenant).await?;
        }
        let after = cursor.map_or(Some(("", "")), |cursor| cursor.split_once('/'));
        let after = after.ok_or_else(|| Refusal::invalid("cursor", "is not one that this list gave"))?;
        let secrets = self.store.secrets(tenant.or(caller.scope().tenant), after, limit + 1).await?;
        Ok(Page::of(secrets, limit, |secret| format!("{}/{}", secret.tenant, secret.name)))
    }

    pub async fn delete(&self, caller: &Caller, tenant: Option<&str>, name: &str) -> Result<(), Error> {
        let secret = self.get(caller, tenant, name).await?;
        caller.require_role(Role::Admin)?;
        Ok(self.store.delete_secret(&secret.tenant, name, Event::secret_deleted(caller, &secret)).await?)
    }

    /// As the gateway needs it. Absent if there is no such secret.
    pub(crate) async fn reveal(
        &self,
        tenant: &str,
        name: &str,
        placeholder: &str,
    ) -> Result<Option<secret::Secret>, Error> {
        let Some((stored, sealed)) = self.store.secret(tenant, name).await? else { return Ok(None) };
        let value = self.vault().await?.unseal(&stored, &sealed)?;
        let Secret { name, hosts, header, .. } = stored;
        Ok(Some(secret::Secret { name, hosts, header, placeholder: placeholder.into(), value }))
    }

    /// Whether the key opens what is stored.
    pub(crate) async fn check_key(&self) -> Result<(), Error> {
        match self.store.secrets(None, ("", ""), 1).await?.first() {
            Some(secret) => self.reveal(&secret.tenant, &secret.name, "").await.map(drop),
            None => Ok(()),
        }
    }

    async fn vault(&self) -> io::Result<Vault> {
        if self.store.is_shared() && !self.key_file.exists() {
            return Err(io::Error::other(Error::NoSecretsKey.to_string()));
        }
        let key_file = self.key_file.clone();
        blocking(move || Vault::open(&key_file)).await
    }

    /// The one that is named, or else the caller's.
    async fn tenant<'b>(&self, caller: &'b Caller, named: Option<&'b str>) -> Result<&'b str, Error> {
        let name = named.unwrap_or(&caller.key.tenant);
        Accounts(self.store).settings(caller, name).await.map(|_| name)
    }
}
