//! A long-lived sandbox, used through a node that does not have it.

use std::io::{Read, Write};
use std::net::TcpStream;

use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{Message, client};

use super::drained_node;
use crate::fixture::*;

#[test]
fn calls_are_relayed_to_its_node_and_only_nodes_are_heard_there() {
    with_fleet(|fleet| {
        let (worker, front) = (fleet.node("worker", ""), drained_node(fleet, "front", ""));
        let files = json!([{"path": "index.html", "upload": front.upload("a page".into())["id"]}]);
        let sandbox = front.create(json!({"command": "httpd -f -p 8000", "files": files}));
        assert_eq!(sandbox["node"], worker.node_id());
        assert_eq!(front.list("/v1/sandboxes")[0]["state"], "running");
        let big = numbered_bytes(3 << 20);
        Daemon::ok(front.at(Method::PUT, &sandbox, "/files?path=big").body(big.clone()));
        assert!(front.read(&sandbox, "/files?path=big").bytes().unwrap() == big);
        let shell = front.background(&sandbox, "sh", "echo ready; read word; echo got $word");
        assert_eq!(front.ask(&sandbox, &shell, "it"), "got it");

        let grant = front.tell(&sandbox, "/ports", json!({"port": 8000}));
        let behind_tls = front.at(Method::POST, &sandbox, "/ports").json(&json!({"port": 8000}));
        let behind_tls =
            behind_tls.header("x-forwarded-proto", "https").header("connection", "x-forwarded-proto");
        let urls = [&grant, &Daemon::ok(behind_tls).json().unwrap()]
            .map(|grant: &Value| text(&grant["url"])[..5].to_owned());
        assert_eq!(urls, ["http:", "https"]);
        let page = || front.to_port(Method::GET, &grant, "/");
        assert_eq!(
            Daemon::ok(page().header("embercell-token", text(&grant["token"]))).text().unwrap(),
            "a page"
        );
        // A caller cannot say where its request came from.
        assert_eq!(Daemon::refused(page().header("embercell-relayed", "1 true 198.51.100.7:1")).0, 401);
        let refusals = front.install.manage("audit export --action request.refused");
        assert!(
            refusals.contains(&format!("\"peer\":\"{HUB}\"")) && !refusals.contains("198.51"),
            "{refusals}"
        );
        let stranger = front.install.create_key("--tenant other");
        let theirs = front.http.get(format!("{}/v1/sandboxes/{}", front.url, text(&sandbox["id"])));
        assert_eq!(Daemon::refused(theirs.bearer_auth(stranger)).0, 404);

        // The first node replaces an id that is not safe to log, and both go by the new one.
        let relayed = Daemon::ok(front.at(Method::GET, &sandbox, "/usage").header("x-request-id", "a b"));
        let [id] = Vec::from_iter(relayed.headers().get_all("x-request-id"))[..] else {
            panic!("{relayed:?}")
        };
        assert!([&front, &worker].iter().all(|node| node.log().contains(id.to_str().unwrap())));

        a_terminal_works(&front, &sandbox);
        e2b_finds_it(&front);
        a_stranger_is_not_heard(fleet, &worker);
        Daemon::ok(front.at(Method::DELETE, &sandbox, ""));
        assert_eq!(Daemon::refused(worker.at(Method::GET, &sandbox, "")).0, 404);
    });
}

fn a_terminal_works(front: &Daemon, sandbox: &Value) {
    let request = json!({"command": ["sh"], "background": true, "terminal": {"rows": 9, "columns": 77}});
    let command = front.tell(sandbox, "/commands", request);
    let path = format!("/v1/sandboxes/{}/commands/{}/terminal", text(&sandbox["id"]), text(&command["id"]));
    let mut request = format!("{}{path}", front.url.replace("http", "ws")).into_client_request().unwrap();
    request.headers_mut().insert("authorization", format!("Bearer {}", front.key).parse().unwrap());
    let (mut socket, mut screen) = (client(request, front.connect()).unwrap().0, String::new());
    socket.send(Message::binary("stty size\n")).unwrap();
    while !screen.contains("9 77") {
        screen += &String::from_utf8_lossy(&socket.read().unwrap().into_data());
    }
}

fn e2b_finds_it(front: &Daemon) {
    let control = |method, path: &str| {
        front.http.request(method, format!("{}{path}", front.url)).header("x-api-key", &front.key)
    };
    let made: Value =
        Daemon::ok(control(Method::POST, "/sandboxes").json(&json!({"templateID": "base"}))).json().unwrap();
    let read = front.http.get(format!("{}/files?path=/etc/passwd", front.url));
    let read = read
        .header("e2b-sandbox-id", text(&made["sandboxID"]))
        .header("x-access-token", text(&made["envdAccessToken"]));
    assert_mentions(&Daemon::ok(read).text().unwrap(), &["root:x"]);
    Daemon::ok(control(Method::DELETE, &format!("/sandboxes/{}", text(&made["sandboxID"]))));
}

fn a_stranger_is_not_heard(fleet: &Fleet, worker: &Daemon) {
    let task = worker.begin(json!({"command": "echo classified; sleep 999"}));
    let (address, path) = (
        fleet.sql("SELECT address FROM nodes WHERE name = 'worker'"),
        format!("/tasks/{}/1/stdout/0/10", text(&task["id"])),
    );
    let (mut plain, mut answer) = (TcpStream::connect(&address).unwrap(), Vec::new());
    // In one write, since the node hangs up at the first byte.
    plain.write_all(format!("GET {path} HTTP/1.1\r\n\r\n").as_bytes()).unwrap();
    let _ = plain.read_to_end(&mut answer);
    assert!(!String::from_utf8_lossy(&answer).contains("HTTP"));

    let own = rcgen::generate_simple_self_signed(["node.embercell.invalid".to_owned()]).unwrap();
    let identity =
        reqwest::Identity::from_pem((own.cert.pem() + &own.signing_key.serialize_pem()).as_bytes()).unwrap();
    let client = || reqwest::blocking::Client::builder().no_proxy().danger_accept_invalid_certs(true);
    let ask = |client: reqwest::blocking::ClientBuilder| {
        client.build().unwrap().get(format!("https://{address}{path}")).send()
    };
    assert!(ask(client()).is_err() && ask(client().identity(identity.clone())).is_err());

    // What makes a node is its certificate's place in the database, for the one that calls and the one that is called.
    let (certificate, saved) =
        (hex::encode(own.cert.der()), fleet.sql("SELECT certificate FROM nodes WHERE name = 'worker'"));
    let sandbox = worker.create(json!({}));
    fleet.sql(&format!("UPDATE nodes SET certificate = '{certificate}' WHERE name = 'worker'"));
    assert_eq!(ask(client().identity(identity)).unwrap().text().unwrap(), "classified");
    let newcomer = fleet.node("newcomer", "capacity.pool_memory_mib = 0");
    assert_eq!(newcomer.refusal_at(Method::GET, &sandbox, "", json!({})), "503 node_unavailable");
    fleet.sql(&format!("UPDATE nodes SET certificate = '{saved}' WHERE name = 'worker'"));
    assert_eq!(newcomer.look(&sandbox, "")["state"], "running");
}
