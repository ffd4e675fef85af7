//! Tenants' quotas, the host's capacity, and the queue that they share.

use std::io::Write;
use std::net::TcpStream;

use reqwest::blocking::RequestBuilder;

use crate::fixture::*;

fn idle() -> Value {
    json!({"command": "echo; cat", "stdin_open": true})
}

#[track_caller]
fn assert_over_quota(request: RequestBuilder, name: &str) {
    let response = request.send().unwrap();
    assert_eq!(response.status(), 429);
    assert!(response.headers()["retry-after"].to_str().unwrap().parse::<u32>().is_ok());
    let problem: Value = response.json().unwrap();
    assert_eq!(json!([problem["code"], problem["quota"]]), json!(["over_quota", name]));
}

/// Sends a request's headers, and returns once the server is waiting for its body.
fn begin_slowly(daemon: &Daemon, path: &str, length: usize) -> TcpStream {
    let mut connection = TcpStream::connect(daemon.url.trim_start_matches("http://")).unwrap();
    let headers =
        format!("Authorization: Bearer {}\r\nExpect: 100-continue\r\nContent-Length: {length}", daemon.key);
    write!(connection, "POST {path} HTTP/1.1\r\nHost: a\r\n{headers}\r\n\r\n").unwrap();
    assert_eq!([first_line(&connection), first_line(&connection)], ["HTTP/1.1 100 Continue\r\n", "\r\n"]);
    connection
}

fn status_after(mut connection: TcpStream, body: &[u8]) -> String {
    connection.write_all(body).unwrap();
    first_line(connection)[9..12].to_owned()
}

fn state(daemon: &Daemon, task: &Value) -> Value {
    daemon.get(task, "?wait=1").json::<Value>().unwrap()["state"].clone()
}

#[test]
fn a_tenant_runs_and_queues_only_so_much_and_a_raised_quota_applies_at_once() {
    let mut daemon = Daemon::with("quotas = { running_tasks = 1, queued_tasks = 1 }");
    daemon.begin(idle());
    let waiting = daemon.submit(json!({"command": "echo ran"}));
    assert_over_quota(daemon.request(Method::POST, "/v1/tasks").json(&idle()), "queued_tasks");

    let own = std::mem::replace(&mut daemon.key, daemon.install.create_key("--tenant rival"));
    assert_eq!(stdout(&daemon.sh("echo unaffected")), "unaffected\n");
    daemon.key = own;
    assert_eq!(state(&daemon, &waiting), "queued");
    daemon.install.manage("tenants update acme --quota running_tasks=2");
    assert_eq!(stdout(&daemon.wait(&waiting)), "ran\n");
}

#[test]
fn what_can_never_fit_is_refused_at_once() {
    let daemon = Daemon::with("capacity.disk_mib = 10000");
    let refusal = |resources| {
        let (status, problem) =
            Daemon::refused(daemon.request(Method::POST, "/v1/tasks").json(&json!({"resources": resources})));
        assert_eq!((status, text(&problem["code"])), (422, "resources_too_large"));
        text(&problem["detail"]).to_owned()
    };
    assert_mentions(&refusal(json!({"disk_mib": 20_000})), &["this host"]);
    daemon.install.manage("tenants update acme --quota memory_mib=1024");
    assert_mentions(&refusal(json!({"memory_mib": 600})), &["quotas.memory_mib"]);
    daemon.install.manage("tenants update acme --max-resources cpus=1");
    assert_mentions(&refusal(json!({"cpus": 2})), &["max_resources.cpus"]);

    // Two sparse disks of 4096 MiB fit, and a third must wait however empty they are.
    daemon.install.manage("tenants update acme --quota memory_mib=");
    let [first, _] = [(); 2].map(|()| daemon.begin(idle()));
    let third = daemon.submit(json!({"command": "true"}));
    assert_eq!(daemon.get(&third, "?wait=3").json::<Value>().unwrap()["timings"]["queued_ms"], json!(null));
    daemon.post(&first, "/stdin?close=true", "");
    assert_eq!(daemon.wait(&third)["state"], "succeeded");
}

#[test]
fn requests_over_the_rate_are_refused_for_that_tenant_alone() {
    let daemon = Daemon::start();
    let rival = daemon.install.create_key("--tenant rival");
    daemon.install.manage("tenants update acme --quota requests_per_second=1");
    let refused = (0..200)
        .map(|_| daemon.request(Method::GET, "/v1/tasks").send().unwrap())
        .find(|response| response.status() != 200)
        .unwrap();
    assert_eq!((refused.status().as_u16(), refused.headers()["retry-after"].to_str().unwrap()), (429, "1"));
    for _ in 0..5 {
        Daemon::ok(daemon.http.get(format!("{}/v1/tasks", daemon.url)).bearer_auth(&rival));
    }
    let leaked: Value =
        serde_json::from_str(&daemon.install.manage("keys create --tenant acme --json")).unwrap();
    for _ in 0..5 {
        let revocation = daemon.request(Method::DELETE, &format!("/v1/keys/{}", text(&leaked["id"])));
        assert_ne!(Daemon::refused(revocation).0, 429);
    }
    // The command line waits its turn.
    std::fs::write(daemon.install.path("note"), "patient").unwrap();
    assert_eq!(run(&mut daemon.cli(&["run", "--copy-in", "note", "--", "cat", "note"])).stdout, "patient");
}

