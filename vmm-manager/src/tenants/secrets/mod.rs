//! Manages secrets. A value goes in here, and comes out only for the gateway.

mod vault;

use std::io;
use std::path::PathBuf;

use embercell_policy::config::Config;
use embercell_policy::{Caller, Refusal, Scope};
use embercell_store::audit::Event;
use embercell_store::{Store, StoredSecret};
use embercell_sys::threads::blocking;
use embercell_types::egress::secret;
use embercell_types::record::Page;
use embercell_types::tenancy::{Role, Secret, SecretRequest};
use embercell_types::time::now;
use embercell_types::visibility::{Owned, Visibility, resolve_name};
use serde::Serialize;

use self::vault::Vault;
use super::accounts::Accounts;
use crate::error::Error;

/// For each tenant. Those that its admins make are not counted.
const MAX_USERS_SECRETS: u32 = 10_000;

/// Whose secrets a call is about. Without them, the caller's tenant, and what the name means to the caller.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Whose {
    pub tenant: Option<String>,
    pub owner: Option<String>,
}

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
        let new = self.seal(caller, request).await?;
        if !new.is_made_by_admin
            && self.store.secrets().count_made_by_users(new.tenant()).await? >= MAX_USERS_SECRETS.into()
        {
            return Err(Error::OverQuota { name: "secrets", quota: MAX_USERS_SECRETS });
        }
        match self.store.secrets().put(&new, None, Event::secret_created(caller, &new.secret)).await? {
            true => Ok(new.secret),
            false => Err(Error::SecretExists),
        }
    }

    /// Always whole. If its hosts could change alone, a value could be read by sending it to one's own.
    pub async fn replace(
        &self,
        caller: &Caller,
        name: &str,
        owner: Option<String>,
        mut request: SecretRequest,
    ) -> Result<Secret, Error> {
        if request.name.get_or_insert(name.into()) != name {
            return Err(Refusal::invalid("name", "cannot be changed").into());
        }
        let (whose, visibility) = (Whose { tenant: request.tenant.clone(), owner }, request.visibility);
        let old = self.find_to_change(caller, &whose, name).await?;
        // An admin's value must not land in a user's own secret by a likeness of names.
        let is_own =
            old.owner() == caller.key.owner && (old.is_made_by_admin || caller.key.role < Role::Admin);
        if whose.owner.is_none() && !is_own && !old.is_shared() {
            return Err(Error::NotFound("secret"));
        }
        let StoredSecret { secret, sealed, is_made_by_admin } = self.seal(caller, request).await?;
        let replaced = |old: &StoredSecret| {
            let Secret { owner, created_at, .. } = old.secret.clone();
            let secret = Secret {
                owner,
                created_at,
                visibility: visibility.unwrap_or(old.visibility()),
                ..secret.clone()
            };
            (
                Event::secret_replaced(caller, &secret),
                StoredSecret { secret, sealed: sealed.clone(), is_made_by_admin },
            )
        };
        self.change(caller, old, replaced).await
    }

    pub async fn set_visibility(
        &self,
        caller: &Caller,
        whose: &Whose,
        name: &str,
        visibility: Visibility,
    ) -> Result<Secret, Error> {
        let changed = |old: &StoredSecret| {
            let secret = Secret { visibility, ..old.secret.clone() };
            (
                Event::visibility_changed(caller, "secret", name, &secret),
                StoredSecret { secret, ..old.clone() },
            )
        };
        self.change(caller, self.find_to_change(caller, whose, name).await?, changed).await
    }

    async fn change(
        &self,
        caller: &Caller,
        mut old: StoredSecret,
        change: impl Fn(&StoredSecret) -> (Event, StoredSecret),
    ) -> Result<Secret, Error> {
        let Secret { name, tenant, owner, .. } = old.secret.clone();
        let whose = Whose { tenant: Some(tenant.clone()), owner: Some(owner) };
        // Each further round means that another change went through.
        loop {
            let (event, new) = change(&old);
            if self.store.secrets().put(&new, Some(&old), event).await? {
                return Ok(new.secret);
            }
            let namesakes = self.store.secrets().named(&tenant, &name).await?;
            if namesakes.iter().any(|other| other.owner() != new.owner() && other.clashes_with(&new)) {
                return Err(Error::SecretExists);
            }
            old = self.find_to_change(caller, &whose, &name).await?;
        }
    }

    async fn seal(&self, caller: &Caller, request: SecretRequest) -> Result<StoredSecret, Error> {
        self.tenant(caller, request.tenant.as_deref()).await?;
        let (secret, value) = caller.admit_secret(request, now())?;
        if !self.store.may_make_secrets_key() {
            self.key_file.exists().then_some(()).ok_or(Error::NoSecretsKey)?;
            self.check_key().await?;
        // A new key beside values that the lost one sealed would keep it from being restored.
        } else if self.any().await?.is_none() {
            let key_file = self.key_file.clone();
            blocking(move || embercell_sys::key_file::make(&key_file)).await?;
        }
        let sealed = self.vault().await?.seal(&secret, value)?;
        Ok(StoredSecret { secret, sealed, is_made_by_admin: caller.key.role >= Role::Admin })
    }

    async fn find(&self, caller: &Caller, whose: &Whose, name: &str) -> Result<StoredSecret, Error> {
        let namesakes =
            self.store.secrets().named(self.tenant(caller, whose.tenant.as_deref()).await?, name).await?;
        caller.pick(namesakes, whose.owner.as_deref())?.ok_or(Error::NotFound("secret"))
    }

    async fn find_to_change(
        &self,
        caller: &Caller,
        whose: &Whose,
        name: &str,
    ) -> Result<StoredSecret, Error> {
        let found = self.find(caller, whose, name).await?;
        caller.require_role(if found.is_made_by_admin { Role::Admin } else { Role::User })?;
        Ok(caller.require_control(&found).map(|()| found)?)
    }

    pub async fn get(&self, caller: &Caller, whose: &Whose, name: &str) -> Result<Secret, Error> {
        Ok(self.find(caller, whose, name).await?.secret)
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
        if cursor.is_some_and(|cursor| !cursor.contains('/')) {
            return Err(Refusal::invalid("cursor", "is not one that this list gave").into());
        }
        let scope = Scope { tenant: tenant.or(caller.scope().tenant), ..caller.scope() };
        let stored = self.store.secrets().list(scope, cursor.unwrap_or_default(), limit + 1).await?;
        Ok(Page::by_cursors(
            stored.into_iter().map(|(cursor, stored)| (cursor, stored.secret)).collect(),
            limit,
        ))
    }

    pub async fn delete(&self, caller: &Caller, whose: &Whose, name: &str) -> Result<(), Error> {
        let (mut old, mut whose) = (self.find_to_change(caller, whose, name).await?, whose.clone());
        whose.owner = Some(old.owner().into());
        while !self.store.secrets().delete(&old, Event::secret_deleted(caller, &old.secret)).await? {
            old = self.find_to_change(caller, &whose, name).await?;
        }
        Ok(())
    }

    /// As the gateway needs it, for a task or a sandbox of `owner`. With none, only a shared secret is found.
    pub(crate) async fn reveal(
        &self,
        tenant: &str,
        owner: Option<&str>,
        name: &str,
        placeholder: &str,
    ) -> Result<Option<secret::Secret>, Error> {
        let owner = owner.unwrap_or_default();
        let Some(stored) = resolve_name(owner, self.store.secrets().named(tenant, name).await?) else {
            return Ok(None);
        };
        let is_personal = stored.owner() == owner && !stored.is_made_by_admin;
        let value = self.vault().await?.unseal(&stored.secret, &stored.sealed)?;
        let Secret { name, hosts, header, .. } = stored.secret;
        Ok(Some(secret::Secret { name, hosts, header, placeholder: placeholder.into(), value, is_personal }))
    }

    /// Whether the key opens what is stored.
    pub(crate) async fn check_key(&self) -> Result<(), Error> {
        let Some(stored) = self.any().await? else { return Ok(()) };
        Ok(self.vault().await?.unseal(&stored.secret, &stored.sealed).map(drop)?)
    }

    async fn any(&self) -> Result<Option<StoredSecret>, Error> {
        Ok(self.store.secrets().list(Caller::host().scope(), "", 1).await?.pop().map(|(_, stored)| stored))
    }

    async fn vault(&self) -> io::Result<Vault> {
        if !self.store.may_make_secrets_key() && !self.key_file.exists() {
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
