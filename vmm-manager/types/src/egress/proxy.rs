//! An HTTP proxy between the gateway and the internet.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::destination::{Destination, Problem};

#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Proxy {
    pub destination: Destination,
    /// `USER:PASSWORD`, percent-encoded.
    pub credentials: Option<String>,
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
