//! `[egress]`: the most that any task on this host may reach, and how the gateway gets there.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use embercell_protocol::network::DNS_PORT;
use embercell_types::egress::entry::{Entry, Range};
use embercell_types::egress::proxy::Proxy;
use embercell_types::egress::rules::Ceiling;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Egress {
    pub allow: Vec<Entry>,
    pub allow_internet: bool,
    pub allow_private: Vec<Entry>,
    pub deny: Vec<Range>,
    #[serde(deserialize_with = "resolvers")]
    pub resolvers: Vec<SocketAddr>,
    pub proxy: Option<Proxy>,
    pub ca_file: Option<PathBuf>,
}

impl Egress {
    pub fn ceiling(&self) -> Ceiling {
        let Self { allow, allow_internet, allow_private, deny, .. } = self.clone();
        Ceiling { allow, allow_internet, allow_private, deny }
    }
}

fn resolvers<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<SocketAddr>, D::Error> {
    let parse = |text: String| {
        let address =
            text.parse().or_else(|_| text.parse::<IpAddr>().map(|address| (address, DNS_PORT).into()));
        address.map_err(|_| D::Error::custom(format_args!("{text:?} is not ADDRESS or ADDRESS:PORT")))
    };
    Vec::deserialize(deserializer)?.into_iter().map(parse).collect()
}
