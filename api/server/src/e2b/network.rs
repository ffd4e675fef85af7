//! Turns what an SDK asks of the network into a request for egress, within what `[e2b]` grants.

use std::collections::BTreeMap;

use embercell_policy::Refusal;
use embercell_policy::config::Config;
use embercell_types::egress::entry::{Entry, Hosts, Ports};
use embercell_types::egress::rules::{Ceiling, RequestedEgress};
use embercell_types::request::EgressRequest;
use embercell_types::tenancy::TenantSettings;
use embercell_vmm_manager::error::Error;
use serde::Deserialize;
use serde_json::Value;

use super::unsupported::{refuse_others, unsupported};
use crate::Problem;

const EVERYWHERE: &str = "0.0.0.0/0";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Network {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    allow_public_traffic: Option<bool>,
    expose_localhost_ports: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

impl Network {
    pub fn egress(self, config: &Config, tenant: &TenantSettings) -> Result<EgressRequest, Problem> {
        refuse_others(&self.others, "network.")?;
        let allowed = self.allow_out.unwrap_or_default();
        let denied = self.deny_out.unwrap_or_default();
        let denies_all = denied.iter().any(|range| range == EVERYWHERE);
        if self.allow_public_traffic == Some(true) {
            return Err(unsupported("allowPublicTraffic: a port is reached only with a token"));
        }
        if self.expose_localhost_ports == Some(false) {
            return Err(unsupported("exposeLocalhostPorts = false"));
        }
        if !denied.is_empty() && !denies_all {
            return Err(unsupported("denyOut, but for all traffic; name what is needed in allowOut"));
        }

        let rules = tenant.egress.rules(config.egress.ceiling(), RequestedEgress::default());
        let granted =
            Vec::from_iter(config.e2b.allow.iter().filter(|entry| rules.admits(entry).is_ok()).cloned());
        let has_internet = config.e2b.allow_internet && rules.tenant.allow_internet;
        let wants_all = (self.allow_internet_access != Some(false) && !denies_all)
            || allowed.iter().any(|one| one == EVERYWHERE);
        let mut allow = if wants_all { granted.clone() } else { Vec::new() };
        for text in allowed.iter().filter(|one| *one != EVERYWHERE) {
            let asked: Entry =
                text.parse().map_err(|problem| Problem::invalid("network.allowOut", problem))?;
            let within = within(asked, &granted, has_internet, &rules.host);
            if within.is_empty() {
                let field = "network.allowOut".into();
                let why = "it is beyond [e2b] in the host's config".into();
                return Err(Error::from(Refusal::EgressNotAllowed { field, entry: text.clone(), why }).into());
            }
            allow.extend(within);
        }
        Ok(EgressRequest { allow: Some(allow), allow_internet: Some(wants_all && has_internet) })
    }
}

/// Returns the part of `asked` that is granted. To E2B, an address with no port means all of its ports.
fn within(mut asked: Entry, granted: &[Entry], has_internet: bool, host: &Ceiling) -> Vec<Entry> {
    let names_no_port = asked.ports == Ports::Web;
    if names_no_port && matches!(asked.hosts, Hosts::Range(_)) {
        asked.ports = Ports::Span(1, u16::MAX);
    }
    // The internet does not include the private hosts that the operator has opened for others.
    let overlaps = |private: &Entry| private.hosts.covers(&asked.hosts) || asked.hosts.covers(&private.hosts);
    let is_public = Ceiling { allow_internet: true, ..Ceiling::default() }.admits(&asked).is_ok();
    if (has_internet && is_public && !host.allow_private.iter().any(overlaps))
        || granted.iter().any(|one| one.covers(&asked))
    {
        return vec![asked];
    }
    let same_hosts = granted.iter().filter(|one| names_no_port && one.hosts.covers(&asked.hosts));
    same_hosts.map(|one| Entry { hosts: asked.hosts.clone(), ports: one.ports }).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn outcome(e2b_allows: &[&str], e2b_has_internet: bool, network: Value) -> Result<String, &'static str> {
        let mut config = Config::default();
        let entries = |texts: &[&str]| Vec::from_iter(texts.iter().map(|text| text.parse().unwrap()));
        (config.egress.allow_internet, config.egress.allow_private) =
            (true, entries(&["db.example:5432", "10.0.0.0/8"]));
        (config.e2b.allow, config.e2b.allow_internet) = (entries(e2b_allows), e2b_has_internet);
        let network: Network = serde_json::from_value(network).unwrap();
        let asked = RequestedEgress::from(
            network.egress(&config, &TenantSettings::default()).map_err(|problem| problem.code)?,
        );
        let internet = asked.allow_internet.then(|| "internet".to_owned());
        Ok(Vec::from_iter(asked.allow.iter().map(ToString::to_string).chain(internet)).join(" "))
    }

    #[test]
    fn an_sdk_gets_no_more_than_the_config_grants_and_no_more_than_it_asks_for() {
        let only = |host: &str| json!({"allowOut": [host], "denyOut": [EVERYWHERE]});
        let refused = Err("egress_not_allowed");
        for (allows, has_internet, network, expected) in [
            (&[][..], false, json!({}), Ok("")),
            (&[], false, json!({"allowOut": [EVERYWHERE]}), Ok("")),
            (&[], false, only("a.example"), refused),
            (&["*.a.example"], false, json!({}), Ok("*.a.example")),
            (&["*.a.example"], false, json!({"allow_internet_access": false}), Ok("")),
            (&["*.a.example"], false, only("x.a.example"), Ok("x.a.example")),
            (&["*.a.example"], false, only("x.a.example:22"), refused),
            (&["8.8.8.0/24:53"], false, only("8.8.8.8"), Ok("8.8.8.8:53")),
            (&[], true, json!({}), Ok("internet")),
            (&[], true, only("a.example"), Ok("a.example")),
            (&[], true, only("db.example:5432"), refused),
            (&[], true, only("10.0.0.1"), refused),
            (&[], true, json!({"denyOut": ["8.8.8.8"]}), Err("not_supported")),
            (&[], true, json!({"allowPublicTraffic": true}), Err("not_supported")),
            (&[], true, json!({"egressProxy": {"address": "a.example:1"}}), Err("not_supported")),
        ] {
            assert_eq!(
                outcome(allows, has_internet, network.clone()),
                expected.map(String::from),
                "{network}"
            );
        }
    }
}
