//! `embercell mcp`, driven by the protocol's own Python client. `tests/operating/test_mcp.py` has the cases.

use crate::fixture::*;

#[test]
fn the_official_client_runs_code_commands_and_files() {
    sealed(|world| {
        let daemon = world.daemon("allow = ['ok.test', 'bad.test']");
        let mut python = daemon.install.program("/usr/bin/python3");
        python.args(["-B", &checkout("tests/operating/test_mcp.py"), "--verbose"]);
        python.env("PYTHONPATH", checkout("target/operating/mcp-2.4.1"));
        let finished = run(python.env("EMBERCELL_URL", &daemon.url).env("EMBERCELL_KEY", &daemon.key));
        assert_eq!((finished.code, world.seen(BAD)), (Some(0), vec![]), "{}", finished.stdout);
        assert_eq!(daemon.call(Method::GET, "/v1/sandboxes?state=running", json!({}))["items"], json!([]));
    });
}

#[test]
fn flags_that_cannot_apply_and_input_that_is_no_client_are_refused() {
    let daemon = Daemon::unpooled();
    let lent = run(&mut daemon.cli(&[
        "mcp",
        "--sandbox",
        "01a2abc1-8bc9-74da-9598-e2668e7d3e39",
        "--allow",
        "a.test",
    ]));
    assert_mentions(&lent.stderr, &["--sandbox", "--allow"]);
    let silent = run(&mut daemon.cli(&["mcp"]));
    assert_eq!((lent.code, silent.code, &*silent.stdout), (Some(2), Some(1), ""));
    assert_mentions(&silent.stderr, &["MCP client"]);
}
