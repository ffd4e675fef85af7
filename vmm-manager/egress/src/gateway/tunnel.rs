//! Opens a connection through an HTTP proxy.

use std::io;
use std::net::SocketAddr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use embercell_types::egress::proxy::Proxy;
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const MAX_ANSWER_BYTES: usize = 16 << 10;

/// Sends `CONNECT` with an address, never a name, because the proxy might resolve a name to an address that
/// was not checked.
pub async fn tunnel(proxy: &Proxy, stream: &mut TcpStream, target: SocketAddr) -> io::Result<()> {
    let mut request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n");
    if let Some(credentials) = &proxy.credentials {
        let credentials = STANDARD.encode(percent_decode_str(credentials).collect::<Vec<u8>>());
        request += &format!("Proxy-Authorization: Basic {credentials}\r\n");
    }
    stream.write_all((request + "\r\n").as_bytes()).await?;
    // Read one byte at a time, because the server's first bytes may come right behind the proxy's answer.
    let mut answer = Vec::new();
    while !answer.ends_with(b"\r\n\r\n") && !answer.ends_with(b"\n\n") {
        answer.push(stream.read_u8().await?);
        if answer.len() > MAX_ANSWER_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
    }
    match answer.strip_prefix(b"HTTP/1.") {
        Some([_, b' ', b'2', ..]) => Ok(()),
        _ => Err(io::ErrorKind::PermissionDenied.into()),
    }
}
