//! Walks every route with keys that should, and should not, get through.

use crate::fixture::*;

/// One of everything, all made by the owner `ci` of the tenant `acme`.
struct Things {
    done: Value,
    running: Value,
    upload: Value,
    key: Value,
}

fn create_with_idempotency_key(daemon: &Daemon) -> Value {
    let request = daemon.request(Method::POST, "/v1/tasks?wait=290").header("idempotency-key", "same");
    Daemon::ok(request.json(&json!({"command": "touch out", "artifacts": ["out"]}))).json().unwrap()
}

fn upload_with_idempotency_key(daemon: &Daemon) -> Value {
    Daemon::ok(daemon.request(Method::POST, "/v1/uploads").header("idempotency-key", "same").body("bytes"))
        .json()
        .unwrap()
}

impl Things {
    fn make(daemon: &Daemon) -> Self {
        Self {
            done: create_with_idempotency_key(daemon),
            running: daemon.begin(json!({"command": "echo; cat", "stdin_open": true})),
            upload: upload_with_idempotency_key(daemon),
            key: serde_json::from_str(&daemon.install.manage("keys create --tenant acme --owner ci --json"))
                .unwrap(),
        }
    }

    fn reads(&self) -> Vec<(Method, String)> {
        let routes = ["", "/stdout", "/stderr", "/events", "/receipt", "/artifacts/out"];
        routes.map(|rest| (Method::GET, format!("/v1/tasks/{}{rest}", text(&self.done["id"])))).into()
    }

    fn writes(&self) -> Vec<(Method, String)> {
        let (done, running) = (text(&self.done["id"]), text(&self.running["id"]));
        vec![
            (Method::POST, format!("/v1/tasks/{running}/stdin")),
            (Method::POST, format!("/v1/tasks/{running}/cancel")),
            (Method::DELETE, format!("/v1/tasks/{done}")),
            (Method::DELETE, format!("/v1/uploads/{}", text(&self.upload["id"]))),
        ]
    }

    fn key_routes(&self) -> Vec<(Method, String)> {
        [Method::GET, Method::DELETE]
            .map(|method| (method, format!("/v1/keys/{}", text(&self.key["id"]))))
            .into()
    }
}

fn tenant_routes() -> Vec<(Method, String)> {
    [Method::GET, Method::PATCH, Method::DELETE].map(|method| (method, "/v1/tenants/acme".into())).into()
}

