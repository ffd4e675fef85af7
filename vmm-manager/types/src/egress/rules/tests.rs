use std::net::IpAddr;

use proptest::prelude::*;

use super::{Ceiling, RequestedEgress, Rules};
use crate::egress::address::{self, Class};
use crate::egress::destination::{Destination, Host};
use crate::egress::entry::Entry;
use crate::egress::ledger::Reason;

fn list<T: std::str::FromStr<Err: std::fmt::Debug>>(words: &str) -> Vec<T> {
    words.split_whitespace().map(|word| word.parse().unwrap()).collect()
}

fn rules(ceiling: Ceiling, asked: &str, allow_internet: bool) -> Rules {
    Rules {
        host: ceiling.clone(),
        tenant: ceiling,
        asked: RequestedEgress { allow: list(asked), allow_internet },
    }
}

fn decide(rules: &Rules, destination: &str, address: &str) -> Result<(), Reason> {
    let destination = destination.parse().unwrap();
    rules.check(&destination).and_then(|()| rules.check_address(&destination, address.parse().unwrap()))
}

fn with_exceptions() -> Ceiling {
    let allow_private = list("mirror.test:443 10.1.0.0/16:5432 100.64.0.0/10:*");
    Ceiling { allow_internet: true, allow_private, deny: list("10.1.9.0/24 198.51.100.0/24"), allow: vec![] }
}

#[test]
fn an_exception_opens_only_its_own_destination_and_only_when_asked_for() {
    for (asked, destination, address, decision) in [
        ("mirror.test:443", "mirror.test:443", "10.9.9.9", Ok(())),
        ("", "mirror.test:443", "10.9.9.9", Err(Reason::NotRequested)),
        ("mirror.test", "mirror.test:80", "10.9.9.9", Err(Reason::PrivateAddress)),
        ("mirror.test:443", "other.test:443", "10.9.9.9", Err(Reason::PrivateAddress)),
        ("mirror.test:443", "10.9.9.9:443", "10.9.9.9", Err(Reason::PrivateAddress)),
        ("mirror.test:443", "mirror.test:443", "127.0.0.1", Err(Reason::SpecialAddress)),
        ("mirror.test:443", "mirror.test:443", "10.1.9.1", Err(Reason::DeniedRange)),
        ("10.1.2.3:5432", "10.1.2.3:5432", "10.1.2.3", Ok(())),
        ("10.1.2.3:5432", "db.test:5432", "10.1.2.3", Ok(())),
        ("db.test:5432", "db.test:5432", "10.1.2.3", Err(Reason::PrivateAddress)),
        ("", "10.1.2.3:5432", "10.1.2.3", Err(Reason::NotRequested)),
        ("100.64.0.0/10:*", "100.100.100.200:80", "100.100.100.200", Err(Reason::MetadataAddress)),
        ("", "a.test:443", "64:ff9b::198.51.100.1", Err(Reason::DeniedRange)),
    ] {
        assert_eq!(
            decide(&rules(with_exceptions(), asked, true), destination, address),
            decision,
            "{asked} {destination}"
        );
    }
}

#[test]
fn different_entries_of_a_ceiling_may_cover_the_two_web_ports() {
    let ceiling = Ceiling { allow: list("a.test:80 *.test:443"), ..Ceiling::default() };
    let admitted = list("a.test b.test b.test:443").into_iter().map(|entry| ceiling.admits(&entry).is_ok());
    assert_eq!(admitted.collect::<Vec<_>>(), [true, false, true]);
}

#[test]
fn what_is_suggested_would_be_admitted() {
    let rules = rules(Ceiling { allow: list("web.test *.db.test:5432"), ..Ceiling::default() }, "", false);
    let suggest =
        |host: &str, port| rules.suggest(&host.parse().unwrap(), port).map(|entry| entry.to_string());
    assert_eq!(suggest("web.test", None).unwrap(), "web.test");
    assert_eq!(suggest("web.test", Some(443)).unwrap(), "web.test:443");
    assert_eq!(suggest("a.db.test", None).unwrap(), "a.db.test:5432");
    assert_eq!([suggest("web.test", Some(22)), suggest("other.test", None)], [None, None]);
}

#[test]
fn an_entry_that_cannot_work_is_a_mistake() {
    let ceiling = Ceiling {
        allow: list("10.0.0.1 169.254.169.254 2001:db8::/32 0.0.0.0/0 a.test"),
        allow_private: list("127.0.0.1:80 100.100.100.200 0.0.0.0/0 fd12::/64 b.test"),
        ..Ceiling::default()
    };
    let named: Vec<_> =
        ceiling.mistakes().map(|(_, text)| text.split(' ').next().unwrap().to_owned()).collect();
    assert_eq!(
        named.join(" "),
        "10.0.0.1 169.254.169.254 [2001:db8::/32] 127.0.0.1:80 100.100.100.200 0.0.0.0/0"
    );
}

fn any_entries() -> impl Strategy<Value = Vec<Entry>> {
    let entries = "a.test *.test:* b.test:22 0.0.0.0/0:* 10.0.0.0/8:* 100.64.0.0/10:* 169.254.169.254:* \
        168.63.129.16:* 127.0.0.1:* [::/0]:* [fc00::/7]:* 203.0.113.0/24";
    prop::sample::subsequence(list(entries), 0..=12)
}

fn any_ceiling() -> impl Strategy<Value = Ceiling> {
    let deny = prop::sample::subsequence(list("203.0.113.0/24 10.0.0.0/8"), 0..=1);
    (any_entries(), any::<bool>(), any_entries(), deny).prop_map(
        |(allow, allow_internet, allow_private, deny)| Ceiling { allow, allow_internet, allow_private, deny },
    )
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(5000))]

    #[test]
    fn no_setting_opens_a_metadata_address_and_nothing_passes_unasked(
        (host, tenant, allow, allow_internet) in (any_ceiling(), any_ceiling(), any_entries(), any::<bool>()),
        name in prop::option::of(prop::sample::select(&["a.test", "b.test", "c.example"])),
        address in prop::sample::select(list::<IpAddr>(
            "169.254.169.254 100.100.100.200 168.63.129.16 fd00:ec2::254 127.0.0.1 ::ffff:10.0.0.1 10.0.0.1 fd12::1 203.0.113.1"
        )),
        port in prop::sample::select(&[22, 80]),
    ) {
        let rules = Rules { host, tenant, asked: RequestedEgress { allow, allow_internet } };
        let destination = Destination { host: name.map_or(Host::Address(address), |name| name.parse().unwrap()), port };
        if rules.check(&destination).is_ok() && rules.check_address(&destination, address).is_ok() {
            let class = address::classify(address);
            prop_assert!(matches!(class, Class::Public | Class::Private));
            prop_assert!(!rules.asked.allow.is_empty() || (allow_internet && class == Class::Public));
            prop_assert!(name.is_none() || rules.check_lookup(&destination.host).is_ok());
            for ceiling in rules.ceilings() {
                prop_assert!(ceiling.admits(&(&destination).into()).is_ok() && !ceiling.denies(address.into()));
                prop_assert!(class == Class::Public || !ceiling.allow_private.is_empty());
            }
        }
    }
}
