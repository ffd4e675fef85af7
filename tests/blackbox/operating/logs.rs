use nix::sys::signal::Signal;

use crate::fixture::*;

fn lines(log: &str) -> Vec<Value> {
    log.lines().map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("{line}"))).collect()
}

#[test]
fn json_lines_tie_a_request_to_its_task_and_hold_no_credential() {
    let mut daemon = Daemon::with("log_format = 'json'");
    let id_of = |request: reqwest::blocking::RequestBuilder| {
        request.send().unwrap().headers()["x-request-id"].to_str().unwrap().to_owned()
    };
    let request = daemon.request(Method::POST, "/v1/tasks?wait=290").header("x-request-id", "deploy-7");
    let response = Daemon::ok(request.json(&json!({"command": "exit 3", "env": {"A": "hunter2"}})));
    assert_eq!(response.headers()["x-request-id"], "deploy-7");
    let (task, sandbox) = (response.json::<Value>().unwrap(), daemon.create(json!({})));
    let refused =
        id_of(daemon.request(Method::GET, "/v1/tasks?token=hunter2").header("x-request-id", "a \"b\""));
    let stranger = id_of(daemon.http.get(format!("{}/sandboxes", daemon.url)).header("x-api-key", "hunter2"));
    let probe = id_of(daemon.request(Method::GET, "/healthz"));
    daemon.stop(Signal::SIGINT);

    let (log, lines) = (daemon.log(), lines(&daemon.log()));
    let of =
        |field: &str, id: &Value| Value::from_iter(lines.iter().filter(|line| line[field] == *id).cloned());
    let expected = json!([
        {"message": "task accepted", "level": "info", "task_id": task["id"], "tenant": "acme"},
        {"message": "task ended", "task_id": task["id"], "state": "failed"},
        {"message": "answered", "method": "POST", "path": "/v1/tasks", "status": 200, "tenant": "acme"},
    ]);
    assert_includes(&of("request_id", &"deploy-7".into()), &expected);
    assert_includes(
        &of("sandbox_id", &sandbox["id"]),
        &json!([{"message": "sandbox accepted"}, {"level": "warn"}]),
    );
    assert_includes(
        &of("request_id", &refused.as_str().into()),
        &json!([{"status": 422, "code": "invalid_field"}]),
    );
    assert_includes(&of("request_id", &stranger.into()), &json!([{"status": 401, "code": "unauthorized"}]));
    assert!(refused.len() == 36 && lines.iter().all(|line| text(&line["time"]).ends_with('Z')));
    assert!(!log.contains("hunter2") && !log.contains(&daemon.key[10..]) && !log.contains(&probe), "{log}");
}

#[test]
fn a_start_that_fails_says_so_in_json_too() {
    let install = Install::new("log_format = 'json'\ndefaults.image = 'missing'");
    let finished = run(&mut install.embercell(&["serve"]));
    assert_eq!(finished.code, Some(1));
    assert_mentions(text(&lines(&finished.stderr).last().unwrap()["error"]), &["missing", "[defaults]"]);
}
