//! HTTP through the gateway: the guest's bytes, and then the server's.
#![cfg_attr(fuzzing, no_main)]
#![allow(clippy::unwrap_used)]

use embercell_egress::gateway::fuzzing::Exchange;
use embercell_fuzz::{SECRET, block_on, parts, sandbox};
use memchr::memmem;
use tokio::io::join;

/// What reaches the server, and what reaches the guest.
fn grant(requests: &[u8], responses: &[u8], is_terminated: bool) -> (Vec<u8>, Vec<u8>) {
    let (destination, sandbox) = (&"ok.test:443".parse().unwrap(), &sandbox());
    let (mut up, mut down) = (Vec::new(), Vec::new());
    let exchange = Exchange { destination, sandbox, is_terminated, splice: None };
    let gone = async { tokio::time::sleep(std::time::Duration::from_secs(1)).await };
    let _ = block_on(exchange.run(join(requests, &mut down), join(responses, &mut up), gone));
    (up, down)
}

embercell_fuzz::target!(check);

fn check(data: &[u8]) {
    let [requests, responses] = parts(data)[..] else { return };
    let has = |bytes: &[u8], text: &str| memmem::find(bytes, text.as_bytes()).is_some();
    // After a switch of protocols, the bytes are no longer HTTP.
    assert!(!has(&grant(requests, responses, true).1, SECRET) || has(responses, " 101"));
    assert!(
        !has(&grant(requests, responses, false).0, SECRET)
            || has(requests, SECRET)
            || has(&requests.to_ascii_lowercase(), "chunked")
    );
}
