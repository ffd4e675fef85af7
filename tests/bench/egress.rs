//! Downloads through the gateway, against the same sandbox on plain NAT. `tests/bench/run` runs it.
#![cfg(test)]

#[allow(dead_code, unused_imports)]
#[path = "../blackbox/fixture/mod.rs"]
mod fixture;

use std::fs::File;
use std::os::fd::AsRawFd;

use fixture::*;

const ROUNDS: usize = 7;
const CASES: [(&str, &str, &str); 3] = [
    ("HTTP", "http", "ok.test"),
    ("HTTPS", "https", "ok.test"),
    ("HTTPS, with a secret", "https", "api.test"),
];

/// Gives the sandbox's namespace an uplink to one address, past its rules and its gateway, as a bridge and
/// masquerading would. All of it is inside the sealed namespaces.
fn add_nat(sandbox: &Sandbox, address: &str) {
    let namespace = File::open("/proc/thread-self/ns/net").unwrap();
    let host = format!("/proc/{}/fd/{}", std::process::id(), namespace.as_raw_fd());
    sandbox.in_network(|| {
        shell(&format!(
            "ip link add nat type veth peer name sandbox netns {host}
            ip addr add 10.9.9.2/30 dev nat; ip link set nat up; ip route add {address} via 10.9.9.1
            echo 1 >/proc/sys/net/ipv4/ip_forward
            nft insert rule ip embercell from_guest ip daddr {address} accept
            nft insert rule ip embercell from_guest iifname nat accept"
        ))
    });
    shell(
        "ip addr add 10.9.9.1/30 dev sandbox; ip link set sandbox up; ip route add 198.18.0.2 via 10.9.9.2
        echo 1 >/proc/sys/net/ipv4/ip_forward
        nft 'table ip nat { chain out { type nat hook postrouting priority srcnat; ip saddr 198.18.0.2 masquerade; }; }'",
    );
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() {
    let size = |index| std::env::args().nth(index).and_then(|size| size.parse::<u64>().ok());
    let (plain_mib, tls_mib) =
        size(1).zip(size(2)).expect("the sizes of an HTTP and an HTTPS download, in MiB");
    sealed(|world| {
        let daemon = world.daemon("allow_internet = true\n[limits]\negress_mib_per_second = 1000000");
        daemon.install.put_secret("create token --tenant acme --host api.test", "a-token-to-look-for");
        let script = "echo; while read url; do curl -ksSf -o /dev/null -w '%{size_download} %{speed_download}\\n' $url; done";
        let task = daemon.begin(json!({
            "command": script, "stdin_open": true, "timeout_seconds": 3000,
            "egress": {"allow_internet": true}, "secrets": {"TOKEN": "token"},
        }));
        add_nat(&daemon.sandboxes()[0], BAD);

        let mut offset = 1;
        let mut download = |scheme: &str, host: &str, mib: u64| {
            daemon.post(&task, "/stdin", format!("{scheme}://{host}/zeros/{}\n", mib << 20));
            let line = first_line(daemon.get(&task, &format!("/stdout?follow=true&offset={offset}")));
            offset += line.len();
            let (size, speed) = line.trim().split_once(' ').unwrap();
            assert_eq!(size, (mib << 20).to_string());
            speed.parse::<f64>().unwrap() / f64::from(1 << 20)
        };
        let gateway_peak = || daemon.gateway().unwrap().status("VmHWM").remove(0);

        CASES.iter().for_each(|(_, scheme, host)| _ = download(scheme, host, 2));
        let peak_before = gateway_peak();
        println!(
            "{}: {plain_mib} MiB by HTTP, {tls_mib} by HTTPS, medians of {ROUNDS} pairs\n{:22}{:>12}{:>16}{:>8}",
            runtime(),
            "",
            "NAT MiB/s",
            "gateway MiB/s",
            "ratio"
        );
        for (name, scheme, host) in CASES {
            let mib = if scheme == "http" { plain_mib } else { tls_mib };
            let pairs = [(); ROUNDS].map(|()| (download(scheme, BAD, mib), download(scheme, host, mib)));
            let ratio = median(pairs.map(|(nat, gateway)| gateway / nat).into());
            let (nat, gateway) = pairs.into_iter().unzip();
            println!("{name:22}{:12.1}{:16.1}{ratio:8.2}", median(nat), median(gateway));
        }
        println!(
            "The gateway's peak memory: {peak_before} after 2 MiB of each, {} after all",
            gateway_peak()
        );
        let task = daemon.post(&task, "/cancel?wait=290", "");
        assert!(!task["egress"].to_string().contains(BAD), "the baseline went through the gateway");
    });
}
