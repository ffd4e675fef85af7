//! What sandboxes can reach, judged by what the mock hosts receive.

mod addresses;
mod ceiling;
mod draining;
mod gateway;
mod memory;
mod names;
mod pooled;
mod protocols;
mod reload;
mod sandboxes;
mod secrets;
mod secrets_api;

use crate::fixture::*;

/// Python's functions for a probe. `say` prints what an attempt came to, on one line.
const PRELUDE: &str = r#"
import os, socket, sys
socket.setdefaulttimeout(100)
def say(action, *arguments):
    try:
        outcome = action(*arguments)
    except socket.gaierror:
        outcome = "unknown"
    except TimeoutError:
        outcome = "HUNG"
    except OSError:
        outcome = "refused"
    print(outcome, flush=True)
def dial(host, port=80):
    return socket.create_connection((host, port))
def rest(stream):
    return b"".join(iter(lambda: stream.recv(1 << 16), b"")).decode("latin-1")
def talk(stream, words):
    stream.sendall(words.encode())
    return rest(stream).split("\r\n\r\n")[-1] or "refused"
def get(host, port=80, named=None, path="/"):
    return talk(dial(host, port), f"GET {path} HTTP/1.1\r\nHost: {named or host}\r\nConnection: close\r\n\r\n")
def secure(host, named, port=443):
    import ssl
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return talk(context.wrap_socket(dial(host, port), server_hostname=named), "GET / HTTP/1.0\r\nHost: tls\r\n\r\n")
def echo(stream, words):
    stream.sendall(words.encode())
    return stream.recv(99).decode()
"#;

/// With `stdin_open` if the program waits for a line.
fn probe(egress: Value, program: &str) -> Value {
    let command = ["python3", "-c", &format!("{PRELUDE}{program}")];
    json!({"command": command, "egress": egress, "stdin_open": program.contains("input()")})
}

fn allow(entries: &[&str]) -> Value {
    json!({"allow": entries})
}

fn internet() -> Value {
    json!({"allow_internet": true})
}

/// What a probe said, on one line.
#[track_caller]
fn said(task: &Value) -> String {
    stdout(task).lines().collect::<Vec<_>>().join(" ")
}

/// Each row of a result's list as `HOST[:PORT] WHAT`, sorted.
fn rows(task: &Value, list: &str, field: &str) -> Vec<String> {
    let describe = |row: &Value| {
        let port = row["port"].as_u64().map(|port| format!(":{port}")).unwrap_or_default();
        format!(
            "{}{port} {}",
            text(&row["host"]),
            row[field].as_str().map_or(row[field].to_string(), String::from)
        )
    };
    let mut rows: Vec<_> = task["egress"][list].as_array().unwrap().iter().map(describe).collect();
    rows.sort();
    rows
}

fn denied(task: &Value) -> Vec<String> {
    rows(task, "denied", "reason")
}
