//! Parses `database_url`, and decides how TLS is used from its parameters.

use std::net::IpAddr;
use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use serde::Deserialize;
use url::Url;

/// The URL may hold a password, so neither `Debug` nor an error shows it.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct DatabaseUrl {
    /// The URL without the parameters that were parsed into the fields below.
    url: Url,
    mode: Option<Mode>,
    root_file: Option<PathBuf>,
    /// Set by `channel_binding=require` or `sslrootcert=system`. The server must then prove its host name.
    must_verify_name: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Debug, PartialEq)]
pub enum DatabaseTls {
    Off,
    /// TLS if the server offers it, and otherwise plain text.
    IfOffered,
    /// TLS, accepting any certificate.
    Unverified,
    /// The certificate must be from an authority in this file.
    VerifyAuthority(PathBuf),
    /// The certificate must also match the server's name. With no file, the system's authorities are trusted.
    VerifyName(Option<PathBuf>),
}

impl TryFrom<String> for DatabaseUrl {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let url = Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "postgres" | "postgresql"));
        let url = url.filter(|url| url.fragment().is_none());
        let url =
            url.ok_or("must be postgres://USER:PASSWORD@HOST/DATABASE, with the password percent-encoded")?;
        let mut parsed = Self { url: url.clone(), mode: None, root_file: None, must_verify_name: false };
        parsed.url.set_query(None);
        for (name, value) in url.query_pairs() {
            match (&*name, &*value) {
                ("sslmode", mode) => parsed.mode = Some(Mode::named(mode)?),
                ("sslrootcert", "system") | ("channel_binding", "require") => parsed.must_verify_name = true,
                ("sslrootcert", path) => parsed.root_file = Some(path.into()),
                ("channel_binding", "prefer" | "disable") => {}
                ("channel_binding", _) => return Err("channel_binding must be require, prefer or disable"),
                ("sslcert" | "sslkey" | "host" | "port" | "dbname" | "user" | "password", _) => {
                    parsed.url.query_pairs_mut().append_pair(&name, &value);
                }
                // sqlx would log an unknown parameter with its value, and then ignore it.
                _ => {
                    return Err(
                        "its parameters may be sslmode, sslrootcert, sslcert, sslkey, channel_binding, \
                                host, port, dbname, user and password",
                    );
                }
            }
        }
        if parsed.mode == Some(Mode::Disable) && (parsed.must_verify_name || parsed.root_file.is_some()) {
            return Err(
                "sslmode=disable checks nothing, so it cannot go with sslrootcert or channel_binding=require",
            );
        }
        Ok(parsed)
    }
}

impl Mode {
    fn named(name: &str) -> Result<Self, &'static str> {
        match &*name.to_ascii_lowercase() {
            "disable" => Ok(Self::Disable),
            "allow" | "prefer" => Ok(Self::Prefer),
            "require" => Ok(Self::Require),
            "verify-ca" => Ok(Self::VerifyCa),
            "verify-full" => Ok(Self::VerifyFull),
            _ => Err("sslmode must be verify-full, verify-ca, require, prefer, allow or disable"),
        }
    }
}

impl DatabaseUrl {
    /// Returns the URL with its password, but without the parameters that [`Self::tls`] covers.
    pub fn reveal(&self) -> &str {
        self.url.as_str()
    }

    /// A name, an address, or the folder of a socket. A parameter overrides the URL's own host.
    pub fn host(&self) -> Option<String> {
        let parameter = self.url.query_pairs().filter(|(name, _)| name == "host").last();
        let host = parameter
            .map(|(_, host)| host)
            .or(self.url.host_str().map(|host| percent_decode_str(host).decode_utf8_lossy()));
        host.map(|host| host.trim_matches(['[', ']']).to_owned())
    }

