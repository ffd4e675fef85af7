//! Addresses that stay closed, and the packet rules that close them.

use std::io::Write;
use std::net::{SocketAddr, TcpListener};

use socket2::{Domain, Socket, Type};

use super::*;

fn fetch_each(addresses: &[&str]) -> String {
    addresses.iter().map(|address| format!("say(get, '{address}')\n")).collect()
}

#[test]
fn the_internet_includes_nothing_private_not_the_host_and_no_other_sandbox() {
    sealed(|world| {
        let daemon = Daemon::with(&format!(
            "listen = '0.0.0.0:7070'\nallow_plain_http = true\n{}",
            world.config("allow_internet = true")
        ));
        let server = "listener = socket.create_server(('', 8000)); print(flush=True); input()
listener.setblocking(False); say(listener.accept)";
        let neighbour = daemon.begin(probe(internet(), server));
        // An address that the host gains later is in no sandbox's rules.
        let program = format!(
            "print(flush=True); input()\n{}{}
for host in ['{HOST}', '192.0.2.3', '198.18.0.1', '127.0.0.1']:
    say(get, host, 7070, None, '/healthz')
for host in ['198.18.0.1', '198.18.0.2', '198.18.9.9']:
    say(get, host, 8000)
say(get, '198.18.0.1', 1)
say(get, '2001:db8::10')
say(get, '::ffff:10.1.2.3')
datagrams = socket.socket(type=socket.SOCK_DGRAM)
datagrams.connect(('{OK}', 9999))
say(echo, datagrams, 'leak')",
            fetch_each(&["ok.test", OK]),
            fetch_each(&[&NOT_PUBLIC[..], &[HOST]].concat()),
        );
        let task = daemon.begin(probe(internet(), &program));
        shell("ip addr add 192.0.2.3/24 dev uplink");
        daemon.post(&task, "/stdin", "\n");
        let task = daemon.wait(&task);
        assert_eq!(said(&task), format!(" hello hello{}", " refused".repeat(17)));
        assert_eq!((world.reached(), world.seen("udp")), (vec![format!("{OK}:80")], vec![]));
        let reasons = [
            "10.1.2.3:80 private_address",
            "100.64.1.1:80 private_address",
            "169.254.7.7:80 special_address",
            "192.0.2.2:7070 host_address",
            "192.0.2.3:7070 host_address",
            "203.0.113.10:9999 protocol_not_allowed",
        ];
        assert_mentions(&denied(&task).join(","), &reasons);
        daemon.post(&neighbour, "/stdin", "\n");
        assert_eq!(said(&daemon.wait(&neighbour)), " refused");

        // The twin: from the host, the same mocks answer.
        for address in NOT_PUBLIC.into_iter().chain([HOST]) {
            assert_eq!(shell(&format!("curl -sS --noproxy '*' {address}")), "hello");
        }
    });
}

#[test]
fn the_gateway_alone_stops_private_traffic() {
    sealed(|world| {
        let daemon = world.daemon("allow_internet = true");
        let program =
            format!("print(flush=True); input()\n{}", fetch_each(&[&[OK, HOST][..], &NOT_PUBLIC].concat()));
        let task = daemon.begin(probe(internet(), &program));
        daemon.sandboxes()[0].in_network(|| shell("nft insert rule ip embercell from_guest goto relay"));
        daemon.post(&task, "/stdin", "\n");
        let task = daemon.wait(&task);
        assert_eq!(said(&task), format!(" hello{}", " refused".repeat(6)));
        assert_eq!((world.reached(), denied(&task).len()), (vec![format!("{OK}:80")], 6));
    });
}

#[test]
fn the_rules_alone_stop_private_traffic() {
    sealed(|world| {
        let daemon = world.daemon("allow_internet = true");
        let program =
            format!("print(flush=True); input()\n{}", fetch_each(&[&NOT_PUBLIC[..], &[HOST, OK]].concat()));
        let task = daemon.begin(probe(internet(), &program));
        // In the gateway's place, one that would take a connection to anywhere.
        let gullible: TcpListener = daemon.sandboxes()[0].in_network(|| {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
            socket.set_ip_transparent_v4(true).unwrap();
            socket
                .bind(&SocketAddr::from(([198, 18, 0, 1], 2)).into())
                .and_then(|()| socket.listen(9))
                .unwrap();
            socket.set_read_timeout(Some(DEADLINE)).unwrap();
            shell("nft insert rule ip embercell relay meta l4proto tcp tproxy to 198.18.0.1:2 accept");
            socket.into()
        });
        daemon.post(&task, "/stdin", "\n");
        let (mut first, _) = gullible.accept().unwrap();
        assert_eq!(first.local_addr().unwrap().to_string(), format!("{OK}:80"));
        first.write_all(b"anywhere").and_then(|()| first.shutdown(std::net::Shutdown::Write)).unwrap();
        assert_eq!(said(&daemon.wait(&task)), format!("{} anywhere", " refused".repeat(6)));
    });
}

/// A DNS query for `NAME.test` to the gateway, as an Ethernet frame.
fn query_from(source: [u8; 4], name: &str) -> Vec<u8> {
    let question =
        [&[0, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, name.len() as u8], name.as_bytes(), b"\x04test\0\0\x01\0\x01"]
            .concat();
    let udp = [&[0x99, 0x99, 0, 53, 0, question.len() as u8 + 8, 0, 0], &question[..]].concat();
    let mut ip =
        [&[0x45, 0, 0, udp.len() as u8 + 20, 0, 0, 0, 0, 64, 17, 0, 0][..], &source, &[198, 18, 0, 1]]
            .concat();
    let sum: u32 = ip.chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1])).sum();
    ip[10..12].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
    [&[6, 0, 198, 18, 0, 1, 6, 0, 198, 18, 0, 2, 8, 0][..], &ip, &udp].concat()
}

