//! The gateway's memory, which all tenants share. On cgroup v2 the kernel's socket buffers count towards it.

use super::*;

/// Each connection is read fast for a while, so that the kernel enlarges its buffers, and then left full.
const HOG: &str = "
streams, buffer = [], bytearray(1 << 20)
for _ in range(400):
    stream = socket.socket()
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 << 10)
    try:
        stream.connect(('ok.test', 5002)); stream.sendall(b'\\0')
        left = 200_000
        while left > 0: left -= stream.recv_into(buffer) or left
    except OSError:
        break
    streams.append(stream)
print(len(streams), flush=True); input()";

/// Three fifths of what the gateway's 256 MiB leave for connections.
const SHARE_KIB: u64 = (192 << 10) * 3 / 5;
/// A connection reserves 768 KiB. Of that, 128 are for what its server sends, which one packet of 64 can exceed.
const BESIDE_UNREAD_KIB: u64 = 768 - 128 - 64;

/// What servers on a port have sent to a process, and it has not read.
fn unread_kib(pid: impl std::fmt::Display, port: u16) -> u64 {
    let sockets = std::fs::read_to_string(format!("/proc/{pid}/net/tcp")).unwrap();
    let rows = sockets.lines().map(|line| Vec::from_iter(line.split_whitespace()));
    let queues = rows.filter(|row| row[2].ends_with(&format!(":{port:04X}"))).map(|row| row[4]);
    let bytes: u64 =
        queues.map(|both| u64::from_str_radix(both.split_once(':').unwrap().1, 16).unwrap()).sum();
    assert!(bytes > 0, "no connection is full");
    bytes >> 10
}

#[test]
fn a_tenant_that_fills_every_buffer_keeps_to_its_share_and_cuts_nobody_else_off() {
    sealed(|world| {
        let settings = "limits.egress_connections = 1000\ncapacity.pool_memory_mib = 0";
        let install = Install::new(&format!("{settings}\n{}", world.config("allow_internet = true")));
        // The gateway gets an eighth of the host's memory.
        let meminfo = install.path("meminfo");
        let small_host = format!(
            "sed 's/^MemTotal:.*/MemTotal: 2097152 kB/' /proc/meminfo >{meminfo:?} && mount --bind {meminfo:?} /proc/meminfo"
        );
        let mut daemon = Daemon::after(&small_host, install);
        let egress = allow(&["ok.test:5002", "ok.test:5432"]);
        let hog = daemon.begin(probe(egress.clone(), HOG));
        let opened: u32 = first_line(daemon.get(&hog, "/stdout")).trim().parse().unwrap();
        assert!((20..=153).contains(&opened), "it opened {opened}");
        let gateway = daemon.gateway().unwrap();
        let needed_kib = unread_kib(gateway.pid, 5002) + u64::from(opened) * BESIDE_UNREAD_KIB;
        assert!(needed_kib <= SHARE_KIB, "its {opened} connections need {needed_kib} KiB");
        let held_mib = gateway.cgroup_number("memory.current", "memory.usage_in_bytes") >> 20;
        assert!(held_mib < 128, "the gateway holds {held_mib} MiB");

        daemon.key = daemon.install.create_key("--tenant other");
        let neighbour = daemon.run(probe(
            egress,
            "print(*[echo(stream, 'x') for stream in [dial('ok.test', 5432) for _ in range(20)]], sep='')",
        ));
        assert_eq!(said(&neighbour), "x".repeat(20));
        assert_eq!(daemon.gateway().unwrap().pid, gateway.pid);
    });
}
