//! The programs in `examples`, as they are, against mock hosts.

use std::process::Command;

use crate::fixture::*;

fn script(daemon: &Daemon, name: &str) -> Command {
    let mut command = daemon.install.program(&checkout(&format!("examples/{name}")));
    command.env("EMBERCELL_URL", &daemon.url).env("EMBERCELL_KEY", &daemon.key).env("no_proxy", "*");
    command
}

fn python(daemon: &Daemon, name: &str) -> Command {
    let mut command = daemon.python_client();
    command.arg(checkout(&format!("examples/{name}")));
    command
}

#[test]
fn a_repository_is_cloned_and_its_tests_reach_nothing() {
    sealed(|world| {
        shell(&format!(
            "cd {:?}; git init -q widget; cd widget
            echo 'curl -s ok.test/leak; echo tested; exit 3' >test.sh; git add test.sh
            git -c user.name=a -c user.email=a@example.com commit -qm first",
            world.path("")
        ));
        let daemon = world.daemon("allow = ['ok.test']");
        let arguments = ["http://ok.test/public/git/widget", "sh", "test.sh"];
        let finished = run(script(&daemon, "test-repository.sh").args(arguments));
        assert_eq!((finished.code, finished.stdout.as_str()), (Some(3), "tested\n"));
        assert_eq!(world.seen("leak"), [""; 0]);
        assert_eq!(daemon.call(Method::GET, "/v1/sandboxes", Value::Null)["items"], json!([]));
    });
}

#[test]
fn a_package_is_installed_from_the_hosts_that_are_allowed_and_from_no_other() {
    sealed(|world| {
        shell(&format!(
            "cd {:?}; mkdir -p simple/demo demo-1.dist-info; touch demo.py demo-1.dist-info/RECORD
            printf 'Metadata-Version: 2.1\\nName: demo\\nVersion: 1\\n' >demo-1.dist-info/METADATA
            printf 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n' >demo-1.dist-info/WHEEL
            python3 -m zipfile -c demo-1-py3-none-any.whl demo.py demo-1.dist-info
            echo '<!DOCTYPE html><a href=\"https://a.ok.test/public/files/demo-1-py3-none-any.whl\">demo</a>' \
              >simple/demo/index.html",
            world.path("")
        ));
        let daemon = world.daemon("allow_internet = true");
        let mut command = python(&daemon, "install_packages.py");
        command.args(["--index-url", "https://ok.test/public/files/simple", "--allow", "a.ok.test"]);
        command.arg("--ca-file").arg(world.path("ca.pem"));
        command.args(["--", "demo", "--retries=0", "--extra-index-url=https://bad.test/simple"]);
        let finished = run(&mut command);
        let report =
            "reached ok.test:443\nreached a.ok.test:443\ndenied bad.test: not_requested\nsucceeded\n";
        assert_eq!((finished.code, finished.stdout.as_str()), (Some(0), report));
        assert_mentions(&finished.stderr, &["Successfully installed demo-1"]);
        assert_eq!(world.seen(BAD), [""; 0]);
    });
}

#[test]
fn an_api_gets_the_token_and_the_sandbox_does_not() {
    sealed(|world| {
        let (daemon, token) = (world.daemon("allow = ['api.test']"), "real-token-0123456789");
        daemon.install.put_secret("create example --tenant acme --host api.test", token);
        let finished = run(script(&daemon, "call-api.sh").args(["example", "https://api.test/me"]));
        assert_eq!((finished.code, finished.stdout.as_str()), (Some(0), "hello"));
        assert_eq!(world.seen("/me"), [format!("{OK}:443 GET api.test/me Bearer {token}")]);
        assert!(finished.stderr.contains("placeholder") && !finished.stderr.contains(token));
    });
}

#[test]
fn a_hundred_evaluations_each_get_their_verdict() {
    let finished = run(&mut python(&Daemon::start(), "fan_out.py"));
    assert_eq!((finished.code, finished.stdout.as_str()), (Some(0), "70 right\n20 wrong\n10 failed\n"));
}
