//! Turns what a task asked for into what the gateway lets it do, and keeps that current while it runs.

use std::collections::BTreeMap;
use std::time::Duration;

use embercell_egress::authority::Authority;
use embercell_egress::wire::Permit;
use embercell_policy::{Access, Caller, Plan, Refusal};
use embercell_protocol::network::{AUTHORITY_FILE, BUNDLE_FILE};
use embercell_runtime::guest::Fault;
use embercell_sys::random::random_bytes;
use embercell_types::egress::secret::Secret;
use embercell_types::tenancy::{Role, TenantSettings};
use embercell_types::visibility::meant_by;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{Error, Service};
use crate::egress::EgressSession;
use crate::egress::check::{self, CheckRequest, Explanation};

/// Nothing signals that a database or a key file is back.
pub(super) const READ_AGAIN_AFTER: Duration = Duration::from_secs(5);

/// For the programs that bring their own roots, or look in a place of their own.
const TRUST_VARIABLES: [(&str, &str); 6] = [
    ("SSL_CERT_FILE", BUNDLE_FILE),
    ("CURL_CA_BUNDLE", BUNDLE_FILE),
    ("GIT_SSL_CAINFO", BUNDLE_FILE),
    ("PIP_CERT", BUNDLE_FILE),
    ("REQUESTS_CA_BUNDLE", BUNDLE_FILE),
    ("NODE_EXTRA_CA_CERTS", AUTHORITY_FILE),
];

/// What one attempt has of its own, so that nothing it learns is of use to another.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Tokens {
    /// For each secret's name.
    placeholders: BTreeMap<String, String>,
    pub authority: Option<Authority>,
}

impl Tokens {
    pub fn issue(access: &Access) -> std::io::Result<Self> {
        let mut placeholders = BTreeMap::new();
        for name in access.secrets.values() {
            placeholders.insert(
                name.clone(),
                format!("embercell_placeholder_{}", hex::encode(random_bytes::<12>()?)),
            );
        }
        let authority = (!placeholders.is_empty()).then(Authority::generate).transpose()?;
        Ok(Self { placeholders, authority })
    }

    /// `secrets` has the secret's name for each variable.
    pub fn variables(&self, secrets: &BTreeMap<String, String>) -> BTreeMap<String, String> {
        let trust = TRUST_VARIABLES.into_iter().filter(|_| self.authority.is_some());
        let secrets = secrets.iter().filter_map(|(variable, name)| {
            Some((variable.as_str(), self.placeholders.get(name.as_str())?.as_str()))
        });
        trust.chain(secrets).map(|(name, value)| (name.into(), value.into())).collect()
    }
}

pub struct EgressGrant<'a> {
    pub service: &'a Service,
    pub tenant: &'a str,
    pub owner: &'a str,
    pub access: &'a Access,
    pub tokens: Tokens,
}

impl EgressGrant<'_> {
    pub fn variables(&self) -> BTreeMap<String, String> {
        self.tokens.variables(&self.access.secrets)
    }

    /// It would be no use to start without a secret that was deleted while the task waited.
    pub async fn first_permit(&self, settings: &TenantSettings) -> Result<Permit, Fault> {
        let secrets = self.secrets().await.map_err(|error| Fault::Host(error.to_string()))?;
        for name in self.tokens.placeholders.keys() {
            let secret = secrets.iter().find(|secret| secret.name == *name);
            let secret =
                secret.ok_or_else(|| Fault::Start(format!("the secret {name} is no longer there for it")))?;
            secret
                .check()
                .map_err(|why| Fault::Start(format!("the secret {name} must be replaced: {why}")))?;
        }
        Ok(self.permit(settings, secrets))
    }

    async fn secrets(&self) -> Result<Vec<Secret>, Error> {
        let (mut secrets, owner) =
            (Vec::new(), Some(self.owner).filter(|_| !self.access.only_shared_secrets));
        for (name, placeholder) in &self.tokens.placeholders {
            secrets.extend(self.service.secrets().reveal(self.tenant, owner, name, placeholder).await?);
        }
        Ok(secrets)
    }

    fn permit(&self, settings: &TenantSettings, mut secrets: Vec<Secret>) -> Permit {
        secrets.retain(|secret| secret.check().is_ok());
        let rules = settings.egress.rules(self.service.config().egress.ceiling(), self.access.asked.clone());
        Permit { tenant: self.tenant.into(), rules, secrets, authority: self.tokens.authority.clone() }
    }

    pub async fn current_permit(&self) -> Result<Permit, Error> {
        Ok(self.permit(&self.service.settings_of(self.tenant).await?, self.secrets().await?))
    }

    /// Renews the session's permit for as long as `work` takes. `changes` must date from before the first permit.
    pub async fn kept_current<T>(
        &self,
        session: &EgressSession,
        changes: watch::Receiver<i64>,
        work: impl Future<Output = T>,
    ) -> T {
        tokio::select! {
            biased;
            never = self.renew(session, changes) => never,
            outcome = work => outcome,
        }
    }

    async fn permit_if_readable(&self) -> Option<Permit> {
        let cut_off = |error: &Error| tracing::error!(%error, "a sandbox is cut off until what it may reach can be read again");
        self.current_permit().await.inspect_err(cut_off).ok()
    }

    /// For a sandbox that runs already. One that cannot be read permits nothing, until `changes` has it read again.
    pub async fn permit_to_rejoin(&self, changes: &mut watch::Receiver<i64>) -> Permit {
        self.permit_if_readable().await.unwrap_or_else(|| {
            changes.mark_changed();
            Permit::default()
        })
    }

    /// Returns false if the session has been cut off instead.
    pub async fn refresh(&self, session: &EgressSession) -> bool {
        let permit = self.permit_if_readable().await;
        let is_read = permit.is_some();
        session.replace(permit.unwrap_or_default());
        is_read
    }

    async fn renew<Never>(&self, session: &EgressSession, mut changes: watch::Receiver<i64>) -> Never {
        while changes.changed().await.is_ok() {
            if !self.refresh(session).await {
                tokio::time::sleep(READ_AGAIN_AFTER).await;
                changes.mark_changed();
            }
        }
        std::future::pending().await
    }
}

impl Service {
    /// A start may come long after admission, and must not rest on what the operator has since withdrawn.
    pub(super) fn check_still_granted(
        &self,
        plan: &Plan,
        image: &str,
        settings: &TenantSettings,
    ) -> Result<(), Fault> {
        let allow_root = settings.allow_root || self.has_root_of_its_own(plan, image);
        plan.profile.check_still_granted(allow_root, &self.config()).map_err(|why| Fault::Start(why.into()))
    }

    pub(super) async fn find_secrets(&self, caller: &Caller, access: &Access) -> Result<(), Error> {
        for (variable, name) in &access.secrets {
            if meant_by(&caller.key.owner, self.store.secrets().named(&caller.key.tenant, name).await?)
                .is_none()
            {
                return Err(Refusal::UnknownSecret { field: format!("secrets.{variable}") }.into());
            }
        }
        Ok(())
    }

    pub async fn check_egress(&self, caller: &Caller, request: CheckRequest) -> Result<Explanation, Error> {
        caller.require_role(Role::User)?;
        let settings =
            self.accounts().settings(caller, request.tenant.as_deref().unwrap_or(&caller.key.tenant)).await?;
        Ok(check::explain(request, Some(&settings), &self.config(), caller.key.role == Role::Operator)
            .await?)
    }
}
