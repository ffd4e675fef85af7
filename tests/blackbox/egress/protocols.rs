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
say(echo, dial("ok.test", 53), "\1not DNS")
dial("slow.ok.test", 5432).sendall(b"sent and gone")
os._exit(0)
"#;
        world.point("slow.ok.test", &[OK]);
        let task = world
            .daemon("allow_internet = true")
            .run(probe(allow(&["ok.test:22-6000", "slow.ok.test:5432"]), program));
        assert_eq!(said(&task), "SSH-2.0-mock SSH-2.0-client bye bye bye refused \x01not DNS");
        world.until_seen("heard sent and gone");
        assert_mentions(
            &rows(&task, "allowed", "error").join(","),
            &["ok.test:22 null", "ok.test:5432 null", "ok.test:81 connection_refused"],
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
fn a_server_that_answers_early_or_bends_the_rules_is_heard_as_it_would_be_directly() {
    sealed(|world| {
        let daemon = world.daemon("allow_internet = true");
        daemon.install.put_secret("create token --tenant acme --host api.test", "a-value-to-mask");
        let script = r#"head -c 3M /dev/zero >big
            for server in http://ok.test https://api.test; do
                curl -s -T big --expect100-timeout 99 -w ' %{size_upload}\n' $server/early
                curl -s -D heads "$server/odd/?a=<b>"; echo; grep -c -e '103 Hints' -e '^Bad Header' -e '^Sum: 3' heads
            done
            curl -sSI https://api.test/a https://api.test/b | grep -c Length
            curl -sS --limit-rate 900k https://api.test/ragged/1000000 | sha256sum
            ! curl -s -H 'Content-Length: 1' -H 'Content-Length: 2' ok.test"#;
        let task =
            daemon.run(json!({"command": script, "egress": internet(), "secrets": {"TOKEN": "token"}}));
        let sum = sha256(numbered_bytes(1_000_000));
        assert_eq!(said(&task), format!("too large 0 odd 3 too large 0 odd 3 2 {sum}  -"));
        assert_eq!(rows(&task, "allowed", "error"), ["api.test:443 null", "ok.test:80 http_invalid"]);
    });
}

#[test]
fn what_the_sandbox_did_not_finish_sending_is_a_reset_and_is_recorded() {
    sealed(|world| {
        let program = "stream = dial('ok.test', 5000); stream.settimeout(2)
say(stream.sendall, bytes(50_000_000))";
        let task = world.daemon("allow_internet = true").run(probe(internet(), program));
        assert_eq!(rows(&task, "allowed", "error"), ["ok.test:5000 cut_short"]);
        world.until_seen("5000 connection reset");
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