#[test]
fn a_packet_with_another_source_is_dropped_and_recorded() {
    sealed(|world| {
        let daemon = world.daemon("allow_internet = true");
        let task = daemon.begin(probe(json!({}), "print(flush=True); input()"));
        // Otherwise the kernel would drop them too, for every other address is the namespace's own.
        daemon.sandboxes()[0].in_network(|| {
            shell("cd /proc/sys/net/ipv4/conf; echo 1 >all/accept_local; echo 0 | tee */rp_filter")
        });
        for (source, name) in
            [([203, 0, 113, 10], "spoofed"), ([198, 18, 0, 1], "spoofed"), ([198, 18, 0, 2], "honest")]
        {
            daemon.sandboxes()[0].send_frame(&query_from(source, name));
        }
        daemon.post(&task, "/stdin", "\n");
        let task = daemon.wait(&task);
        assert_eq!(denied(&task), ["198.18.0.1 spoofed_source", "honest.test not_requested"]);
        assert_eq!(rows(&task, "denied", "count"), ["198.18.0.1 2", "honest.test 1"]);
    });
}

#[test]
fn an_exception_opens_one_private_destination_and_a_denied_range_closes_a_public_one() {
    sealed(|world| {
        world.point("mirror.test", &["192.168.7.7"]);
        world.point("other.test", &["192.168.7.7"]);
        let daemon = world.daemon(&format!(
            "allow_internet = true\nallow_private = ['mirror.test:80', '10.1.0.0/16:8080', '100.64.0.0/10:*']\ndeny = ['{BAD}']"
        ));
        let program = format!(
            "say(get, 'mirror.test'); say(get, '10.1.2.3', 8080); say(get, 'ok.test')\n{}",
            fetch_each(&["other.test", "192.168.7.7", "10.1.2.3", "bad.test", BAD])
        );
        let task = daemon.run(probe(internet(), &program));
        assert_eq!(said(&task), format!("refused refused hello{}", " refused".repeat(5)));
        assert_eq!(world.reached(), [format!("{OK}:80")]);
        assert_mentions(
            &rows(&task, "denied", "allow").join(","),
            &["mirror.test:80 mirror.test:80", "10.1.2.3:8080 10.1.2.3:8080"],
        );

        let asked =
            json!({"allow_internet": true, "allow": ["mirror.test:80", "10.1.2.3:8080", "100.64.0.0/10:*"]});
        let task = daemon.begin(probe(asked, &format!("{program}input()")));
        // Nothing is sent to a metadata address. The set that holds them is consulted before any exception.
        let rules = daemon.sandboxes()[0].in_network(|| {
            shell("nft get element ip embercell closed '{ 169.254.169.254, 100.100.100.200, 168.63.129.16, 192.0.0.192 }'");
            shell("nft list chain ip embercell from_guest")
        });
        assert!(rules.find("@closed goto refuse").unwrap() < rules.find("100.64.0.0").unwrap(), "{rules}");
        daemon.post(&task, "/stdin", "\n");
        let task = daemon.wait(&task);
        assert_eq!(said(&task), format!("hello hello hello{}", " refused".repeat(5)));
        assert_eq!(world.reached(), ["10.1.2.3:8080", "192.168.7.7:80", "203.0.113.10:80"]);
        assert_mentions(
            &denied(&task).join(","),
            &["bad.test:80 denied_range", "203.0.113.66:80 denied_range"],
        );
    });
}

#[test]
fn the_hosts_rules_routes_devices_and_sysctls_are_untouched() {
    sealed(|world| {
        // The last of these lists the namespace's sysctls, without the ones that are counters or random.
        let state = || {
            shell("nft list ruleset; ip -4 rule; ip -4 route show table all; ip -br -4 addr; ip -br link | cut -d' ' -f1
            grep -rs '' /proc/sys/net/core /proc/sys/net/ipv4 /proc/sys/net/ipv6/conf | grep -v -e _key -e _secret")
        };
        shell("nft add table inet own");
        let before = state();
        assert_mentions(&before, &["table inet own", "default via", "ip_forward:"]);
        let mut daemon = world.daemon("allow_internet = true");
        let task = daemon.begin(probe(internet(), "say(get, 'ok.test'); input()"));
        assert_eq!(state(), before);
        daemon.post(&task, "/stdin", "\n");
        assert_eq!(said(&daemon.wait(&task)), "hello");
        daemon.stop(nix::sys::signal::Signal::SIGTERM);
        assert_eq!(state(), before);
    });
}

#[test]
fn a_new_sandbox_inherits_nothing_from_a_dead_one() {
    sealed(|world| {
        let daemon = world.daemon("allow_internet = true");
        let program = "stream = dial('ok.test', 5432); echo(stream, '\\0old')
print(stream.getpeername()[0], stream.getsockname()[1], flush=True); input()";
        let old = daemon.begin(probe(allow(&["ok.test:5432"]), program));
        let old = daemon.post(&old, "/cancel?wait=290", "");
        world.until_all_are_closed();
        let (address, port) = text(&old["stdout"]["preview"]).trim().split_once(' ').unwrap();

        let program = format!(
            "say(lambda: echo(socket.create_connection(('{address}', 5432), 100, ('', {port})), '\\0new'))"
        );
        let new = daemon.run(probe(json!({}), &program));
        assert_eq!(
            (said(&new), denied(&new)),
            ("refused".into(), vec![format!("{address}:5432 special_address")])
        );
        assert_eq!(world.seen("heard"), [format!("{OK}:5432 heard \0old")]);
    });
}
