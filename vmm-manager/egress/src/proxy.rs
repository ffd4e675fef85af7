//! An HTTP proxy between the gateway and the internet.

use std::net::SocketAddr;
use std::{fmt, io};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::destination::{Destination, Problem};

const MAX_ANSWER_BYTES: usize = 16 << 10;

#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Proxy {
    pub destination: Destination,
    /// `USER:PASSWORD`, percent-encoded.
    credentials: Option<String>,
}

impl Proxy {
    /// Asks for an address, never a name: the proxy might resolve that to one that was not checked.
    pub async fn tunnel(&self, stream: &mut TcpStream, target: SocketAddr) -> io::Result<()> {
        let mut request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n");
        if let Some(credentials) = &self.credentials {
            let credentials = STANDARD.encode(percent_decode_str(credentials).collect::<Vec<u8>>());
            request += &format!("Proxy-Authorization: Basic {credentials}\r\n");
        }
        stream.write_all((request + "\r\n").as_bytes()).await?;
        // A byte at a time, because the server's first words may come right behind the answer.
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
}

/// The error never quotes the text, which may hold a password.
impl TryFrom<String> for Proxy {
    type Error = Problem;

    fn try_from(url: String) -> Result<Self, Problem> {
        let malformed = "must be http://HOST:PORT, or http://USER:PASSWORD@HOST:PORT";
        let rest = url.strip_prefix("http://").ok_or(malformed)?.trim_end_matches('/');
        let (credentials, place) =
            rest.rsplit_once('@').map_or((None, rest), |(user, place)| (Some(user), place));
        Ok(Self {
            destination: place.parse().map_err(|_| malformed)?,
            credentials: credentials.map(String::from),
        })
    }
}

impl From<Proxy> for String {
    fn from(Proxy { destination, credentials }: Proxy) -> Self {
        format!(
            "http://{}{destination}",
            credentials.map(|credentials| credentials + "@").unwrap_or_default()
        )
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "http://{}", self.destination)
    }
}
