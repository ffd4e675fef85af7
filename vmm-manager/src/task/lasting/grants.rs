//! Tokens that reach into one sandbox. Each stands for the key that asked for it, and ends with that key.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use embercell_policy::{Caller, Refusal};
use embercell_store::audit::Event;
use embercell_sys::files::{make_private_folder, read_json, write_json};
use embercell_sys::random::random_bytes;
use embercell_sys::threads::lock;
use embercell_types::digest;
use embercell_types::sandbox::{PortGrant, PortRequest};
use embercell_types::time::{now, seconds_from_now};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::handle::SandboxHandle;
use crate::deadline::until;
use crate::task::{Error, Service};

const MAX_GRANTS: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reach {
    Port(u16),
    AllPorts,
    /// Commands and files.
    Control,
}

/// E2B's API shows a token again, and signs with it, so it is kept as it is. No `Debug`.
#[derive(Clone, Serialize, Deserialize)]
struct Grant {
    id: Uuid,
    key: Uuid,
    reach: Reach,
    token: String,
    expires_at: Option<Timestamp>,
}

pub struct Grants {
    path: PathBuf,
    list: Mutex<Vec<Grant>>,
    /// Tells the connections that a token opened when it is withdrawn.
    changes: tokio::sync::watch::Sender<()>,
}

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
        let (grants, id) = (&self.handle.grants, self.grant.id);
        let mut changes = grants.changes.subscribe();
        tokio::select! {
            () = until(self.grant.expires_at) => {}
            _ = changes.wait_for(|()| lock(&grants.list).iter().all(|grant| grant.id != id)) => {}
        }
    }
}

impl Grant {
    fn new(caller: &Caller, reach: Reach, expires_at: Option<Timestamp>) -> io::Result<Self> {
        let token = hex::encode(random_bytes::<24>()?);
        Ok(Self { id: Uuid::now_v7(), key: caller.key.id, reach, token, expires_at })
    }

    fn is_current(&self) -> bool {
        self.expires_at.is_none_or(|time| now() < time)
    }
}

impl Grants {
    /// Tokens that cannot be read open nothing.
    pub fn open(path: PathBuf) -> Self {
        Self { list: Mutex::new(read_json(&path).unwrap_or_default()), path, changes: Default::default() }
    }

    fn change(&self, change: impl FnOnce(&mut Vec<Grant>)) -> Result<(), Error> {
        let mut list = lock(&self.list);
        let mut changed = Vec::from_iter(list.iter().filter(|grant| grant.is_current()).cloned());
        change(&mut changed);
        if changed.len() > MAX_GRANTS {
            return Err(Error::TooMany { what: "tokens", most: MAX_GRANTS });
        }
        self.path.parent().map_or(Ok(()), make_private_folder)?;
        write_json(&self.path, &changed)?;
        *list = changed;
        drop(list);
        self.changes.send_replace(());
        Ok(())
    }

    fn find(&self, is_it: impl Fn(&Grant) -> bool) -> Option<Grant> {
        lock(&self.list).iter().find(|grant| grant.is_current() && is_it(grant)).cloned()
    }
}

impl Service {
    /// The name under which a sandbox's port is served.
    pub fn host_of(&self, sandbox: Uuid, port: u16) -> String {
        format!("{port}-{sandbox}.{}", self.config().ports.domain)
    }

    fn shown(&self, sandbox: Uuid, grant: &Grant) -> Option<PortGrant> {
        let Grant { id, key, reach: Reach::Port(port), expires_at, .. } = *grant else { return None };
        Some(PortGrant { id, port, key, host: self.host_of(sandbox, port), expires_at })
    }

    async fn handle_to_open(&self, caller: &Caller, id: Uuid) -> Result<Arc<SandboxHandle>, Error> {
        let (handle, _) = self.handle_to_use(caller, id).await?;
        let done = handle.record.borrow().done;
        if done { Err(Error::NotRunning(handle.state())) } else { Ok(handle) }
    }

