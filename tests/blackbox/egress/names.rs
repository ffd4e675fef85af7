//! Names: which resolve, where they lead, and what a connection may call its server.

use super::*;

#[test]
fn a_task_reaches_what_it_asked_for_and_no_other_name_is_even_looked_up() {
    sealed(|world| {
        let daemon = world.daemon("allow = ['ok.test', 'api.test']");
        let program =
            format!("say(get, 'ok.test'); say(get, 'api.test'); say(get, 'bad.test'); say(get, '{OK}')");
        let task = daemon.run(probe(json!({}), &program));
        assert_eq!(said(&task), "unknown unknown unknown refused");
        assert_eq!(world.seen(""), [""; 0]);

        let task =
            daemon.run(probe(allow(&["OK.test.:80"]), &format!("{program}; say(get, 'ok.test', 443)")));
        assert_eq!(said(&task), "hello unknown unknown refused refused");
        assert_eq!(world.reached(), [format!("{OK}:80")]);
        assert!(world.seen("dns").iter().all(|query| query == "dns ok.test"));
        let refusal = |host, port: Option<u16>, reason, allow| json!({"host": host, "protocol": port.map_or("dns", |_| "tcp"), "port": port, "count": 1, "reason": reason, "allow": allow});
        let record = json!({
            "requested": {"allow": ["ok.test:80"], "allow_internet": false},
            "allowed": [{
                "host": "ok.test", "port": 80, "count": 1, "bytes_sent": 52, "bytes_received": 43,
                "failed": 0, "error": null, "secrets": [],
            }],
            "denied": [
                refusal("api.test", None, "not_requested", Some("api.test")),
                refusal("bad.test", None, "beyond_ceiling", None),
                refusal(OK, Some(80), "beyond_ceiling", None),
                refusal("ok.test", Some(443), "not_requested", Some("ok.test:443")),
            ],
            "truncated": false, "incomplete": false,
        });
        assert_eq!(task["egress"], record);
    });
}

#[test]
fn a_wildcard_matches_whole_labels_whichever_server_is_asked() {
    sealed(|world| {
        let program = r#"
for name in ["a.ok.test", "A.b.ok.test", "ok.test", "notok.test", "a.ok.test.bad.test"]:
    say(get, name)
def ask(labels, server, kind=socket.SOCK_DGRAM):
    query = b"\0\7\1\0\0\1\0\0\0\0\0\0" + b"".join(bytes([len(label)]) + label for label in labels) + b"\0\0\1\0\1"
    stream = socket.socket(type=kind)
    stream.connect((server, 53))
    stream.send(query if kind == socket.SOCK_DGRAM else bytes([0, len(query)]) + query)
    reply = stream.recv(999)
    return "unknown" if reply.endswith(query[12:]) else f"{reply[-4]}.{reply[-3] & 254}"
for server, kind in [("198.18.0.1", socket.SOCK_STREAM), ("192.0.2.1", socket.SOCK_DGRAM), ("192.0.2.1", socket.SOCK_STREAM)]:
    say(ask, [b"unused", b"ok", b"test"], server, kind)
    say(ask, [b"bad", b"test"], server, kind)
say(ask, [b"bad", b"test\0", b"ok", b"test"], "198.18.0.1")
say(ask, [b"a.ok", b"test"], "198.18.0.1")
"#;
        let task = world.daemon("allow_internet = true").run(probe(allow(&["*.ok.test"]), program));
        let by_hand = "198.18 unknown ".repeat(3);
        assert_eq!(said(&task), format!("hello hello unknown unknown unknown {by_hand}unknown unknown"));
        assert_eq!(world.reached(), [format!("{OK}:80")]);
        assert!(
            world
                .seen("dns")
                .iter()
                .all(|query| ["dns a.ok.test", "dns a.b.ok.test"].contains(&query.as_str()))
        );
        assert_eq!(denied(&task).iter().filter(|row| row.ends_with("invalid_name")).count(), 2);
    });
}

