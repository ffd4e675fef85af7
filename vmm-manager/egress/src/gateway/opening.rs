//! Detects a connection's protocol from the client's first bytes, and reads the server name if it is TLS.

use embercell_types::egress::secret::is_token;
use rustls::server::Acceptor;

/// The longest first line or ClientHello that the gateway waits for.
const MAX_BYTES: usize = 64 << 10;
const MAX_METHOD_BYTES: usize = 32;

#[derive(Debug, PartialEq)]
pub enum Opening {
    /// More bytes are needed to tell the protocol.
    Incomplete,
    /// TLS, with the server name (SNI) if the ClientHello has one.
    Tls(Option<String>),
    Http,
    Ssh,
    Other,
    /// The gateway cannot parse the bytes, but a server might find a host name in them.
    Unreadable,
}

pub fn read(bytes: &[u8]) -> Opening {
    let is_full = bytes.len() >= MAX_BYTES;
    let (opening, if_endless) = match bytes {
        [] | [0x16] => return Opening::Incomplete,
        // The sixth byte tells a ClientHello from a protocol that happens to start with such a length.
        [0x16, 0x03, _, _, _, kind, ..] if *kind != 1 => return Opening::Other,
        [0x16, 0x03, ..] => (client_hello(bytes), Opening::Unreadable),
        // Servers skip blank lines before a request.
        _ => (first_line(bytes.trim_ascii_start()), Opening::Other),
    };
    if opening == Opening::Incomplete && is_full { if_endless } else { opening }
}

fn client_hello(mut bytes: &[u8]) -> Opening {
    if bytes.len() < 6 {
        return Opening::Incomplete;
    }
    let mut acceptor = Acceptor::default();
    while !bytes.is_empty() {
        if acceptor.read_tls(&mut bytes).is_err() {
            return Opening::Unreadable;
        }
        match acceptor.accept() {
            Ok(Some(accepted)) => {
                return Opening::Tls(accepted.client_hello().server_name().map(String::from));
            }
            Ok(None) => {}
            Err(_) => return Opening::Unreadable,
        }
    }
    Opening::Incomplete
}

/// Detects the protocol from the first line. This is as lenient as servers are; HTTP is parsed strictly
/// later.
fn first_line(bytes: &[u8]) -> Opening {
    let method = bytes.iter().take_while(|byte| is_token(**byte)).count();
    let is_ssh = bytes.starts_with(b"SSH-");
    let may_be_request = method <= MAX_METHOD_BYTES && matches!(bytes.get(method), None | Some(b' ' | b'\t'));
    if !may_be_request && !is_ssh {
        return Opening::Other;
    }
    match memchr::memchr(b'\n', bytes).map(|end| bytes[..end].to_ascii_uppercase()) {
        None => Opening::Incomplete,
        // HTTP/2 without TLS, as gRPC speaks it.
        Some(line) if line == b"PRI * HTTP/2.0\r" => Opening::Other,
        // Checked before SSH, because a web server would take `SSH-` for the start of a method.
        Some(line) if memchr::memmem::find(&line, b"HTTP/").is_some() => Opening::Http,
        Some(_) if is_ssh => Opening::Ssh,
        Some(_) => Opening::Other,
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::prelude::*;

    use super::*;

    fn hello(server: &'static str) -> Vec<u8> {
        let config = rustls::ClientConfig::builder_with_provider(super::super::tls::provider());
        let config = config.with_safe_default_protocol_versions().unwrap();
        let config = config.with_root_certificates(rustls::RootCertStore::empty()).with_no_client_auth();
        let mut bytes = Vec::new();
        rustls::ClientConnection::new(Arc::new(config), server.try_into().unwrap())
            .unwrap()
            .write_tls(&mut bytes)
            .unwrap();
        bytes
    }

    /// The same handshake in records of seven bytes.
    fn in_pieces(hello: &[u8]) -> Vec<u8> {
        hello[5..].chunks(7).flat_map(|piece| [&[0x16, 3, 1, 0, piece.len() as u8], piece].concat()).collect()
    }

    #[test]
    fn every_prefix_is_incomplete_and_the_whole_is_known() {
        let named = || Opening::Tls(Some("ok.test".into()));
        for (bytes, whole) in [
            (hello("ok.test"), named()),
            (in_pieces(&hello("ok.test")), named()),
            (hello("203.0.113.1"), Opening::Tls(None)),
            (b"GET /a HTTP/1.1\r\n".to_vec(), Opening::Http),
            (b"\r\n\nget\t/\x01 http/1.0\n".to_vec(), Opening::Http),
            (b"SSH-2.0-OpenSSH_9.2p1 Debian-2\r\n".to_vec(), Opening::Ssh),
            (b"SSH-2.0 / HTTP/1.1\r\n".to_vec(), Opening::Http),
            (b"GET key\r\n".to_vec(), Opening::Other),
            (b"PRI * HTTP/2.0\r\n".to_vec(), Opening::Other),
            (b"\x16\x03\0\0\x07\0".to_vec(), Opening::Other),
            (b"\0".to_vec(), Opening::Other),
        ] {
            assert!(
                (0..bytes.len()).all(|length| read(&bytes[..length]) == Opening::Incomplete),
                "{bytes:?}"
            );
            assert_eq!(read(&bytes), whole);
        }
    }

    #[test]
    fn a_name_that_cannot_be_read_is_not_taken_for_none() {
        let mut with_nul = hello("ok.test");
        let dot = memchr::memmem::find(&with_nul, b".test").unwrap();
        with_nul[dot] = 0;
        assert_eq!(read(&with_nul), Opening::Unreadable);
        assert_eq!(read(&[b"GET /", &[b'a'; MAX_BYTES][..]].concat()), Opening::Other);
    }

    proptest! {
        #[test]
        fn a_damaged_hello_is_never_taken_for_another_protocol(place in 6..200usize, byte: u8) {
            let mut bytes = hello("ok.test");
            bytes[place] = byte;
            prop_assert!(matches!(read(&bytes), Opening::Tls(_) | Opening::Incomplete | Opening::Unreadable));
        }
    }
}