fn listed(daemon: &Daemon, path: &str, field: &str) -> Vec<Value> {
    daemon.call(Method::GET, path, json!({}))["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(|item| item[field].clone())
        .collect()
}

#[test]
fn every_route_but_the_health_checks_needs_a_key() {
    let daemon = Daemon::start();
    let things = Things::make(&daemon);
    let collections = [
        "tasks",
        "tasks/cancel",
        "uploads",
        "keys",
        "tenants",
        "secrets",
        "secrets/a",
        "egress/check",
        "images",
        "images/base",
        "images/prune",
        "imports",
        "receipt-keys",
        "audit",
        "status",
        "tenants/acme/usage",
        "imports/a",
        "imports/a/cancel",
        "unknown",
    ];
    let collections = collections
        .iter()
        .flat_map(|name| [Method::GET, Method::POST].map(|method| (method, format!("/v1/{name}"))));
    for (method, path) in
        [things.reads(), things.writes(), things.key_routes(), tenant_routes(), collections.collect()]
            .concat()
    {
        let request = || daemon.http.request(method.clone(), format!("{}{path}", daemon.url));
        let almost = &daemon.key[..daemon.key.len() - 1];
        for request in
            [request(), request().bearer_auth(almost), request().basic_auth(&daemon.key, None::<&str>)]
        {
            assert_eq!(Daemon::refused(request).0, 401, "{method} {path}");
        }
    }
    for open in ["healthz", "readyz", "openapi.json"] {
        assert_eq!(Daemon::ok(daemon.http.get(format!("{}/{open}", daemon.url))).status(), 200);
    }
    assert_eq!(daemon.install.files_containing(&daemon.key[10..]), "");
}

#[test]
fn what_belongs_to_another_tenant_or_owner_does_not_exist() {
    let mut daemon = Daemon::start();
    let things = Things::make(&daemon);
    for stranger in [
        "--tenant acme --owner intern --role read_only",
        "--tenant acme --owner intern",
        "--tenant rival --owner ci",
        "--tenant rival --owner ci --role admin",
    ] {
        daemon.key = daemon.install.create_key(stranger);
        let foreign = if stranger.contains("rival") { tenant_routes() } else { Vec::new() };
        let live = format!("/v1/tasks/{}/stdout?follow=true", text(&things.running["id"]));
        for (method, path) in
            [things.reads(), things.writes(), things.key_routes(), foreign, vec![(Method::GET, live)]]
                .concat()
        {
            assert_eq!(
                daemon.refusal(method.clone(), &path, json!({})).0,
                404,
                "{stranger}: {method} {path}"
            );
        }
        for path in ["/v1/tasks", "/v1/tasks?tenant=acme&owner=ci"] {
            let ids = listed(&daemon, path, "id");
            assert!(!ids.contains(&things.done["id"]) && !ids.contains(&things.running["id"]), "{stranger}");
        }
        assert!(!listed(&daemon, "/v1/uploads", "id").contains(&things.upload["id"]));
        assert_eq!(listed(&daemon, "/v1/tenants", "name"), [stranger.split(' ').nth(1).unwrap()]);
        if stranger.contains("admin") {
            assert_eq!(listed(&daemon, "/v1/keys", "tenant"), ["rival", "rival"]);
            assert_eq!(daemon.refusal(Method::GET, "/v1/keys?tenant=acme", json!({})).0, 404);
        }
        if !stranger.contains("read_only") {
            assert_eq!(
                daemon.call(Method::POST, "/v1/tasks/cancel?tenant=acme&state=running", json!({}))["cancelled"],
                json!([])
            );
            assert_eq!(
                daemon.refusal(Method::POST, "/v1/tasks", json!({"stdin_upload": things.upload["id"]})).0,
                422
            );
            assert_ne!(create_with_idempotency_key(&daemon)["id"], things.done["id"]);
            assert_ne!(upload_with_idempotency_key(&daemon)["id"], things.upload["id"]);
        }
    }
    // A new key of the same owner finds it all untouched.
    daemon.key = text(&things.key["key"]).to_owned();
    assert_eq!(create_with_idempotency_key(&daemon), things.done);
    daemon.post(&things.running, "/stdin?close=true", "still here");
    assert_eq!(stdout(&daemon.wait(&things.running)), "\nstill here");
}

#[test]
fn a_read_only_key_reads_and_does_nothing_else() {
    let mut daemon = Daemon::start();
    let things = Things::make(&daemon);
    daemon.key = daemon.install.create_key("--tenant acme --owner ci --role read-only");
    for (method, path) in things.reads() {
        Daemon::ok(daemon.request(method, &path));
    }
    let creations = ["tasks", "tasks/cancel?state=running", "uploads", "keys", "tenants"]
        .map(|name| (Method::POST, format!("/v1/{name}")));
    for (method, path) in [things.writes(), creations.into(), tenant_routes()[1..].into()].concat() {
        assert_eq!(
            daemon.refusal(method.clone(), &path, json!({})),
            (403, "role_too_low".into()),
            "{method} {path}"
        );
    }
}

#[test]
fn an_admin_reaches_the_whole_tenant_and_an_operator_every_tenant() {
    for manager in ["--tenant acme --owner boss --role admin", "--tenant staff --role operator"] {
        let mut daemon = Daemon::start();
        let things = Things::make(&daemon);
        daemon.key = daemon.install.create_key(manager);
        assert_eq!(listed(&daemon, "/v1/uploads", "id"), [things.upload["id"].clone()]);
        assert_eq!(listed(&daemon, "/v1/tasks?tenant=acme", "owner"), ["ci", "ci"]);
        for (method, path) in [things.reads(), things.writes(), things.key_routes()].concat() {
            Daemon::ok(daemon.request(method, &path));
        }
    }
}
