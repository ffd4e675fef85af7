//! Explains what would become of a connection, step by step, without making it.

use std::io;
use std::net::IpAddr;

use embercell_egress::resolver::Resolver;
use embercell_policy::config::Config;
use embercell_policy::{Access, Caller};
use embercell_types::egress::destination::Destination;
use embercell_types::egress::entry::Entry;
use embercell_types::egress::ledger::Reason;
use embercell_types::egress::rules::{Ceiling, RequestedEgress, Rules, covering};
use embercell_types::request::{EgressRequest, Object};
use embercell_types::tenancy::{Role, TenantSettings};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::accounts::Accounts;
use crate::error::Error;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "EgressCheckRequest")]
pub struct CheckRequest {
    pub destination: Destination,
    pub tenant: Option<String>,
    /// As a task would ask. Absent, it asks for just the destination.
    pub egress: Option<Object<EgressRequest>>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "EgressCheck")]
pub struct Explanation {
    pub destination: String,
    pub allowed: bool,
    /// What a task's result would give as the denial's reason.
    pub reason: Option<String>,
    /// What it would give as the error of a connection that was allowed.
    pub error: Option<String>,
    pub steps: Vec<Step>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "EgressCheckStep")]
pub struct Step {
    pub name: String,
    pub address: Option<IpAddr>,
    pub passed: bool,
    pub detail: String,
}

impl Explanation {
    fn step(&mut self, name: &str, verdict: Result<String, Reason>) -> &mut Step {
        let (passed, detail) =
            (verdict.is_ok(), verdict.clone().unwrap_or_else(|reason| reason.explanation().into()));
        self.reason = self.reason.take().or(verdict.err().map(|reason| reason.to_string()));
        self.steps.push(Step { name: name.into(), address: None, passed, detail });
        let last = self.steps.len() - 1;
        &mut self.steps[last]
    }
}

fn listed_in(list: &str, entries: &[Entry], entry: &Entry) -> Option<String> {
    covering(entries, entry).map(|found| format!("{list} has {found}"))
}

fn within(ceiling: &Ceiling, entry: &Entry) -> Result<String, Reason> {
    let listed = listed_in("allow_private", &ceiling.allow_private, entry).or(listed_in(
        "allow",
        &ceiling.allow,
        entry,
    ));
    ceiling.admits(entry).map(|()| listed.unwrap_or("allow_internet is on".into()))
}

/// What a name resolves to is the operator's to know: it may be an address inside their network.
pub async fn explain(
    CheckRequest { destination, egress, .. }: CheckRequest,
    tenant: Option<&TenantSettings>,
    config: &Config,
    show_addresses: bool,
) -> io::Result<Explanation> {
    let entry = Entry::from(&destination);
    let only_it = || RequestedEgress { allow: vec![entry.clone()], allow_internet: false };
    let asked = egress.map_or_else(only_it, |Object(egress)| egress.into());
    let rules = tenant.unwrap_or(&TenantSettings::default()).egress.rules(config.egress.ceiling(), asked);
    let Rules { host, asked, .. } = &rules;

    let mut found = Explanation {
        destination: destination.to_string(),
        allowed: false,
        reason: None,
        error: None,
        steps: vec![],
    };
    found.step("host_ceiling", within(host, &entry));
    if tenant.is_some() {
        found.step("tenant_ceiling", within(&rules.tenant, &entry));
    }
    let by_internet = asked.allow_internet.then(|| "allow_internet is on".into());
    match Access::check_asked(&rules) {
        Err(refusal) if found.reason.is_none() => {
            found.step("request", Err(Reason::BeyondCeiling)).detail =
                format!("the task would be refused: {refusal}");
        }
        _ => {
            _ = found.step(
                "request",
                listed_in("allow", &asked.allow, &entry).or(by_internet).ok_or(Reason::NotRequested),
            )
        }
    }
    if found.reason.is_some() {
        return Ok(found);
    }
    match Resolver::open(&config.egress.resolvers)?.check_destination(&rules, &destination).await {
        Ok(verdicts) => {
            for (address, verdict) in &verdicts {
                let step = found.step("address", verdict.map(|()| "it may be connected to".into()));
                step.address = show_addresses.then_some(*address);
            }
            found.allowed = verdicts.iter().any(|(_, verdict)| verdict.is_ok());
            found.reason.take_if(|_| found.allowed);
        }
        Err(failure) => (found.allowed, found.error) = (true, Some(failure.to_string())),
    }
    Ok(found)
}

/// As [`explain`], under the settings of the tenant that the request names, or else the caller's.
pub async fn explain_to(
    caller: &Caller,
    request: CheckRequest,
    accounts: Accounts<'_>,
    config: &Config,
) -> Result<Explanation, Error> {
    caller.require_role(Role::User)?;
    let settings = accounts.settings(caller, request.tenant.as_deref().unwrap_or(&caller.key.tenant)).await?;
    Ok(explain(request, Some(&settings), config, caller.key.role == Role::Operator).await?)
}