#[test]
fn stored_bytes_count_results_uploads_and_inputs_until_they_are_deleted() {
    let daemon = Daemon::with("quotas.stored_mib = 1");
    let upload = |bytes| daemon.request(Method::POST, "/v1/uploads").body(vec![0; bytes]);
    assert_eq!(Daemon::refused(upload((1 << 20) + 1)).0, 413);

    // An upload that is deleted still takes room while a task holds it.
    let held = daemon.upload(vec![0; 700_000]);
    assert_over_quota(upload(400_000), "stored_mib");
    let holder = daemon.begin(
        json!({"command": "echo; cat", "stdin_open": true, "files": [{"path": "f", "upload": held["id"]}]}),
    );
    Daemon::ok(daemon.request(Method::DELETE, &format!("/v1/uploads/{}", text(&held["id"]))));
    assert_over_quota(upload(400_000), "stored_mib");
    assert_over_quota(daemon.on_task(Method::POST, &holder, "/stdin").body(vec![0; 400_000]), "stored_mib");
    daemon.post(&holder, "/cancel?wait=290", "");
    Daemon::ok(daemon.on_task(Method::DELETE, &holder, ""));

    let task = daemon.sh("head -c 1100000 /dev/zero");
    assert!(
        daemon.call(Method::GET, "/v1/tenants/acme", json!({}))["stored_bytes"].as_u64() > Some(1_100_000)
    );
    assert_over_quota(daemon.request(Method::POST, "/v1/tasks").body("{}"), "stored_mib");
    Daemon::ok(daemon.on_task(Method::DELETE, &task, ""));
    assert_eq!(daemon.call(Method::GET, "/v1/tenants/acme", json!({}))["stored_bytes"], 0);
    assert_eq!(stdout(&daemon.sh("echo room")), "room\n");
}

#[test]
fn slow_requests_get_round_no_quota() {
    let daemon = Daemon::with("quotas.stored_mib = 1");
    let uploads = [(); 3].map(|()| begin_slowly(&daemon, "/v1/uploads", 400_000));
    assert_eq!(uploads.map(|upload| status_after(upload, &[0; 400_000])), ["201", "201", "429"]);

    daemon.begin(idle());
    let submit = begin_slowly(&daemon, "/v1/tasks", 2);
    daemon.install.manage("tenants update acme --quota running_tasks=1 --quota queued_tasks=0");
    assert_eq!(status_after(submit, b"{}"), "429");
}

#[test]
fn all_of_a_queued_request_is_stored_bytes_and_a_repeated_upload_is_none() {
    let daemon = Daemon::with("quotas = { stored_mib = 1, running_tasks = 1 }");
    daemon.begin(idle());
    let upload =
        || daemon.request(Method::POST, "/v1/uploads").header("idempotency-key", "k").body(vec![0; 300_000]);
    let first: Value = Daemon::ok(upload()).json().unwrap();
    let wordy = json!({"command": vec!["x".repeat(3000); 150]});
    daemon.submit(wordy.clone());
    assert_over_quota(daemon.request(Method::POST, "/v1/tasks").json(&wordy), "stored_mib");
    assert_eq!(Daemon::ok(upload()).json::<Value>().unwrap(), first);
}

#[test]
fn a_disk_larger_than_the_free_space_is_refused_at_once() {
    let sizes = "small = { cpus = 1, memory_mib = 512, disk_mib = 4096 }, vast = { cpus = 1, memory_mib = 512, disk_mib = FREE }";
    let free = run(std::process::Command::new("df").args(["-m", "--output=avail", "/var/tmp"])).stdout;
    let free: u32 = free.lines().nth(1).unwrap().trim().parse::<u32>().unwrap() + 8192;
    let daemon = Daemon::with(&format!("sizes = {{ {} }}", sizes.replace("FREE", &free.to_string())));
    assert_eq!(daemon.refusal(Method::POST, "/v1/tasks", json!({"resources": {"disk_mib": free}})).0, 422);
}

#[test]
fn input_from_an_operator_counts_against_the_quota_of_the_tasks_tenant() {
    let mut daemon = Daemon::start();
    daemon.install.manage("tenants update acme --quota stored_mib=1");
    daemon.upload(vec![0; 700_000]);
    let task = daemon.begin(idle());
    daemon.key = daemon.install.create_key("--tenant staff --role operator");
    assert_over_quota(daemon.on_task(Method::POST, &task, "/stdin").body(vec![0; 400_000]), "stored_mib");
}
