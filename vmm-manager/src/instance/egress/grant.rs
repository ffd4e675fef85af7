//! Turns what a workload asked for into what the gateway lets it do, and keeps that current while it runs.

use std::sync::Arc;
use std::time::Duration;

use embercell_egress::wire::EgressPolicy;
use embercell_policy::Access;
use embercell_policy::config::Current;
use embercell_runtime::guest::Fault;
use embercell_types::egress::rules::RequestedEgress;
use embercell_types::egress::secret::Secret;
use embercell_types::tenancy::TenantSettings;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::tokens::Tokens;
use crate::error::Error;
use crate::tenants::Tenants;

/// Nothing signals that a database or a key file is back.
const READ_AGAIN_AFTER: Duration = Duration::from_secs(5);

pub struct EgressGrant {
    tenants: Arc<Tenants>,
    config: Current,
    tenant: String,
    owner: String,
    /// It is locked while a policy is made from it, so that an older policy never replaces a newer one.
    access: tokio::sync::Mutex<Access>,
    pub tokens: Tokens,
    /// It allows nothing until it is first read.
    policy: watch::Sender<EgressPolicy>,
    /// Wakes [`Self::keep_current`] after a read that failed.
    failed: Notify,
}

impl EgressGrant {
    pub fn new(
        tenants: Arc<Tenants>,
        config: Current,
        tenant: String,
        owner: String,
        access: Access,
        tokens: Tokens,
    ) -> Arc<Self> {
        Arc::new(Self {
            tenants,
            config,
            tenant,
            owner,
            access: access.into(),
            tokens,
            policy: Default::default(),
            failed: Notify::new(),
        })
    }

    pub fn policies(&self) -> watch::Receiver<EgressPolicy> {
        self.policy.subscribe()
    }

    /// Makes the first policy. With `needs_all_secrets`, it fails if one was deleted while the workload waited.
    pub async fn begin(&self, settings: &TenantSettings, needs_all_secrets: bool) -> Result<(), Fault> {
        let access = self.access.lock().await;
        let secrets = self.secrets(&access).await.map_err(|error| Fault::Host(error.to_string()))?;
        for name in self.tokens.placeholders.keys().filter(|_| needs_all_secrets) {
            let secret = secrets.iter().find(|secret| secret.name == *name);
            let secret =
                secret.ok_or_else(|| Fault::Start(format!("the secret {name} is no longer there for it")))?;
            secret
                .check()
                .map_err(|why| Fault::Start(format!("the secret {name} must be replaced: {why}")))?;
        }
        self.policy.send_replace(self.policy_of(&access, settings, secrets));
        Ok(())
    }

    async fn secrets(&self, access: &Access) -> Result<Vec<Secret>, Error> {
        let owner = Some(self.owner.as_str()).filter(|_| !access.only_shared_secrets);
        let mut secrets = Vec::new();
        for (name, placeholder) in &self.tokens.placeholders {
            secrets.extend(self.tenants.secrets().reveal(&self.tenant, owner, name, placeholder).await?);
        }
        Ok(secrets)
    }

    fn policy_of(
        &self,
        access: &Access,
        settings: &TenantSettings,
        mut secrets: Vec<Secret>,
    ) -> EgressPolicy {
        secrets.retain(|secret| secret.check().is_ok());
        let rules = settings.egress.rules(self.config.get().egress.ceiling(), access.asked.clone());
        EgressPolicy { tenant: self.tenant.clone(), rules, secrets, authority: self.tokens.authority.clone() }
    }

    /// Reads the tenant's settings and secrets again. If that fails, nothing is permitted until a later read succeeds.
    /// The gateway cuts the open connections that the new policy does not allow.
    pub async fn refresh(&self) {
        let access = self.access.lock().await;
        let read = async {
            Ok::<_, Error>((self.tenants.settings(&self.tenant).await?, self.secrets(&access).await?))
        };
        let new = match read.await {
            Ok((settings, secrets)) => self.policy_of(&access, &settings, secrets),
            Err(error) => {
                tracing::error!(%error, "a sandbox is cut off until what it may reach can be read again");
                self.failed.notify_one();
                EgressPolicy::default()
            }
        };
        self.policy.send_if_modified(|policy| std::mem::replace(policy, new) != *policy);
    }

    /// On return, the policy is for `asked`.
    pub async fn set_asked(&self, asked: RequestedEgress) {
        let earlier = std::mem::replace(&mut self.access.lock().await.asked, asked.clone());
        if earlier != asked {
            self.refresh().await;
        }
    }

    /// `changes` must date from before the first policy.
    pub async fn keep_current(self: Arc<Self>, mut changes: watch::Receiver<()>) {
        loop {
            tokio::select! {
                Ok(()) = changes.changed() => {}
                () = self.failed.notified() => drop(timeout(READ_AGAIN_AFTER, changes.changed()).await),
            }
            self.refresh().await;
        }
    }
}
