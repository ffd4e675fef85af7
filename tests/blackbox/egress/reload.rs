//! The host's ceiling, changed by a reload.

use super::*;

#[test]
fn a_narrower_ceiling_cuts_what_runs_and_a_wider_one_reaches_the_pool() {
    sealed(|world| {
        let daemon = world.daemon("allow = ['ok.test:*', 'bad.test:*']");
        let program = "kept, cut = dial('ok.test', 5432), dial('bad.test', 5432)
say(lambda: echo(kept, '{1') + echo(cut, '{2')); input()
say(lambda: cut.recv(1) or 'refused'); say(echo, kept, '3'); say(get, 'bad.test')";
        let task = daemon.begin(probe(allow(&["ok.test:*", "bad.test:*"]), program));
        daemon.until_pool_is_full();
        let private = NOT_PUBLIC[0];
        daemon.reload(&world.config(&format!("allow = ['ok.test:*']\nallow_private = ['{private}']")));
        daemon.post(&task, "/stdin", "\n");
        assert_eq!(said(&daemon.wait(&task)), "{1{2 refused 3 unknown");
        assert_eq!(
            daemon.refusal(Method::POST, "/v1/tasks", probe(allow(&["bad.test"]), "")).1,
            "egress_not_allowed"
        );
        // A member from before the reload has packet rules that close this range.
        assert_eq!(said(&daemon.run(probe(allow(&[private]), &format!("say(get, '{private}')")))), "hello");
    });
}

#[test]
fn a_new_proxy_takes_a_new_gateway_also_for_what_runs() {
    sealed(|world| {
        let daemon = world.daemon("allow = ['ok.test']");
        let task =
            daemon.begin(probe(allow(&["ok.test"]), "say(get, 'ok.test'); input(); say(get, 'ok.test')"));
        let before = daemon.gateway().unwrap().pid;
        daemon.reload(&world.config(&format!("allow = ['ok.test']\nproxy = 'http://{ROUTER}:1'")));
        eventually("the gateway before is gone", || {
            !std::path::Path::new(&format!("/proc/{before}/exe")).exists()
        });
        daemon.post(&task, "/stdin", "\n");
        let task = daemon.wait(&task);
        assert_eq!(said(&task), "hello refused");
        assert_eq!(task["egress"]["allowed"][0]["error"], "proxy_failed", "{task:#}");
        assert!(!daemon.log().contains("gateway died"));
    });
}