    /// Decides how to secure the connection. Whoever can read or alter it controls the whole fleet. So a
    /// remote server is verified unless the URL asks for less, and only `sslmode=disable` gives plain text.
    ///
    /// `host` is the host that is connected to, which comes from the environment if the URL has none.
    pub fn tls(&self, host: &str) -> DatabaseTls {
        let is_local = host.eq_ignore_ascii_case("localhost")
            || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback());
        match (self.mode, self.root_file.clone()) {
            (Some(Mode::Disable), _) => DatabaseTls::Off,
            // PostgreSQL speaks no TLS on a Unix socket.
            _ if host.starts_with('/') => DatabaseTls::Off,
            // sqlx has no channel binding, but verifying the name stops the same attack.
            (_, file) if self.must_verify_name => DatabaseTls::VerifyName(file),
            (Some(Mode::Prefer | Mode::Require | Mode::VerifyCa), Some(file)) => {
                DatabaseTls::VerifyAuthority(file)
            }
            (None | Some(Mode::Prefer), None) if is_local => DatabaseTls::IfOffered,
            (Some(Mode::Prefer | Mode::Require), None) => DatabaseTls::Unverified,
            // Anyone can get a certificate from a public authority, so without a file the name is checked too.
            (None | Some(Mode::VerifyCa | Mode::VerifyFull), file) => DatabaseTls::VerifyName(file),
        }
    }
}

impl std::fmt::Debug for DatabaseUrl {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_tuple("DatabaseUrl").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::DatabaseTls::*;
    use super::*;

    fn parse(rest: &str) -> Result<DatabaseUrl, &'static str> {
        format!("postgres://me:pw@{rest}").try_into()
    }

    #[test]
    fn a_named_root_is_always_checked_and_plain_text_leaves_this_machine_only_if_asked_for() {
        let root = || PathBuf::from("/r.pem");
        for (rest, tls) in [
            ("db.test/e", VerifyName(None)),
            ("10.0.0.5/e", VerifyName(None)),
            ("localhost.db.test/e", VerifyName(None)),
            ("localhost/e?host=db.test", VerifyName(None)),
            ("db.test/e?sslmode=disable", Off),
            ("db.test/e?sslmode=allow", Unverified),
            ("db.test/e?sslmode=prefer", Unverified),
            ("db.test/e?sslmode=REQUIRE", Unverified),
            ("db.test/e?sslmode=verify-ca", VerifyName(None)),
            ("db.test/e?sslmode=require&sslrootcert=/r.pem", VerifyAuthority(root())),
            ("db.test/e?sslmode=prefer&sslrootcert=/r.pem", VerifyAuthority(root())),
            ("db.test/e?sslrootcert=/r.pem", VerifyName(Some(root()))),
            ("db.test/e?sslmode=require&sslrootcert=system", VerifyName(None)),
            ("db.test/e?sslmode=require&channel_binding=require", VerifyName(None)),
            ("db.test/e?sslmode=require&channel_binding=prefer", Unverified),
            ("localhost/e", IfOffered),
            ("127.0.0.1:6432/e", IfOffered),
            ("[::1]/e", IfOffered),
            ("%2Frun%2Fpostgresql/e?sslrootcert=/r.pem", Off),
            ("localhost/e?sslrootcert=/r.pem", VerifyName(Some(root()))),
        ] {
            let url = parse(rest).unwrap();
            assert_eq!(url.tls(&url.host().unwrap()), tls, "{rest}");
        }
    }

    #[test]
    fn parameters_that_contradict_each_other_or_mean_nothing_are_refused() {
        for (query, named) in [
            ("sslmode=disable&sslrootcert=/r.pem", "cannot go with"),
            ("channel_binding=require&sslmode=disable", "cannot go with"),
            ("sslmode=verify", "sslmode must be"),
            ("channel_binding=yes", "channel_binding must be"),
        ] {
            assert!(parse(&format!("db.test/e?{query}")).unwrap_err().contains(named), "{query}");
        }
    }
}
