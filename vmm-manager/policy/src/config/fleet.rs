//! The settings that make a host a node of a fleet.

use std::net::SocketAddr;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use serde::Deserialize;
use url::Url;

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Fleet {
    /// Defaults to the host's name.
    pub node_name: Option<String>,
    /// Defaults to port 7071 of the local address from which the database is reached.
    pub address: Option<SocketAddr>,
    pub lease_seconds: u32,
    pub database_connections: u32,
}

impl Default for Fleet {
    fn default() -> Self {
        Self { node_name: None, address: None, lease_seconds: 30, database_connections: 8 }
    }
}

impl Fleet {
    pub fn lease(&self) -> Duration {
        Duration::from_secs(self.lease_seconds.into())
    }

    pub(super) fn mistakes(&self) -> Vec<String> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        let is_name = |name: &String| (1..=253).contains(&name.len()) && name.bytes().all(is_plain);
        let problems = [
            (
                !self.node_name.iter().all(is_name),
                "fleet.node_name: must be letters, digits, `-`, `_` and `.`",
            ),
            (
                self.address.is_some_and(|address| address.ip().is_unspecified()),
                "fleet.address: other nodes connect to it, so it must be one address of this host",
            ),
        ];
        problems.into_iter().filter(|(is_so, _)| *is_so).map(|(_, problem)| problem.to_owned()).collect()
    }
}

/// `https://KEY:SECRET@HOST/BUCKET/PREFIX?region=REGION`. The key is required, because without one an S3
/// client would ask the cloud's metadata service.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct ObjectStoreUrl {
    pub endpoint: String,
    pub bucket: String,
    pub prefix: String,
    pub region: String,
    pub access_key: String,
    pub secret_key: String,
}

impl TryFrom<String> for ObjectStoreUrl {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let read = || {
            let url = Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "https" | "http"))?;
            let decoded = |part: &str| Some(percent_decode_str(part).decode_utf8().ok()?.into_owned());
            let path = url.path().trim_matches('/');
            let (bucket, prefix) = path.split_once('/').unwrap_or((path, ""));
            let region = match &Vec::from_iter(url.query_pairs())[..] {
                [] => "us-east-1".into(),
                [(name, region)] if name == "region" => region.to_string(),
                _ => return None,
            };
            let access_key = decoded(url.username())?;
            let secret_key = decoded(url.password()?)?;
            let endpoint = url.origin().ascii_serialization();
            let bucket = bucket.to_owned();
            let prefix = decoded(prefix)?;
            // The access key and the region go into an HTTP header.
            let is_plain = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic());
            (url.fragment().is_none() && !bucket.is_empty() && is_plain(&access_key) && is_plain(&region))
                .then_some(Self { endpoint, bucket, prefix, region, access_key, secret_key })
        };
        read().ok_or(
            "must be https://KEY:SECRET@HOST/BUCKET, with the secret percent-encoded; /PREFIX and ?region=REGION may follow",
        )
    }
}

impl std::fmt::Debug for ObjectStoreUrl {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("ObjectStoreUrl").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use crate::config::Config;

    const DATABASE: &str = "database_url = 'postgres://me:hunter2@db.test/embercell'";
    const BUCKET: &str = "object_store_url = 'https://me:hunter2@s3.test/bucket'";

    #[test]
    fn a_buckets_url_is_taken_apart() {
        let text =
            format!("{DATABASE}\nobject_store_url = 'http://a:b%2Fc@s3.test:9000/files/x/y/?region=eu-1'");
        let config = Config::parse(&text).unwrap();
        assert!(!format!("{config:?}").contains("hunter2"));
        let url = config.object_store_url.unwrap();
        assert_eq!(
            [url.endpoint, url.bucket, url.prefix, url.region, url.access_key, url.secret_key],
            ["http://s3.test:9000", "files", "x/y", "eu-1", "a", "b/c"]
        );
    }

    #[test]
    fn a_mistake_is_named_once_and_shows_no_password() {
        for (text, named) in [
            (DATABASE.to_owned(), "object_store_url: must be set"),
            (BUCKET.to_owned(), "database_url: must be set"),
            (
                format!("{BUCKET}\ndatabase_url = 'mysql://me:hunter2@db.test/x'"),
                "database_url: must be postgres",
            ),
            (format!("{BUCKET}\ndatabase_url = 'postgres://db.test/x?sslmod=hunter2'"), "sslmode"),
            (format!("{BUCKET}\ndatabase_url = postgres://db.test/x?password=hunter2"), "line 2"),
            (format!("{DATABASE}\nobject_store_url = 'https://s3.test/bucket'"), "KEY:SECRET"),
            (format!("{DATABASE}\nobject_store_url = 'https://me:hunter2@s3.test'"), "BUCKET"),
            (format!("{DATABASE}\nobject_store_url = 'https://me:hunter2/x@s3.test/b'"), "percent-encoded"),
            ("fleet.address = '0.0.0.0:7071'".to_owned(), "fleet.address"),
            ("fleet.lease_seconds = 1".to_owned(), "fleet.lease_seconds"),
            ("fleet.node_name = 'a b'".to_owned(), "fleet.node_name"),
        ] {
            let mistakes = Config::parse(&text).unwrap_err();
            assert!(
                matches!(&mistakes[..], [one] if one.contains(named) && !one.contains("hunter2")),
                "{mistakes:?}"
            );
        }
    }
}
