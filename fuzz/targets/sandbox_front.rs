//! What reaches the server on its way to a sandbox: a host name, and the frames of E2B's streams.
#![cfg_attr(fuzzing, no_main)]
#![allow(clippy::unwrap_used)]

#[allow(dead_code)]
#[path = "../../api/server/src/e2b/frames.rs"]
mod frames;
#[path = "../../api/server/src/ports/host.rs"]
mod host;

use bytes::BytesMut;
use host::GuestHost;

embercell_fuzz::target!(check);

fn check(data: &[u8]) {
    let name = String::from_utf8_lossy(data);
    if let Some(GuestHost::Port { sandbox, port }) = GuestHost::parse(&name, "a.test") {
        assert!(name.to_ascii_lowercase().starts_with(&format!("{port}-{sandbox}.a.test")));
    }
    let (mut buffer, mut again) = (BytesMut::from(data), Vec::new());
    while let Ok(Some(message)) = frames::take(&mut buffer) {
        again.extend(frames::encode(0, &message));
    }
    assert_eq!([&again[..], &buffer].concat(), data);
}
