//! Issues and checks the tokens that reach into one sandbox.
//! Each stands for the key that asked for it, and ends with that key.

use std::collections::BTreeSet;
use std::sync::Arc;

use embercell_policy::{Caller, Refusal};
use embercell_store::audit::Event;
use embercell_types::digest;
use embercell_types::sandbox::{PortGrant, PortRequest};
use embercell_types::time::seconds_from_now;
use uuid::Uuid;

use super::grants::{Grant, Grants, Reach};
use super::handle::SandboxHandle;
use super::registry::Registry;
use crate::deadline::until;
use crate::error::Error;

/// What a token has shown.
pub struct Bearer {
    pub caller: Caller,
    pub sandbox: Uuid,
    handle: Arc<SandboxHandle>,
    grant: Grant,
}

impl Bearer {
    /// Returns when the token expires or is withdrawn. Its key needs a watch of its own.
    pub async fn until_withdrawn(&self) {
        tokio::select! {
            () = until(self.grant.expires_at) => {}
            () = self.handle.grants.until_removed(self.grant.id) => {}
        }
    }
}

pub struct PortTokens(pub(crate) Arc<Registry>);

impl PortTokens {
    /// The name under which a sandbox's port is served.
    fn host_of(&self, sandbox: Uuid, port: u16) -> String {
        format!("{port}-{sandbox}.{}", self.0.config.get().ports.domain)
    }

    fn shown(&self, sandbox: Uuid, grant: &Grant) -> Option<PortGrant> {
        let Grant { id, key, reach: Reach::Port(port), expires_at, .. } = *grant else { return None };
        Some(PortGrant { id, port, key, host: self.host_of(sandbox, port), expires_at })
    }

    async fn handle_to_open(&self, caller: &Caller, id: Uuid) -> Result<Arc<SandboxHandle>, Error> {
        let (handle, _) = self.0.get_to_use(caller, id).await?;
        let done = handle.record.borrow().done;
        if done { Err(Error::NotRunning(handle.state())) } else { Ok(handle) }
    }

    /// Tokens of keys that are no longer valid open nothing. They are looked for only when the list is full.
    async fn forget_dead_keys_grants(&self, grants: &Arc<Grants>) -> Result<(), Error> {
        if !grants.is_full() {
            return Ok(());
        }
        let mut dead = Vec::new();
        for id in BTreeSet::from_iter(grants.current().iter().map(|grant| grant.key)) {
            if self.0.tenants.valid_key(id).await?.is_none() {
                dead.push(id);
            }
        }
        grants.change(move |list| list.retain(|grant| !dead.contains(&grant.key))).await
    }

    /// Also returns the token, which is not shown again.
    pub async fn open(
        &self,
        caller: &Caller,
        id: Uuid,
        request: PortRequest,
    ) -> Result<(PortGrant, String), Error> {
        let handle = self.handle_to_open(caller, id).await?;
        for (field, is_zero) in [("port", request.port == 0), ("ttl_seconds", request.ttl_seconds == Some(0))]
        {
            if is_zero {
                return Err(Refusal::invalid(field, "must be at least 1").into());
            }
        }
        let grant = Grant::new(caller, Reach::Port(request.port), request.ttl_seconds.map(seconds_from_now))?;
        let shown = self.shown(id, &grant).ok_or(Error::NotFound("port"))?;
        let token = grant.token.clone();
        let opened = Event::port_opened(caller, &handle.record.borrow(), Some(&shown));
        self.0.store.audit().add(opened).await?;
        self.forget_dead_keys_grants(&handle.grants).await?;
        handle.grants.change(|list| list.push(grant)).await.map(|()| (shown, token))
    }

    pub async fn list(&self, caller: &Caller, id: Uuid) -> Result<Vec<PortGrant>, Error> {
        let handle = self.0.get(caller, id).await?;
        if !caller.controls(&*handle.record.borrow()) {
            return Err(Refusal::NotOwner.into());
        }
        Ok(handle.grants.current().iter().filter_map(|grant| self.shown(id, grant)).collect())
    }

    /// This cuts the connections that it opened.
    pub async fn close(&self, caller: &Caller, id: Uuid, grant: Uuid) -> Result<(), Error> {
        let handle = self.0.get_to_change(caller, id).await?;
        handle.grants.find(|one| one.id == grant).ok_or(Error::NotFound("token"))?;
        handle.grants.change(move |list| list.retain(|one| one.id != grant)).await?;
        // A power cut must not bring it back.
        handle.grants.sync().await?;
        let closed = Event::port_closed(caller, &handle.record.borrow(), grant);
        Ok(self.0.store.audit().add(closed).await?)
    }

    /// The caller's tokens for [`Reach::Control`] and [`Reach::AllPorts`]. They are the same each time.
    pub async fn e2b_tokens(&self, caller: &Caller, id: Uuid) -> Result<[String; 2], Error> {
        let handle = self.handle_to_open(caller, id).await?;
        let mut tokens = <[String; 2]>::default();
        for (token, reach) in tokens.iter_mut().zip([Reach::Control, Reach::AllPorts]) {
            let is_it = |grant: &Grant| grant.key == caller.key.id && grant.reach == reach;
            let grant = match handle.grants.find(is_it) {
                Some(grant) => grant,
                None => {
                    self.forget_dead_keys_grants(&handle.grants).await?;
                    let grant = Grant::new(caller, reach, None)?;
                    if reach == Reach::AllPorts {
                        let opened = Event::port_opened(caller, &handle.record.borrow(), None);
                        self.0.store.audit().add(opened).await?;
                    }
                    let stored = grant.clone();
                    handle.grants.change(|list| list.push(stored)).await?;
                    grant
                }
            };
            *token = grant.token;
        }
        Ok(tokens)
    }

    pub async fn bearer_of(&self, sandbox: Uuid, token: &str, reach: Reach) -> Result<Option<Bearer>, Error> {
        // Hashes are compared, so the time that it takes tells nothing of the token.
        let given = digest::of_bytes(token);
        self.bearer_if(Some(sandbox), reach, |token| digest::of_bytes(token) == given).await
    }

    /// For a proof that is made from a token, as a signature is. With no `sandbox`, all are tried.
    pub async fn bearer_if(
        &self,
        sandbox: Option<Uuid>,
        reach: Reach,
        is_proved: impl Fn(&str) -> bool,
    ) -> Result<Option<Bearer>, Error> {
        let covers =
            |granted| granted == reach || (granted == Reach::AllPorts && matches!(reach, Reach::Port(_)));
        let handles = match sandbox {
            Some(id) => Vec::from_iter(self.0.handles.get(id)),
            None => self.0.handles.all(),
        };
        let found = handles.into_iter().find_map(|handle| {
            Some((
                handle.id(),
                handle.grants.find(|grant| covers(grant.reach) && is_proved(&grant.token))?,
                handle,
            ))
        });
        let Some((sandbox, grant, handle)) = found else { return Ok(None) };
        let Some(key) = self.0.tenants.valid_key(grant.key).await? else {
            return Ok(None);
        };
        let settings = self.0.tenants.settings(&key.tenant).await?;
        Ok(Some(Bearer { caller: Caller::new(key, settings), sandbox, handle, grant }))
    }
}
