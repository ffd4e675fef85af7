//! What is allowed arrives whole, whoever speaks first.

use super::*;

#[test]
fn any_protocol_over_tcp_works_whoever_speaks_first() {
    sealed(|world| {
        let program = r#"
stream = dial("ok.test", 22)
print(stream.recv(99).decode().strip(), echo(stream, "SSH-2.0-client\r\n").strip())
for words in ["\1binary", "GET key\r\n", "no newline"]:
    stream = dial("ok.test", 5432)
    assert echo(stream, words) == words
    stream.shutdown(socket.SHUT_WR)
    print(rest(stream))
say(get, "ok.test", 81)
dial("ok.test", 5432).sendall(b"sent and gone")
os._exit(0)
"#;
        let task = world.daemon("allow = ['ok.test:*']").run(probe(allow(&["ok.test:22-6000"]), program));
        assert_eq!(said(&task), "SSH-2.0-mock SSH-2.0-client bye bye bye refused");
        world.until_seen("heard sent and gone");
        assert_eq!(
            rows(&task, "allowed", "error"),
            ["ok.test:22 null", "ok.test:5432 null", "ok.test:81 connection_refused"]
        );
    });
}

#[test]
fn http_keeps_its_bodies_its_upgrades_and_its_failures() {
    sealed(|world| {
        let program = r#"
print(talk(dial("ok.test"), "GET /echo HTTP/1.0\r\nOdd-CASE: 1\r\nUpgrade: h2c\r\n\r\n"))
stream = dial("ok.test")
print(echo(stream, "GET /socket HTTP/1.1\r\nHost: ok.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n").split()[1:7])
print(talk(stream, "raw\n").strip())
print(talk(dial("ok.test"), "GET /last HTTP/1.1\r\nHost: ok.test\r\n\r\n"))
say(get, "ok.test", 80, None, "/broken")
os.system("""
    curl -sS ok.test/numbered/3000000 >body
    curl -sS -T body ok.test/upload; echo
    curl -sS -T - ok.test/upload <body; echo
    curl -sSk https://ok.test/numbered/3000000 | curl -sSk -T - https://ok.test/upload""")
"#;
        let task = world.daemon("allow = ['ok.test']").run(probe(allow(&["ok.test"]), program));
        let upgrade = "['101', 'Switching', 'Protocols', 'Connection:', 'Upgrade', 'Upgrade:']";
        let sums = vec![sha256(numbered_bytes(3_000_000)); 3].join(" ");
        assert_eq!(said(&task), format!("GET /echo HTTP/1.0 Odd-CASE: 1 {upgrade} raw hello refused {sums}"));
    });
}

#[test]
fn a_proxy_is_given_only_addresses_that_were_checked() {
    sealed(|world| {
        world.point("proxy.test", &[ROUTER]);
        world.point("mirror.test", &["10.1.2.3"]);
        world.point("inside.test", &["192.168.7.7"]);
        // As behind a firewall: only the proxy and the private network can be reached.
        shell(&format!("ip route del default; ip route add 10.0.0.0/8 via {ROUTER}"));
        let settings = |password| {
            format!(
                "allow_internet = true\nallow_private = ['mirror.test']\nproxy = 'http://me:{password}@proxy.test:3128'"
            )
        };
        let asked = json!({"allow_internet": true, "allow": ["mirror.test"]});
        let program = "say(get, 'ok.test'); say(lambda: dial('ok.test', 22).recv(12).decode()); say(get, 'mirror.test'); say(get, 'inside.test')";
        let daemon = world.daemon(&settings("p%40ss"));
        assert_eq!(said(&daemon.run(probe(asked.clone(), program))), "hello SSH-2.0-mock hello refused");
        assert_eq!(
            world.seen("CONNECT"),
            [80, 22].map(|port| format!("{ROUTER}:3128 CONNECT {OK}:{port} HTTP/1.1"))
        );

        let daemon = world.daemon(&settings("wrong"));
        let task = daemon.run(probe(asked, "say(get, 'ok.test')"));
        assert_eq!(
            (said(&task), rows(&task, "allowed", "error")),
            ("refused".into(), vec!["ok.test:80 proxy_failed".into()])
        );
    });
}
