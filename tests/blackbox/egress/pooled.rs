//! A pooled sandbox exists before its task's policy does.

use super::*;

#[test]
fn a_member_reaches_what_its_claim_allows_and_nothing_that_an_earlier_claim_did() {
    sealed(|world| {
        let daemon = world.daemon("allow = ['ok.test']");
        for (egress, is_denied) in [(allow(&["ok.test"]), false), (allow(&[]), true)] {
            daemon.until_pool_is_full();
            let task = daemon.run(probe(egress, "say(get, 'ok.test')"));
            assert_eq!((&task["isolation"]["start"], said(&task) == "unknown"), (&json!("pool"), is_denied));
            assert_eq!((denied(&task).is_empty(), world.reached().len()), (!is_denied, 1));
        }
    });
}

#[test]
fn members_are_replaced_when_the_host_gains_an_address() {
    sealed(|world| {
        let daemon = world.daemon("allow_internet = true");
        shell("ip address add 198.51.100.77/32 dev lo");
        eventually("a member's rules close the address", || {
            let is_new = |one: &Sandbox| {
                one.try_in_network(|| shell("nft list ruleset"))
                    .is_some_and(|rules| rules.contains("198.51.100.77"))
            };
            daemon.waiting_sandboxes().iter().any(is_new)
        });
    });
}