    /// They open nothing, and are looked for only once they take up room that is needed.
    async fn forget_dead_keys_grants(&self, grants: &Grants) -> Result<(), Error> {
        if lock(&grants.list).len() < MAX_GRANTS {
            return Ok(());
        }
        let (keys, mut dead) =
            (BTreeSet::from_iter(lock(&grants.list).iter().map(|grant| grant.key)), Vec::new());
        for id in keys {
            if !self.store.keys().get(id).await?.is_some_and(|key| key.is_valid_at(now())) {
                dead.push(id);
            }
        }
        grants.change(|list| list.retain(|grant| !dead.contains(&grant.key)))
    }

    /// Also returns the token, which is not shown again.
    pub async fn open_port(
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
        let (shown, token) = (self.shown(id, &grant).ok_or(Error::NotFound("port"))?, grant.token.clone());
        let opened = Event::port_opened(caller, &handle.record.borrow(), Some(&shown));
        self.store.audit().add(opened).await?;
        self.forget_dead_keys_grants(&handle.grants).await?;
        handle.grants.change(|list| list.push(grant)).map(|()| (shown, token))
    }

    pub async fn port_grants(&self, caller: &Caller, id: Uuid) -> Result<Vec<PortGrant>, Error> {
        let handle = self.handle_to_see(caller, id).await?;
        if !caller.controls(&*handle.record.borrow()) {
            return Err(Refusal::NotOwner.into());
        }
        let list = lock(&handle.grants.list);
        Ok(list.iter().filter(|grant| grant.is_current()).filter_map(|grant| self.shown(id, grant)).collect())
    }

    /// This cuts the connections that it opened.
    pub async fn close_port(&self, caller: &Caller, id: Uuid, grant: Uuid) -> Result<(), Error> {
        let handle = self.handle_to_change(caller, id).await?;
        handle.grants.find(|one| one.id == grant).ok_or(Error::NotFound("token"))?;
        handle.grants.change(|list| list.retain(|one| one.id != grant))?;
        // A power cut must not bring it back.
        embercell_sys::files::sync(&handle.grants.path)
            .and_then(|()| embercell_sys::files::sync(&handle.dir.0))?;
        let closed = Event::port_closed(caller, &handle.record.borrow(), grant);
        Ok(self.store.audit().add(closed).await?)
    }

    /// The caller's tokens for [`Reach::Control`] and [`Reach::AllPorts`]. They are the same each time.
    pub async fn standing_tokens(&self, caller: &Caller, id: Uuid) -> Result<[String; 2], Error> {
        let (handle, mut tokens) = (self.handle_to_open(caller, id).await?, <[String; 2]>::default());
        for (token, reach) in tokens.iter_mut().zip([Reach::Control, Reach::AllPorts]) {
            let is_it = |grant: &Grant| grant.key == caller.key.id && grant.reach == reach;
            let grant = match handle.grants.find(is_it) {
                Some(grant) => grant,
                None => {
                    self.forget_dead_keys_grants(&handle.grants).await?;
                    let grant = Grant::new(caller, reach, None)?;
                    if reach == Reach::AllPorts {
                        let opened = Event::port_opened(caller, &handle.record.borrow(), None);
                        self.store.audit().add(opened).await?;
                    }
                    handle.grants.change(|list| list.push(grant.clone()))?;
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
        let range = sandbox.unwrap_or(Uuid::nil())..=sandbox.unwrap_or(Uuid::max());
        let handles = Vec::from_iter(
            lock(&self.lasting.handles).range(range).map(|(id, handle)| (*id, Arc::clone(handle))),
        );
        let found = handles.into_iter().find_map(|(id, handle)| {
            Some((id, handle.grants.find(|grant| covers(grant.reach) && is_proved(&grant.token))?, handle))
        });
        let Some((sandbox, grant, handle)) = found else { return Ok(None) };
        let Some(key) = self.store.keys().get(grant.key).await?.filter(|key| key.is_valid_at(now())) else {
            return Ok(None);
        };
        let settings = self.settings_of(&key.tenant).await?;
        Ok(Some(Bearer { caller: Caller::new(key, settings), sandbox, handle, grant }))
    }
}