#[test]
fn an_allowed_name_is_connected_to_only_at_public_addresses() {
    sealed(|world| {
        let names = [
            ("loopback", &["127.0.0.1", "::1"][..], "special_address"),
            ("mapped", &["::ffff:127.0.0.1", "::ffff:10.1.2.3", "::ffff:203.0.113.66"], "special_address"),
            ("link", &["169.254.7.7"], "special_address"),
            ("own", &[HOST, "2001:db8:1::2"], "host_address"),
            ("private", &["10.1.2.3", "fd12::3"], "private_address"),
            ("zero", &["0.0.0.0"], "special_address"),
        ];
        names.iter().for_each(|(name, addresses, _)| world.point(&format!("{name}.ok.test"), addresses));
        world.point("mixed.ok.test", &["10.1.2.3", "127.0.0.1", OK]);
        world.point("six.ok.test", &["2001:db8::10"]);
        let program = "
for name in 'a mixed six loopback mapped link own private zero missing'.split():
    say(get, name + '.ok.test')
address = socket.gethostbyname('a.ok.test')
input()
say(get, address, 80, 'a.ok.test')";
        let daemon = world.daemon("allow_internet = true");
        let task = daemon.begin(probe(allow(&["*.ok.test"]), program));
        world.until_seen("dns missing.ok.test");
        world.point("a.ok.test", &["10.1.2.3"]);
        daemon.post(&task, "/stdin", "\n");
        let task = daemon.wait(&task);
        assert_eq!(said(&task), format!("hello hello hello{}", " refused".repeat(8)));
        assert_eq!(world.reached(), [format!("{OK}:80"), "[2001:db8::10]:80".into()]);
        let mut expected = Vec::from(names.map(|(name, _, reason)| format!("{name}.ok.test:80 {reason}")));
        expected.push("a.ok.test:80 private_address".into());
        expected.sort();
        assert_eq!(denied(&task), expected);
        assert!(rows(&task, "allowed", "error").contains(&"missing.ok.test:80 name_not_found".into()));
    });
}

#[test]
fn the_sni_must_name_the_host_that_was_allowed() {
    sealed(|world| {
        let program = format!(
            "
say(secure, 'ok.test', 'ok.test')
say(secure, '198.51.100.7', None)
say(secure, '198.51.100.7', 'ok.test')
say(secure, '{BAD}', 'ok.test')
say(secure, 'ok.test', 'bad.test')
say(secure, '198.51.100.7', 'bad.test')"
        );
        let task = world
            .daemon("allow_internet = true")
            .run(probe(allow(&["ok.test", "198.51.100.0/24"]), &program));
        assert_eq!(said(&task), "hello hello hello refused refused refused");
        assert_eq!(world.reached(), ["198.51.100.7:443".into(), format!("{OK}:443")]);
        assert_eq!(world.seen("bad.test"), [""; 0]);
        assert_eq!(
            denied(&task),
            ["203.0.113.66:443 not_requested", "bad.test:443 name_mismatch", "bad.test:443 not_requested"]
        );
    });
}

#[test]
fn every_request_must_name_the_host_that_was_allowed() {
    sealed(|world| {
        let program = r#"
import time
good = "GET /good HTTP/1.1\r\nHost: OK.test.:80\r\n\r\n"
bad = "GET / HTTP/1.1\r\nHost: bad.test\r\n\r\n"
def send(port, *parts):
    stream = dial("ok.test", port)
    for part in parts:
        stream.sendall(part.encode())
        time.sleep(0.6 * (len(parts) > 1))
    stream.shutdown(socket.SHUT_WR)
    return rest(stream)
for port in [80, 8080]:
    print(send(port, good + good).count("hello"))
    for parts in [
        [bad],
        [good + bad],
        ["\r\n" + bad.lower()],
        [bad[:7], bad[7:]],
        ["GET http://bad.test/ HTTP/1.1\r\nHost: ok.test\r\n\r\n"],
        ["GET / HTTP/1.1\r\nHost: ok.test\r\nHost: bad.test\r\n\r\n"],
        ["GET / HTTP/1.1\r\nHost: ok.test:80@bad.test\r\n\r\n"],
        ["CONNECT bad.test:80 HTTP/1.1\r\nHost: ok.test\r\n\r\n"],
        ["SSH-2.0 / HTTP/1.1\r\nHost: ok.test\r\n\r\n" + bad],
        ["GET / HTTP/1.1\r\nHost: ok.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n", bad],
        [f"POST / HTTP/1.1\r\nHost: ok.test\r\nContent-Length: {len(bad) + 5}\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n" + bad],
        ["GET /\r\nHost: bad.test\r\n\r\n" * (port == 80)],
    ]:
        try:
            send(port, *parts)
        except OSError as error:
            assert not isinstance(error, TimeoutError), parts
"#;
        let task = world.daemon("allow_internet = true").run(probe(allow(&["ok.test:*"]), program));
        assert_eq!(said(&task), "2 2");
        world.until_all_are_closed();
        assert_eq!(world.seen("bad.test"), [""; 0]);
        assert_mentions(
            &denied(&task).join(","),
            &["bad.test:80 name_mismatch", "bad.test:8080 name_mismatch", "ok.test:80 protocol_not_allowed"],
        );
    });
}
