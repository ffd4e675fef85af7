//! The operator's ceilings, and how a refusal is explained.

use super::*;

const CEILING: &str =
    "allow = ['ok.test:*', 'api.test:443', '198.51.100.0/24']\nallow_private = ['mirror.test']";

#[test]
fn asking_beyond_a_ceiling_is_a_refusal_that_names_the_entry() {
    sealed(|world| {
        let daemon = world.daemon(CEILING);
        let refusal = |egress: Value| {
            let (status, problem) =
                Daemon::refused(daemon.request(Method::POST, "/v1/tasks").json(&json!({"egress": egress})));
            format!("{status} {} {}", text(&problem["code"]), text(&problem["detail"]))
        };
        for (egress, parts) in [
            (
                allow(&["ok.test", "bad.test"]),
                ["403 egress_not_allowed egress.allow[1]: bad.test", "host's config"],
            ),
            (allow(&["*.ok.test"]), ["403", "*.ok.test"]),
            (allow(&["api.test"]), ["403", "api.test:443 is allowed"]),
            (allow(&["198.51.0.0/16"]), ["403", "198.51.0.0/16"]),
            (allow(&["10.1.2.3"]), ["403", "allow_private"]),
            (allow(&["169.254.169.254"]), ["403", "metadata"]),
            (internet(), ["403", "egress.allow_internet"]),
            (allow(&["https://ok.test"]), ["422 invalid_field egress.allow[0]", "URL"]),
        ] {
            assert_mentions(&refusal(egress), &parts);
        }
        daemon.install.manage("tenants update acme --egress allow=api.test:443,bad.test");
        assert_mentions(&refusal(allow(&["ok.test"])), &["403", "tenant's"]);
        assert_mentions(&refusal(allow(&["mirror.test"])), &["403", "tenant's"]);
        daemon.install.manage("tenants update acme --egress allow_internet=true");
        assert_mentions(&refusal(allow(&["bad.test"])), &["403", "host's"]);
        assert_mentions(&refusal(internet()), &["403", "host's"]);
        assert_eq!(
            daemon.run(json!({"command": "true", "egress": allow(&["api.test:443"])}))["state"],
            "succeeded"
        );
        assert_mentions(
            &daemon.install.manage("tenants show acme"),
            &["allow=api.test:443,bad.test allow_internet=true"],
        );
    });
}

#[test]
fn narrowing_a_tenant_cuts_what_its_running_tasks_have_open() {
    sealed(|world| {
        let daemon = world.daemon("allow_internet = true");
        let program = "kept, cut = dial('ok.test', 5432), dial('bad.test', 5432)
say(lambda: echo(kept, '{1') + echo(cut, '{2'))
say(cut.recv, 1); say(echo, kept, '3'); say(get, 'bad.test')";
        let task = daemon.begin(probe(internet(), program));
        daemon.install.manage(&format!("tenants update acme --egress deny={BAD}"));
        let task = daemon.wait(&task);
        assert_eq!(said(&task), "{1{2 refused 3 refused");
        assert_eq!(denied(&task), ["bad.test:5432 denied_range", "bad.test:80 denied_range"]);
        assert_eq!(world.seen(&format!("{BAD}:80")), [""; 0]);
    });
}

#[test]
fn run_prints_the_flag_that_would_have_worked() {
    sealed(|world| {
        let daemon = world.daemon(CEILING);
        let script = "curl -s bad.test; curl -s 198.51.100.7; curl -sk https://api.test";
        let refused = run(&mut daemon.cli(&["run", "--", "sh", "-c", script]));
        assert_mentions(
            &refused.stderr,
            &["denied bad.test: the operator does not allow it", "denied api.test: the task did not ask"],
        );
        let flags =
            refused.stderr.lines().last().unwrap().strip_prefix("embercell: to allow that, add ").unwrap();
        assert_eq!(flags, "--allow 198.51.100.7:80 --allow api.test:443");

        let words =
            [&["run", "--local"], &flags.split(' ').collect::<Vec<_>>()[..], &["--", "sh", "-c", script]]
                .concat();
        let allowed = run(&mut daemon.cli(&words));
        assert_eq!((allowed.code, allowed.stdout.as_str()), (Some(0), "hellohello"));
        assert!(!allowed.stderr.contains("--allow"));
    });
}

#[test]
fn check_explains_a_decision_and_connects_to_nothing() {
    sealed(|world| {
        world.point("mirror.test", &["10.1.2.3"]);
        world.point("api.test", &["10.1.2.3"]);
        let daemon = world.daemon(CEILING);
        let check = |words: &str| {
            let finished =
                run(&mut daemon
                    .cli(&[&["egress", "check"], &words.split(' ').collect::<Vec<_>>()[..]].concat()));
            format!(
                "{} exit {}",
                finished.stdout.split_whitespace().collect::<Vec<_>>().join(" "),
                finished.code.unwrap()
            )
        };
        for (words, parts) in [
            (
                "OK.test:22",
                ["host ceiling yes allow has ok.test:*", "203.0.113.10 yes", "ok.test:22 is allowed exit 0"],
            ),
            ("mirror.test:443", ["allow_private has mirror.test", "10.1.2.3 yes", "exit 0"]),
            ("api.test:443", ["host ceiling yes", "10.1.2.3 no", "denied (private_address) exit 3"]),
            ("bad.test:443", ["host ceiling no", "request yes", "denied (beyond_ceiling) exit 3"]),
            (
                "ok.test:22 --allow ok.test",
                ["host ceiling yes", "request no", "denied (not_requested) exit 3"],
            ),
            (
                "ok.test:22 --allow-internet",
                ["host ceiling yes", "request no the task would be refused", "exit 3"],
            ),
            ("169.254.169.254:80", ["host ceiling no", "no setting opens", "(metadata_address) exit 3"]),
        ] {
            assert_mentions(&check(words), &parts);
        }
        daemon.install.manage("tenants update acme --egress allow=api.test,mirror.test:443");
        assert_mentions(&check("mirror.test:443 --tenant acme"), &["10.1.2.3 yes", "exit 0"]);
        assert_mentions(
            &check("ok.test:22 --tenant acme"),
            &["host ceiling yes", "tenant ceiling no", "exit 3"],
        );
        let as_user = check(&format!("api.test:443 --url {}", daemon.url));
        assert!(
            as_user.contains("tenant ceiling yes")
                && as_user.contains("address no")
                && !as_user.contains("10.1"),
            "{as_user}"
        );
        let of_another = json!({"destination": "ok.test:80", "tenant": "other"});
        daemon.install.manage("tenants create other");
        assert_eq!(daemon.refusal(Method::POST, "/v1/egress/check", of_another).0, 404);

        daemon.install.configure(&world.config("allow = ['api.test']"));
        assert_mentions(&check("ok.test:22"), &["exit 3"]);
        assert_eq!((world.reached(), world.seen("bad.test")), (vec![], vec![]));
    });
}
