//! Allowlist entries, destinations, ranges and proxies.
#![cfg_attr(fuzzing, no_main)]

use embercell_fuzz::round_trip;
use embercell_types::egress::destination::{Destination, Name};
use embercell_types::egress::entry::{Entry, Range};
use embercell_types::egress::proxy::Proxy;

embercell_fuzz::target!(check);

fn check(data: &[u8]) {
    let Ok(text) = str::from_utf8(data) else { return };
    round_trip::<Name>(text);
    round_trip::<Range>(text);
    let entry = round_trip::<Entry>(text);
    assert!(entry.iter().all(|entry| entry.covers(entry) && entry.parts().all(|part| entry.covers(&part))));
    if let (Some(entry), Some(destination)) = (entry, round_trip::<Destination>(text)) {
        assert!(entry.covers(&Entry::from(&destination)));
    }
    let _ = Proxy::try_from(text.to_owned());
}
