//! Servers inside sandboxes, and terminals over WebSockets.

use std::io::Read;
use std::net::TcpStream;

use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{Message, WebSocket, client};

use crate::fixture::*;

/// It answers with what it was asked, and echoes one short message after another on a WebSocket.
const SERVER: &str = r#"
import base64, hashlib, json, time
from http.server import *
class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for header in headers: self.send_header(*header)
        self.end_headers(); self.wfile.write(body)
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.answer(200, [("content-length", len(body))], body)
    def do_GET(self):
        if key := self.headers["sec-websocket-key"]:
            accept = base64.b64encode(hashlib.sha1((key + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11").encode()).digest())
            self.answer(101, [("upgrade", "websocket"), ("connection", "upgrade"), ("sec-websocket-accept", accept.decode())])
            while head := self.rfile.read(6):
                data = bytes(byte ^ head[2 + at % 4] for at, byte in enumerate(self.rfile.read(head[1] & 127)))
                self.wfile.write(bytes([head[0], len(data)]) + data)
        elif self.path == "/slow":
            self.answer(200, [("content-length", 99)], b"first\n"); time.sleep(3000)
        else:
            body = json.dumps({"path": self.path, "headers": {k.lower(): v for k, v in self.headers.items()}}).encode()
            cookies = ["own=1", "wide=1; Domain=sandbox.localhost", "embercell_token=planted"]
            self.answer(200, [("content-length", len(body)), ("location", "http://localhost:8000/next")] + [("set-cookie", c) for c in cookies], body)
server = ThreadingHTTPServer(("127.0.0.1", 8000), Handler); print("up"); server.serve_forever()
"#;

fn websocket(daemon: &Daemon, url: &str, header: Option<(&'static str, &str)>) -> WebSocket<TcpStream> {
    let mut request = url.replacen("http", "ws", 1).into_client_request().unwrap();
    if let Some((name, value)) = header {
        request.headers_mut().insert(name, value.parse().unwrap());
    }
    client(request, daemon.connect()).unwrap().0
}

#[test]
fn a_port_is_reached_only_with_its_token_and_under_a_name_that_never_leads_to_the_api() {
    let daemon = Daemon::start();
    let sandbox = daemon.create(json!({"command": ["python3", "-c", SERVER]}));
    daemon.until_output(&sandbox, "/commands/main", "up");
    let [grant, closed] = [8000, 8001].map(|port| daemon.tell(&sandbox, "/ports", json!({"port": port})));
    let (token, get) = (text(&grant["token"]), |path: &str| daemon.to_port(Method::GET, &grant, path));
    assert!(!daemon.look(&sandbox, "/ports").to_string().contains(token));

    let (cookie, own_origin) =
        (format!("a=b; embercell_token={token}"), format!("http://{}", text(&grant["host"])));
    for (request, path) in [
        (get("/v1/tasks").header("embercell-token", token).bearer_auth(&daemon.key), "/v1/tasks"),
        (get("/?a=%20").bearer_auth(token), "/?a=%20"),
        (get(&format!("/?a=1&embercell_token={token}&b")), "/?a=1&b"),
        (
            get("/")
                .header("cookie", &cookie)
                .header("sec-fetch-site", "same-origin")
                .header("origin", &own_origin),
            "/",
        ),
    ] {
        let response = Daemon::ok(request);
        assert_eq!(Vec::from_iter(response.headers().get_all("set-cookie")), ["own=1"]);
        assert_eq!(response.headers()["location"], "/next");
        let seen: Value = response.json().unwrap();
        assert_includes(
            &seen,
            &json!({"path": path, "headers": {"host": "localhost:8000", "x-forwarded-host": grant["host"]}}),
        );
        assert!(!seen.to_string().contains(token) && !seen.to_string().contains(&daemon.key), "{seen}");
    }
    let visited = get(&format!("//elsewhere.example/?embercell_token={token}"))
        .header("accept", "text/html")
        .send()
        .unwrap();
    assert_eq!(
        (visited.status().as_u16(), visited.headers()["location"].to_str().unwrap()),
        (303, "/elsewhere.example/")
    );
    assert_mentions(visited.headers()["set-cookie"].to_str().unwrap(), &[token, "HttpOnly"]);

    let elsewhere = |host: &str| daemon.request(Method::GET, "/v1/tasks").header("host", host);
    for request in [
        get("/"),
        get("/v1/tasks").bearer_auth(&daemon.key),
        get("/").header("embercell-token", text(&closed["token"])),
        get("/").header("cookie", &cookie).header("sec-fetch-site", "same-site"),
        get("/").header("cookie", &cookie).header("origin", "http://80-other.sandbox.localhost"),
        elsewhere("anything.sandbox.localhost"),
        daemon.http.get(format!("{}/v1/tasks", daemon.url)).bearer_auth(token),
    ] {
        assert_eq!(Daemon::refused(request).0, 401);
    }
    let unheard = daemon.to_port(Method::GET, &closed, "/").bearer_auth(text(&closed["token"]));
    assert_eq!(Daemon::refused(unheard).1["code"], "port_closed");
    let content = numbered_bytes(2 << 20);
    let echoed =
        Daemon::ok(daemon.to_port(Method::POST, &grant, "/").bearer_auth(token).body(content.clone()));
    assert!(echoed.bytes().unwrap() == content);

    // What a token has open ends with it, or with the key that made it.
    let maker = daemon.install.create_key("--tenant acme --owner ci");
    let request = daemon.http.post(format!("{}/v1/sandboxes/{}/ports", daemon.url, text(&sandbox["id"])));
    let of_maker: Value =
        Daemon::ok(request.bearer_auth(&maker).json(&json!({"port": 8000}))).json().unwrap();
    for grant in [&grant, &of_maker] {
        let mut socket = websocket(&daemon, text(&grant["url"]), None);
        socket.send(Message::text("echo")).unwrap();
        assert_eq!(socket.read().unwrap(), Message::text("echo"));
        let mut slow = Daemon::ok(get("/slow").bearer_auth(text(&grant["token"])));
        assert_eq!(first_line(&mut slow), "first\n");
        match *grant == of_maker {
            true => drop(daemon.install.manage(&format!("keys revoke {}", text(&grant["key"])))),
            false => drop(Daemon::ok(daemon.at(
                Method::DELETE,
                &sandbox,
                &format!("/ports/{}", text(&grant["id"])),
            ))),
        }
        let began = std::time::Instant::now();
        assert!(socket.read().is_err() && slow.read(&mut [0]).is_err() && began.elapsed() < DEADLINE / 2);
        assert_eq!(Daemon::refused(get("/").bearer_auth(text(&grant["token"]))).0, 401);
    }
}

#[test]
fn a_terminal_is_joined_left_and_joined_again_over_a_websocket() {
    let daemon = Daemon::start();
    let sandbox = daemon.create(json!({}));
    let request = json!({"command": "while read line; do echo $line: $(stty size); done; exit 4", "terminal": {"rows": 10, "columns": 20}});
    let command = daemon.tell(&sandbox, "/commands", request);
    let url = format!(
        "{}/v1/sandboxes/{}/commands/{}/terminal",
        daemon.url,
        text(&sandbox["id"]),
        text(&command["id"])
    );
    let join = |query: &str, key: &str| {
        websocket(&daemon, &format!("{url}{query}"), Some(("authorization", &format!("Bearer {key}"))))
    };
    let until = |socket: &mut WebSocket<TcpStream>, part: &str| {
        let mut seen = String::new();
        while !seen.contains(part) {
            seen += socket.read().unwrap().to_text().unwrap();
        }
        seen
    };
    let key: Value =
        serde_json::from_str(&daemon.install.manage("keys create --tenant acme --owner ci --json")).unwrap();
    let mut first = join("", text(&key["key"]));
    first.send(Message::binary(&b"one\r"[..])).unwrap();
    assert_eq!(until(&mut first, "20\r\n"), "{\"offset\":0}one\r\none: 10 20\r\n");
    daemon.install.manage(&format!("keys revoke {}", text(&key["id"])));
    until(&mut first, "unauthorized");

    let mut second = join("?offset=5", &daemon.key);
    second.send(Message::text(r#"{"resize": {"rows": 30, "columns": 100}}"#)).unwrap();
    second.send(Message::binary(&b"two\r"[..])).unwrap();
    assert_eq!(until(&mut second, "100\r\n"), "{\"offset\":5}one: 10 20\r\ntwo\r\ntwo: 30 100\r\n");
    second.send(Message::text(r#"{"close_stdin": true}"#)).unwrap();
    assert_mentions(&until(&mut second, "\"done\":{"), &["\"exit_code\":4"]);
}
