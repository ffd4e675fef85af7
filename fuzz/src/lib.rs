//! What the targets share. `docs/testing.md` says how to run them.
#![allow(clippy::unwrap_used, reason = "a panic is how a target reports")]

use std::fmt::{Debug, Display};
use std::str::FromStr;

use embercell_egress::gateway::fuzzing::Sandbox;
use embercell_egress::wire::EgressPolicy;
use embercell_types::egress::limits::Limits;
use embercell_types::egress::rules::{Ceiling, RequestedEgress, Rules};
use embercell_types::egress::secret::Secret;

/// Makes `$check` a libFuzzer target under cargo-fuzz. Otherwise the program, and its test, replay its seeds.
#[macro_export]
macro_rules! target {
    ($check:ident) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(|data: &[u8]| $check(data));

        #[cfg(not(fuzzing))]
        #[cfg_attr(test, test)]
        fn main() {
            $crate::replay(env!("CARGO_CRATE_NAME"), $check);
        }
    };
}

pub fn replay(target: &str, check: fn(&[u8])) {
    let seeds = std::fs::read_dir(format!("{}/seeds/{target}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    for path in seeds.map(|seed| seed.unwrap().path()) {
        println!("{}", path.display());
        check(&std::fs::read(path).unwrap());
    }
}

/// The clock is paused, so the deadline passes only when everything is stuck.
pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    let deadline = std::time::Duration::from_secs(86_400);
    runtime.unwrap().block_on(async { tokio::time::timeout(deadline, work).await.unwrap() })
}

/// An input that has several parts has a line of `--` between them.
pub fn parts(data: &[u8]) -> Vec<&[u8]> {
    const GAP: &[u8] = b"\n--\n";
    let mut start = 0;
    let ends = memchr::memmem::find_iter(data, GAP).chain([data.len()]);
    ends.map(|end| &data[std::mem::replace(&mut start, end + GAP.len())..end]).collect()
}

/// What is accepted is stored as it displays, so it must mean the same when it is read again.
pub fn round_trip<T: FromStr<Err: Debug> + Display + Debug + PartialEq>(text: &str) -> Option<T> {
    let value: T = text.parse().ok()?;
    assert_eq!(value.to_string().parse::<T>().unwrap(), value);
    Some(value)
}

pub const SECRET: &str = "s3cr3t-v4lue";

/// It may reach `ok.test`, and has a secret for it whose placeholder is `PLACEHOLDER`.
pub fn sandbox() -> Sandbox {
    let hosts = vec!["ok.test".parse().unwrap()];
    let open = Ceiling { allow_internet: true, ..Ceiling::default() };
    let rules = Rules {
        host: open.clone(),
        tenant: open,
        asked: RequestedEgress { allow: hosts.clone(), allow_internet: false },
    };
    let [name, header, placeholder, value] = ["a", "authorization", "PLACEHOLDER", SECRET].map(String::from);
    let secrets = vec![Secret { name, hosts, header, placeholder, value, is_personal: false }];
    let limits =
        Limits { connections: 1, connections_per_second: 1, dns_queries_per_second: 1, bytes_per_second: 1 };
    Sandbox::new(EgressPolicy { rules, secrets, ..EgressPolicy::default() }, &limits, Vec::new())
}
