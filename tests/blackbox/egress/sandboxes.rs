//! Changing what a long-lived sandbox may reach.

use super::*;

#[test]
fn a_change_holds_at_once_within_the_ceiling_and_cuts_what_it_revokes() {
    sealed(|world| {
        let mut daemon = world.daemon("allow = ['ok.test:*', 'bad.test:*', 'api.test']");
        daemon.install.put_secret("create token --tenant acme --host api.test", "real-token-0123456789");
        let program = format!("{PRELUDE}print('up')\nfor line in sys.stdin: say(eval, line, globals())");
        let sandbox =
            daemon.create(json!({"command": ["python3", "-c", program], "secrets": {"TOKEN": "token"}}));
        daemon.until_output(&sandbox, "/commands/main", "up");
        let ask = |daemon: &Daemon, line: &str| daemon.ask(&sandbox, "/commands/main", line);
        let set = |daemon: &Daemon, egress: Value| daemon.at(Method::PUT, &sandbox, "/egress").json(&egress);
        assert_eq!(ask(&daemon, "get('ok.test')"), "unknown");

        for beyond in [allow(&["other.test"]), internet()] {
            assert_eq!(Daemon::refused(set(&daemon, beyond)).1["code"], "egress_not_allowed");
        }
        Daemon::ok(set(&daemon, allow(&["ok.test:5432", "bad.test:5432"])));
        let open = "echo(kept := dial('ok.test', 5432), '{1') + echo(cut := dial('bad.test', 5432), '{2')";
        assert_eq!(ask(&daemon, open), "{1{2");
        Daemon::ok(set(&daemon, allow(&["ok.test:5432", "api.test"])));
        assert!(["refused", "b''"].contains(&&*ask(&daemon, "cut.recv(1)")));
        assert_eq!(ask(&daemon, "echo(kept, '3')"), "3");
        eventually("its record shows it", || {
            denied(&daemon.look(&sandbox, "")).contains(&"ok.test not_requested".into())
        });

        daemon.stop(nix::sys::signal::Signal::SIGTERM);
        daemon.start_again();
        let call = r#"curl -sS -H "Authorization: Bearer $TOKEN" https://api.test/ >/dev/null; echo $TOKEN"#;
        assert!(daemon.exec(&sandbox, call).starts_with("embercell_placeholder_"));
        assert_eq!((world.seen("real-token").len(), ask(&daemon, "get('bad.test')")), (1, "unknown".into()));
        if !on_gvisor() {
            // A child has its parent's policy, its secrets, and the addresses that it was given for names.
            let address = ask(&daemon, "socket.gethostbyname('ok.test')");
            let child = &daemon.tell(&sandbox, "/fork?wait=290", json!({}))["items"][0];
            assert_eq!(
                daemon.ask(child, "/commands/main", &format!("echo(dial('{address}', 5432), '{{4')")),
                "{4"
            );
            assert_eq!(daemon.ask(child, "/commands/main", "get('bad.test')"), "unknown");
            daemon.exec(child, call);
            assert_eq!(world.seen("real-token").len(), 2);
        }
        daemon.install.manage("tenants update acme --egress allow=api.test");
        eventually("the tenant's ceiling holds", || {
            ask(&daemon, "socket.gethostbyname('ok.test')") == "unknown"
        });
    });
}
